"""Two variants of fine-tuning against the plain run, seed by seed, on dev and in fp32.

Finished runs in the output folder are kept, and stopped ones resume.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

from scipy.stats import ttest_rel

from maskwell.runtime.cpu import usable_cores

from .common import log, print_table
from .runs import maskwell

_SETS = ("rte", "mrpc")
_PARTS = ("train", "dev")

Pairs = dict[str, tuple[float, float]]  # by the table's row: the plain score and the variant's


def _score(folder: Path, name: str) -> float:
    return json.loads((folder / "training.json").read_text())["scores"][name]


class Variants:
    def __init__(self, data: Path, model: str, output: Path) -> None:
        self._data, self._model, self._output = data, model, output

    def sets(self, seed: int) -> Pairs:
        named = [f"--{x}={name}={self._data}/{name}/{x}.tsv" for name in _SETS for x in _PARTS]
        together = self._train("together", seed, "--task=classification", *named)
        pairs = {}
        for name in _SETS:
            files = [f"--{x}={self._data}/{name}/{x}.tsv" for x in _PARTS]
            alone = self._train(name, seed, "--task=classification", "--head=standard", *files)
            scores = _score(alone, "accuracy"), _score(together / name, "accuracy")
            pairs[f"One encoder for both: {name.upper()} accuracy"] = scores
        return pairs

    def context(self, seed: int) -> Pairs:
        conll = self._data / "conll2003"
        options = ["--task=ner", f"--train={conll}/eng.train", f"--dev={conll}/eng.testa"]
        plain = self._train("sentences", seed, *options)
        context = self._train("context", seed, *options, "--document-context")
        return {"`--document-context`: CoNLL F1": (_score(plain, "f1"), _score(context, "f1"))}

    def _train(self, name: str, seed: int, *options: str) -> Path:
        output = self._output / f"{name}-{seed}"
        finished = output.with_suffix(".done")
        if not finished.exists():
            shared = [f"--model={self._model}", f"--seed={seed}", f"--output={output}"]
            maskwell("finetune", *options, *shared)
            finished.touch()
            log(f"Finished {output}")
        return output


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
