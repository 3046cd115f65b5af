"""The time and the peak memory of one window of each length, in a process of its own."""

import resource
import time

from maskwell.runtime import load

from .common import argument_parser, describe_machine, print_table


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192])
    arguments = parser.parse_args()
    predictor = load(arguments.name, arguments.repository)
    encoder, runner = predictor.pipeline.task.encoder, predictor.pipeline.runner
    with arguments.data.open(encoding="utf-8") as file:
        ids = encoder.encode(file.read(16 * max(arguments.tokens))).ids

    rows = []
    for count in sorted(arguments.tokens):
        window = encoder.single.fill(ids[: count - encoder.single.special_count])
        started = time.perf_counter()
        runner.run([window])
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows.append([f"{len(window):,}", f"{time.perf_counter() - started:.2f}", f"{peak_mb:,.0f}"])
    print(f"{arguments.name} on {runner.name}, {describe_machine()}")
    print_table(["Tokens", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
