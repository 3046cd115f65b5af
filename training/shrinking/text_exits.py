"""Trains the exits of a classifier or a reranker, at which all of a window's tokens stop together.

One window's exit changes nothing for another. So training runs every layer of every window, and
each exit learns from all of them.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...common.progress import Progress
from ...tasks.text.tokens import Floats, Ids, Window
from ..model.ops import Rows
from ..model.packing import Packed, Picked
from .exit_layers import TRAINING_THRESHOLD, ExitDistillation, WithExits, apply_exit
from .model import Outputs
from .needs import exit_depths
from .ranking import Batches

_RIDGE = 0.05  # for each window, on features of unit variance
_EXITS_WEIGHT = 0.3  # early logits can never be right, so their loss must not outweigh the last's
_NEEDED_QUANTILE = 0.9  # a reranker's passage is needed if about this share score lower


class WithTextExits(WithExits):
    def forward(  # type: ignore[override]
        self, batch: Packed, picked: Picked | None
    ) -> tuple[list[Tensor], Outputs, list[Tensor]]:
        """Return the states, the outputs, and each exit's [texts, logits + 1]."""
        (states, outputs), mean = self.model(batch, picked), self.model.ops(batch, picked).mean
        early = [
            apply_exit(layer, mean(Rows(states[int(depth)])).values)
            for depth, layer in self.layers.items()
        ]
        return states, outputs, early


class TextExitDistillation(ExitDistillation):
    """Distils into a `WithTextExits`, whose exits learn the original's logits and when to go on.

    A classifier's text needs the later layers if the exit's label is not the original's. A
    reranker's passage needs them if it is among the best, so only the others are ruled out.
    """

    student_type = WithTextExits
    fitted_samples = 12  # a window is one row to fit on, however many tokens it has

    @cached_property
    def _relevance(self) -> tuple[float, float]:
        """Return the slope and the offset from a reranker's logit to the need of that passage.

        They put the median passage at the threshold, whatever the scale of the model's logits.
        """
        windows = self._variants.sample(2 * self.recipe.sample_tokens, 0, [0])
        logits = [float(self.teach([window])[1].values) for window in windows]
        middle, high = np.quantile(logits, [0.5, _NEEDED_QUANTILE]).tolist()
        slope = -TRAINING_THRESHOLD / max(high - middle, 1e-6)
        return slope, -slope * high

    def _fit_layers(self, sample: Batches, progress: Progress) -> tuple[Ids, Floats, Floats]:
        depths, means, logits = exit_depths(len(self._original.family.layers)), [], []
        for windows in progress.track(sample, "Fitting the exits", len(sample)):
            states, outputs = self.teach(windows)
            mean = self._original.ops(*self._original.pack(windows)).mean
            means.append(torch.stack([mean(Rows(states[at].float())).values for at in depths]))
            logits.append(outputs.values)
        weights, biases = _ridge_regression(torch.cat(means, 1), torch.cat(logits))
        slope, offset = self._relevance if biases.shape[1] == 1 else (0, 0)
        weights = torch.cat([weights, slope * weights[:, :1]], 1)
        biases = torch.cat([biases, slope * biases[:, :1] + offset], 1)
        return np.array(depths), weights.cpu().numpy(), biases.cpu().numpy()

    def loss_sums(self, model: nn.Module, items: Sequence[Window]) -> Tensor:
        wanted_states, wanted = self.teach(items)
        states, outputs, early = model(*self._original.pack(items))
        loss = self._loss(states, outputs, dict(enumerate(wanted_states)), wanted)
        errors = torch.stack([self._exit_loss(each, wanted) for each in early])
        return (loss + _EXITS_WEIGHT * errors.mean()) * len(items)

    def _exit_loss(self, outputs: Tensor, wanted: Outputs) -> Tensor:
        logits, needs = outputs[:, :-1], outputs[:, -1]
        loss = self._output_loss(Outputs(logits, wanted.compete), wanted)
        if logits.shape[1] == 1:
            slope, offset = self._relevance
            is_needed = (slope * wanted.values[:, 0] + offset).sigmoid()
        else:
            is_needed = (logits.argmax(1) != wanted.values.argmax(1)).float()
            first, second = logits.detach().topk(2).values.T
            needs = needs - (first - second)  # as in `TokenExits.of_texts`
            # The softmax ignores a shift of all the logits, but a request may ask for them raw.
            loss = loss + functional.mse_loss(logits.mean(1), wanted.values.mean(1))
        return loss + functional.binary_cross_entropy_with_logits(needs, is_needed)


def _ridge_regression(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit [texts, logits] from each exit's [texts, width], and return the weights and biases."""
    mean, spread = inputs.mean(1, keepdim=True), inputs.std(1, keepdim=True) + 1e-3
    inputs, (count, width) = (inputs - mean) / spread, inputs.shape[1:]
    gram = inputs.mT @ inputs + _RIDGE * count * torch.eye(width, device=inputs.device)
    weights = torch.linalg.solve(gram, inputs.mT @ (targets - targets.mean(0))).mT / spread
    return weights, targets.mean(0) - (weights * mean).sum(2)
