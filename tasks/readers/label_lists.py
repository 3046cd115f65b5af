"""The cells of a multi-label file, each of which may hold several labels."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import DataError, quote, quote_all
from .cells import fold_label, is_blank
from .options import Notify
from .printed import unpack

# The first of these that a file has is its separator. The later ones may be part of a name.
_PLAIN = "\n|;,"
# These are as common inside names, as in CI/CD and credit card. So is #, which doccano joins with.
_DOUBTFUL = "/+ "
_EDGES = " \r'\",;|"
_NUMBERS = re.compile(r"[\d.]+( +[\d.]+)+")


def split_labels(cells: Sequence[Any], known: Collection[str], notify: Notify) -> list[Any]:
    """A list for each cell; an object of 0/1 flags stays one. `known` are a model's labels."""
    cells = [cell if _is_name(cell, known) else _unpacked(cell) for cell in cells]
    parts = {cell: [_bare(cell)] for cell in cells if isinstance(cell, str)}
    for cell in parts:
        if cell in known:
            parts[cell] = [cell]
        elif _NUMBERS.fullmatch(cell.strip()):
            parts[cell] = cell.split()
    used: list[str] = []
    for mark in "#" + _PLAIN + _DOUBTFUL:
        names = {name for each in parts.values() for name in each}
        pieces = {name: _split(name, mark) for name in sorted(names) if name not in known}
        if _separates(mark, pieces, known, used):
            used.append(mark)
            parts = {x: [p for name in parts[x] for p in pieces.get(name, [name])] for x in parts}
    if used:
        notify(f"labels are separated by {quote_all(used)}")
    return [list(filter(None, parts[cell])) if isinstance(cell, str) else cell for cell in cells]


def _is_name(cell: Any, known: Collection[str]) -> bool:
    return isinstance(cell, str) and cell in known


def _unpacked(cell: Any) -> Any:
    """A text that is still to be split, a list or an object."""
    cell = [] if is_blank(cell) else unpack(cell, may_be_prose=False)
    if isinstance(cell, str) and cell.startswith(("['", '["')) and not cell.rstrip().endswith("]"):
        raise DataError(f"the list {quote(cell)} is not closed; correct it")
    if cell == {}:  # PostgreSQL's empty list
        return []
    return cell if isinstance(cell, list | dict) else str(cell)


def _bare(cell: str) -> str:
    """Java, Spark and PostgreSQL print a list with no quotes: [a, b] or {a,b}."""
    text = cell.strip()
    return (text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text).strip(_EDGES)


def _split(name: str, mark: str) -> list[str]:
    pattern = re.escape(mark)
    if mark == "#":  # in C##Java the second is the separator, and in #late##broken the first
        pattern = r"#(?=#\w)(?<=\w#)" if name.startswith("#") else r"(?<=\S)#(?![\s#/,;|)&+-]|$)"
    return [piece for part in re.split(pattern, name) if (piece := part.strip(_EDGES))]


def _separates(
    mark: str, pieces: dict[str, list[str]], known: Collection[str], used: list[str]
) -> bool:
    """A doubtful mark separates if what it cuts off stands as a label elsewhere."""
    if mark in _PLAIN and not used:
        return any(mark in name for name in pieces)
    joined = {name: each for name, each in pieces.items() if len(each) > 1}
    if not joined:
        return False
    alone = {fold_label(name) for name in (*known, *pieces) if name not in joined}
    seen = [[fold_label(piece) in alone for piece in each] for each in joined.values()]
    if mark in _DOUBTFUL:
        return not used and all(map(any, seen)) and any(map(all, seen))
    if mark == "#" and any(plain in name for name in pieces for plain in _PLAIN):
        return any(map(all, seen))
    if mark == "#" and not any(map(any, seen)):
        name, each = next(iter(joined.items()))
        raise DataError(
            f"{quote(name)} could be one label or {len(each)}; write the labels as lists, like "
            f"{quote([name])} or {quote(each)}"
        )
    return any(map(any, seen))
