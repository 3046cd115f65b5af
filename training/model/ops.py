"""The torch back end. Rows have no padding outside attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ...architectures.family import Family
from ...architectures.ops import Activation, Layer, Ops, Table
from .blocks import attend, dropout
from .packing import Packed, Picked


class Rows(NamedTuple):
    values: Tensor  # [rows, width]
    picked: Picked | None = None  # if they are not all of the batch's tokens

    def holding(self, values: Tensor) -> "Rows":
        return Rows(values, self.picked)


@dataclass
class TorchOps(Ops[Rows]):
    family: Family
    find: Callable[[str], Any]  # a module or a tensor, by its name in a checkpoint
    training: bool
    batch: Packed
    picked: Picked | None = None
    #: [texts, queries or 1, keys]. By default, a query sees every token of its text.
    visible: Tensor | None = None

    def embed(self, *tables: Table) -> Rows:
        first, *others = map(self._look_up, tables)
        return Rows(sum(others, first))

    def norm(self, x: Rows, name: str) -> Rows:
        return x.holding(self.find(self.family.module(name))(x.values))

    def linears(self, x: Rows, names: Sequence[str], outputs: int | None) -> list[Rows]:
        return [x.holding(functional.linear(x.values, *self._weights(name))) for name in names]

    def activate(self, x: Rows, activation: Activation) -> Rows:
        if activation in ("relu", "tanh"):
            return x.holding(getattr(x.values, activation)())
        approximate = "none" if activation == "gelu" else "tanh"
        return x.holding(functional.gelu(x.values, approximate=approximate))

    def add(self, x: Rows, update: Rows) -> Rows:
        return x.holding(x.values + update.values)

    def attend(self, query: Rows, key: Rows, value: Rows, layer: Layer) -> Rows:
        visible = self.batch.grid.mask[:, None] if self.visible is None else self.visible
        return self._attend(query, key, value, layer, self.batch, visible)

    def pick(self, x: Rows) -> Rows:
        assert self.picked
        return Rows(x.values.index_select(0, self.picked.rows), self.picked)

    def dropout(self, x: Rows, rate: float) -> Rows:
        return x.holding(dropout(x.values, rate * self.training))

    def _attend(
        self, query: Rows, key: Rows, value: Rows, layer: Layer, read: Packed, visible: Tensor
    ) -> Rows:
        mixed = attend(
            query.values,
            key.values,
            value.values,
            queries=(query.picked or self.batch).grid,
            keys=read.grid,
            visible=visible,
            heads=layer.heads,
            rate=self.family.attention_probs_dropout_prob * self.training,
        )
        return query.holding(mixed)

    def _weights(self, name: str) -> tuple[Tensor, Tensor | None]:
        part = self.family.part(name)
        return self.find(part.weight), self.find(part.bias).view(-1) if part.bias else None

    def _look_up(self, table: Table) -> Tensor:
        module, batch = self.find(self.family.module(f"embeddings.{table}")), self.batch
        if table == "positions":
            return functional.embedding(batch.positions + self.family.first_position, module.weight)
        ids = batch.ids if table == "words" else batch.type_ids * (module.num_embeddings > 1)
        rows: Tensor = module(ids)  # which scales them, and keeps gradients from the padding row
        return rows
