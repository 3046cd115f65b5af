"""Texts and pairs to labels: single-label, multi-label and regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from .base import Agreement, Encoded, Example, Scores, Task, softmax
from .errors import InputError
from .metrics import labels as label_metrics
from .settings import ClassificationSettings
from .text.tokens import Floats, Template, Window
from .text.windows import check_budget, default_overlap, plan_windows, truncate
from .validation import Parameters, check_fields, check_text

LabelScores = list[dict[str, Any]]

_SHAPE = 'a string or {"text": ..., "text_pair": ...}'
_DEFAULT_FUNCTION = {"classification": "softmax", "multi-label": "sigmoid", "regression": "none"}
# Two regression outputs agree if they are within this share of the reference outputs' range.
_REGRESSION_TOLERANCE = 0.05


class ClassificationParameters(Parameters):
    top_k: int | None = Field(default=None, ge=1, description="Labels to return; all by default.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(
        default=None, description="Logits to scores; by default as the model was trained."
    )
    long_text: Literal["truncate", "error", "windows"] = Field(
        default="truncate", description="What to do with a text longer than the model reads."
    )


@dataclass(frozen=True, slots=True)
class EncodedText(Encoded):
    truncated: bool


class Classification(Task[ClassificationSettings, ClassificationParameters, EncodedText]):
    name = "classification"
    head = "text"
    parameters_type = ClassificationParameters
    decisions = "labels"

    @property
    def main_score(self) -> str:
        return {"regression": "pearson", "multi-label": "f1"}.get(self.settings.task, "accuracy")

    def encode(
        self, item: object, parameters: ClassificationParameters, max_tokens: int | None = None
    ) -> EncodedText:
        if isinstance(item, str):
            texts = [check_text(item, "the text")]
        else:
            texts = list(check_fields(item, _SHAPE, ("text",), ("text_pair",)).values())
        enough = max_tokens if parameters.long_text == "windows" else self.settings.max_length
        parts = self.encoder.encode_parts(texts, enough)
        template = self.encoder.single if len(parts) == 1 else self.encoder.pair
        room = self.settings.max_length - template.special_count
        length = sum(map(len, parts))

        if length > room and parameters.long_text == "windows":
            return EncodedText(self._slide(parts, template, max_tokens), truncated=False)
        if length > room and parameters.long_text == "error":
            raise InputError(
                f"the text has at least {length + template.special_count} tokens and the model "
                f"reads {self.settings.max_length}; shorten it, or set long_text to 'windows' or "
                "'truncate'"
            )
        window = template.fill(*truncate(parts, room))
        check_budget(len(window), max_tokens)
        return EncodedText([window], truncated=length > room)

    def _slide(
        self, parts: list[list[int]], template: Template, max_tokens: int | None
    ) -> list[Window]:
        """Windows over the longer text; the other half of a pair is whole in each of them."""
        longer = max(range(len(parts)), key=lambda index: len(parts[index]))
        reserved = template.special_count + sum(map(len, parts)) - len(parts[longer])
        window = self.settings.max_length
        if reserved > window * 3 // 4:
            raise InputError(
                f"both texts of the pair are long: the shorter one takes {reserved} of a window's "
                f"{window} tokens; shorten it, or set long_text to 'truncate'"
            )
        plan = plan_windows(
            len(parts[longer]),
            window=window,
            reserved=reserved,
            overlap=default_overlap(self.settings.overlap, window - reserved),
            max_tokens=max_tokens,
        )
        return [
            template.fill(*parts[:longer], parts[longer][span], *parts[longer + 1 :])
            for span in plan
        ]

    def decode(
        self, encoded: EncodedText, logits: Sequence[Floats], parameters: ClassificationParameters
    ) -> LabelScores:
        if len(logits) == 1:
            pooled = logits[0][0]
        elif self.settings.task == "multi-label":
            pooled = np.concatenate(logits).max(axis=0)  # a label holds if any part shows it
        else:
            lengths = [len(window) for window in encoded.windows]
            pooled = np.average(np.concatenate(logits), axis=0, weights=lengths)

        usual = "sigmoid" if self.settings.sigmoid else _DEFAULT_FUNCTION[self.settings.task]
        function = parameters.function_to_apply or usual
        if function == "softmax":
            scores = softmax(pooled)
        elif function == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -pooled))
        else:
            scores = pooled
        flag = {"truncated": True} if encoded.truncated else {}
        return [
            {"label": self.settings.labels[index], "score": float(scores[index]), **flag}
            for index in np.argsort(-pooled, kind="stable")[: parameters.top_k]
        ]

    def score(self, examples: Sequence[Example], results: Sequence[LabelScores]) -> Scores:
        targets = [example.target for example in examples]
        chosen = [self.choice(result) for result in results]
        if self.settings.task == "regression":
            return label_metrics.correlations(targets, chosen)
        if self.settings.task == "multi-label":
            return label_metrics.multi_label_scores(targets, chosen, self.settings.labels)
        return label_metrics.single_label_scores(targets, chosen, self.settings.labels)

    def agreement(
        self, reference: Sequence[LabelScores], candidate: Sequence[LabelScores]
    ) -> Agreement:
        expected = [self.choice(result) for result in reference]
        actual = [self.choice(result) for result in candidate]
        if self.settings.task == "regression":
            tolerance = _REGRESSION_TOLERANCE * np.ptp(expected)
            same = int((np.abs(np.subtract(expected, actual)) <= tolerance).sum())
        else:
            same = sum(a == b for a, b in zip(expected, actual, strict=True))
        return Agreement(same, len(expected))

    def choice(self, result: LabelScores) -> Any:
        """What a result decides: a number, a set of labels or one label."""
        if self.settings.task == "regression":
            return next(e["score"] for e in result if e["label"] == self.settings.labels[0])
        if self.settings.task == "multi-label":
            return {entry["label"] for entry in result if entry["score"] > 0.5}
        return result[0]["label"]


class MultiLabel(Classification):
    name = "multi-label"


class Regression(Classification):
    name = "regression"
