"""The labels that a training file uses, before any model has named them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import DataError, quote_all
from ..settings import TaskName
from ..text.tags import OUTSIDE, split_tag
from .cells import as_index, fold_label


def find_labels(task: TaskName, values: Sequence[Any], path: Path) -> tuple[str, ...]:
    """In a fixed order. Spellings that differ only in case or spaces are one label."""
    if task in ("qa", "regression", "multiple-choice"):
        return ()
    if task == "ner":
        kinds = {split_tag(tag)[1] for value in values for tag in value.tags}
        if not (kinds := kinds - {OUTSIDE}):
            raise DataError(f"{path} has no entities; tag them with names like 'B-PER' and 'I-PER'")
        return (OUTSIDE, *(f"{prefix}-{kind}" for kind in sorted(kinds) for prefix in "BI"))

    if task == "multi-label" and all(isinstance(value, dict) for value in values):
        return tuple(dict.fromkeys(name for value in values for name in value))  # a column each
    if task == "multi-label":
        widths = set(map(len, values))
        values = [item for items in values for item in items]
        if len(widths) == 1 and max(widths) > 1 and set(map(as_index, values)) <= {0, 1}:
            return tuple(f"LABEL_{index}" for index in range(max(widths)))  # a 0 or 1 per label
    elif any(isinstance(value, list | dict) for value in values):
        raise DataError(f"{path} has a list where a label should be; use --task multi-label")

    spellings: dict[str, str] = {}
    for value in values:
        if value is not None and (name := str(value).strip()):
            spellings.setdefault(fold_label(value), name)
    labels = sorted(spellings.values(), key=lambda name: (name.isdigit() and len(name), name))
    if len(labels) < 2:
        raise DataError(
            f"{path} has fewer than two labels ({quote_all(labels) or 'none'}); "
            "check --label-column"
        )
    if task == "classification" and len(labels) > max(len(values) / 2, 20):
        raise DataError(
            f"{path} has {len(labels):,} labels in {len(values):,} rows, so most have no second "
            "example; check --label-column, or use --task regression for scores"
        )
    return tuple(labels)
