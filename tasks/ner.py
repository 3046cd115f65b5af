"""Named entities: one tag per word, grouped into slices of the input."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from .base import Agreement, Encoded, Example, Scores, Task, softmax
from .settings import NerSettings
from .tags import OUTSIDE, Chunk, chunk_tags, split_tag
from .tokens import Floats, Ids
from .validation import Parameters, check_text
from .windows import WindowPlan, check_budget, default_overlap, plan_windows
from .words import split_words

Entities = list[dict[str, Any]]


class NerParameters(Parameters):
    aggregation_strategy: Literal["first", "simple", "average", "max", "none"] = Field(
        default="first", description="How a word's pieces choose its tag; 'none' lists each word."
    )
    ignore_labels: list[str] = Field(default=[OUTSIDE], description="Types to leave out.")
    stride: int | None = Field(default=None, ge=0, description="Tokens that windows share.")


class TaggedWords(NamedTuple):
    """The target of an example: where its file's words start in the text, and their entities."""

    word_starts: list[int]
    entities: list[Chunk]


@dataclass(frozen=True, slots=True)
class EncodedWords(Encoded):
    text: str
    plan: WindowPlan
    words: Ids  # [words, 2]: start and end in the text
    first_tokens: Ids  # [words]
    token_counts: Ids  # [words]


class Ner(Task[NerSettings, NerParameters, EncodedWords]):
    parameters_type = NerParameters
    decisions = "entities"

    @property
    def main_score(self) -> str:
        return "f1"

    def encode(
        self, item: object, parameters: NerParameters, max_tokens: int | None = None
    ) -> EncodedWords:
        text = check_text(item, "an input")
        words = split_words(text, None if max_tokens is None else max_tokens + 1)
        check_budget(len(words), max_tokens)  # early, as tokenising many words takes much memory
        encoding = self.encoder.encode_words([text[start:end] for start, end in words])
        ids = encoding.ids
        template = self.encoder.single
        # A word of control characters has no token, and so no tag.
        pieces = np.bincount(np.array(encoding.word_ids, np.int64))
        [tagged] = pieces.nonzero()
        token_counts = pieces[tagged]
        first_tokens = token_counts.cumsum() - token_counts
        spans = np.array(words, np.int64).reshape(-1, 2)[tagged]
        if self.settings.document_context and len(spans):
            # Headlines and table rows have no full stop, so the model is shown where lines end.
            gaps = (text[end:start] for (_, end), (start, _) in pairwise(spans.tolist()))
            opens_line = np.array([False, *("\n" in gap for gap in gaps)])
            ids = np.insert(ids, first_tokens[opens_line], template.fill([]).ids[-1]).tolist()
            first_tokens = first_tokens + np.cumsum(opens_line)
        overlap = parameters.stride
        if overlap is None:
            room = self.settings.max_length - template.special_count
            overlap = default_overlap(self.settings.overlap, room)
        plan = plan_windows(
            len(ids),
            window=self.settings.max_length,
            reserved=template.special_count,
            overlap=overlap,
            max_tokens=max_tokens,
        )
        return EncodedWords(
            windows=[template.fill(ids[span]) for span in plan],
            text=text,
            plan=plan,
            words=spans,
            first_tokens=first_tokens,
            token_counts=token_counts,
        )

    def decode(
        self, encoded: EncodedWords, logits: Sequence[Floats], parameters: NerParameters
    ) -> Entities:
        if not len(encoded.words):
            return []
        strategy = parameters.aggregation_strategy
        merged = encoded.plan.merge(logits, self.encoder.single.specials_before_last_text)
        chances = _pool_pieces(softmax(merged), encoded, strategy)
        tags = [self.settings.labels[index] for index in chances.argmax(axis=1)]
        _close_stray_stops(tags, encoded)
        scores = chances.max(axis=1).tolist()
        if strategy == "none":
            chunks = [Chunk(split_tag(tag)[1], word, word + 1) for word, tag in enumerate(tags)]
        else:
            chunks = chunk_tags(tags)

        ignored = set(parameters.ignore_labels)
        entities = []
        for kind, first, stop in chunks:
            if kind in ignored:
                continue
            start, end = int(encoded.words[first, 0]), int(encoded.words[stop - 1, 1])
            entities.append(
                {
                    "entity_group": kind,
                    "score": sum(scores[first:stop]) / (stop - first),
                    "word": encoded.text[start:end],
                    "start": start,
                    "end": end,
                    **({"entity": tags[first]} if strategy == "none" else {}),
                }
            )
        return entities

    def score(self, examples: Sequence[Example], results: Sequence[Entities]) -> Scores:
        correct = expected = found = 0
        for example, entities in zip(examples, results, strict=True):
            chunks = on_words(entities, example.target.word_starts)
            correct += len(chunks.intersection(example.target.entities))
            expected += len(example.target.entities)
            found += len(chunks)
        return {
            "f1": 200 * correct / max(expected + found, 1),
            "precision": 100 * correct / max(found, 1),
            "recall": 100 * correct / max(expected, 1),
        }

    def agreement(self, reference: Sequence[Entities], candidate: Sequence[Entities]) -> Agreement:
        same = total = 0
        for pair in zip(reference, candidate, strict=True):
            a, b = ({(e["entity_group"], e["start"], e["end"]) for e in found} for found in pair)
            same += len(a & b)
            total += max(len(a), len(b))  # a changed, lost or added entity each counts once
        return Agreement(same, total)


def _pool_pieces(chances: Floats, encoded: EncodedWords, strategy: str) -> Floats:
    """[tokens, labels] to [words, labels]."""
    if strategy not in ("average", "max"):
        return chances[encoded.first_tokens]
    spans = zip(encoded.first_tokens, encoded.token_counts, strict=True)
    words = [chances[first : first + count] for first, count in spans]
    if strategy == "average":
        return np.stack([pieces.mean(axis=0) for pieces in words])
    return np.stack([pieces[pieces.max(axis=1).argmax()] for pieces in words])


def _close_stray_stops(tags: list[str], encoded: EncodedWords) -> None:
    """A full stop that touches the word before it never opens an entity.

    Corpora keep it inside words like "Calif." and "1.", so the model was never taught its tag.
    """
    for index, ((_, end_before), (start, end)) in enumerate(pairwise(encoded.words.tolist()), 1):
        if start == end_before and encoded.text[start:end] == ".":
            prefix, kind = split_tag(tags[index])
            if kind != split_tag(tags[index - 1])[1]:
                tags[index] = OUTSIDE
            elif prefix in "BS":
                tags[index] = f"I-{kind}"


def on_words(entities: Entities, word_starts: list[int]) -> set[Chunk]:
    """Served entities in terms of a file's own words, each of which follows its first letter."""
    chunks = (
        Chunk(
            entity["entity_group"],
            bisect_left(word_starts, entity["start"]),
            bisect_left(word_starts, entity["end"]),
        )
        for entity in entities
    )
    return {chunk for chunk in chunks if chunk.start < chunk.end}
