"""Texts to vectors: one for each token, or one for the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from .base import Agreement, Encoded, Task
from .settings import FeatureSettings
from .tokens import Floats
from .validation import Parameters, check_text
from .windows import WindowPlan, default_overlap, plan_windows

# Every token's vector is held until the reply, and without pooling it is also written as JSON.
_MOST_HELD_NUMBERS = 1 << 25
_MOST_SENT_NUMBERS = 1 << 21
_SAME_COSINE = 0.99


class FeatureParameters(Parameters):
    pooling: Literal["none", "mean", "cls"] | None = Field(
        default=None, description="'none' gives a vector per token; by default as exported."
    )
    normalize: bool | None = Field(default=None, description="Scale each vector to length 1.")
    truncate: bool = Field(default=False, description="Read only one window of a long text.")
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"


@dataclass(frozen=True, slots=True)
class EncodedTokens(Encoded):
    plan: WindowPlan


class Features(Task[FeatureSettings, FeatureParameters, EncodedTokens]):
    parameters_type = FeatureParameters
    decisions = "vectors"
    scoring_parameters = {"pooling": "mean", "normalize": True}  # noqa: RUF012

    def token_limit(self, limit: int, parameters: FeatureParameters) -> int:
        is_pooled = (parameters.pooling or self.settings.pooling) != "none"
        numbers = _MOST_HELD_NUMBERS if is_pooled else _MOST_SENT_NUMBERS
        return min(limit, numbers // self.settings.width)

    def encode(
        self, item: object, parameters: FeatureParameters, max_tokens: int | None = None
    ) -> EncodedTokens:
        text, template = check_text(item, "an input"), self.encoder.single
        room = self.settings.max_length - template.special_count
        if not parameters.truncate:
            ids = self.encoder.encode(text, max_tokens).ids
        elif parameters.truncation_direction.lower() == "right":
            ids = self.encoder.encode(text, room).ids[:room]
        else:
            ids = self.encoder.encode_end(text, room)
        plan = plan_windows(
            len(ids),
            window=self.settings.max_length,
            reserved=template.special_count,
            overlap=default_overlap(self.settings.overlap, room),
            max_tokens=max_tokens,
        )
        return EncodedTokens([template.fill(ids[span]) for span in plan], plan)

    def decode(
        self, encoded: EncodedTokens, logits: Sequence[Floats], parameters: FeatureParameters
    ) -> Any:
        template = self.encoder.single
        before = template.specials_before_last_text
        after = template.special_count - before
        inner = encoded.plan.merge(logits, before)
        vectors = np.concatenate([logits[0][:before], inner, logits[-1][len(logits[-1]) - after :]])

        pooling = parameters.pooling or self.settings.pooling
        if pooling == "mean":
            vectors = vectors.mean(axis=0)
        elif pooling == "cls":
            vectors = np.mean([window[0] for window in logits], axis=0)
        if self.settings.normalize if parameters.normalize is None else parameters.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors.tolist()

    def agreement(self, reference: Sequence[Any], candidate: Sequence[Any]) -> Agreement:
        cosines = np.multiply(reference, candidate).sum(axis=1)
        return Agreement(int((cosines >= _SAME_COSINE).sum()), len(cosines))
