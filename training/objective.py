"""The loss and the dev score of each fine-tuning task."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..tasks.base import AnyTask, Example, Scores
from ..tasks.supervision import IGNORED, Supervised
from ..tasks.tokens import Floats, Window
from .encoder import Packed

_DEV_BATCH_WINDOWS = 16


class TaskObjective:
    def __init__(
        self,
        task: AnyTask,
        items: Sequence[Supervised],
        dev: Sequence[Example],
        device: torch.device,
    ) -> None:
        self.lengths: Sequence[int] = [len(item.window) for item in items]
        self._task = task
        self._kind: str = task.settings.task
        self.main_score = task.main_score
        self._items = items
        self._dev = dev
        self._device = device
        self._parameters = task.parameters_type.parse(task.scoring_parameters)
        self._encoded_dev = [task.encode(example.input, self._parameters) for example in dev]

    def target_count(self, items: Sequence[int]) -> int:
        targets = np.concatenate([self._items[index].target for index in items])
        return int((targets != IGNORED).sum()) if self._kind == "ner" else len(targets)

    def loss_sum(self, model: nn.Module, items: Sequence[int]) -> Tensor:
        chosen = [self._items[index] for index in items]
        batch = Packed.of([item.window for item in chosen], self._device)
        targets = torch.from_numpy(np.concatenate([item.target for item in chosen]))
        targets = targets.to(self._device)
        logits = model(batch)
        if self._kind == "regression":
            return functional.mse_loss(logits.flatten(), targets, reduction="sum")
        if self._kind == "multi-label":
            return functional.binary_cross_entropy_with_logits(
                logits.flatten(), targets, reduction="sum"
            )
        if self._kind == "qa":  # a start and an end per text, each chosen among its own tokens
            logits = batch.spread(logits, -torch.inf).transpose(1, 2).flatten(0, 1)
        return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")

    def dev_scores(self, model: nn.Module) -> Scores:
        results = self.dev_results(model)
        return self._task.tuned(self._dev, results).score(self._dev, results)

    @torch.no_grad()
    def dev_results(self, model: nn.Module) -> list[Any]:
        """By the task's own decoding, as when the model is served."""
        model.eval()
        windows = sorted((w for each in self._encoded_dev for w in each.windows), key=len)
        logits: dict[Window, Floats] = {}
        for start in range(0, len(windows), _DEV_BATCH_WINDOWS):
            group = windows[start : start + _DEV_BATCH_WINDOWS]
            rows = model(Packed.of(group, self._device)).cpu()
            sizes = list(map(len, group)) if self._kind in ("ner", "qa") else 1
            logits |= zip(group, (part.numpy() for part in rows.split(sizes)), strict=True)
        return [
            self._task.decode(each, [logits[window] for window in each.windows], self._parameters)
            for each in self._encoded_dev
        ]
