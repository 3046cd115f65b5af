"""Examples to what a model should output for each window, cut exactly as when it is served."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .base import AnyTask, Example
from .errors import DataError
from .ner import EncodedWords, TaggedWords
from .qa import EncodedQuestion, Gold
from .text.tags import OUTSIDE
from .text.tokens import Window
from .text.words import widen_to_words

IGNORED = -100  # a token that has no tag to learn

# What became of an answer whose offset was not simply right.
_REPAIRED = "were moved to the one place where their text is"
_MID_WORD = "start or end inside a word; check their offsets"
_DROPPED = "could not be placed in their context, and their questions are left out"
_MID_TOKEN = (
    "start or end inside one of the model's tokens, and cannot be found exactly; a model of their "
    "language may cut them better"
)


class Supervised(NamedTuple):
    windows: list[Window]  # one, or one for each choice
    # A label's or a choice's index; a float per label; a tag per token; or an answer's two tokens.
    target: NDArray[Any]


def supervise(
    task: AnyTask, examples: Sequence[Example], notify: Callable[[str], None], **given: Any
) -> list[Supervised]:
    kind, parameters = task.settings.task, task.parameters_type.parse(given)
    items: list[Supervised] = []
    faults: Counter[str | None] = Counter()
    for example in examples:
        encoded = task.encode(example.input, parameters)
        if kind == "qa":
            span, fault = locate_answer(encoded.passage.text, example.target)
            faults[fault] += 1
            if fault != _DROPPED:
                items += _span_targets(encoded, span)
        elif kind == "ner":
            skipped = task.encoder.single.specials_before_last_text
            items += _tag_targets(encoded, example.target, task.settings.labels, skipped)
            if task.settings.inside_words:
                faults[_MID_TOKEN] += _count_mid_token(encoded, example.target)
        elif kind == "multiple-choice":
            items.append(Supervised(encoded.windows, np.array([example.target], np.int64)))
        else:
            target = _label_target(kind, example.target, task.settings.labels)
            items.append(Supervised(encoded.windows, target))
    for fault in (_REPAIRED, _MID_WORD, _DROPPED, _MID_TOKEN):
        if faults[fault]:
            notify(f"{faults[fault]:,} of the {'entities' if kind == 'ner' else 'answers'} {fault}")
    if not items:
        raise DataError("no answer could be found in its context; check the answers and offsets")
    return items


def locate_answer(context: str, golds: Sequence[Gold]) -> tuple[tuple[int, int] | None, str | None]:
    """The first answer's span, or None for no answer; and what was wrong with its offset."""
    if not golds:
        return None, None
    text, start = golds[0]
    if start is not None and start >= 0 and context.startswith(text, start):
        span = (start, start + len(text))
        return span, None if widen_to_words(context, *span) == span else _MID_WORD
    places = [match.span() for match in re.finditer(re.escape(text), context)]
    places = [span for span in places if widen_to_words(context, *span) == span] or places
    if len(places) != 1:
        return None, _DROPPED
    return places[0], None if start is None else _REPAIRED


def _label_target(kind: str, target: Any, labels: Sequence[str]) -> NDArray[Any]:
    if kind == "classification":
        return np.array([labels.index(target)], np.int64)
    if kind == "multi-label":
        return np.array([label in target for label in labels], np.float32)
    return np.array([target], np.float32)


def _span_targets(encoded: EncodedQuestion, span: tuple[int, int] | None) -> Iterator[Supervised]:
    """A window that lacks the whole answer points at its first token, as for no answer."""
    start, end = span or (0, 0)
    offsets = encoded.passage.offsets
    inside = np.flatnonzero(
        (offsets[:, 1] > start) & (offsets[:, 0] < end) & encoded.passage.has_text
    )
    for window, part in zip(encoded.windows, encoded.plan, strict=True):
        if len(inside) and part.start <= inside[0] and inside[-1] < part.stop:
            yield Supervised([window], inside[[0, -1]] - part.start + encoded.context_start)
        else:
            yield Supervised([window], np.zeros(2, np.int64))


def _count_mid_token(encoded: EncodedWords, gold: TaggedWords) -> int:
    reachable = np.isin([*gold.word_starts, len(encoded.text)], [*encoded.words.flat])
    reachable[-1] = True
    return sum(not (reachable[start] and reachable[end]) for _, start, end in gold.entities)


def _tag_targets(
    encoded: EncodedWords, gold: TaggedWords, labels: Sequence[str], skipped: int
) -> Iterator[Supervised]:
    """IOB2, on each served word's first token. The parts of a word that we split continue it."""
    tags = np.full(len(encoded.words), labels.index(OUTSIDE))
    file_words = np.searchsorted(gold.word_starts, encoded.words[:, 0], side="right") - 1
    for kind, start, end in gold.entities:
        inside = np.flatnonzero((file_words >= start) & (file_words < end))
        tags[inside] = labels.index(f"I-{kind}")
        tags[inside[:1]] = labels.index(f"B-{kind}")
    by_token = np.full(encoded.plan.length, IGNORED)
    by_token[encoded.first_tokens] = tags
    for window, part in zip(encoded.windows, encoded.plan, strict=True):
        target = np.full(len(window), IGNORED)
        target[skipped : skipped + part.stop - part.start] = by_token[part]
        yield Supervised([window], target)
