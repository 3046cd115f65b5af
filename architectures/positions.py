"""The ways in which attention learns where tokens are, other than a table of positions."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Relative:
    """A term of each score that depends on how far the query is after the key.

    With neither projection, `table` holds the term itself, for each head. Otherwise its rows are
    vectors: they are projected to keys that meet the query, and to queries that meet the key.
    """

    buckets: NDArray[np.int64]  # rows of `table`, for distances from 1 - longest to longest - 1
    table: str
    rows: int
    norm: str | None = None  # of the vectors
    key: str | None = None
    query: str | None = None
    heads: tuple[int, ...] = ()  # without projections, the layer's own columns of `table`

    @property
    def is_projected(self) -> bool:
        return bool(self.key or self.query)

    @property
    def shrinkage(self) -> float:
        """Each further product adds as much variance to a score as the first has."""
        return float((1 + bool(self.key) + bool(self.query)) ** -0.5)

    @property
    def middle(self) -> int:
        """The place in `buckets` of no distance."""
        return len(self.buckets) // 2


def distances(longest: int) -> NDArray[np.int64]:
    return np.arange(1 - longest, longest)


@cache
def rotary_table(base: float, head_size: int, longest: int) -> NDArray[np.float32]:
    """[positions, head size]: cosines, and then sines.

    Channel i of a head turns together with channel i + half. The angles are rounded to float32, as
    they were in training.
    """
    speeds = (base ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    angles = np.arange(longest, dtype=np.float32)[:, None] * speeds
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
