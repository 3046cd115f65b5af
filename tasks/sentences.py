"""Where a document is cut, so that a tagger reads what it was trained on: single sentences."""

from collections.abc import Iterator
from itertools import pairwise

import regex
from sentencex import get_sentence_boundaries

_BREAKS = r"\n\r\v\f\x85\u2028\u2029"
_LINE = regex.compile(rf"\S[^{_BREAKS}]*")
_ONE_BREAK = regex.compile(rf"(?:\r\n|[{_BREAKS}])[^{_BREAKS}]*")
_INNER_STOP = regex.compile(r"\p{Sentence_Terminal}\s*+.")
_MID_SENTENCE = regex.compile(r"[\p{Ll}\p{Lo}]")
_FIRST_WORD = regex.compile(r"\S{1,30}")

# In characters: the narrowest column that prose is wrapped to, and how ragged its edge may be.
_LEAST_WIDTH = 30
_FULL_LINE = 0.8
_FEW_LINES = 3  # so few may all start with a capital by chance

Span = tuple[int, int]


def find_cuts(text: str) -> tuple[list[int], list[int]]:
    """Where each line starts, wrapped ones aside; and each further sentence within those."""
    lines = [line for paragraph in _paragraphs(text) for line in _unwrapped(text, paragraph)]
    sentences = []
    for start, end in lines:
        if _INNER_STOP.search(text, start, end):
            # English rules, whatever the language: they also know the stops of other scripts.
            found = get_sentence_boundaries("en", text[start:end])
            sentences += [start + sentence["start_index"] for sentence in found[1:]]
    return [start for start, _ in lines], sentences


def _paragraphs(text: str) -> Iterator[list[Span]]:
    """The lines between blank ones."""
    lines: list[Span] = []
    for line in _LINE.finditer(text):
        if lines and not _ONE_BREAK.fullmatch(text, lines[-1][1], line.start()):
            yield lines
            lines = []
        lines.append(line.span())
    if lines:
        yield lines


def _unwrapped(text: str, lines: list[Span]) -> list[Span]:
    """Mail and PDFs break prose where the next word does not fit. Rows and headlines stay apart."""
    is_prose = len(lines) <= _FEW_LINES or any(_MID_SENTENCE.match(text, a) for a, _ in lines[1:])
    if not is_prose:
        return lines
    full = max(_FULL_LINE * max(end - start for start, end in lines), _LEAST_WIDTH)
    joined = lines[:1]
    for (start, end), following in pairwise(lines):
        word = _FIRST_WORD.match(text, following[0])
        if end - start + len(word[0]) >= full:
            joined[-1] = (joined[-1][0], following[1])
        else:
            joined.append(following)
    return joined
