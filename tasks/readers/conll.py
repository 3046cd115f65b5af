"""CoNLL files: a word on each line with its tag last, and a blank line between sentences."""

import re
from collections.abc import Iterator
from itertools import groupby

from ..errors import DataError
from .lines import Lines, check_decoded
from .options import Record

_TAG = re.compile(r"O|[BI]|[BIESLU][-_]\S+")
_SEPARATOR = re.compile(r"[ \t]+")  # not all white space: a no-break space can be part of a word


def looks_like_conll(head: list[str]) -> bool:
    rows = [_cells(line) for line in head if not _is_boundary(line)]
    tagged = sum(len(cells) > 1 and _TAG.fullmatch(cells[-1]) is not None for cells in rows)
    return tagged > 0.8 * len(rows)


def read_conll(lines: Lines) -> Iterator[Record]:
    groups = groupby(enumerate(lines, 1), key=lambda entry: _is_boundary(entry[1]))
    number, document = 0, None
    for is_boundary, entries in groups:
        if not is_boundary:
            number += 1
            yield _sentence(number, list(entries), document)
        elif any(line.startswith("-DOCSTART-") for _, line in entries):
            document = number  # a document is known by the count of sentences before it


def _sentence(number: int, entries: list[tuple[int, str]], document: int | None) -> Record:
    rows = [_cells(line) for _, line in entries]
    is_tagged = any(len(cells) > 1 for cells in rows)
    for (line_number, line), cells in zip(entries, rows, strict=True):
        try:
            check_decoded(line)
            if is_tagged and len(cells) == 1:
                raise DataError("a word or its tag is missing; write both on each line")
        except DataError as error:
            return Record(number, f"line {line_number}", error)
    tags = {"tags": [cells[-1] for cells in rows]} if is_tagged else {}
    fields = {"tokens": [cells[0] for cells in rows], "document": document, **tags}
    return Record(number, f"line {entries[0][0]}", fields)


def _cells(line: str) -> list[str]:
    return _SEPARATOR.split(line.strip(" \t\r\n"))


def _is_boundary(line: str) -> bool:
    """A blank line, a document marker or a comment. `#` with a tag after it is a word."""
    if not line.strip() or line.startswith("-DOCSTART-"):
        return True
    return line.startswith("# ") and not _TAG.fullmatch(_cells(line)[-1])
