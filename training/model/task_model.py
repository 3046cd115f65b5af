"""An encoder with the head of a fine-tuning task."""

from typing import Any

from torch import Tensor

from ...architectures.heads import Head
from ...checkpoints.config import ModelConfig
from .encoder import PackedEncoder
from .packing import Packed


class TaskModel(PackedEncoder):
    """It gives logits with a row per text, or a row per token."""

    def __init__(self, pretrained: Any, config: ModelConfig, head: Head) -> None:
        super().__init__(pretrained, config)
        self._head = head

    def forward(self, batch: Packed) -> Tensor:
        family, picks = self.config.family, self.config.family.picks_for(self._head)
        ops = self.ops(batch, batch.pick([[0]] * len(batch.lengths)) if picks else None)
        return family.head(ops, family.states(ops, pick_last=picks)[-1], self._head).values.float()
