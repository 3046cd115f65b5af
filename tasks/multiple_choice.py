"""Multiple choice: each choice is read beside the context, and their logits compete."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import Field

from .base import Agreement, Example, Scores, Task, softmax
from .classification import EncodedText
from .errors import InputError
from .settings import ChoiceSettings
from .text.tokens import Floats
from .text.windows import check_budget, truncate
from .validation import Parameters, check_fields, check_text

ChoiceScores = list[dict[str, Any]]

_SHAPE = '{"context": ..., "choices": [...]}, with an optional "question"'
_BLANK = re.compile(r"(?<!\w)_+(?!\w)")  # as in RACE's "The author thinks _ ."


class ChoiceParameters(Parameters):
    top_k: int | None = Field(default=None, ge=1, description="Choices to return; all by default.")
    long_text: Literal["truncate", "error"] = Field(
        default="truncate", description="What to do with a text longer than the model reads."
    )


@dataclass(frozen=True, slots=True)
class EncodedChoices(EncodedText):
    choices: list[str]


class MultipleChoice(Task[ChoiceSettings, ChoiceParameters, EncodedChoices]):
    name = "multiple-choice"
    head = "choice"
    parameters_type = ChoiceParameters
    decisions = "labels"

    @property
    def main_score(self) -> str:
        return "accuracy"

    def encode(
        self, item: object, parameters: ChoiceParameters, max_tokens: int | None = None
    ) -> EncodedChoices:
        context, question, choices = _check(item)
        longest = self.settings.max_length
        shared = [self.encoder.encode(context, longest).ids] if context.strip() else []
        template = self.encoder.pair if shared else self.encoder.single
        room = longest - template.special_count
        windows, tokens, truncated = [], 0, False
        for choice in choices:
            ending = _complete(question, choice)
            parts = [*shared, self.encoder.encode(ending, longest).ids]
            if shared and min(map(len, parts)) > longest:  # both are cut, so which is longer counts
                parts = self.encoder.encode_parts([context, ending], longest)
            truncated |= sum(map(len, parts)) > room
            windows.append(template.fill(*truncate(parts, room)))
            tokens += len(windows[-1])
            check_budget(tokens, max_tokens)
        if truncated and parameters.long_text == "error":
            raise InputError(
                f"the context and a choice have more than the {longest} tokens that the model "
                "reads; shorten them, or set long_text to 'truncate'"
            )
        return EncodedChoices(windows, truncated, choices)

    def decode(
        self, encoded: EncodedChoices, logits: Sequence[Floats], parameters: ChoiceParameters
    ) -> ChoiceScores:
        scores = softmax(np.concatenate(logits)[:, 0])
        flag = {"truncated": True} if encoded.truncated else {}
        return [
            {"index": index, "choice": encoded.choices[index], "score": float(scores[index])} | flag
            for index in np.argsort(-scores, kind="stable")[: parameters.top_k].tolist()
        ]

    def score(self, examples: Sequence[Example], results: Sequence[ChoiceScores]) -> Scores:
        pairs = zip(examples, results, strict=True)
        right = sum(result[0]["index"] == example.target for example, result in pairs)
        return {"accuracy": 100 * right / len(examples)}

    def agreement(
        self, reference: Sequence[ChoiceScores], candidate: Sequence[ChoiceScores]
    ) -> Agreement:
        pairs = zip(reference, candidate, strict=True)
        return Agreement(sum(a[0]["index"] == b[0]["index"] for a, b in pairs), len(reference))


def _check(item: object) -> tuple[str, str, list[str]]:
    choices = None
    if isinstance(item, Mapping):
        choices = item.get("choices")
        item = {name: value for name, value in item.items() if name != "choices"}
    texts = check_fields(item, _SHAPE, ("context",), ("question",))
    if not isinstance(choices, list) or len(choices) < 2:
        raise InputError(f"choices must be a list of two or more strings; an input is {_SHAPE}")
    for index, choice in enumerate(choices):
        if not check_text(choice, f"choice {index}").strip():
            raise InputError(f"choice {index} is empty; fill it in or remove it")
    return texts["context"], texts.get("question", ""), choices


def _complete(question: str, choice: str) -> str:
    """The choice fills the question's blank, or else follows it."""
    if blank := _BLANK.search(question):
        return question[: blank.start()] + choice + question[blank.end() :]
    return f"{question} {choice}" if question else choice
