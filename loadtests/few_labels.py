"""Learning from a few labels: scores, time, calibration, and what `review` finds.

python -m loadtests.few_labels DATA scores calibration swaps rounds whole
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

from maskwell import api
from maskwell.tasks.classification import Classification

from .label_draws import Row, banking77, draw, sst2

MODEL = Classification.default_model
Figures = Iterator[dict[str, Any]]


def columns(rows: list[Row]) -> tuple[list[str], list[str]]:
    return [row["text"] for row in rows], [row["label"] for row in rows]


def ours(train: list[Row], test: list[Row], **options: Any) -> dict[str, Any]:
    """As served. The time runs from the rows to a version that has passed the gate."""
    with tempfile.TemporaryDirectory() as folder:
        given = {"output": f"{folder}/run", "deploy": "few", "repository": f"{folder}/models"}
        started = time.perf_counter()
        run = api.finetune(task="classification", train=train, **given, **options)
        seconds = time.perf_counter() - started
        scores = api.evaluate("few", test, repository=f"{folder}/models").scores
    assert run.deployed
    return scores | {"seconds": seconds, "int8": run.deployed.precision == "int8"}


def frozen(train: list[Row], test: list[Row]) -> float:
    encoder = SentenceTransformer(MODEL, device="cpu")
    (texts, labels), (test_texts, answers) = columns(train), columns(test)
    head = LogisticRegression(C=30, max_iter=1000).fit(encoder.encode(texts), labels)
    return 100 * head.score(encoder.encode(test_texts), answers)


def draws(data: Path, count: int) -> Iterator[tuple[str, list[Row], list[Row]]]:
    (reviews, dev), (pool, tenths) = sst2(data), banking77(data)
    yield from (("SST-2", draw(reviews, 16, seed), dev) for seed in range(count))
    yield from (("banking77", draw(pool, 10, seed), tenths[seed]) for seed in range(count))


def scores(data: Path, count: int) -> Figures:
    for name, train, test in draws(data, count):
        yield {"of": name, "frozen": frozen(train, test)} | ours(train, test)


def setfit(data: Path, count: int) -> Figures:
    """Its default of every pair would take hours on banking77, which gets its paper's 20 rounds.

    It is not in the `bench` extra: pip install setfit.
    """
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    for name, train, test in draws(data, count):
        with tempfile.TemporaryDirectory() as folder:
            rounds, started = 20 if name == "banking77" else None, time.perf_counter()
            options = TrainingArguments(
                folder, num_iterations=rounds, save_strategy="no", show_progress_bar=False
            )
            model = SetFitModel.from_pretrained(MODEL)
            Trainer(model, options, train_dataset=Dataset.from_list(train)).train()
            seconds, (texts, answers) = time.perf_counter() - started, columns(test)
        accuracy = 100 * np.mean(np.array(model.predict(texts)) == answers)
        yield {"of": name, "accuracy": accuracy, "seconds": seconds}


def calibration(data: Path, count: int) -> Figures:
    pool, tenths = banking77(data)
    for seed in range(count):
        test = [row for tenth in tenths for row in tenth]
        yield {"of": "20 a class"} | ours(draw(pool, 20, seed), test, sure_accuracy=95)


def swaps(data: Path, count: int) -> Figures:
    for seed in range(count):
        rows, chance = draw(banking77(data)[0], 20, seed), random.Random(seed)
        labels = {row["label"] for row in rows}
        swapped = chance.sample(range(len(rows)), round(0.04 * len(rows)))
        for at in swapped:
            rows[at] = rows[at] | {"label": chance.choice(sorted(labels - {rows[at]["label"]}))}
        started = time.perf_counter()
        first = api.review(data=rows).rows[: round(0.05 * len(rows))]
        found = 100 * sum(each["row"] - 1 in swapped for each in first) / len(swapped)
        yield {"of": "4% swapped", "found": found, "seconds": time.perf_counter() - started}


def rounds(data: Path, count: int) -> Figures:
    """From 5 a class, two rounds of 150 more. Both arms share a small dev, to spare the folds."""
    pool, tenths = banking77(data)
    for seed in range(count):
        drawn = draw(pool, 5, seed)
        dev = draw([row for row in pool if row not in drawn], 2, seed)
        rest, chosen = [row for row in pool if row not in drawn + dev], list(drawn)
        for _ in range(2):
            asked = api.review(data=chosen, unlabelled=columns(rest)[0], count=150).rows
            chosen += [rest[each["row"] - 1] for each in asked]
        arms = {"chosen": chosen, "random": drawn + random.Random(seed).sample(rest, 300)}
        for name, train in arms.items():
            yield {"of": name} | ours(train, tenths[seed], dev=dev)


def whole(data: Path, _: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        given = {"output": f"{folder}/run", "deploy": "all", "repository": f"{folder}/models"}
        run = api.finetune(task="classification", train=data / "banking77/train.csv", **given)
    assert run.deployed
    found = {"frozen": run.baseline["accuracy"], "int8": run.deployed.precision == "int8"}
    yield {"of": "the held-out tenth"} | found | run.deployed.scores


def main() -> None:
    parts = {x.__name__: x for x in (scores, setfit, calibration, swaps, rounds, whole)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--draws", type=int, choices=(1, 2, 3), default=3)
    options = parser.parse_args()
    for part in options.parts:
        by_subject: dict[str, list[dict[str, Any]]] = {}
        for figures in parts[part](options.data, options.draws):
            print(part, json.dumps(figures), flush=True)
            by_subject.setdefault(figures.pop("of"), []).append(figures)
        for subject, runs in by_subject.items():
            means = (f"{key} {fmean(run.get(key, 0) for run in runs):.2f}" for key in runs[0])
            print(f"Means of {part}, {subject}: {', '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
