"""Defines the inputs that the gate tries for a task, and what counts as the same answer."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from .text.tokens import Window

NEAR_TIE = 0.8  # two answers nearly tie if the ratio of their probabilities is at least this


class Samples:
    """Splits the built-in texts into the pieces from which each task makes its sample inputs."""

    def __init__(self, passages: list[list[str]], remarks: list[str]) -> None:
        self.passages = passages  # each is a context, and then questions about it
        self.remarks = remarks
        self.contexts = [context for context, *_ in passages]
        self.sentences = [x for text in self.contexts for x in re.split(r"(?<=\w\w\.) ", text)]
        words = [text.split() for text in self.sentences + remarks if " " in text]
        self.halves = [(" ".join(x[: len(x) // 2]), " ".join(x[len(x) // 2 :])) for x in words]


class Agreement(NamedTuple):
    """Counts how many of one run's decisions another run repeats."""

    same: int
    total: int


@dataclass(frozen=True)
class GateRules:
    """Holds the default rules: inputs are plain text, and results agree if their `choice` does."""

    task: Any
    decisions = "labels"  # what `agreement` counts, for reports
    # The agreement, in percent, that export aims for even if the gate's minimum is lower.
    agreement_aim = 0.0
    probe_count = 12  # lower this if each probe has many rows of logits

    @property
    def error_aim(self) -> float:
        """Return the relative logit error that export aims for, though the gate allows more."""
        return math.inf

    @classmethod
    def sample_inputs(cls, settings: Any, texts: Samples) -> list[Any]:
        """Return inputs for int8's calibration, the gate and the probes."""
        return [*texts.remarks, *texts.sentences, *texts.contexts[::4]]

    @staticmethod
    def from_probe(texts: list[str]) -> Any:
        """Convert a probe's stored text, or pair of texts, to an input for this task."""
        return texts[0]

    def first_windows(self, items: Sequence[object]) -> list[Window]:
        """Return each input's first window, as a sample of what the model reads."""
        return [self.task.encode(item, self.task.parameters_type()).windows[0] for item in items]

    def is_near_tie(self, reference: Any, candidate: Any) -> bool:
        """Return whether two results that decide differently were each close to a tie."""
        return False

    def decisions_in(self, result: Any) -> Iterable[Any]:
        return [self.task.choice(result)]

    def agreement(self, reference: Sequence[Any], candidate: Sequence[Any]) -> Agreement:
        """Compare two runs over the same inputs, both decoded with `scoring_parameters`."""
        runs = (chain.from_iterable(map(self.decisions_in, x)) for x in (reference, candidate))
        same = [a == b for a, b in zip(*runs, strict=True)]
        return Agreement(sum(same), len(same))

    def kept_by_exits(self, full_path: Sequence[Any], exiting: Sequence[Any]) -> Agreement:
        """Compare a run with token exits to the same model's run without them."""
        return self.agreement(full_path, exiting)

    def similarity(self, reference: Sequence[Any], candidate: Sequence[Any]) -> float:
        """Return how closely the candidate's results match the reference's, from 0 to 100."""
        same, total = self.agreement(reference, candidate)
        return 100 * same / total if total else 100.0


def are_nearly_tied(first: Sequence[Any], second: Sequence[Any], key: str) -> bool:
    """Return whether each of two rankings scores the other's best entry near its own best."""
    return all(
        entry["score"] >= NEAR_TIE * ranking[0]["score"]
        for ranking, other in ((first, second), (second, first))
        for entry in ranking
        if entry[key] == other[0][key]
    )
