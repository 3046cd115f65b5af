"""Named entities: one tag per word, grouped into slices of the input."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from .base import Agreement, Encoded, Example, Scores, Task, softmax
from .settings import NerSettings
from .text.sentences import find_cuts
from .text.tags import OUTSIDE, Chunk, chunk_tags, split_tag
from .text.tokens import Floats, Ids
from .text.windows import PartsPlan, WindowPlan, check_budget, default_overlap, plan_windows
from .text.word_tokens import WordTokens, tokenise_pieces, tokenise_words
from .validation import Parameters, check_text

Entities = list[dict[str, Any]]

# In tokens. Less than the shortest is a list's number or an initial. More than the longest is a
# table or text with no stops, which is read in windows of about a sentence's length.
_SHORTEST_SENTENCE = 8
_LONGEST_SENTENCE = 96
_RUN_WINDOW = 64
_RUN_OVERLAP = 16


class NerParameters(Parameters):
    aggregation_strategy: Literal["first", "simple", "average", "max", "none"] = Field(
        default="first", description="How a word's pieces choose its tag; 'none' lists each word."
    )
    ignore_labels: list[str] = Field(default=[OUTSIDE], description="Types to leave out.")
    stride: int | None = Field(default=None, ge=0, description="Tokens that windows share.")
    split: Literal["sentences", "none"] = Field(
        default="sentences", description="'none' reads a text in the model's longest windows."
    )


class TaggedWords(NamedTuple):
    """The target of an example: where its file's words start in the text, and their entities."""

    word_starts: list[int]
    entities: list[Chunk]


@dataclass(frozen=True, slots=True)
class EncodedWords(Encoded):
    text: str
    plan: PartsPlan
    words: Ids  # [words, 2]: start and end in the text
    first_tokens: Ids  # [words]
    token_counts: Ids  # [words]
    line_starts: list[int]  # the words before which every entity ends


class Ner(Task[NerSettings, NerParameters, EncodedWords]):
    name = "ner"
    head = "token"
    parameters_type = NerParameters
    decisions = "entities"

    @property
    def main_score(self) -> str:
        return "f1"

    def encode(
        self, item: object, parameters: NerParameters, max_tokens: int | None = None
    ) -> EncodedWords:
        text = check_text(item, "an input")
        tokenise = tokenise_pieces if self.settings.inside_words else tokenise_words
        tokens = tokenise(self.encoder, text, max_tokens)
        cuts, line_starts = [0], list[int]()
        if self.settings.document_context:
            tokens = self._with_line_marks(text, tokens)
        elif parameters.split == "sentences":
            cuts, line_starts = _cut(text, tokens)
        plan = self._plan([*cuts, len(tokens.ids)], parameters)
        template = self.encoder.single
        check_budget(plan.token_count(template.special_count), max_tokens)
        return EncodedWords(
            windows=[template.fill(tokens.ids[span]) for span in plan],
            text=text,
            plan=plan,
            words=tokens.words,
            first_tokens=tokens.first_tokens,
            token_counts=tokens.token_counts,
            line_starts=line_starts,
        )

    def _with_line_marks(self, text: str, tokens: WordTokens) -> WordTokens:
        """Headlines and table rows have no full stop, so the model is shown where lines end."""
        if not len(tokens.words):
            return tokens
        gaps = (text[end:start] for (_, end), (start, _) in pairwise(tokens.words.tolist()))
        opens_line = np.array([False, *("\n" in gap for gap in gaps)])
        mark = self.encoder.single.fill([]).ids[-1]
        ids = np.insert(tokens.ids, tokens.first_tokens[opens_line], mark).tolist()
        return replace(tokens, ids=ids, first_tokens=tokens.first_tokens + np.cumsum(opens_line))

    def _plan(self, edges: list[int], parameters: NerParameters) -> PartsPlan:
        reserved = self.encoder.single.special_count
        whole = self.settings.max_length
        overlap = parameters.stride
        if overlap is None:
            overlap = default_overlap(self.settings.overlap, whole - reserved)
        is_by_sentence = parameters.split == "sentences" and not self.settings.document_context
        is_short = is_by_sentence and parameters.stride is None and whole > _RUN_WINDOW + reserved

        def plan(length: int) -> WindowPlan:
            if is_short and length > min(_LONGEST_SENTENCE, whole - reserved):
                return WindowPlan(length, _RUN_WINDOW, _RUN_OVERLAP)
            return plan_windows(
                length, window=whole, reserved=reserved, overlap=overlap, max_tokens=None
            )

        return PartsPlan([plan(end - start) for start, end in pairwise(edges)])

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
            chunks = chunk_tags(tags, set(encoded.line_starts))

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
            if self.settings.inside_words:  # a part of a name must not pass for the whole
                whole = [each for each in entities if _fits_words(each, example)]
                found += len(entities) - len(whole)
                entities = whole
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


def _cut(text: str, tokens: WordTokens) -> tuple[list[int], list[int]]:
    """The token at which each sentence starts, and the word at which each line does."""
    lines, sentences = find_cuts(text)
    if len(lines) + len(sentences) < 2:
        return [0], []
    starts = tokens.words[:, 0]
    line_starts = set(np.searchsorted(starts, lines).tolist())
    sentence_starts = np.searchsorted(starts, sentences).tolist()
    edges = [0]
    for word in sorted({*line_starts, *sentence_starts} - {0, len(starts)}):
        token = int(tokens.first_tokens[word])
        if word in line_starts or token - edges[-1] >= _SHORTEST_SENTENCE:
            edges.append(token)
    return edges, sorted(line_starts)


def _fits_words(entity: dict[str, Any], example: Example) -> bool:
    """Whether each of its edges is at a word's start in the file, or has only spaces before one."""
    starts = example.target.word_starts
    for edge in (entity["start"], entity["end"]):
        following = bisect_left(starts, edge)
        if example.input[edge : starts[following] if following < len(starts) else None].strip():
            return False
    return True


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
