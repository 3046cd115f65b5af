"""The ONNX back end, with no padding anywhere.

The tokens of a batch lie end to end, as [tokens, hidden]. Every operator works row by row, except
attention, which runs once per text. So nothing in a text's result depends on its neighbours.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...architectures.ops import Activation, Layer, Ops, Table
from ...checkpoints.weights import Weights
from ...runtime.repository.layout import TABLE_INDICES
from ...tasks.text.tokens import Floats
from .builder import GraphBuilder

#: How a precision multiplies rows by named [inputs, outputs] weights. The flag says that the rows
#: come from an activation.
Products = Callable[[GraphBuilder, str, Mapping[str, Floats], bool], list[str]]


def float_products(
    graph: GraphBuilder, rows: str, weights: Mapping[str, Floats], _: bool
) -> list[str]:
    return [
        graph.op("MatMul", rows, graph.weight(f"{name}.weight", weight), output=name)
        for name, weight in weights.items()
    ]


class Bias(NamedTuple):
    name: str
    values: Floats


@dataclass(frozen=True, eq=False)
class Rows:
    """`tensor + bias + residual`. The sum waits, as its reader can often do without it."""

    tensor: str
    bias: Bias | None = None
    residual: str | None = None
    is_picked: bool = False
    is_activated: bool = False


class OnnxOps(Ops[Rows]):
    def __init__(
        self, graph: GraphBuilder, weights: Weights, products: Products, marked: bool = False
    ) -> None:
        """With `marked`, texts are single, and their type ids mark the token to pick."""
        self.graph, self.weights, self.products = graph, weights, products
        self._marked = marked
        self._sums: dict[Rows, str] = {}

    def whole(self, x: Rows) -> str:
        if x not in self._sums:
            self._sums[x] = x.tensor
            for term in filter(None, [*self._bias(x), x.residual]):
                self._sums[x] = self.graph.op("Add", self._sums[x], term)
        return self._sums[x]

    def embed(self, *tables: Table) -> Rows:
        first, *others = (Rows(self._look_up(each)) for each in tables)
        for each in others:
            first = self.add(each, first)
        return first

    def norm(self, x: Rows, name: str) -> Rows:
        graph, (gain, bias) = self.graph, self.weights.get(name)
        terms = [
            graph.weight(f"{name}.gain", gain),
            graph.weight(f"{name}.bias", np.zeros_like(gain) if bias is None else bias),
        ]
        epsilon = self.weights.family.layer_norm_eps
        if x.residual:
            inputs = (x.tensor, x.residual, *terms, *self._bias(x))
            normed = graph.fused("SkipLayerNormalization", *inputs, epsilon=epsilon)
        else:
            normed = graph.op("LayerNormalization", self.whole(x), *terms, epsilon=epsilon)
        return Rows(normed, is_picked=x.is_picked)

    def linears(self, x: Rows, names: Sequence[str], outputs: int | None) -> list[Rows]:
        """A bias that waits in `x` is multiplied here and now, and joins each layer's own."""
        x = Rows(self.whole(x), is_picked=x.is_picked) if x.residual else x
        layers = {name: self.weights.get(name) for name in names}
        matrices = {name: each.weight.T for name, each in layers.items()}
        products = self.products(self.graph, x.tensor, matrices, x.is_activated)
        results = []
        for product, (name, (weight, bias)) in zip(products, layers.items(), strict=True):
            if x.bias:
                bias = x.bias.values @ weight.T + (0 if bias is None else bias)
            waiting = None if bias is None else Bias(f"{name}.bias", bias)
            results.append(Rows(product, waiting, is_picked=x.is_picked))
        return results

    def activate(self, x: Rows, activation: Activation) -> Rows:
        graph = self.graph
        if activation in ("relu", "tanh"):
            result = graph.op(activation.capitalize(), self.whole(x))
        else:
            inputs = [self.whole(x)] if x.residual else [x.tensor, *self._bias(x)]
            exact = "BiasGelu" if len(inputs) == 2 else "Gelu"
            result = graph.fused(exact if activation == "gelu" else "FastGelu", *inputs)
        return Rows(result, is_picked=x.is_picked, is_activated=activation != "tanh")

    def add(self, x: Rows, update: Rows) -> Rows:
        update = Rows(self.whole(update)) if update.residual else update
        return Rows(update.tensor, update.bias, self.whole(x), x.is_picked)

    def attend(self, query: Rows, key: Rows, value: Rows, layer: Layer) -> Rows:
        """A key's bias shifts all of a query's scores alike, which softmax ignores.

        The weights of the values sum to one, so their bias passes through.
        """
        keys, values = (self.whole(x) if x.residual else x.tensor for x in (key, value))
        mixed = self._mix(replace(query, tensor=self.whole(query)), keys, values, layer)
        return Rows(mixed, None if value.residual else value.bias, is_picked=query.is_picked)

    def pick(self, x: Rows) -> Rows:
        return Rows(self.graph.op("Gather", self.whole(x), self._picked_rows()), is_picked=True)

    def lstm(self, rows: str, weights: Sequence[str], width: int) -> str:
        """Both directions' states. It runs once per text, so no state passes between texts."""
        graph = self.graph

        def one_text(text: str) -> str:
            return graph.op("LSTM", text, *weights, direction="bidirectional", hidden_size=width)

        batch_of_one = graph.op("Unsqueeze", rows, graph.constant([1]))
        texts = graph.op("SplitToSequence", batch_of_one, "lengths", axis=0)
        return graph.op("ConcatFromSequence", graph.map_sequences(one_text, [texts]), axis=0)

    def _bias(self, x: Rows) -> list[str]:
        return [self.graph.weight(*x.bias)] if x.bias else []

    def _look_up(self, table: Table) -> str:
        rows = self.weights.table(table)
        rows = rows[:1] if self._marked and table == "token_types" else rows
        stored = self.graph.weight(f"embeddings.{table}", rows)
        return self.graph.op("Gather", stored, TABLE_INDICES[table]) if len(rows) > 1 else stored

    def _mix(self, query: Rows, keys: str, values: str, layer: Layer) -> str:
        graph = self.graph
        per_text = graph.map_sequences(
            partial(graph.fused, "MultiHeadAttention", num_heads=layer.heads),
            [
                self._split(query.tensor, graph.constant(1) if query.is_picked else "lengths"),
                self._split(keys, "lengths"),
                self._split(values, "lengths"),
            ],
        )
        mixed = graph.op("ConcatFromSequence", per_text, axis=1)
        return graph.op("Squeeze", mixed, graph.constant([0]))

    def _split(self, rows: str, lengths: str) -> str:
        """[tokens, hidden] to a sequence of [1, length, hidden], one per text."""
        batch_of_one = self.graph.op("Unsqueeze", rows, self.graph.constant([0]))
        return self.graph.op("SplitToSequence", batch_of_one, lengths, axis=1)

    def _picked_rows(self) -> str:
        """[texts]: each text's first token, or the one that is marked."""
        graph, axis = self.graph, self.graph.constant(0)
        starts = graph.op("CumSum", "lengths", axis, exclusive=1)
        if not self._marked:
            return starts
        marked = graph.op("Mul", "token_type_ids", "position_ids")
        from_here = graph.op("Gather", graph.op("CumSum", marked, axis, reverse=1), starts)
        shifted = graph.op("Pad", from_here, graph.constant([-1, 1]))  # from the next text on
        return graph.op("Add", starts, graph.op("Sub", from_here, shifted))
