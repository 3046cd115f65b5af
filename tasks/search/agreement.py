"""Compares two rerankers without labels, by how well one orders what the other finds relevant."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .metrics import Values

# A passage's gain grows by e to this power with each standard deviation of the reference's logits.
_SHARPNESS = 2


def by_query(pairs: Sequence[Mapping[str, str]]) -> list[list[int]]:
    """Return the indices of each query's pairs."""
    groups = defaultdict[str, list[int]](list)
    for index, pair in enumerate(pairs):
        groups[pair["text"]].append(index)
    return list(groups.values())


def ranking_agreement(
    groups: Sequence[Sequence[int]], reference: ArrayLike, candidate: ArrayLike
) -> Values:
    """Return, for each group of pairs, the nDCG of the candidate's order, from 0 to 1.

    The gains come from the reference's logits. So losing its clear favourite costs most, and
    swapping a near tie, or two passages that it has ruled out, costs almost nothing.
    """
    from sklearn.metrics import ndcg_score  # slow to import

    wanted, found = np.asarray(reference, float), np.asarray(candidate, float)
    exponents = _SHARPNESS * wanted / (wanted.std() or 1)
    return np.array(
        [
            ndcg_score([np.exp(exponents[group] - exponents[group].max())], [found[group]])
            for group in map(list, groups)
        ]
    )
