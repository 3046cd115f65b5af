"""Which of a file's labels count: not the missing ones, and one for each text that several gave."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any

from ..errors import DataError
from .answers import read_number
from .cells import as_index, fold_label, fold_name, is_blank
from .options import Notify, Row


class LeftOut:
    """A count of the rows that have no label, by reason."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: dict[str, str] = {}

    def add(self, reason: str, place: str) -> None:
        self._counts[reason] += 1
        self._places.setdefault(reason, place)

    def report(self, any_kept: bool, notify: Notify) -> None:
        reasons = ", ".join(
            f"{count:,} {reason} (first: {self._places[reason]})"
            for reason, count in self._counts.items()
        )
        if reasons and not any_kept:
            raise DataError(f"no row has a label: {reasons}; label some, or check --label-column")
        if reasons:
            notify(f"rows with no label are left out: {reasons}")


def drop_minus_one(rows: list[Row], known: Sequence[str], notify: Notify) -> list[Row]:
    """The datasets library writes -1 for no label. Beside only 0 and 1, it may be a class."""
    used = {fold_label(row.label) for row in rows}
    others = {as_index(label) for label in used - {"-1"}}
    if "-1" not in used or "-1" in map(fold_label, known) or None in others:
        return rows
    if not {0, 2} <= others:
        notify("-1 is read as a label; if it marks rows that have none, remove them")
        return rows
    left_out = LeftOut()
    for row in rows:
        if fold_label(row.label) == "-1":
            left_out.add("marked -1", row.place)
    left_out.report(True, notify)
    return [row for row in rows if fold_label(row.label) != "-1"]


def check_texts(rows: Sequence[Row], task: str, notify: Notify) -> None:
    """A label with no text is rarely meant, and a spreadsheet's totals never are."""
    if task == "regression" and len(rows) > 2 and _is_total(rows):
        raise DataError(f"{rows[-1].place} is the total of the rows above it; remove it")
    if empty := [row for row in rows if is_blank(row.input)]:
        notify(f"{len(empty):,} of the texts are empty (first: {empty[0].place})")


def _is_total(rows: Sequence[Row]) -> bool:
    given = rows[-1].input
    texts = given.values() if isinstance(given, dict) else [given]
    if not all(fold_name(str(text)) in ("", "total", "grandtotal", "sum") for text in texts):
        return False
    try:
        *numbers, last = (read_number(row.label) for row in rows)
    except DataError:  # it is reported later, with its row
        return False
    return last != 0 and math.isclose(sum(numbers), last, rel_tol=1e-3)


def settle(rows: list[Row], task: str, notify: Notify) -> list[Row]:
    """One row for each item, so that no text is counted twice, or with two labels."""
    if all(row.item is None for row in rows):
        return rows
    groups: dict[Hashable, list[Row]] = {}
    for index, row in enumerate(rows):
        key = index if row.item is None else repr([row.item, row.input])
        groups.setdefault(key, []).append(row)
    settled = [each[0] if len(each) == 1 else _agree(each, task) for each in groups.values()]
    if several := sum(len(each) > 1 for each in groups.values()):
        how = {"regression": "their mean", "qa": "them all", "generation": "them all"}
        taken = how.get(task, "the one that most gave")
        notify(f"{several:,} of the texts have several annotations, and each takes {taken}")
    left_out = LeftOut()
    for each, agreed in zip(groups.values(), settled, strict=True):
        if agreed is None:
            left_out.add("on which the annotators are tied", each[0].place)
    left_out.report(any(settled), notify)
    return [row for row in settled if row]


def _agree(rows: list[Row], task: str) -> Row | None:
    labels = [row.label for row in rows]
    if task == "regression":
        return rows[0]._replace(label=fmean(map(read_number, labels)))
    if task in ("qa", "generation"):
        every = [x for label in labels for x in (label if isinstance(label, list) else [label])]
        return rows[0]._replace(label=[x for x in every if x is not None])
    votes = [_vote(label) for label in labels]
    (winner, most), *rest = Counter(votes).most_common(2)
    return None if rest and rest[0][1] == most else rows[votes.index(winner)]


def _vote(label: Any) -> Hashable:
    return frozenset(map(fold_label, label)) if isinstance(label, list) else fold_label(label)
