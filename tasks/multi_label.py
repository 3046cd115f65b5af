"""A text or a pair to any number of labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .analysis import Analysis
from .base import Example, Scores
from .classification import Classification, EncodedText, LabelScores
from .errors import DataError, quote
from .metrics.labels import multi_label_scores
from .readers.cells import as_float, as_index, fold_name
from .readers.columns import ROW_NUMBER, Columns, Header
from .readers.label_lists import split_labels
from .readers.labels import Convert, distinct_labels, label_converter
from .readers.options import Notify, ReadOptions, Row
from .readers.printed import unpack
from .readers.reader import Reader
from .text.tokens import Floats


class MultiLabelReader(Reader):
    controls = "choices taxonomy"
    may_be_empty = joins_labels = joins_targets = True

    def find_targets(self, header: Header, given: str | None) -> tuple[str, ...]:
        has_own = set(self.labels) <= set(header.names)
        return super().find_targets(header, given) or (self.labels if has_own else ())

    def find_columns(self, header: Header, options: ReadOptions) -> Columns:
        columns = super().find_columns(header, options)
        others = header.others(*columns.inputs)
        flags = tuple(name for name in others if not ROW_NUMBER.fullmatch(fold_name(name)))
        return columns if columns.targets or len(flags) < 2 else columns._replace(targets=flags)

    def tidy(self, value: Any, is_from_tool: bool) -> Any:
        """A tool would have listed several, so its text is one label."""
        return (
            [value] if is_from_tool and isinstance(unpack(value), str) and value.strip() else value
        )

    def clean(self, rows: list[Row], notify: Notify) -> list[Row]:
        lists = split_labels([row.label for row in rows], self.labels, notify)
        return [row._replace(label=each) for row, each in zip(rows, lists, strict=True)]

    def find_labels(self, values: Sequence[Any], path: Path) -> tuple[str, ...]:
        if all(isinstance(value, dict) for value in values):  # a column each
            return tuple(dict.fromkeys(name for value in values for name in value))
        if (width := len(values[0])) > 1 and _are_flags(values, width):
            return tuple(f"LABEL_{index}" for index in range(width))
        return distinct_labels([item for row in values for item in row], path)

    def converter(self, values: Sequence[Any], notify: Notify) -> Convert:
        labels = self.labels
        if all(isinstance(value, dict) for value in values):
            by_name = label_converter(labels, labels, notify)  # a column's name is never a position
            return lambda value: set(map(by_name, _raised_flags(value)))
        if any(isinstance(value, dict) for value in values):
            raise DataError("some labels are objects and some are not; write them all as lists")
        if _are_flags(values, len(labels)):
            return lambda value: {x for x, on in zip(labels, value, strict=True) if as_index(on)}
        convert = label_converter(labels, [item for row in values for item in row], notify)
        return lambda value: set(map(convert, value))

    def counted(self, target: set[str]) -> list[str]:
        return sorted(target)


class MultiLabel(Classification):
    name, loss, reader_type = "multi-label", "binary-cross-entropy", MultiLabelReader
    main_score, function = "f1", "sigmoid"

    def pool(self, logits: Floats, encoded: EncodedText) -> Any:
        return logits.max(axis=0)  # a label holds if any part shows it

    def target(self, answer: set[str]) -> Floats:
        return np.array([label in answer for label in self.settings.labels], np.float32)

    def choice(self, result: LabelScores) -> set[str]:
        return {entry["label"] for entry in result if entry["score"] > 0.5}

    def measure(self, targets: Sequence[Any], chosen: Sequence[Any]) -> Scores:
        return multi_label_scores(targets, chosen, self.settings.labels)

    def compare(self, example: Example, result: LabelScores, analysis: Analysis) -> None:
        right, chosen = example.target, self.choice(result)
        analysis.confusion.update(
            (x if x in right else None, x if x in chosen else None) for x in right | chosen
        )
        if wrong := right ^ chosen:
            severity = sum(abs(x["score"] - 0.5) for x in result if x["label"] in wrong)
            analysis.add(example, severity, ", ".join(sorted(right)), ", ".join(sorted(chosen)))


def _are_flags(rows: Sequence[Any], width: int) -> bool:
    """Whether each row has a 0 or 1 for every label."""
    return all(len(row) == width and all(as_index(x) in (0, 1) for x in row) for row in rows)


def _raised_flags(flags: dict[str, Any]) -> list[str]:
    """The names of the 0/1 columns that hold 1. An empty cell is 0."""
    for name, value in flags.items():
        if _flag(value) not in (0, 1):
            raise DataError(
                f"the column {quote(name)} holds {quote(value)}, not 0 or 1; list the labels' "
                "columns with --label-column, as in 'first,second'"
            )
    return [name for name, value in flags.items() if _flag(value)]


def _flag(value: Any) -> float | None:
    index = as_index(value or 0)
    return as_float(value) if index is None else index
