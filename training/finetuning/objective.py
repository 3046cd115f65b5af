"""The loss and the dev score of each fine-tuning task."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ...architectures.heads import POOLED_HEADS
from ...tasks.base import AnyTask, Example, Logits, Scores
from ...tasks.supervision import IGNORED, Supervised
from ...tasks.text.tokens import Floats, Window
from ..model.packing import Packed

_DEV_BATCH_WINDOWS = 16


class TaskObjective:
    def __init__(
        self,
        task: AnyTask,
        items: Sequence[Supervised],
        dev: Sequence[Example],
        device: torch.device,
        margin: float = 0,
    ) -> None:
        """With one label to a text, `margin` is taken from its logit in training."""
        self._margin = margin
        self.pack: Callable[[Sequence[Window], torch.device], Packed] = Packed.of
        self._task = task
        self.main_score = task.main_score
        self.items = items
        self._dev = dev
        self._device = device
        self._parameters = task.parameters_type.parse(task.scoring_parameters)
        self._encoded_dev = [task.encode(example.input, self._parameters) for example in dev]

    def windows(self) -> list[Window]:
        """All that training and scoring will read."""
        return [window for each in (*self.items, *self._encoded_dev) for window in each.windows]

    def load(self, indices: Sequence[int], step: int) -> list[Supervised]:
        return [self.items[index] for index in indices]

    def length(self, item: Supervised) -> int:
        return len(item.windows) * max(map(len, item.windows))

    def target_counts(self, items: Sequence[Supervised]) -> list[int]:
        targets = np.concatenate([item.target for item in items])
        return [int((targets != IGNORED).sum()) if self._task.head == "token" else len(targets)]

    def loss_sums(self, model: Callable[[Packed], Tensor], items: Sequence[Supervised]) -> Tensor:
        batch = self.pack([window for item in items for window in item.windows], self._device)
        targets = torch.from_numpy(np.concatenate([item.target for item in items]))
        targets = targets.to(self._device)
        logits = model(batch)
        if self._task.loss == "squared-error":
            return functional.mse_loss(logits.flatten(), targets, reduction="sum")
        if self._task.loss == "binary-cross-entropy":
            return functional.binary_cross_entropy_with_logits(
                logits.flatten(), targets, reduction="sum"
            )
        if self._task.head == "span":  # a start and an end per text, each among its own tokens
            logits = batch.grid.spread(logits, -torch.inf).transpose(1, 2).flatten(0, 1)
        elif self._task.head == "choice":
            by_item = torch.split(logits.flatten(), [len(item.windows) for item in items])
            logits = pad_sequence(list(by_item), batch_first=True, padding_value=-torch.inf)
        elif self._margin:
            logits = logits - self._margin * functional.one_hot(targets, logits.shape[1])
        return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")

    def dev_scores(self, model: nn.Module) -> Scores:
        results = self.decode(self.dev_logits(model))
        return self._task.tuned(self._dev, results).score(self._dev, results)

    @torch.no_grad()
    def dev_logits(self, model: nn.Module) -> list[Logits]:
        model.eval()
        windows = sorted((w for each in self._encoded_dev for w in each.windows), key=len)
        logits: dict[Window, Floats] = {}
        for start in range(0, len(windows), _DEV_BATCH_WINDOWS):
            group = windows[start : start + _DEV_BATCH_WINDOWS]
            rows = model(self.pack(group, self._device)).cpu()
            sizes = 1 if self._task.head in POOLED_HEADS else list(map(len, group))
            logits |= zip(group, (part.numpy() for part in rows.split(sizes)), strict=True)
        return [[logits[window] for window in each.windows] for each in self._encoded_dev]

    def decode(self, logits: Sequence[Logits]) -> list[Any]:
        """By the task's own decoding, as when the model is served."""
        pairs = zip(self._encoded_dev, logits, strict=True)
        return [self._task.decode(*each, self._parameters) for each in pairs]
