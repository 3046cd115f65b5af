"""`maskwell serve` against a plain BentoML service, on loopback, one text per request."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import aiohttp
import numpy as np

from maskwell.runtime import load

from .common import (
    argument_parser,
    describe_machine,
    log,
    maskwell_server,
    print_table,
    sample_examples,
    server,
)

_LONE_REQUESTS = 50
_TIMEOUT = aiohttp.ClientTimeout(total=120)
_OURS = "Maskwell"


@dataclass
class Measured:
    lone_s: list[float] = field(default_factory=list)
    loaded_s: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)


async def drive(url: str, inputs: Sequence[Any], clients: int) -> tuple[list[Any], list[float]]:
    """Send each input once. Returns the results and the latencies in seconds, in input order."""
    results: list[Any] = [None] * len(inputs)
    latencies = [0.0] * len(inputs)
    waiting = enumerate(inputs)

    async def client(session: aiohttp.ClientSession) -> None:
        for index, item in waiting:
            started = time.perf_counter()
            async with session.post(url, json={"inputs": [item]}) as response:
                [results[index]] = await response.json()
            latencies[index] = time.perf_counter() - started

    async with aiohttp.ClientSession(timeout=_TIMEOUT, raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return results, latencies


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--examples", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()

    with load(arguments.name, arguments.repository) as predictor:
        examples = sample_examples(predictor, arguments.data, arguments.examples)
    task, inputs = predictor.pipeline.task, [example.input for example in examples]

    with ExitStack() as stack:
        url, _ = stack.enter_context(server(maskwell_server(arguments.repository), {}))
        urls = {_OURS: f"{url}/models/{arguments.name}"}
        for size in arguments.peer_batch_sizes:
            settings = {
                "PEER_SOURCE": predictor.manifest.origin.source,
                "PEER_BATCH_SIZE": f"{size}",
            }
            command = ["bentoml", "serve", "loadtests.plain_service:Plain"]
            url, _ = stack.enter_context(server(command, settings))
            urls[f"BentoML and a pipeline, batches up to {size}"] = f"{url}/classify"

        measured = {name: Measured() for name in urls}
        # Lone requests come first: after load, BentoML's batcher makes them wait.
        for name, url in urls.items():
            asyncio.run(drive(url, inputs[-_LONE_REQUESTS:], 1))
            _, measured[name].lone_s = asyncio.run(drive(url, inputs[:_LONE_REQUESTS], 1))
        for url in urls.values():
            asyncio.run(drive(url, inputs[: 4 * arguments.clients], arguments.clients))
        for round_number in range(1, arguments.rounds + 1):
            for name, url in urls.items():
                started = time.perf_counter()
                results, latencies = asyncio.run(drive(url, inputs, arguments.clients))
                measured[name].rates.append(len(inputs) / (time.perf_counter() - started))
                measured[name].loaded_s += latencies
                measured[name].results = [r if isinstance(r, list) else [r] for r in results]
                log(f"round {round_number}: {name}: {measured[name].rates[-1]:.1f}/s")

    print(
        f"{arguments.name}, {len(inputs)} requests, {arguments.clients} clients, "
        f"{arguments.rounds} rounds, {describe_machine()}"
    )
    columns = ["Requests/s", "Maskwell's speed over it", "p50 ms", "p99 ms", "Lone p50 ms"]
    print_table(
        ["Service", *columns, task.main_score],
        (
            [
                name,
                f"{median(each.rates):.1f}",
                f"{median(measured[_OURS].rates) / median(each.rates):.2f}x",
                *(f"{1000 * np.percentile(each.loaded_s, rank):.0f}" for rank in (50, 99)),
                f"{1000 * median(each.lone_s):.1f}",
                f"{task.score(examples, each.results)[task.main_score]:.2f}",
            ]
            for name, each in measured.items()
        ),
    )


if __name__ == "__main__":
    main()
