"""The schedule of fine-tuning: whole, shuffled passes over the items."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..recipe import Recipe


@dataclass(frozen=True)
class Epochs:
    recipe: Recipe
    epochs: int
    peak_rate: float
    item_count: int
    is_scored: bool = True  # on dev, after each epoch

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.item_count / self.recipe.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def rate(self, step: int) -> float:
        return self.peak_rate * self.recipe.rate_share(step, self.steps)

    def batches(self, first_step: int) -> Iterator[list[int]]:
        first_epoch, skipped = divmod(first_step, self.steps_per_epoch)
        size = self.recipe.batch_size
        for epoch in range(first_epoch, self.epochs):
            order = np.random.default_rng([self.recipe.seed, epoch]).permutation(self.item_count)
            for start in range(skipped * size, self.item_count, size):
                yield order[start : start + size].tolist()
            skipped = 0

    def milestone(self, steps_done: int) -> str | None:
        epoch, extra_steps = divmod(steps_done, self.steps_per_epoch)
        return None if extra_steps or not self.is_scored else f"Epoch {epoch}"
