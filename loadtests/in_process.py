"""Predictor.predict against other runtimes, interleaved in one run, with scores beside speed.

Each peer first gets its best thread layout and batch size, chosen on the inputs that are timed.
"""

import gc
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from maskwell.runtime import load
from maskwell.runtime.cpu import usable_cores
from maskwell.runtime.repository.layout import GRAPH_FILE
from maskwell.runtime.repository.root import Repository

from .common import argument_parser, describe_machine, log, print_table, sample_examples
from .peak import measure_peak, operations
from .peers import Engines, Predict

_CALIBRATION_INPUTS = 100
_LONE_INPUTS, _LONE_ROUNDS = 20, 3
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_SETTLE_S = 0.3  # the previous runtime's threads spin for a moment after its last batch
_OURS, _SHRUNK = "Maskwell", "Maskwell, shrunk"
_WORST = "Maskwell, shrunk, on texts that never stop early"


def timed(run: Predict, inputs: Sequence[Any]) -> tuple[float, list[Any]]:
    started = time.perf_counter()
    results = run(inputs)
    return time.perf_counter() - started, results


def lone_latency(run: Predict, inputs: Sequence[Any]) -> float:
    return median(timed(run, [item])[0] for item in inputs[:_LONE_INPUTS])


def best_layouts(
    engines: Engines, name: str, inputs: Sequence[Any], least_batch: int
) -> tuple[str, Predict, Predict]:
    """The layout with the most throughput, its route, and the route with the lowest latency."""
    cores, trials, lone = usable_cores(), [], []
    for streams in (each for each in range(cores, 0, -1) if cores % each == 0):
        forward = engines.by_name[name](streams, cores // streams)
        lone.append(engines.predictor(forward, 1, 1))
        lone[-1](inputs[:8])
        seconds: list[float] = []
        for size in (each for each in _BATCH_SIZES if each >= least_batch):
            if len(seconds) > 1 and min(seconds[-2:]) > min(seconds):
                break  # past the best
            run = engines.predictor(forward, size, streams)
            seconds.append(min(timed(run, inputs)[0] for _ in range(2)))
            layout = f"{streams} x {cores // streams}, batches of {size}"
            trials.append((seconds[-1], layout, run))
            log(f"{name}, {layout}: {len(inputs) / seconds[-1]:.1f}/s")
    _, layout, run = min(trials, key=lambda trial: trial[0])
    return layout, run, min(lone, key=lambda each: lone_latency(each, inputs))


def in_turns(
    routes: Mapping[str, Predict], rounds: int, measure: Callable[[Predict], Any]
) -> dict[str, list[Any]]:
    measured: dict[str, list[Any]] = {name: [] for name in routes}
    for _ in range(rounds):
        for name, run in routes.items():
            time.sleep(_SETTLE_S)
            measured[name].append(measure(run))
    return measured


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--examples", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="run only peers whose name holds this text")
    parser.add_argument("--skip", nargs="*", default=[], help="names of routes to leave out")
    parser.add_argument("--least-batch", type=int, default=1, help="the smallest size to try")
    parser.add_argument("--json", type=Path, help="also write the medians here, for the chart")
    parser.add_argument("--shrunk", metavar="NAME", help="also time this shrunk form of the model")
    parser.add_argument(
        "--converted", type=Path, help="keep this model's conversions for next time"
    )
    arguments = parser.parse_args()

    names = {_OURS: arguments.name} | ({_SHRUNK: arguments.shrunk} if arguments.shrunk else {})
    ours = {title: load(name, arguments.repository) for title, name in names.items()}
    with patch.dict(os.environ, MASKWELL_RUNNER="onnxruntime"):
        ours |= {f"{x} on ONNX Runtime": load(names[x], arguments.repository) for x in names}
    if _SHRUNK in ours and (stage := ours[_SHRUNK].pipeline.first_stage):
        ours[_WORST] = load(arguments.shrunk, arguments.repository)
        ours[_WORST].pipeline.first_stage = stage._replace(threshold=math.inf)
    if _SHRUNK in ours and ours[_SHRUNK].pipeline.runner.exits:
        ours[_WORST] = load(arguments.shrunk, arguments.repository)
        ours[_WORST].pipeline.runner.exits = None
    predictor = ours[_OURS]
    task = predictor.pipeline.task
    everything = sample_examples(predictor, arguments.data, None)
    examples = everything[: arguments.examples]
    inputs = [example.input for example in examples]
    calibration = [example.input for example in everything[-_CALIBRATION_INPUTS:]]
    routes: dict[str, Predict] = {
        name: partial(each.predict, **task.scoring_parameters)
        for name, each in ours.items()
        if name not in arguments.skip
    }
    lone_routes, layouts = dict(routes), {_OURS: predictor.pipeline.runner.name}
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.converted or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        engines = Engines(predictor.manifest.origin.source, task, calibration, folder)
        for name in (x for x in engines.by_name if arguments.only in x and x not in arguments.skip):
            layouts[name], routes[name], lone_routes[name] = best_layouts(
                engines, name, inputs, arguments.least_batch
            )

        def score_of(run: Predict) -> float:
            return task.score(examples, run(inputs))[task.main_score]

        scores = in_turns(routes, 1, score_of)  # this is also the warm-up
        # A garbage collection that walks the peers' libraries, or the results of earlier rounds,
        # takes longer than a round of the fastest route.
        gc.freeze()
        runs = in_turns(routes, arguments.rounds, lambda run: timed(run, inputs)[0])
        lone = in_turns(lone_routes, _LONE_ROUNDS, partial(lone_latency, inputs=inputs))

    rates = {name: sorted(len(inputs) / seconds for seconds in runs[name]) for name in runs}
    medians = dict(sorted(((x, median(rates[x])) for x in rates), key=lambda each: -each[1]))
    print(
        f"{arguments.name}, {len(inputs)} inputs, {arguments.rounds} rounds, {describe_machine()}"
    )
    print_table(
        ["Route", "Streams x threads", "Inputs/s (range)", "Ours over it", "Lone ms", "Score"],
        (
            [
                name,
                layouts.get(name, ""),
                f"{rate:.1f} ({rates[name][0]:.1f} to {rates[name][-1]:.1f})",
                f"{medians[_OURS] / rate:.2f}x",
                f"{1000 * median(lone[name]):.1f}, {median(lone[name]) / median(lone[_OURS]):.2f}x",
                f"{scores[name][0]:.2f}",
            ]
            for name, rate in medians.items()
        ),
    )
    if "avx512" in predictor.pipeline.runner.name:
        lengths = list(map(len, predictor.pipeline.prepare(inputs, {}).windows))
        graph = Repository(arguments.repository).find(arguments.name) / GRAPH_FILE
        done, peak = operations(graph, lengths) * medians[_OURS] / len(inputs), measure_peak()
        print(f"{done / 1e9:,.0f} G int8 operations/s, {done / peak:.0%} of {peak / 1e9:,.0f} G")
    if arguments.json:
        arguments.json.write_text(json.dumps(medians))


if __name__ == "__main__":
    main()
