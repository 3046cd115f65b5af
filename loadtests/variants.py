"""Two variants of fine-tuning against the plain run, seed by seed, on dev and in fp32.

Finished runs in the output folder are kept, and stopped ones resume.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from scipy.stats import ttest_rel

from maskwell.runtime.cpu import usable_cores

from .common import print_table
from .runs import run

_SETS = ("rte", "mrpc")
_PARTS = ("train", "dev")

Pairs = dict[str, tuple[float, float]]  # by the table's row: the plain score and the variant's


class Variants:
    def __init__(self, data: Path, model: str, output: Path) -> None:
        self._data, self._model, self._output = data, model, output

    def sets(self, seed: int) -> Pairs:
        named = [f"--{x}={name}={self._data}/{name}/{x}.tsv" for name in _SETS for x in _PARTS]
        pairs = {}
        for name in _SETS:
            files = [f"--{x}={self._data}/{name}/{x}.tsv" for x in _PARTS]
            alone = self._scores(name, seed, "--task=classification", "--head=standard", *files)
            together = self._scores("together", seed, "--task=classification", *named, of_set=name)
            row = f"One encoder for both: {name.upper()} accuracy"
            pairs[row] = alone["accuracy"], together["accuracy"]
        return pairs

    def context(self, seed: int) -> Pairs:
        conll = self._data / "conll2003"
        options = ["--task=ner", f"--train={conll}/eng.train", f"--dev={conll}/eng.testa"]
        plain = self._scores("sentences", seed, *options)
        context = self._scores("context", seed, *options, "--document-context")
        return {"`--document-context`: CoNLL F1": (plain["f1"], context["f1"])}

    def _scores(self, name: str, seed: int, *options: str, of_set: str = "") -> dict[str, float]:
        command: list[object] = ["finetune", f"--model={self._model}", *options]
        return run(command, self._output / f"{name}-{seed}", {"seed": seed}, of_set)["scores"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("data", type=Path, help="a folder with rte, mrpc and conll2003")
    parser.add_argument("variants", nargs="+", choices=["sets", "context"])
    parser.add_argument("--output", type=Path, default=Path("runs/variants"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("an interval needs --seeds 2 or more")
    output = arguments.output / Path(arguments.model).name
    output.mkdir(parents=True, exist_ok=True)

    variants = Variants(arguments.data, arguments.model, output)
    by_row: dict[str, list[tuple[float, float]]] = {}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        seeds = range(arguments.seeds)
        jobs = [pool.submit(getattr(variants, x), s) for x in arguments.variants for s in seeds]
        for job in jobs:
            for name, pair in job.result().items():
                by_row.setdefault(name, []).append(pair)
    rows = []
    for name, pairs in by_row.items():
        plain, variant = zip(*pairs, strict=True)
        low, high = ttest_rel(variant, plain).confidence_interval()
        rows.append(
            [name, f"{mean(plain):.1f}", f"{mean(variant):.1f}", f"{low:.1f} to {high:.1f}"]
        )
    print_table(["Variant", "Plain", "With it", "The gain's 95% interval"], rows)


if __name__ == "__main__":
    main()
