"""Resident memory: of a server that holds the whole repository, and of `maskwell predict`."""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from maskwell.runtime import load
from maskwell.runtime.repository.manifest import read_manifest
from maskwell.runtime.repository.root import Repository

from .common import (
    argument_parser,
    describe_machine,
    maskwell_server,
    print_table,
    sample_examples,
    server,
)
from .over_http import drive

_REQUESTS_PER_PASS = 32
_PASSES = 3
_MAX_WORDS = 500


def resident_mb(process_id: int) -> float:
    """Summed over the process and its descendants, so shared pages count more than once."""
    root = psutil.Process(process_id)
    return sum(each.memory_info().rss for each in (root, *root.children(recursive=True))) / 1e6


def server_rows(repository: Repository, texts: Sequence[str]) -> list[list[str]]:
    words, chance = " ".join(texts).split(), random.Random(0)
    tasks = {
        name: read_manifest(repository.find(name)).settings.task for name in repository.names()
    }
    with server(maskwell_server(repository.root), {}) as (url, process_id):
        rows = [[f"Server with {', '.join(tasks)}, at start", f"{resident_mb(process_id):.0f}"]]
        for done in range(1, _PASSES + 1):
            for name, task in tasks.items():
                inputs: list[object] = []
                for _ in range(_REQUESTS_PER_PASS):
                    text = " ".join(chance.choices(words, k=chance.randint(1, _MAX_WORDS)))
                    inputs.append({"question": "Who?", "context": text} if task == "qa" else text)
                asyncio.run(drive(f"{url}/models/{name}", inputs, clients=16))
            title = f"after {done * _REQUESTS_PER_PASS} requests each, of 1 to {_MAX_WORDS} words"
            rows.append([title, f"{resident_mb(process_id):.0f}"])
    return rows


def predict_peak_mb(name: str, repository: Repository, texts: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "inputs.jsonl")
        path.write_text("".join(json.dumps(text) + "\n" for text in texts))
        options = [f"--input={path}", f"--repository={repository.root}"]
        process = subprocess.Popen(
            [sys.executable, "-m", "maskwell.cli", "predict", name, *options],
            stdout=subprocess.DEVNULL,
        )
        peak = 0.0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, resident_mb(process.pid))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit("predict failed")
    return peak


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    repository = Repository(arguments.repository)
    with load(arguments.name, repository.root) as predictor:
        texts = [example.input for example in sample_examples(predictor, arguments.data, None)]
    rows = server_rows(repository, texts)
    for times in (1, 10):
        peak = predict_peak_mb(arguments.name, repository, texts * times)
        rows.append([f"predict on {times * len(texts):,} rows, at its peak", f"{peak:.0f}"])
    print(describe_machine())
    print_table(["What", "Resident MB"], rows)


if __name__ == "__main__":
    main()
