"""An encoder with the head of a fine-tuning task."""

from typing import Any

import torch
from torch import Tensor

from ...architectures.heads import POOLED_HEADS, Head
from ...checkpoints.config import ModelConfig
from .encoder import PackedEncoder
from .packing import Packed


class TaskModel(PackedEncoder):
    """It gives logits with a row per text, or a row per token."""

    def __init__(self, pretrained: Any, config: ModelConfig, head: Head) -> None:
        super().__init__(pretrained, config)
        self._head = head

    def forward(self, batch: Packed) -> Tensor:
        family, part = self.config.family, self.pretrained.get_submodule
        is_pooled = self._head in POOLED_HEADS
        picked = batch.pick([[0]] * len(batch.lengths)) if is_pooled else None
        hidden = self.states(batch, picked=picked)[-1]
        if is_pooled:
            hidden = part(family.pooler_of(self._head))(hidden)
            hidden = getattr(torch, family.pooler_activation)(hidden)
        logits: Tensor = part(family.classifier_of(self._head))(self.drop(hidden)).float()
        return logits
