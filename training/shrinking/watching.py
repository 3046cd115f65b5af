"""A pass that shows what each half of a layer reads and writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torch import Tensor

from ...tasks.text.tokens import Window
from ..model.ops import Rows, TorchOps
from .model import Shrinkable


class Seen(NamedTuple):
    channels: Tensor  # what its writer reads
    residual: Tensor
    total: Tensor  # the residual plus the writer's update
    norm: str | None  # the one that gave the residual, if any did


@dataclass
class Watching(TorchOps):
    """For one batch. It relies on a writer's update going straight to `add`."""

    seen: dict[str, Seen] = field(default_factory=dict)  # by writer
    _last_linear: tuple[str, Tensor] | None = None
    _last_norm: tuple[str, Tensor] | None = None

    @classmethod
    def of(cls, model: Shrinkable, windows: Sequence[Window]) -> Self:
        return cls(model.family, model.find, False, *model.pack(windows))

    def through_layer(self, x: Rows, index: int) -> Rows:
        layers = self.family.layers
        is_picking = self.picked is not None and index == len(layers) - 1
        self.seen = {}
        return self.family.layer(self, x, layers[index], is_picking)

    def linears(self, x: Rows, names: Sequence[str], outputs: int | None) -> list[Rows]:
        self._last_linear = names[0], x.values
        return super().linears(x, names, outputs)

    def norm(self, x: Rows, name: str) -> Rows:
        normed = super().norm(x, name)
        self._last_norm = name, normed.values
        return normed

    def add(self, x: Rows, update: Rows) -> Rows:
        assert self._last_linear
        (writer, channels), total = self._last_linear, super().add(x, update)
        norm, normed = self._last_norm or (None, None)
        self.seen[writer] = Seen(
            channels, x.values, total.values, norm if normed is x.values else None
        )
        self._last_linear = self._last_norm = None
        return total
