"""Trains a pruned model to match the original's outputs and hidden states."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...tasks.base import Scores
from ...tasks.text.tokens import Floats, Window
from ..model.ops import Rows
from .model import Outputs, Shrinkable
from .ranking import Batches
from .recipe import ShrinkRecipe
from .variants import Variants

#: Computes the original's hidden states with the int8 kernels.
QuickStates = Callable[[Sequence[Window]], list[Floats]]

_MATCHED_STATES = 4


@dataclass(frozen=True)
class Stream:
    """Schedules distillation as one continuous stream of shuffled passes over the windows."""

    recipe: ShrinkRecipe
    peak_rate: float
    steps: int
    window_count: int

    def batches(self, first_step: int) -> Iterator[list[int]]:
        size, seed = self.recipe.batch_size, self.recipe.seed
        orders = (
            np.random.default_rng([seed, at]).permutation(self.window_count) for at in count()
        )
        indices = islice(chain.from_iterable(orders), first_step * size, None)
        return (list(islice(indices, size)) for _ in range(first_step, self.steps))

    def milestone(self, steps_done: int) -> None:
        """Never score during training, because a stage is scored when it ends, as it is served."""


class Distillation:
    """Computes the distillation loss.

    The original model is run on every batch, so each pass can use new variants of the texts.
    """

    main_score = ""

    @torch.no_grad()
    def __init__(
        self,
        original: Shrinkable,
        quick_states: QuickStates | None,
        variants: Variants,
        recipe: ShrinkRecipe,
        sample: Batches,
    ) -> None:
        self._original, self._variants = original, variants
        self._quick_states, self.recipe = quick_states, recipe
        depth = max(original.checkpoint.read_states)
        self._matched = range(depth, 0, -max(depth // _MATCHED_STATES, 1))
        found = []
        for batch in sample:
            states, outputs = self.teach(batch)
            # QA's rows vary in length.
            numbers = outputs.values[:, : 1 if outputs.compete else None]
            found.append([*(states[at].float() for at in self._matched), numbers])
        # Weight each channel by its inverse variance, or a few huge ones would dominate the loss.
        *joined, numbers = map(torch.cat, zip(*found, strict=True))
        variances = [each.var(0, correction=0) for each in joined]
        self._channel_weights = [1 / (each + 0.1 * each.median() + 1e-12) for each in variances]
        self._output_variance = float((numbers - numbers.mean(0)).square().mean()) + 1e-12

    def load(self, indices: Sequence[int], step: int) -> list[Window]:
        rng = np.random.default_rng([self.recipe.seed, step, 1])
        return [self._variants.draw(at, self.recipe.variants or 0, rng) for at in indices]

    def length(self, item: Window) -> int:
        return len(item)

    def target_counts(self, items: Sequence[Window]) -> list[int]:
        return [len(items)]

    def loss_sums(self, model: nn.Module, items: Sequence[Window]) -> Tensor:
        wanted_states, wanted = self.teach(items)
        states, outputs = model(*self._original.pack(items))
        return self._loss(states, outputs, dict(enumerate(wanted_states)), wanted) * len(items)

    def _loss(
        self,
        states: Sequence[Tensor],
        outputs: Outputs,
        wanted_states: Mapping[int, Tensor],
        wanted: Outputs,
    ) -> Tensor:
        if wanted.compete:
            temperature = self.recipe.temperature
            ours, theirs = (
                (each.values / temperature).log_softmax(-1) for each in (outputs, wanted)
            )
            loss = temperature**2 * functional.kl_div(
                ours, theirs, reduction="batchmean", log_target=True
            )
        else:
            loss = functional.mse_loss(outputs.values, wanted.values) / self._output_variance
        errors = [
            ((states[at] - wanted_states[at]).square().mean(0) * weights).mean()
            for at, weights in zip(self._matched, self._channel_weights, strict=True)
        ]
        return loss + self.recipe.state_weight * torch.stack(errors).mean()

    def dev_scores(self, model: nn.Module) -> Scores:
        raise NotImplementedError("the schedule has no milestones")

    @torch.no_grad()
    def teach(self, windows: Sequence[Window]) -> tuple[list[Tensor], Outputs]:
        """Return the original's hidden states and outputs."""
        batch, picked = self._original.pack(windows)
        if not self._quick_states:
            found: tuple[list[Tensor], Outputs] = self._original(batch, picked)
            return found
        states = list(map(torch.from_numpy, self._quick_states(windows)))
        ops = self._original.ops(batch, picked)
        return states, self._original.outputs(ops, [Rows(each) for each in states])
