"""How much of a tagger's in-process throughput is left over HTTP and gRPC, a text to a request."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import grpc

from maskwell.runtime import load
from maskwell.runtime.cpu import usable_cores
from maskwell.service.rpc.messages import SERVICE, message_class

from .common import (
    LOOPBACK,
    argument_parser,
    describe_machine,
    maskwell_server,
    print_table,
    sample_examples,
    server,
)
from .over_http import drive

_OWN = "In process"


async def drive_grpc(port: int, model: str, texts: Sequence[str], clients: int) -> None:
    method, waiting = SERVICE.methods_by_name["Ner"], iter(texts)
    request, reply = message_class(method.input_type), message_class(method.output_type)
    async with grpc.aio.insecure_channel(f"{LOOPBACK}:{port}") as channel:
        call = channel.unary_unary(
            f"/{SERVICE.full_name}/Ner", request.SerializeToString, reply.FromString
        )

        async def client() -> None:
            for text in waiting:
                await call(request(model=model, inputs=[text]), timeout=120)

        await asyncio.gather(*(client() for _ in range(clients)))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    name, clients = arguments.name, arguments.clients
    predictor = load(name, arguments.repository)
    texts = [each.input for each in sample_examples(predictor, arguments.data, arguments.examples)]
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]

    with server(maskwell_server(arguments.repository), {"MASKWELL_GRPC_PORT": f"{port}"}) as (
        url,
        _,
    ):
        routes: dict[str, Callable[[], Any]] = {
            _OWN: lambda: predictor.predict(texts),
            "HTTP": lambda: asyncio.run(drive(f"{url}/models/{name}", texts, clients)),
            "gRPC": lambda: asyncio.run(drive_grpc(port, name, texts, clients)),
        }
        measured: dict[str, list[tuple[float, float]]] = {route: [] for route in routes}
        for _ in range(1 + arguments.rounds):
            for route, run in routes.items():
                started, used = time.perf_counter(), time.process_time()
                run()
                seconds, own = time.perf_counter() - started, time.process_time() - used
                share = 0 if route == _OWN else own / (seconds * usable_cores())
                measured[route].append((len(texts) / seconds, share))

    medians = {
        route: [*map(median, zip(*runs[1:], strict=True))] for route, runs in measured.items()
    }
    best = medians[_OWN][0]
    print(f"{name}, {len(texts)} texts, {clients} clients, {describe_machine()}")
    print_table(
        ["Route", "Texts/s", "Of in process", "The clients' share of the cores", "Allowing for it"],
        (
            [
                route,
                f"{rate:.1f}",
                *(f"{x:.0%}" for x in (rate / best, own, rate / best / (1 - own))),
            ]
            for route, (rate, own) in medians.items()
        ),
    )


if __name__ == "__main__":
    main()
