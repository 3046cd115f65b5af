"""The contract that evaluation, the fidelity gate and serving share with every task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from ..architectures.heads import Head
from .errors import DataError
from .text.tokens import Floats, TextEncoder, Window
from .validation import Parameters

Scores = dict[str, float]
NO_LABELS = "this model's task has no labels to score against; use predict"


@dataclass(frozen=True, slots=True)
class Encoded:
    """One input as the model reads it. Tasks add what they need to decode its logits."""

    windows: list[Window]

    @property
    def token_count(self) -> int:
        return sum(map(len, self.windows))


class Example(NamedTuple):
    """An input in its wire shape, and the right answer for it."""

    input: Any
    target: Any
    place: str = ""  # its file and line, for error messages


class Agreement(NamedTuple):
    """How many of one run's decisions another run repeats."""

    same: int
    total: int


SettingsT = TypeVar("SettingsT")
ParametersT = TypeVar("ParametersT", bound=Parameters)
EncodedT = TypeVar("EncodedT", bound=Encoded)


class Task(ABC, Generic[SettingsT, ParametersT, EncodedT]):
    name: ClassVar[str]
    head: ClassVar[Head]
    parameters_type: type[ParametersT]
    #: What `agreement` counts, for reports.
    decisions: ClassVar[str]
    #: Parameters whose results hold all that `score` needs.
    scoring_parameters: ClassVar[dict[str, Any]] = {}

    def __init__(self, settings: SettingsT, encoder: TextEncoder) -> None:
        self.settings = settings
        self.encoder = encoder

    @property
    def main_score(self) -> str:
        """The key in `score`'s result by which two models are compared."""
        raise DataError(NO_LABELS)

    @abstractmethod
    def encode(
        self, item: object, parameters: ParametersT, max_tokens: int | None = None
    ) -> EncodedT:
        """Check one input and cut it into windows, or raise `InputError`."""

    def token_limit(self, limit: int, parameters: ParametersT) -> int:
        """The tokens that one request may take, where a server allows `limit`."""
        return limit

    def is_repeatable(self, parameters: ParametersT) -> bool:
        """Whether the same input always gets the same result."""
        return True

    def first_windows(self, items: Sequence[object]) -> list[Window]:
        """A sample of what the model reads for these inputs."""
        return [self.encode(item, self.parameters_type()).windows[0] for item in items]

    @abstractmethod
    def decode(self, encoded: EncodedT, logits: Sequence[Floats], parameters: ParametersT) -> Any:
        """One input's result from each window's logits: [rows, outputs], a row per token or one."""

    def score(self, examples: Sequence[Example], results: Sequence[Any]) -> Scores:
        """Scores from 0 to 100, from results decoded with `scoring_parameters`."""
        raise DataError(NO_LABELS)

    def tuned(self, examples: Sequence[Example], results: Sequence[Any]) -> Self:
        """This task with the decoding settings, if it has any, that score best on these results."""
        return self

    @abstractmethod
    def agreement(self, reference: Sequence[Any], candidate: Sequence[Any]) -> Agreement:
        """Compare two runs over the same inputs, both decoded with `scoring_parameters`."""


AnyTask = Task[Any, Any, Any]


def softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights
