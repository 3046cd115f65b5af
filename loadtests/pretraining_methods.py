"""Pretrains each method from several seeds, and fine-tunes every model on each downstream task.

Finished runs in the output folder are kept, and stopped ones resume.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from scipy.stats import ttest_ind

from maskwell.runtime.cpu import usable_cores
from maskwell.training.pretraining.recipe import SHAPES, PretrainingRecipe

from .common import print_table
from .runs import run

# With samples of 128, so short a run learns little more than how common each token is.
_BATCHES = {"max_length": 32, "batch_size": 128, "level_batches": True}
_BATCH_TOKENS = _BATCHES["max_length"] * _BATCHES["batch_size"]
_WORDPIECE = {"lowercase": False}  # as byte-level BPE keeps case, which NER needs
_BASELINE = "BERT, with DrBERT's compute"
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    _BASELINE: ("bert", _WORDPIECE),
    "BERT": ("bert", _WORDPIECE),
    "DrBERT": ("drbert", _WORDPIECE),
    "DrBERT, no gradual unmasking": ("drbert", _WORDPIECE | {"block_masked": False}),
    "DrBERT, no random mix": ("drbert", _WORDPIECE | {"decoder_share": 1}),
    "DrBERT, no decoder": ("drbert", _WORDPIECE | {"decoder_layers": 0}),
    "Not pretrained, WordPiece": ("bert", _WORDPIECE | {"steps": 0}),
    "RoBERTa": ("roberta", {}),
    "Not pretrained, byte-level": ("roberta", {"steps": 0}),
}
_PERPLEXITIES = ("perplexity", "perplexity_as_trained")


def drbert_cost(size: str) -> float:
    """Its multiplications for each token, over those of a BERT of the same size."""
    recipe = PretrainingRecipe.for_method("drbert", None, is_new=True, size=size)
    layers, width = SHAPES[size]
    layer, head = 12 * width**2, recipe.mask_rate * width * (width + recipe.vocabulary_size)
    return 1 + recipe.decoder_layers * layer / (layers * layer + head)


def scores_of(name: str, seed: int, arguments: argparse.Namespace) -> dict[str, float]:
    """The perplexities, and the best dev score of each task, by its training file."""
    method, changes = _RUNS[name]
    steps = arguments.tokens // _BATCH_TOKENS
    if name == _BASELINE:
        steps = round(steps * drbert_cost(arguments.size))
    recipe = _BATCHES | {"steps": steps, "size": arguments.size, "seed": seed} | changes
    words = name.lower().replace(",", "").replace("'", "").split()
    model = arguments.output / "-".join([*words, str(seed)])
    options = [f"--method={method}", f"--cache={arguments.output}/cache"]
    found = run(["pretrain", *options, "--corpus", *arguments.corpus], model, recipe)
    scores = {key: value for key, value in found["dev_scores"][-1].items() if key in _PERPLEXITIES}

    tasks = zip(arguments.task, arguments.train, arguments.dev, arguments.epochs, strict=True)
    for number, (task, train, dev, epochs) in enumerate(tasks):
        given = {"task": task, "train": train, "dev": dev, "model": model, "seed": seed}
        given |= {"head": "standard"} if task == "classification" else {}
        command = ["finetune", *(f"--{key}={value}" for key, value in given.items())]
        best = run(command, Path(f"{model}-task-{number}"), {"epochs": epochs})["scores"]
        scores[str(train)] = best.get("accuracy", best.get("f1", best.get("pearson")))
    return scores


def beside(own: list[float], baseline: list[float]) -> str:
    """The mean, and Welch's 95% interval for its gain over the baseline."""
    if own == baseline or len(own) < 2:
        return f"{mean(own):.1f}"
    low, high = ttest_ind(own, baseline, equal_var=False).confidence_interval()
    return f"{mean(own):.1f}; {low:+.1f} to {high:+.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, nargs="+", required=True)
    parser.add_argument("--train", type=Path, nargs="+", required=True, help="for each task")
    parser.add_argument("--dev", type=Path, nargs="+", required=True)
    parser.add_argument("--task", nargs="+", default=["ner"])
    parser.add_argument("--epochs", type=int, nargs="+", help="for each task; by default, its own")
    parser.add_argument("--only", nargs="+", choices=_RUNS, default=list(_RUNS), help="other runs")
    parser.add_argument("--output", type=Path, default=Path("runs/methods"))
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--tokens", type=int, default=8_000_000, help="for each method")
    parser.add_argument("--seeds", type=int, default=3, help="of pretraining and fine-tuning")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    arguments = parser.parse_args()
    arguments.epochs = arguments.epochs or [None] * len(arguments.task)
    if len({*map(len, (arguments.task, arguments.train, arguments.dev, arguments.epochs))}) > 1:
        parser.error("give a --train and a --dev for each --task, and --epochs for all or none")
    arguments.output.mkdir(parents=True, exist_ok=True)

    names = list(dict.fromkeys([_BASELINE, *arguments.only]))
    found: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = list(product(range(arguments.seeds), names))
        jobs = [pool.submit(scores_of, name, seed, arguments) for seed, name in runs]
        for (_, name), job in zip(runs, jobs, strict=True):
            for key, score in job.result().items():
                found[name].setdefault(key, []).append(score)
    tasks = list(map(str, arguments.train))
    print_table(
        ["Run", "Perplexity", "Through the decoder", *tasks],
        (
            [
                name,
                *(f"{mean(own[key]):,.0f}" if key in own else "" for key in _PERPLEXITIES),
                *(beside(own[task], found[_BASELINE][task]) for task in tasks),
            ]
            for name, own in found.items()
        ),
    )


if __name__ == "__main__":
    main()
