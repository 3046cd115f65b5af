"""A family's pass as a torch module.

The weights stay in a transformers model, which loads, initialises and saves them. Only its forward
pass is replaced.
"""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ...checkpoints.config import ModelConfig
from .ops import TorchOps
from .packing import Packed, Picked


class PackedEncoder(nn.Module):
    def __init__(self, pretrained: Any, config: ModelConfig) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.config = config

    def find(self, name: str) -> Any:
        if self.pretrained.base_model is self.pretrained:
            name = name.removeprefix(f"{self.config.family.prefix}.")
        return attrgetter(name)(self.pretrained)

    def ops(
        self, batch: Packed, picked: Picked | None = None, visible: Tensor | None = None
    ) -> TorchOps:
        return TorchOps(self.config.family, self.find, self.training, batch, picked, visible)

    def states(
        self,
        batch: Packed,
        *,
        depth: int | None = None,
        picked: Picked | None = None,
        visible: Tensor | None = None,
    ) -> list[Tensor]:
        """The embeddings, and then each layer's output: of the last, only the `picked` rows."""
        ops = self.ops(batch, picked, visible)
        return [each.values for each in ops.family.states(ops, depth, picked is not None)]
