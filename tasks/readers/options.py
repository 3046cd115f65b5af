"""What a user can say about a file, and what a reader says back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..errors import DataError

Format = Literal["csv", "tsv", "jsonl", "json", "conll", "text"]
Notify = Callable[[str], None]


@dataclass(frozen=True)
class ReadOptions:
    """Whatever is None is detected. A column is a name, or a number from 1 without a header."""

    format: Format | None = None
    encoding: str | None = None
    header: bool = True
    text_column: str | None = None  # for QA, the question
    pair_column: str | None = None  # for QA, the context
    label_column: str | None = None


class Record(NamedTuple):
    """One record of a file, before its fields have a meaning."""

    number: int  # from 1
    place: str  # where to find it, such as "line 7"
    fields: dict[str, Any] | DataError
