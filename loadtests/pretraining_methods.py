"""Pretrains each method on one token budget, and fine-tunes each beside an untrained baseline.

Finished runs in the output folder are kept, and stopped ones resume.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

from maskwell.runtime.cpu import usable_cores

from .common import print_table
from .runs import run

# With samples of 128, so short a run learns little more than how common each token is.
_BATCHES = {"max_length": 32, "batch_size": 128, "level_batches": True}
_BATCH_TOKENS = _BATCHES["max_length"] * _BATCHES["batch_size"]
_WORDPIECE = {"lowercase": False}  # as byte-level BPE keeps case, which NER needs
_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "DrBERT": ("drbert", _WORDPIECE),
    "DrBERT, no gradual unmasking": ("drbert", _WORDPIECE | {"block_masked": False}),
    "DrBERT, no random mix": ("drbert", _WORDPIECE | {"decoder_share": 1}),
    "DrBERT, no decoder": ("drbert", _WORDPIECE | {"decoder_layers": 0}),
    "BERT": ("bert", _WORDPIECE),
    "Not pretrained, WordPiece": ("bert", _WORDPIECE | {"steps": 0}),
    "RoBERTa": ("roberta", {}),
    "Not pretrained, byte-level": ("roberta", {"steps": 0}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, nargs="+", required=True)
    parser.add_argument("--train", type=Path, required=True, help="the downstream file")
    parser.add_argument("--dev", type=Path, required=True)
    parser.add_argument("--task", default="ner")
    parser.add_argument("--output", type=Path, default=Path("runs/methods"))
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--tokens", type=int, default=8_000_000, help="for each method")
    parser.add_argument("--seeds", type=int, default=2, help="of fine-tuning")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    def folder_of(name: str) -> Path:
        return arguments.output / name.lower().replace(",", "").replace(" ", "-")

    def pretrain(name: str) -> dict[str, float]:
        method, changes = _RUNS[name]
        shared = _BATCHES | {"steps": arguments.tokens // _BATCH_TOKENS}
        recipe = shared | {"size": arguments.size} | changes
        options = [f"--method={method}", f"--cache={arguments.output}/cache"]
        return run(["pretrain", *options, "--corpus", *arguments.corpus], folder_of(name), recipe)[
            "dev_scores"
        ][-1]

    def finetune(name: str, seed: int) -> float:
        options = {key: getattr(arguments, key) for key in ("task", "train", "dev")}
        options |= {"model": folder_of(name), "seed": seed}
        command = ["finetune", *(f"--{key}={value}" for key, value in options.items())]
        record = run(command, folder_of(f"{name} seed {seed}"), {})
        scores = record["dev_scores"][record["best_epoch"] - 1]
        return scores.get("accuracy", scores.get("f1", scores.get("pearson")))

    with ThreadPoolExecutor(arguments.jobs) as pool:
        held_out = dict(zip(_RUNS, pool.map(pretrain, _RUNS), strict=True))
        seeds = range(arguments.seeds)
        jobs = {name: [pool.submit(finetune, name, seed) for seed in seeds] for name in _RUNS}
        downstream = {name: [job.result() for job in own] for name, own in jobs.items()}
    print_table(
        ["Run", "Perplexity", "Through the decoder", "Downstream", "Each seed"],
        (
            [
                name,
                f"{scores['perplexity']:,.0f}",
                f"{scores['perplexity_as_trained']:,.0f}"
                if "perplexity_as_trained" in scores
                else "",
                f"{mean(downstream[name]):.1f}",
                ", ".join(f"{score:.1f}" for score in downstream[name]),
            ]
            for name, scores in held_out.items()
        ),
    )


if __name__ == "__main__":
    main()
