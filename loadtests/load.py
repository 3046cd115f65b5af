"""Locust against a real server on loopback: its peak, three times that, and a soak.

Each stage stops by itself and writes an HTML report. Any failed request or wrong answer exits 1.
"""

import argparse
import csv
import json
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from maskwell.export.samples import builtin_inputs
from maskwell.runtime import load
from maskwell.runtime.repository import Repository

from .common import LOOPBACK, describe_machine, log, maskwell_server, print_table, server

# Each task's gRPC call, and how many of 200 requests are for it.
_MIX = {
    "classification": ("Classify", 100),
    "ner": ("Ner", 50),
    "qa": ("Qa", 30),
    "generation": ("Generate", 20),
}
_BAD_SHARE = 0.05
_LONGEST_SOAK_S = 1800


def build_cases(repository: Path, is_soak: bool) -> list[dict[str, Any]]:
    """For a soak, texts are cut or repeated to random lengths, and some requests are bad."""
    chance, cases, mix = random.Random(0), [], dict(_MIX)
    for name in Repository(repository).names():
        with load(name, repository) as model:
            if model.task not in mix:
                continue
            call, count = mix.pop(model.task)
            probes = builtin_inputs(model.manifest.settings, "probes")
            probes = [each for each in probes if call == "Qa" or isinstance(each, str)]
            items = chance.choices(probes, k=count * (5 if is_soak else 1))
            if is_soak:
                items = [_resized(item, chance) for item in items]
            for item, result in zip(items, model.predict(items), strict=True):
                case = {
                    "model": name,
                    "call": call,
                    "input": item,
                    "parameters": {},
                    "result": result,
                }
                if is_soak and chance.random() < _BAD_SHARE:
                    case |= {
                        "parameters": {"stride" if call == "Ner" else "top_k": -1},
                        "result": None,
                    }
                cases.append(case)
    if mix:
        log(f"The repository has no model for {', '.join(mix)}, so that is left out")
    return cases


def _resized(item: Any, chance: random.Random) -> Any:
    if isinstance(item, dict):
        return item | {"context": _resized(item["context"], chance)}
    return " ".join((item.split() * 400)[: round(400 ** chance.random())])


def run_stage(
    name: str, options: list[str], output: Path, process_id: int
) -> tuple[float, list[str]]:
    """Answers a second, and a row of the table."""
    command = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py"))]
    command += ["--headless", "--only-summary", "--spawn-rate=1000", "--loglevel=ERROR"]
    command += [f"--csv={output / name}", f"--html={output / name}.html", *options]
    locust, root, memory = (
        subprocess.Popen(command, stdout=sys.stderr),
        psutil.Process(process_id),
        [],
    )
    while locust.poll() is None:
        memory.append(sum(x.memory_info().rss for x in [root, *root.children(True)]) / 1e6)
        time.sleep(1)
    if locust.returncode:
        raise SystemExit(f"Requests failed; see {output / name}.html")

    with (output / f"{name}_stats.csv").open() as file:
        *rows, total = csv.DictReader(file)
    refused = [row for row in rows if row["Name"] == "refused"]
    answered = [row for row in rows if row["Name"] not in ("refused", "bad input")]
    rate = sum(float(row["Requests/s"]) for row in answered)
    return rate, [
        name,
        f"{int(total['Request Count']):,}",
        f"{float(total['Requests/s']):.0f}",
        f"{rate:.0f}",
        max((row["99%"] for row in answered), key=int),
        max((row["99%"] for row in refused), key=int, default=""),
        ", ".join(f"{memory[(len(memory) - 1) * quarter // 4]:.0f}" for quarter in range(1, 5)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, default=Path("model_repository"))
    parser.add_argument("--output", type=Path, default=Path("runs/load"))
    parser.add_argument("--seconds", type=int, default=30, help="of each stage")
    parser.add_argument("--queue-tokens", type=int, default=1024, help="for each model")
    parser.add_argument("--soak", type=int, metavar="REQUESTS", help="in place of the two stages")
    arguments = parser.parse_args()
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    cases = build_cases(arguments.repository, bool(arguments.soak))
    (output / "cases.json").write_text(json.dumps(cases), "utf-8")

    with socket.create_server((LOOPBACK, 0)) as probe:
        grpc_port = probe.getsockname()[1]
    settings = {"MASKWELL_GRPC_PORT": str(grpc_port)}
    if not arguments.soak:
        settings["MASKWELL_MAX_QUEUE_TOKENS"] = str(arguments.queue_tokens)
    with server(maskwell_server(arguments.repository), settings) as (url, process_id):
        shared = [
            f"--host={url}",
            f"--grpc-host={LOOPBACK}:{grpc_port}",
            f"--cases={output}/cases.json",
        ]
        if arguments.soak:
            limits = [f"--requests={arguments.soak}", f"--run-time={_LONGEST_SOAK_S}"]
            rows = [run_stage("soak", [*shared, "--users=32", *limits], output, process_id)[1]]
        else:
            shared.append(f"--run-time={arguments.seconds}")
            peak, first = run_stage("peak", [*shared, "--users=16"], output, process_id)
            users = ["--users=400", f"--pace={3 * peak / 400}"]
            rows = [first, run_stage("overload", [*shared, *users], output, process_id)[1]]
    print(describe_machine())
    header = ["Stage", "Requests", "Sent/s", "Answered/s", "Worst p99 ms", "p99 ms of a 429"]
    print_table([*header, "Server MB, each quarter"], rows)


if __name__ == "__main__":
    main()
