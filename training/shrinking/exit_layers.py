"""Runs a model in torch with its token exits in place, and distils the original into both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...architectures.ops import Layer
from ...common.progress import Progress
from ...tasks.text.tokens import Floats, Ids, Window
from ...tasks.token_exits import TokenExits
from ..model.linear import apply_linears, working_copy
from ..model.ops import Rows, TorchOps
from ..model.packing import Grid, Packed
from .distillation import Distillation
from .model import Outputs, Shrinkable
from .needs import Needs, fit_layers
from .ranking import Batches

# Other libraries and runners use no exit, and nor do unusual texts, so that is trained too.
_FULL_PATH_SHARE = 0.2
_THRESHOLD_SHIFTS = (-1.5, 1.5)  # each batch moves the threshold at random, in log-odds


class ExitedPass(NamedTuple):
    states: list[Tensor]
    origins: list[Tensor]  # for each state, the index in the batch of each of its rows
    needs: dict[int, Tensor]  # by an exit's depth, for the rows of the state at that depth
    outputs: Outputs


class WithExits(nn.Module):
    def __init__(self, model: Shrinkable, exits: TokenExits) -> None:
        super().__init__()
        self.model, self._exits = model, exits
        _, outputs, width = exits.weights.shape
        self.layers = nn.ModuleDict({str(x): nn.Linear(width, outputs) for x in exits.depths})
        for layer, *values in zip(self.layers.values(), exits.weights, exits.biases, strict=True):
            layer.load_state_dict(
                dict(zip(("weight", "bias"), map(torch.tensor, values), strict=True))
            )

    @property
    def exits(self) -> TokenExits:
        """Return the exits with the weights that they have now."""
        weights, biases = (
            np.stack(
                [getattr(layer, name).detach().cpu().numpy() for layer in self.layers.values()]
            )
            for name in ("weight", "bias")
        )
        return self._exits._replace(weights=weights, biases=biases)

    def forward(self, batch: Packed, shift: float) -> ExitedPass:
        """Run the batch, with the threshold moved by `shift`."""
        model, threshold = self.model, self._exits.threshold + shift
        ops = _ExitingOps(
            model.family, model.find, False, batch, exits=self.layers, threshold=threshold
        )
        ops.origins.append(torch.arange(len(batch.ids), device=batch.ids.device))
        states = model.family.states(ops)
        last = model.checkpoint.head.logits(model.family, ops, states[-1]).values.float()
        order = torch.cat([*ops.stopped, ops.origins[-1]]).argsort()
        outputs = model.from_logits(torch.cat([*ops.logits, last])[order], batch)
        return ExitedPass([each.values for each in states], ops.origins, ops.needs, outputs)


@dataclass(kw_only=True)
class _ExitingOps(TorchOps):
    """Does what the kernel in c/exits.h does. After an exit, `batch` has only the tokens left."""

    exits: nn.ModuleDict
    threshold: float
    origins: list[Tensor] = field(default_factory=list)
    needs: dict[int, Tensor] = field(default_factory=dict)
    stopped: list[Tensor] = field(default_factory=list)  # by exit, indices in the whole batch
    logits: list[Tensor] = field(default_factory=list)  # of the `stopped` tokens

    def exit_tokens(self, x: Rows, before: Layer) -> Rows:
        origins, batch = self.origins[-1], self.batch
        if (name := str(before.index)) in self.exits:
            weight, bias = map(self.exits[name].get_parameter, ("weight", "bias"))
            outputs = apply_linears(x.values, [(working_copy(weight), bias)])[0].float()
            self.needs[before.index] = outputs[:, -1]
            is_first = batch.positions == 0
            goes_on = (outputs[:, -1] >= self.threshold) | is_first | is_first.roll(-1)
            self.stopped.append(origins[~goes_on])
            self.logits.append(outputs[~goes_on, :-1])
            lengths = batch.grid.spread(goes_on, False).sum(1).tolist()
            kept = {x: getattr(batch, x)[goes_on] for x in ("ids", "type_ids", "positions")}
            self.batch = replace(
                batch, **kept, lengths=lengths, grid=Grid.of(lengths, origins.device)
            )
            x, origins = Rows(x.values.index_select(0, goes_on.nonzero()[:, 0])), origins[goes_on]
        self.origins.append(origins)
        return x


class ExitDistillation(Distillation):
    """Distils into a `WithExits`, whose exits also learn which tokens the original needs."""

    @cached_property
    def needs(self) -> Needs:
        windows = self._variants.sample(self.recipe.sample_tokens // 8, 0, [self.recipe.seed])
        return Needs.of_model(self._original, self.teach, windows)

    def fit_exits(self, sample: Batches, progress: Progress) -> tuple[Ids, Floats, Floats]:
        """Fit the exits' layers to the original, as the start of their training."""
        return fit_layers(self._original, self.teach, self.needs, sample, progress)

    def loss_sums(self, model: nn.Module, items: Sequence[Window]) -> Tensor:
        batch, _ = self._original.pack(items)
        wanted_states, wanted = self.teach(items)
        low, high = _THRESHOLD_SHIFTS
        full_path, draw = torch.rand(2).tolist()
        shift = -np.inf if full_path < _FULL_PATH_SHARE else low + draw * (high - low)
        states, origins, needs, outputs = model(batch, shift)
        left = {at: wanted_states[at].index_select(0, origins[at]) for at in self._matched}
        wanted_needs = self.needs.of(batch, wanted, list(needs))
        errors = [
            functional.binary_cross_entropy_with_logits(needs[depth], each[origins[depth]])
            for depth, each in zip(needs, wanted_needs, strict=True)
        ]
        loss = self._loss(states, outputs, left, wanted) + torch.stack(errors).mean()
        return loss * len(items)
