"""The p99 of single texts and of batches of 64: alone, beside the heaviest requests that the
default limits allow, and beside a training job. The server is `make platform`'s, with no cache.
"""

import json
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from maskwell.runtime import Predictor, load
from maskwell.service.settings import ServerSettings

from .common import argument_parser, describe_machine, log, print_table, sample_examples, server

_BATCH = 64
_PLATFORM = Path(__file__).parent.parent / "docs/deploy/platform.sh"
_JOB_START_S = 300


def heaviest_bodies(model: Predictor) -> dict[str, bytes]:
    """The most work for the model, and the most for the tokenizer."""
    limits, task = ServerSettings.read(), model.pipeline.task
    parameters = task.parameters_type()
    text = "the " * (task.settings.max_length - task.encoder.single.special_count - 1) + "the"
    most_tokens = task.token_limit(limits.max_request_tokens, parameters)
    count = min(most_tokens // task.encode(text, parameters).token_count, limits.max_request_inputs)
    word = "a" * (limits.max_body_bytes - len(_body("")))
    return {
        f"{count} full windows": _body([text] * count),
        f"one word of {len(word) / 1e6:.1f} MB": _body(word),
    }


def _body(inputs: Any) -> bytes:
    return json.dumps({"inputs": inputs}).encode()


def _post(connection: HTTPConnection, path: str, body: bytes) -> int:
    connection.request("POST", path, body)
    with connection.getresponse() as reply:
        reply.read()
        return reply.status


def measure_ms(address: str, path: str, bodies: Sequence[bytes]) -> list[float]:
    times = []
    with closing(HTTPConnection(address, timeout=120)) as connection:
        for body in bodies:
            started = time.perf_counter()
            if (status := _post(connection, path, body)) != 200:
                raise SystemExit(f"A small request got {status}")
            times.append(1000 * (time.perf_counter() - started))
    return times


@contextmanager
def sending(address: str, path: str, body: bytes) -> Iterator[None]:
    """One client that sends `body` again as soon as it is answered."""
    connection, statuses = HTTPConnection(address, timeout=600), set()
    connection.connect()
    connection.auto_open = 0

    def repeat() -> None:
        with suppress(OSError, HTTPException):
            while True:
                statuses.add(_post(connection, path, body))

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
        # A tokenizer that splits the word finds too many tokens, and that is work too.
        if not thread.is_alive() or statuses - {200, 413}:
            raise SystemExit(f"The heavy request failed; it got {statuses}")
    finally:
        if connection.sock:
            connection.sock.shutdown(socket.SHUT_RDWR)
        thread.join()
        connection.close()


@contextmanager
def training(url: str, key: str, form: dict[str, str], data: Path) -> Iterator[None]:
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=60) as http:
        reply = http.post("/fine-tunes", data=form, files={"train": (data.name, data.read_bytes())})
        if reply.status_code != 202:
            raise SystemExit(f"The job was refused: {reply.text}")
        path, deadline = reply.headers["Location"], time.monotonic() + _JOB_START_S

        def steps_done() -> int:
            job = http.get(path).json()
            if job["status"] not in ("queued", "running"):
                raise SystemExit(f"The job has {job['status']}: {job['error']}")
            return job["progress"]["done"] if job["progress"]["stage"] == "Training" else 0

        while not (first := steps_done()):
            if time.monotonic() > deadline:
                raise SystemExit(f"The job took no step within {_JOB_START_S} s")
            time.sleep(1)
        yield
        log(f"Meanwhile the job went from step {first} to step {steps_done()}")
        http.post(f"{path}/cancel")


def _cell(times_ms: list[float], alone_ms: list[float]) -> str:
    median, p99 = np.percentile(times_ms, [50, 99])
    return f"{median:.1f}, {p99:.1f} ({p99 / np.percentile(alone_ms, 99):.1f}x)"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--singles", type=int, default=500, help="requests beside each neighbour")
    parser.add_argument("--batches", type=int, default=25, help="likewise")
    parser.add_argument(
        "--base",
        default="distilbert/distilbert-base-uncased",
        help="the Hub id that the job trains on the same data; '' leaves the job out",
    )
    arguments = parser.parse_args()
    with load(arguments.name, arguments.repository) as model:
        texts = [example.input for example in sample_examples(model, arguments.data, None)]
        if not isinstance(texts[0], str):
            raise SystemExit("Choose a model whose inputs are single texts")
        heavy, task, runner = heaviest_bodies(model), model.task, model.pipeline.runner.name

    def bodies(count: int, size: int) -> list[bytes]:
        places = np.arange(count * size).reshape(count, size) % len(texts)
        return [_body([texts[at] for at in row]) for row in places]

    kinds = [bodies(arguments.singles, 1), bodies(arguments.batches, _BATCH)]
    key, path, rows = secrets.token_hex(24), f"/models/{arguments.name}", []
    environment = {"MASKWELL_ADMIN_KEY": key, "MASKWELL_CACHE_TTL_S": "0"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as copy:  # the job writes to the repository
        shutil.copytree(arguments.repository / arguments.name, Path(copy, arguments.name))
        with server(["--repository", copy], environment, [str(_PLATFORM)]) as (url, _):
            address = url.removeprefix("http://")
            measure_ms(address, path, [*kinds[0][:20], *kinds[1][:2]])
            neighbours: dict[str, Any] = {"nothing": nullcontext()}
            if arguments.base:
                form = {"task": task, "model": arguments.base, "deploy": "job", "epochs": "1000"}
                neighbours["a training job"] = training(url, key, form, arguments.data)
            neighbours |= {title: sending(address, path, body) for title, body in heavy.items()}
            for title, neighbour in neighbours.items():
                log(f"Beside {title}")
                with neighbour:
                    times = [measure_ms(address, path, each) for each in kinds]
                rows.append((title, times))
                time.sleep(2)  # for the neighbour's work to be dropped

    print(f"{describe_machine()}, {runner}. The target for each p99 is 3x that beside nothing.")
    print_table(
        ["Beside", "One text: p50, p99 ms", f"{_BATCH} texts: p50, p99 ms"],
        ([title, *map(_cell, times, rows[0][1])] for title, times in rows),
    )


if __name__ == "__main__":
    main()
