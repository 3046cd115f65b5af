PYTHON ?= python3
BIN := .venv/bin
# uv does in seconds what takes pip minutes, and compiles no module that is never imported.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --system-certs --constraint constraints.txt
# Or each start of Python would compile torch anew, which takes ten seconds.
unexport PYTHONDONTWRITEBYTECODE
TORCH = $(shell grep '^torch==' constraints.txt)
PACKAGES := api architectures checkpoints cli commands common data export jobs runtime service tasks traffic training
# Many tests wait for a server, so two files run at once.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SLOW := slow or hub or install
MODELS ?= sentiment=distilbert-base-uncased-finetuned-sst-2-english \
	qa=deepset/roberta-base-squad2 \
	ner=dslim/bert-base-NER
# All three are built for CUDA 13; move them together.
GPU_PACKAGES := 'onnxruntime-gpu[cuda,cudnn]==1.32.0' tensorrt-cu13==11.4.0.106 'cuda-bindings==13.*'

.NOTPARALLEL:  # the steps share one .venv
.PHONY: help setup serve platform test test-slow test-all lint format docs bench load triton gpu gpu-check proto pins

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

setup: .venv/.with-dev  ## Build .venv for training, the tests and lint, at the pinned versions

serve: .venv/.serving  ## Export three public models and serve them, with no torch; ARGS="--port 8000" adds options
	$(BIN)/maskwell serve $(MODELS) $(ARGS)

platform: .venv/.with-train  ## Start Redis, a fine-tuning worker and the server; ARGS go to the server
	PATH="$(abspath $(BIN)):$$PATH" exec docs/deploy/platform.sh $(ARGS)

test: setup  ## Run the quick tests, which need no network
	$(PYTEST) -m 'not ($(SLOW))' $(ARGS)

test-slow: setup  ## Run the tests that `make test` leaves out
	$(PYTEST) -m '$(SLOW)' $(ARGS)

test-all: setup  ## Run every test
	$(PYTEST) $(ARGS)

lint: setup build/types/maskwell  ## Check style, types and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p maskwell.,$(PACKAGES))
	$(BIN)/lint-imports

format: setup  ## Format the code
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

docs: .venv/.with-docs  ## Build the manual into build/site
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: .venv/.with-dev .venv/.with-bench  ## Compare with the peers; DATA is a folder laid out as in docs/benchmarks.md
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

load: .venv/.with-dev .venv/.with-bench  ## Run locust against a server on loopback; the reports go to runs/load
	$(BIN)/python -m loadtests.load $(ARGS)

triton: .venv/.serving  ## Fetch Triton and serve the repository at 127.0.0.1:8001
	PATH="$(abspath $(BIN)):$$PATH" docs/deploy/triton.sh $(or $(MASKWELL_REPOSITORY),model_repository)

# The two builds of onnxruntime write the same folder, so one must go first.
gpu: setup  ## Swap in onnxruntime-gpu, and add TensorRT
	$(BIN)/python -m pip uninstall --yes onnxruntime onnxruntime-gpu
	$(INSTALL) $(GPU_PACKAGES)

gpu-check: setup  ## Run every GPU path that this machine allows, and print a table
	$(BIN)/python -m tests.gpu_check $(ARGS)

proto: setup  ## Compile service/maskwell.proto after you change it
	$(BIN)/python -m grpc_tools.protoc -Iservice --descriptor_set_out=service/maskwell.binpb maskwell.proto

pins: .venv/.with-dev .venv/.with-bench .venv/.with-docs  ## Rewrite constraints.txt from what .venv holds
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/.serving: pyproject.toml constraints.txt $(wildcard */native/c/*)
	@$(PYTHON) -c 'import sys; sys.exit("Maskwell needs Python 3.11 or later; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	@# The kernels are optional, so C that does not compile would leave the last build in place.
	rm -f runtime/native/*.so training/native/*.so
	$(INSTALL) --reinstall-package maskwell --editable .
	touch $@

# On Linux, the usual build brings several GB of CUDA libraries. The CPU build comes from pip's own
# sources if they have it, and otherwise from PyTorch's, which uv knows.
.venv/.torch: .venv/.serving
	nvidia-smi --list-gpus >/dev/null 2>&1 || \
		$(BIN)/python -m pip install --no-compile --no-deps '$(TORCH)+cpu' 2>/dev/null || \
		$(INSTALL) --no-deps --torch-backend cpu torch
	touch $@

.venv/.with-%: .venv/.torch
	$(INSTALL) --requirements pyproject.toml --extra $*
	touch $@

# mypy finds a package by its folder's name, and ours is the checkout itself.
build/types/maskwell:
	mkdir -p $(@D)
	ln -sfn ../.. $@
