"""Predictor.predict against other runtimes, interleaved in one run, with scores beside speed."""

import tempfile
import time
from pathlib import Path
from statistics import median

from maskwell.runtime import load

from .common import argument_parser, describe_machine, log, print_table, sample_examples
from .peers import build_peers

_WARM_UP_INPUTS = 32
_SETTLE_S = 0.3  # the previous runtime's threads spin for a moment after its last batch


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--examples", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run only peers whose name holds this text")
    arguments = parser.parse_args()

    predictor = load(arguments.name, arguments.repository)
    task = predictor.pipeline.task
    examples = sample_examples(predictor, arguments.data, arguments.examples)
    inputs = [example.input for example in examples]
    ours = f"Maskwell {predictor.manifest.precision}"
    with tempfile.TemporaryDirectory() as folder:
        peers = build_peers(predictor.manifest.origin.source, task, Path(folder))
        routes = {ours: lambda items: predictor.predict(items, **task.scoring_parameters)}
        routes |= {name: run for name, run in peers.items() if arguments.only in name}
        for run in routes.values():
            run(inputs[:_WARM_UP_INPUTS])

        rates: dict[str, list[float]] = {name: [] for name in routes}
        scores = {}
        for round_number in range(1, arguments.rounds + 1):
            for name, run in routes.items():
                time.sleep(_SETTLE_S)
                started = time.perf_counter()
                results = run(inputs)
                rates[name].append(len(inputs) / (time.perf_counter() - started))
                scores[name] = task.score(examples, results)[task.main_score]
                log(f"round {round_number}: {name}: {rates[name][-1]:.1f}/s")

    print(
        f"{arguments.name}, {len(inputs)} inputs, {arguments.rounds} rounds, {describe_machine()}"
    )
    print_table(
        ["Route", "Inputs/s, median (range)", "Maskwell's speed over it", task.main_score],
        (
            [
                name,
                f"{median(rate):.1f} ({min(rate):.1f} to {max(rate):.1f})",
                f"{median(rates[ours]) / median(rate):.2f}x",
                f"{scores[name]:.2f}",
            ]
            for name, rate in sorted(rates.items(), key=lambda entry: -median(entry[1]))
        ),
    )


if __name__ == "__main__":
    main()
