"""Compares a shrunk model's results on the held-out inputs with the original's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..tasks.base import AnyTask
from ..tasks.search.agreement import ranking_agreement

_Z_90 = 1.282  # the normal distribution's 90th percentile
# The limits on agreement assume that four changed answers cost one right answer. A point of nDCG
# against the original costs up to a point against real labels, so it must count as four.
_NDCG_WEIGHT = 4
_PROBABILITIES = (1e-37, 1 - 1e-7)  # the nearest to 0 and to 1 that float32 holds


@dataclass
class Answers:
    """Compares each input's answer, by the task's own rules."""

    task: AnyTask
    wanted: Sequence[Any]  # the original's results

    def agreement(self, results: Sequence[Any]) -> float:
        """Return how closely the results match the original's, from 0 to 100."""
        return self.task.gate.similarity(self.wanted, results)

    def most_lost(self, before: Sequence[Any], after: Sequence[Any]) -> float:
        """Bound the points of agreement that are lost from `before` to `after`.

        The bound is paired by trial, and holds at 90% confidence. One loss is added, so that a few
        trials with no loss do not pass for proof.
        """
        same, total = np.array([self._trials(before), self._trials(after)]).transpose(2, 0, 1)
        lost = np.append(np.diff(total - same, axis=0), 1)
        return float(100 * (lost.sum() + _Z_90 * np.linalg.norm(lost)) / max(total[0].sum(), 1))

    def _trials(self, results: Sequence[Any]) -> ArrayLike:
        """Return [trials, 2]: how many decisions of each independent trial agree, of how many."""
        pairs = zip(self.wanted, results, strict=True)
        return [self.task.gate.agreement([theirs], [ours]) for theirs, ours in pairs]


@dataclass
class Rankings(Answers):
    """Compares each query's order of passages, which is all that a reranker's scores are for."""

    groups: Sequence[Sequence[int]]  # the indices of each query's pairs

    def agreement(self, results: Sequence[Any]) -> float:
        return max(100 * float(self._trials(results)[:, 0].mean()), 0)

    def _trials(self, results: Sequence[Any]) -> NDArray[np.float64]:
        kept = ranking_agreement(self.groups, self._logits(self.wanted), self._logits(results))
        return np.column_stack([1 - _NDCG_WEIGHT * (1 - kept), np.ones_like(kept)])

    def _logits(self, results: Sequence[Any]) -> NDArray[np.float64]:
        scores = np.array(list(map(self.task.choice, results)), float)
        if not self.task.settings.sigmoid:
            return scores
        scores = scores.clip(*_PROBABILITIES)
        return np.asarray(np.log(scores / (1 - scores)))
