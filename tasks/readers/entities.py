"""NER labels, given as a tag per word or as character spans."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..base import Example
from ..errors import DataError, quote
from ..ner import TaggedWords
from ..tags import OUTSIDE, Chunk
from ..words import split_words
from .cells import as_index, is_strings, unpack_json

_KIND_FIELDS = ("label", "type", "entity_group", "entity", "tag", "labels")


class Tagged(NamedTuple):
    word_starts: list[int]
    tags: list[str]
    inside_words: int = 0  # spans with an edge where a served word has none


def read_tags(words: list[str], tags: Any) -> Tagged:
    """The words are taken to be joined by single spaces."""
    tags = unpack_json(tags)
    if not is_strings(tags) or len(words) != len(tags):
        raise DataError(
            "NER needs a list of words and as many tags, written as names like 'B-PER' and not "
            "as numbers; use CoNLL, or JSON lines with 'tokens' and 'tags'"
        )
    return Tagged(list(accumulate((len(word) + 1 for word in words), initial=0))[:-1], tags)


def read_spans(text: str, spans: Any) -> Tagged:
    spans = unpack_json(spans) or []
    if not isinstance(spans, list):
        raise DataError(f'{quote(spans)} is not a list of spans; write [[0, 5, "PER"], ...]')
    entities = sorted({_span(text, each) for each in spans})
    words = split_words(text)
    starts, ends = {start for start, _ in words}, {end for _, end in words}
    inside_words = sum(start not in starts or end not in ends for start, end, _ in entities)
    starts |= {start for start, _, _ in entities} | {end for _, end, _ in entities} - ends
    word_starts = sorted(starts)

    tags = [OUTSIDE] * len(word_starts)
    for start, end, kind in entities:
        first, stop = bisect_left(word_starts, start), bisect_left(word_starts, end)
        if set(tags[first:stop]) != {OUTSIDE}:
            raise DataError(
                f"the span {quote(text[start:end])} overlaps another, and a word takes one tag; "
                "keep one of them"
            )
        tags[first:stop] = [f"B-{kind}", *[f"I-{kind}"] * (stop - first - 1)]
    return Tagged(word_starts, tags, inside_words)


def _span(text: str, span: Any) -> tuple[int, int, str]:
    """Without the spaces at its edges."""
    quoted = None
    parts = span
    if isinstance(span, dict):
        quoted = span.get("text", span.get("word"))
        kind = next((span[name] for name in _KIND_FIELDS if name in span), None)
        parts = [
            *(span.get(edge, span.get(f"{edge}_offset")) for edge in ("start", "end")),
            kind[0] if isinstance(kind, list) and len(kind) == 1 else kind,
        ]
    is_triple = isinstance(parts, list) and len(parts) == 3
    start, end = map(as_index, parts[:2]) if is_triple else (None, None)
    if start is None or end is None or not (isinstance(parts[2], str) and parts[2].strip()):
        raise DataError(
            f"{quote(span)} is not a span; write [start, end, type], or an object with 'start', "
            "'end' and 'label'. For a tag per word, give the words as a list in 'tokens'"
        )
    found = text[start:end]
    if end > len(text) or not found.strip() or quoted not in (None, found):
        raise DataError(
            f"the span {quote(span)} does not fit the text, which has {quote(found)} there; "
            "count characters from 0, with the end excluded"
        )
    start += len(found) - len(found.lstrip())
    return start, start + len(found.strip()), parts[2].strip()


def join_sentences(sentences: Sequence[Example]) -> Example:
    """One document. Entities are joined, not tags, so none runs on into the next sentence."""
    word_starts: list[int] = []
    entities: list[Chunk] = []
    offset = 0
    for text, target, _ in sentences:
        before = len(word_starts)
        entities += [Chunk(kind, before + a, before + b) for kind, a, b in target.entities]
        word_starts += [offset + start for start in target.word_starts]
        offset += len(text) + 1
    text = "\n".join(sentence.input for sentence in sentences)
    return Example(text, TaggedWords(word_starts, entities), sentences[0].place)
