"""Draws of a few labels a class, and the rows that are kept apart to score them."""

import csv
import random
from collections import defaultdict
from pathlib import Path

Row = dict[str, str]  # text and label


def read(path: Path, text: str, label: str) -> list[Row]:
    options = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(encoding="utf-8", newline="") as file:
        return [{"text": x[text], "label": x[label]} for x in csv.DictReader(file, **options)]


def by_label(rows: list[Row], seed: int) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        groups[row["label"]].append(row)
    return list(groups.values())


def banking77(data: Path) -> tuple[list[Row], list[list[Row]]]:
    """Seven tenths to draw from, and three tenths that no default was tuned on."""
    rows = read(data / "banking77/train.csv", "text", "category")
    ordered = [row for group in by_label(rows, 77) for row in group]
    tenths = [ordered[start::10] for start in range(10)]
    return [row for tenth in tenths[3:] for row in tenth], tenths[:3]


def sst2(data: Path) -> tuple[list[Row], list[Row]]:
    """The training file also holds each sentence's phrases; those that end in a stop are drawn."""
    train, dev = (read(data / f"sst2/{x}.tsv", "sentence", "label") for x in ("train", "dev"))
    for row in train + dev:
        row["label"] = ("negative", "positive")[int(row["label"])]
    return [row for row in train if row["text"].endswith(" . ") and len(row["text"]) > 40], dev


def draw(pool: list[Row], per_class: int, seed: int) -> list[Row]:
    rows = [row for group in by_label(pool, seed) for row in group[:per_class]]
    return random.Random(seed).sample(rows, len(rows))
