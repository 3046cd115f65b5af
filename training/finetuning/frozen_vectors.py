"""What the untrained encoder makes of a classifier's data: a baseline, and a head to start from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...checkpoints.vector_head import VectorHead
from ...tasks.base import AnyTask, Example
from ...tasks.progress import Progress
from ...tasks.text.tokens import Floats, Window
from ..model.pretrained import BaseCheckpoint, load_encoder
from ..model.vector_classifier import embed
from .data import TrainingData
from .linear_heads import COSINE_SCALE, logistic_head, starting_directions

_MOST_ROWS = 20_000  # more would hardly move a linear head


def first_windows(task: AnyTask, examples: Sequence[Example]) -> list[Window]:
    return task.first_windows([example.input for example in examples])


class FrozenVectors:
    """Rows are places in the data's items, where the labels' names come last."""

    def __init__(
        self, base: BaseCheckpoint, data: TrainingData, device: torch.device, progress: Progress
    ) -> None:
        self.pooling, self._labels = base.pooling or "mean", len(data.task.settings.labels)
        self._first_name = len(data.train)
        sample = np.random.default_rng(0).permutation(self._first_name)[:_MOST_ROWS]
        rows = [*sorted(sample), *range(self._first_name, len(data.items))]
        self._places = {row: at for at, row in enumerate(rows)}
        self._targets = np.stack([data.items[row].target for row in rows])
        windows = [data.items[row].windows[0] for row in rows]
        windows += [] if data.folds else first_windows(data.task, data.dev)
        vectors = embed(load_encoder(base).to(device), windows, self.pooling, progress)
        self._vectors = vectors[: len(rows)]
        self.dev = vectors[: len(data.dev)] if data.folds else vectors[len(rows) :]

    def baseline(self, rows: Sequence[int]) -> VectorHead:
        vectors, targets = self._of([row for row in rows if row < self._first_name])
        return VectorHead(self.pooling, *logistic_head(vectors, targets, self._labels))

    def start(self, rows: Sequence[int]) -> VectorHead:
        if self._targets.dtype.kind == "f":  # each label needs a bias of its own
            return VectorHead(self.pooling, *logistic_head(*self._of(rows), self._labels))
        names = np.zeros((self._labels, self._vectors.shape[1]), np.float32)
        vectors, targets = self._of([row for row in rows if row >= self._first_name])
        names[targets[:, 0]] = vectors
        weight = COSINE_SCALE * starting_directions(*self._of(rows), names)
        return VectorHead(self.pooling, weight, np.zeros(self._labels, np.float32))

    def _of(self, rows: Sequence[int]) -> tuple[Floats, NDArray[Any]]:
        places = [self._places[row] for row in rows if row in self._places]
        return self._vectors[places], self._targets[places]
