"""Locust against a real server on loopback: its peak, three times that, and a soak.

The server has its default settings. Each stage stops by itself and writes an HTML report. Any
request that fails, goes unanswered or gets a wrong answer exits 1.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from maskwell.export.gate.samples import builtin_inputs
from maskwell.runtime import load
from maskwell.runtime.repository.root import Repository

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
_SPARE_S = 60  # for a stage's last answers
# A user waits for its answer, so the overload needs this many for each answer a second of the peak.
_USERS_PER_RATE, _MIN_USERS, _MAX_USERS = 8, 400, 3000


@dataclass(frozen=True)
class Stage:
    name: str
    requests: list[dict[str, Any]]  # one that went unanswered has no outcome
    memory_mb: list[float]
    timer_delays_s: list[float]  # of this idle process: the machine's own pauses
    has_failed: bool

    @property
    def seconds(self) -> float:
        return self.requests[-1]["at"] - self.requests[0]["at"]

    @property
    def answers(self) -> list[dict[str, Any]]:
        """Those that came while requests were still being sent."""
        end = self.requests[-1]["at"]
        return [x for x in self.ending("ok") if x["at"] + x["seconds"] <= end]

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    @property
    def work_rate(self) -> float:
        """Each answer counts by its cost, or refusing the dearest would look like a gain."""
        return sum(each["cost_s"] for each in self.answers) / self.seconds

    def ending(self, outcome: str | None) -> list[dict[str, Any]]:
        return [each for each in self.requests if each.get("outcome") == outcome]

    def milliseconds(self, outcome: str, percentile: int, call: str | None = None) -> float:
        found = [x["seconds"] for x in self.ending(outcome) if call in (None, x["call"])]
        return 1000 * float(np.percentile(found, percentile)) if found else float("nan")

    def row(self) -> list[str]:
        calls, memory = sorted({x["call"] for x in self.requests}), self.memory_mb
        return [
            self.name,
            f"{len(self.requests) / self.seconds:.0f}",
            f"{self.rate:.0f}",
            ", ".join(f"{call} {self.milliseconds('ok', 99, call):.0f}" for call in calls),
            f"{len(self.ending('overloaded')) / self.seconds:.0f}",
            str(len(self.ending(None))),
            ", ".join(f"{memory[(len(memory) - 1) * quarter // 4]:.0f}" for quarter in range(1, 5)),
        ]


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
            started = time.process_time()
            results = model.predict(items)
            cost_s = (time.process_time() - started) / len(items)
            for item, result in zip(items, results, strict=True):
                case = {
                    "model": name,
                    "call": call,
                    "input": item,
                    "parameters": {},
                    "result": result,
                    "cost_s": cost_s,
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


def run_stage(name: str, options: list[str], seconds: int, output: Path, process_id: int) -> Stage:
    (outcomes := output / f"{name}.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py"))]
    command += ["--headless", "--only-summary", "--spawn-rate=1000", "--loglevel=ERROR"]
    command += [f"--csv={output / name}", f"--html={output / name}.html", *options]
    command += [
        f"--outcomes={outcomes}",
        f"--seconds={seconds}",
        f"--run-time={seconds + _SPARE_S}",
    ]
    locust, root, memory = (
        subprocess.Popen(command, stdout=sys.stderr),
        psutil.Process(process_id),
        [],
    )
    delays = []
    while locust.poll() is None:
        memory.append(sum(x.memory_info().rss for x in [root, *root.children(True)]) / 1e6)
        for due in time.monotonic() + np.linspace(0.02, 1, 50):
            time.sleep(max(due - time.monotonic(), 0))
            delays.append(time.monotonic() - due)
    if not outcomes.exists():
        raise SystemExit("Locust did not finish")
    requests = json.loads(outcomes.read_text("utf-8"))
    return Stage(name, requests, memory, delays, bool(locust.returncode))


def print_targets(peak: Stage, overload: Stage) -> None:
    kept = f"{overload.work_rate / peak.work_rate:.0%}; of answers, {overload.rate / peak.rate:.0%}"
    refusal = ", ".join(f"{overload.milliseconds('overloaded', each):.0f}" for each in (50, 99))
    pause_ms = 1000 * np.percentile(overload.timer_delays_s, 99)
    offered = len(overload.requests) / overload.seconds / peak.rate
    print_table(
        [f"At {offered:.1f}x the peak", "Measured", "Target"],
        [
            ["Share of the peak's work that is kept", kept, "at least 80%"],
            ["Accepted p99, ms", f"{overload.milliseconds('ok', 99):.0f}", "under 3000"],
            ["A 429's p50 and p99, ms", refusal, "under 100"],
            ["For scale, the p99 delay of an idle process's timer, ms", f"{pause_ms:.0f}", ""],
            ["Unanswered", str(len(overload.ending(None))), "0"],
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repository", type=Path, default=Path("model_repository"))
    parser.add_argument("--output", type=Path, default=Path("runs/load"))
    parser.add_argument("--seconds", type=int, default=30, help="of each stage")
    parser.add_argument("--soak", type=int, metavar="REQUESTS", help="in place of the two stages")
    arguments = parser.parse_args()
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    cases = build_cases(arguments.repository, bool(arguments.soak))
    (output / "cases.json").write_text(json.dumps(cases), "utf-8")

    with socket.create_server((LOOPBACK, 0)) as probe:
        grpc_port = probe.getsockname()[1]
    settings = {"MASKWELL_GRPC_PORT": str(grpc_port)}
    with server(maskwell_server(arguments.repository), settings) as (url, process_id):
        shared = [
            f"--host={url}",
            f"--grpc-host={LOOPBACK}:{grpc_port}",
            f"--cases={output}/cases.json",
        ]
        if arguments.soak:
            options = [*shared, "--users=32", f"--requests={arguments.soak}"]
            stages = [run_stage("soak", options, _LONGEST_SOAK_S, output, process_id)]
        else:
            run = partial(
                run_stage, seconds=arguments.seconds, output=output, process_id=process_id
            )
            peak = run("peak", [*shared, "--users=16"])
            count = min(max(round(_USERS_PER_RATE * peak.rate), _MIN_USERS), _MAX_USERS)
            users = [f"--users={count}", f"--pace={3 * peak.rate / count}"]
            stages = [peak, run("overload", [*shared, *users])]
    print(describe_machine())
    header = ["Stage", "Sent/s", "Answered/s", "Their p99, ms", "Refused/s", "Unanswered"]
    print_table([*header, "Server MB, each quarter"], (stage.row() for stage in stages))
    if not arguments.soak:
        print()
        print_targets(*stages)
    if failed := [stage.name for stage in stages if stage.has_failed or stage.ending(None)]:
        raise SystemExit(f"Requests failed; see {output / failed[0]}.html")


if __name__ == "__main__":
    main()
