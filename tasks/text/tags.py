"""Per-word tags to entities, for the IOB1, IOB2, IOBES and BILOU schemes and for bare types."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}


class Chunk(NamedTuple):
    kind: str
    start: int  # index of the first word
    end: int  # exclusive


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's IOBES prefix and its type. A tag with no prefix continues a run of its type."""
    if tag[1:2] in ("-", "_") and tag[0] in _PREFIXES:
        return _PREFIXES[tag[0]], tag[2:]
    return (tag, "ENTITY") if tag in ("B", "I") else ("I", tag)


def chunk_tags(tags: Sequence[str], breaks: Container[int] = ()) -> list[Chunk]:
    """Group words as the CoNLL scorer does. Runs of `O` are chunks too, of the kind `O`.

    A word in `breaks` continues nothing.
    """
    chunks: list[Chunk] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, kind = split_tag(tag)
        if is_open and prefix in "IE" and kind == chunks[-1].kind and index not in breaks:
            chunks[-1] = Chunk(kind, chunks[-1].start, index + 1)
        else:
            chunks.append(Chunk(kind, index, index + 1))
        is_open = prefix in "BI"
    return chunks


def detect_scheme(sentences: Iterable[Sequence[str]]) -> str:
    """Name the scheme by how most entities open."""
    opened_by_b = opened_by_i = 0
    for tags in sentences:
        if any(split_tag(tag)[0] in "ES" for tag in tags):
            return "IOBES"
        for chunk in chunk_tags(tags):
            if chunk.kind != OUTSIDE:
                opens_with_b = split_tag(tags[chunk.start])[0] == "B"
                opened_by_b += opens_with_b
                opened_by_i += not opens_with_b
    return "IOB1" if opened_by_i >= max(opened_by_b, 1) else "IOB2"
