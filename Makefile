PYTHON ?= python3
BIN := .venv/bin
# Compiling every module of torch and the rest would take minutes, and few are ever imported.
PIP := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
PACKAGES := api architectures checkpoints cli export runtime service tasks training
MODELS ?= sentiment=distilbert-base-uncased-finetuned-sst-2-english \
	qa=deepset/roberta-base-squad2 \
	ner=dslim/bert-base-NER
# All three are built for CUDA 13; move them together.
GPU_PACKAGES := 'onnxruntime-gpu[cuda,cudnn]==1.32.0' tensorrt-cu13==11.4.0.106 'cuda-bindings==13.*'

.PHONY: help setup serve platform test lint format bench load triton gpu gpu-check proto pins

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

setup: .venv/.installed  ## Build .venv with the pinned versions

serve: setup  ## Export three public models and serve them; ARGS="--port 8000" adds options
	$(BIN)/maskwell serve $(MODELS) $(ARGS)

platform: setup  ## Start Redis, a fine-tuning worker and the server; ARGS go to the server
	PATH="$(abspath $(BIN)):$$PATH" exec docs/deploy/platform.sh $(ARGS)

# Many tests wait for a server, so two files run at once.
test: setup  ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: setup build/types/maskwell  ## Check style, types and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p maskwell.,$(PACKAGES))
	$(BIN)/lint-imports

format: setup  ## Format the code
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: setup  ## Compare with the peers; DATA is a folder laid out as in docs/benchmarks.md
	$(if $(DATA),,$(error Give the data folder: make bench DATA=path))
	mkdir -p runs
	$(BIN)/python -m loadtests.in_process sentiment $(DATA)/sst2/dev.tsv --json runs/sst2.json
	$(BIN)/python -m loadtests.in_process ner $(DATA)/conll2003/eng.testa --json runs/conll.json
	$(BIN)/python -m loadtests.in_process qa $(DATA)/squad2/dev-v2.0.json --examples 64 --json runs/squad.json
	$(BIN)/python -m loadtests.chart runs/speed.png 'DistilBERT, SST-2=runs/sst2.json' \
		'BERT-base, CoNLL=runs/conll.json' 'RoBERTa-base, SQuAD=runs/squad.json'
	$(BIN)/python -m loadtests.documents ner $(DATA)/conll2003/eng.testa
	$(BIN)/python -m loadtests.protocols ner $(DATA)/conll2003/eng.testa
	$(BIN)/python -m loadtests.switching ner $(DATA)/conll2003/eng.testa
	$(BIN)/python -m loadtests.over_http sentiment $(DATA)/sst2/dev.tsv
	$(BIN)/python -m loadtests.memory sentiment $(DATA)/sst2/dev.tsv

load: setup  ## Run locust against a server on loopback; the reports go to runs/load
	$(BIN)/python -m loadtests.load $(ARGS)

triton: setup  ## Fetch Triton and serve the repository at 127.0.0.1:8001
	PATH="$(abspath $(BIN)):$$PATH" docs/deploy/triton.sh $(or $(MASKWELL_REPOSITORY),model_repository)

# The two builds of onnxruntime write the same folder, so one must go first.
gpu: setup  ## Swap in onnxruntime-gpu, and add TensorRT
	$(BIN)/python -m pip uninstall --yes onnxruntime onnxruntime-gpu
	$(PIP) $(GPU_PACKAGES)

gpu-check: setup  ## Run every GPU path that this machine allows, and print a table
	$(BIN)/python -m tests.gpu_check $(ARGS)

proto: setup  ## Compile service/maskwell.proto after you change it
	$(BIN)/python -m grpc_tools.protoc -Iservice --descriptor_set_out=service/maskwell.binpb maskwell.proto

pins:  ## Rewrite constraints.txt from what .venv holds
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/.installed: pyproject.toml constraints.txt $(wildcard runtime/native/c/*)
	@$(PYTHON) -c 'import sys; sys.exit("Maskwell needs Python 3.11 or later; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[bench,dev]'
	touch $@

# mypy finds a package by its folder's name, and ours is the checkout itself.
build/types/maskwell:
	mkdir -p $(@D)
	ln -sfn ../.. $@
