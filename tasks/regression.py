"""Predicts a number for a text or a pair."""

import math
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ..common.errors import DataError, Notify, quote
from ..data.readers.cells import as_float, fold_label
from ..data.readers.options import Convert, Row
from .analysis import Analysis
from .base import Example, Scores
from .classification import (
    Classification,
    ClassificationGate,
    ClassificationParameters,
    LabelScores,
)
from .gate_rules import Agreement, GateRules
from .readers.reader import Reader
from .text.tokens import Floats

_BEST_SHARE = 0.1  # of a reranker's pairs, those whose scores its exits must keep
_TOLERANCE = 0.05  # two outputs agree if they are within this share of the reference's range
# Digit groups that cannot be decimals: 1,234.5 or 1.234,5 or 1 234.
_GROUPED = re.compile(
    r"-?[1-9]\d{0,2}(?P<mark>[,. ])\d{3}(?:(?P=mark)\d{3})*"
    r"(?:(?!(?P=mark))[.,]\d+|(?<= \d{3})|(?<=(?P=mark)\d{3}(?P=mark)\d{3}))"
)
_ONE_POINT = re.compile(r"[-\u2212]?[1-9]\d{0,2}\.\d{3}")  # 1.234 is 1234 in much of Europe
# A decimal comma, or points between thousands: 4,5 or 2.500,50 or 1.234.567.
_EUROPEAN = re.compile(r"[-\u2212]?(?:[\d. ]*,\d+|\d{1,3}(?:\.\d{3}){2,})")


def _read_number(value: Any) -> float:
    text = fold_label(value).replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    if not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):  # 1,234 could be either
        text = text.replace(",", ".")
    if (number := as_float(text)) is not None and math.isfinite(number):
        return number
    raise DataError(f"{quote(value)} is not a plain number; write it like 3.25 or 1200")


def _mean(rows: list[Row]) -> Row:
    return rows[0]._replace(label=fmean(_read_number(row.label) for row in rows))


class RegressionReader(Reader):
    targets = "label score target similarity rating"
    controls = "rating number choices"
    consensus = ("their mean", _mean)

    def clean(self, rows: list[Row], notify: Notify) -> list[Row]:
        """Refuse 1.234 in a column whose other numbers suggest that its point marks thousands."""
        rows = super().clean(rows, notify)

        def first(pattern: re.Pattern[str]) -> Row | None:
            written = (row for row in rows if isinstance(row.label, str))
            return next((row for row in written if pattern.fullmatch(fold_label(row.label))), None)

        if (doubtful := first(_ONE_POINT)) and (other := first(_EUROPEAN)):
            raise DataError(
                f"the point in {quote(doubtful.label)} ({doubtful.place}) could mark decimals or "
                f"thousands, as {other.place} has {quote(other.label)}; write every number like "
                "3.25 or 1200"
            )
        return rows

    def fits(self, labels: Sequence[str]) -> bool:
        return len(self.labels) == 1

    def converter(self, values: Sequence[Any], notify: Notify) -> Convert:
        return _read_number


class RegressionGate(ClassificationGate):
    is_near_tie = GateRules.is_near_tie  # a single number cannot tie

    def agreement(self, reference: Sequence[Any], candidate: Sequence[Any]) -> Agreement:
        expected, actual = (
            np.array(list(map(self.task.choice, x))) for x in (reference, candidate)
        )
        same = np.abs(expected - actual) <= _TOLERANCE * np.ptp(expected)
        return Agreement(int(same.sum()), len(same))

    def kept_by_exits(self, full_path: Sequence[Any], exiting: Sequence[Any]) -> Agreement:
        # Only a reranker has exits, and it scores the passages that it rules out only roughly.
        order = np.argsort([-self.task.choice(result) for result in full_path])
        best = order[: math.ceil(_BEST_SHARE * len(order))]
        return self.agreement([full_path[at] for at in best], [exiting[at] for at in best])


class Regression(Classification):
    name, loss, reader_type = "regression", "squared-error", RegressionReader
    main_score, function = "pearson", "none"
    gate_type, calibration_type, has_classes = RegressionGate, None, False
    answer_kind = None

    def cells(self, result: LabelScores, parameters: ClassificationParameters) -> dict[str, Any]:
        if len(self.settings.labels) > 1:
            return self.score_cells(result)
        return {key: value for key, value in result[0].items() if key != "label"}

    def target(self, answer: float) -> Floats:
        return np.array([answer], np.float32)

    def choice(self, result: LabelScores) -> Any:
        return next(x["score"] for x in result if x["label"] == self.settings.labels[0])

    def measure(self, targets: Sequence[Any], chosen: Sequence[Any]) -> Scores:
        from scipy import stats  # slow to import

        # A correlation ignores the scale, so the error is given too, in the targets' own units.
        error = {"rmse": float(np.sqrt(np.mean(np.square(np.subtract(targets, chosen)))))}
        if np.ptp(targets) == 0 or np.ptp(chosen) == 0:  # undefined, and NaN is not JSON
            return {"pearson": 0.0, "spearman": 0.0} | error
        return {
            "pearson": 100 * float(stats.pearsonr(targets, chosen).statistic),
            "spearman": 100 * float(stats.spearmanr(targets, chosen).statistic),
        } | error

    def compare(self, example: Example, result: LabelScores, analysis: Analysis) -> None:
        if (right := example.target) != (chosen := self.choice(result)):
            analysis.add(example, abs(right - chosen), f"{right:g}", f"{chosen:.3g}")
