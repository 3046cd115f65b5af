"""How far a shrunk model agrees with the original, NAME, on texts unlike those it was shrunk on."""

from maskwell.data.readers.options import ReadOptions
from maskwell.runtime import load
from maskwell.tasks.readers.files import sample_inputs

from .common import argument_parser, log, print_table


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--shrunk", required=True, metavar="NAME")
    given = parser.parse_args()
    models = [load(name, given.repository) for name in (given.name, given.shrunk)]
    original, shrunk = (each.pipeline for each in models)
    examples = sample_inputs(given.data, original.task.settings, ReadOptions(), log)
    inputs = [example.input for example in examples]
    wanted = list(original.results_to_score(inputs))

    def agreement() -> str:
        return f"{original.task.gate.similarity(wanted, list(shrunk.results_to_score(inputs))):.1f}"

    as_served = agreement()
    shrunk.first_stage = shrunk.runner.exits = None
    row = [f"{len(inputs):,}", as_served, agreement()]
    print_table(["Inputs", "Agreement", "The same, if nothing stops early"], [row])


if __name__ == "__main__":
    main()
