"""Run every GPU path that this machine allows, and print what passed, failed or was not run.

It needs no network: its models have random weights. It exits with 1 if a path fails, and with 2
if none could run.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import httpx

from maskwell.export.gate.samples import builtin_inputs
from maskwell.runtime import load
from maskwell.runtime.probes import relative_error
from maskwell.runtime.runners.onnx_runtime import import_onnxruntime
from tests.helpers import stack, tiny
from tests.helpers.fixtures import write_labelled
from tests.helpers.support import COMMAND, free_port, run, serving

BERT_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "initializer_range": 0.02,
}
BART_BASE = {"d_model": 768, "init_std": 0.02} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}.items()
}
TASKS = {
    "cuda": ["classification", "ner", "qa", "generation"],
    "tensorrt": ["classification", "ner", "qa"],
}
MAX_ERROR = {"fp32": 1e-3, "fp16": 0.02}


class Paths:
    """Each method raises if its path fails, and returns its figures."""

    def __init__(self, folder, shape):
        self.folder, self.repository = folder, folder / "repository"
        self.shape = shape

    def checkpoint(self, task):
        if (self.folder / task).exists():
            return self.folder / task
        if task == "generation":
            tiny.save_bart(self.folder / task, **BART_BASE if self.shape else {})
        else:
            tiny.save_checkpoint(self.folder / task, task, **self.shape)
        return self.folder / task

    def export(self, task, target, precision):
        name = f"{task}-{target}-{precision}"
        if not (self.repository / name).exists():
            options = [f"--name={name}", f"--target={target}", f"--precision={precision}"]
            # Random weights make near ties, so the logits are judged and not the decisions.
            options += [f"--repository={self.repository}", "--min-agreement=0"]
            lenient = os.environ | {"MASKWELL_GATE_MIN_DECISIONS": "0"}
            _succeed("export", self.checkpoint(task), *options, env=lenient)
        return name

    def predict(self, task, target, precision):
        names = [self.export(task, "cpu", "fp32"), self.export(task, target, precision)]
        logits, rates = [], []
        for name in names:
            with load(name, self.repository) as model:
                inputs = builtin_inputs(model.manifest.settings, "probes")[:64]
                logits.append(model.pipeline.runner.run(model.pipeline.prepare(inputs, {}).windows))
                started = time.perf_counter()
                model.predict(inputs)
                rates.append(len(inputs) / (time.perf_counter() - started))
        error = relative_error(*logits)
        assert error < MAX_ERROR[precision], f"the logits are {error:.2g} from the CPU's"
        speed = f"{rates[1]:,.0f} inputs/s, {rates[1] / rates[0]:.1f}x the CPU's fp32"
        return f"logit error {error:.1g}; {speed}"

    def serve(self, target, *options):
        name = self.export("classification", target, "fp32")
        alone = self.folder / f"only-{name}"
        shutil.copytree(self.repository / name, alone / name, dirs_exist_ok=True)
        with serving("--repository", alone, *options) as site:
            reply = httpx.post(f"{site.url}/models/{name}", json={"inputs": "Fine."}, timeout=60)
            runner = httpx.get(f"{site.url}/models/{name}").json()["runner"]
        with load(name, alone) as model:
            [expected] = model.predict(["Fine."])
        gap = abs(reply.raise_for_status().json()[0][0]["score"] - expected[0]["score"])
        assert gap < 1e-3, f"the served score is {gap:.2g} from the one in process"
        return f"answered by {runner}"

    def serve_from_triton(self, target):
        name, port = self.export("classification", target, "fp32"), free_port()
        command = ["tritonserver", f"--model-repository={self.repository}", f"--grpc-port={port}"]
        command += ["--model-control-mode=explicit", f"--load-model={name}"]
        command += ["--grpc-address=127.0.0.1", "--allow-http=false", "--allow-metrics=false"]
        with stack.listening(command, port):
            return self.serve(target, "--triton", f"127.0.0.1:{port}")

    def train(self, precision, processes, device="cuda"):
        output = self.folder / f"trained-{precision}-{processes}"
        rows = write_labelled(self.folder / "rows.jsonl", "classification", 400)
        recipe = output.with_suffix(".yaml")
        recipe.write_text(f"precision: {precision}\nepochs: 6\n")
        command = COMMAND
        if processes > 1:
            command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
            command += [f"--master-port={free_port()}", f"--nproc-per-node={processes}"]
            command += COMMAND[1:]
        options = [f"--model={self.checkpoint('ner')}", f"--train={rows}", f"--recipe={recipe}"]
        options += ["--task=classification", f"--output={output}"]
        started = time.perf_counter()
        done = _succeed("finetune", *options, command=command)
        assert f"in {precision} on {processes} x {device}" in done.stderr, "it ran elsewhere"
        record = json.loads((output / "training.json").read_text())
        accuracy = max(scores["accuracy"] for scores in record["dev_scores"])
        assert accuracy > 90, f"it learnt little: the accuracy is {accuracy:.1f}"
        return f"accuracy {accuracy:.1f} in {time.perf_counter() - started:.0f} s"


def _succeed(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr.strip().rpartition("\n")[2]
    return done


def plan(paths):
    """Each path's title, why it cannot run here or None, and its function."""
    import torch

    listed = shutil.which("nvidia-smi") and run("-L", command=["nvidia-smi"]).stdout
    no_gpu = None if listed and "GPU" in listed else "nvidia-smi lists no GPU"
    has_package = {
        "cuda": "CUDAExecutionProvider" in import_onnxruntime().get_available_providers(),
        "tensorrt": find_spec("tensorrt") is not None,
    }
    for target, is_installed in has_package.items():
        lack = no_gpu or (None if is_installed else "its package is missing; run: make gpu")
        for task in TASKS[target]:
            for precision in MAX_ERROR:
                title = f"{target}: export and predict {task} in {precision}"
                yield title, lack, partial(paths.predict, task, target, precision)
        yield f"{target}: serve over HTTP", lack, partial(paths.serve, target)
        lack = lack or (None if shutil.which("tritonserver") else "needs NVIDIA's Triton image")
        yield f"{target}: serve from Triton", lack, partial(paths.serve_from_triton, target)
    cards = torch.cuda.device_count()
    lack = no_gpu or (None if cards else "this build of torch has no CUDA")
    for precision in ("fp32", "bf16"):
        yield f"Fine-tune in {precision}", lack, partial(paths.train, precision, 1)
    lack = lack or (None if cards > 1 else "there is one GPU")
    yield "Fine-tune on two GPUs", lack, partial(paths.train, "bf16", 2)


def report(planned):
    """Print a row as each path ends, and return the exit status."""
    print("| Path | Result | Figures, or why |\n| --- | --- | --- |")
    results = set()
    for title, lack, attempt in planned:
        try:
            result, detail = ("not run", lack) if lack else ("passed", attempt())
        except Exception as error:
            result, detail = "failed", " ".join(f"{type(error).__name__}: {error}".split())[:300]
        results.add(result)
        print(f"| {title} | {result} | {detail} |", flush=True)
    return 1 if "failed" in results else 0 if "passed" in results else 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="models far smaller than BERT-base")
    shape = {} if parser.parse_args().tiny else BERT_BASE
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(plan(Paths(Path(scratch), shape))))
