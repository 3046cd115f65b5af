"""Heads that are fitted to fixed vectors of unit length.

Targets are [rows, 1] with a label's index, or [rows, labels] with a 0 or a 1 under each.
"""

import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from ...tasks.text.tokens import Floats

COSINE_SCALE = 15  # logits for a cosine of 1
_INVERSE_PENALTY = 30
_NAME_WEIGHT = 0.4
_NEVER = -20  # the logit of a label that no row has
_NUMBERED = re.compile(r"(label|class)?[\W\d]*", re.IGNORECASE)


def label_words(label: str) -> str | None:
    """`card_arrival` and `CardArrival` as words. `3` and `LABEL_3` say nothing."""
    words = re.sub(r"[_\s]+|(?<=[a-z])(?=[A-Z])", " ", label).strip()
    return None if len(words) < 2 or _NUMBERED.fullmatch(words) else words


def logistic_head(vectors: Floats, targets: NDArray[Any], labels: int) -> tuple[Floats, Floats]:
    """Logistic regression's weight and bias. This is the baseline, when the vectors are frozen."""
    weight = np.zeros((labels, vectors.shape[1]), np.float32)
    bias = np.full(labels, _NEVER, np.float32)
    if targets.dtype.kind == "f":
        for label, holds in enumerate(targets.T):
            rows, offsets = logistic_head(vectors, holds[:, None].astype(int), 2)
            weight[label], bias[label] = rows[1] - rows[0], offsets[1] - offsets[0]
        return weight, bias

    present = np.unique(targets)
    bias[present] = 0
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=300)
            fitted.fit(vectors, targets[:, 0])
        halves = np.array([-0.5, 0.5] if len(present) == 2 else [1.0])  # two share one row
        weight[present], bias[present] = halves[:, None] * fitted.coef_, halves * fitted.intercept_
    return weight, bias


def nearest_mean_head(vectors: Floats, targets: NDArray[Any], names: Floats) -> Floats:
    """Each class points to its mean, drawn toward its name's vector. A name may be all zeros."""
    sums = np.zeros_like(names)
    np.add.at(sums, targets[:, 0], vectors)
    weight: Floats = COSINE_SCALE * normalize(normalize(sums) + _NAME_WEIGHT * names)
    return weight
