"""A checkpoint's encoder and head as an ONNX graph with no padding anywhere.

The tokens of a batch lie end to end, as [tokens, hidden]. Every operator works row by row, except
attention, which runs once per text. So nothing in a text's result depends on its neighbours.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

from onnx import TensorProto, helper

from ...architectures.heads import POOLED_HEADS
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.seq2seq import Seq2SeqWeights
from ...checkpoints.weights import Embeddings, Layer, Linear, Norm
from ...runtime.repository.layout import INPUT_NAMES, OUTPUT_NAME
from .builder import GraphBuilder
from .heads import add_head


class Products(Protocol):
    """How a precision multiplies rows by weights."""

    def __call__(self, graph: GraphBuilder, rows: str, linears: Mapping[str, Linear]) -> list[str]:
        """`rows` times each named layer's weight. Biases are left to the next fused operator."""


def float_products(graph: GraphBuilder, rows: str, linears: Mapping[str, Linear]) -> list[str]:
    return [
        graph.op("MatMul", rows, graph.weight(f"{name}.weight", linear.weight), output=name)
        for name, linear in linears.items()
    ]


def write_graph(checkpoint: Checkpoint, path: Path, products: Products = float_products) -> None:
    graph = GraphBuilder(path)
    is_pooled = checkpoint.head in (*POOLED_HEADS, "mask")
    states = Stack(graph, checkpoint, products).build(max(checkpoint.read_states), is_pooled)
    if isinstance(checkpoint.weights, Seq2SeqWeights) and checkpoint.settings.task == "generation":
        # The decoder needs only each of its layers' keys and values for the source.
        linears: dict[str, Linear] = {}
        for index in range(checkpoint.settings.cache[0]):
            cross = checkpoint.weights.cross_attention(index)
            linears |= {f"cross.{index}.key": cross.key, f"cross.{index}.value": cross.value}
        graph.op("Concat", *products(graph, states[-1], linears), axis=1, output=OUTPUT_NAME)
    else:
        add_head(graph, checkpoint, states)
    graph.save(
        inputs=[
            helper.make_tensor_value_info(
                name, TensorProto.INT64, ["texts" if name == "lengths" else "tokens"]
            )
            for name in INPUT_NAMES
        ],
        outputs=[
            helper.make_tensor_value_info(
                OUTPUT_NAME, TensorProto.FLOAT, ["texts" if is_pooled else "tokens", "outputs"]
            )
        ],
    )


class Stack:
    """The embeddings and layers of an encoder. A decoder shares most of the parts."""

    def __init__(self, graph: GraphBuilder, checkpoint: Checkpoint, products: Products) -> None:
        self._graph = graph
        self._config = checkpoint.config
        self._weights = checkpoint.weights
        self._products = products
        # A fill-mask model reads single texts, and its type ids mark the token to predict.
        self._types_mark_row = checkpoint.head == "mask"

    def build(self, depth: int, one_row: bool) -> list[str]:
        """The embeddings, and then each layer's output.

        With `one_row`, the last layer computes only the token of each text that is read.
        """
        states = [self._embed(self._weights.embeddings())]
        for index in range(depth):
            name, layer = f"layer.{index}", self._weights.layer(index)
            hidden = self._attention_block(states[-1], name, layer, one_row and index == depth - 1)
            states.append(self._feed_forward_block(hidden, name, layer))
        return states

    def _embed(self, tables: Embeddings) -> str:
        graph = self._graph
        words = graph.op("Gather", graph.weight("embeddings.words", tables.words), "input_ids")
        if tables.token_types is not None:
            table = tables.token_types[:1] if self._types_mark_row else tables.token_types
            types = graph.weight("embeddings.token_types", table)
            if len(table) > 1:
                types = graph.op("Gather", types, "token_type_ids")
            words = graph.op("Add", words, types)
        positions = graph.weight("embeddings.positions", tables.positions)
        positions = graph.op("Gather", positions, "position_ids")
        return self._add_and_norm(words, None, positions, "embeddings.norm", tables.norm)

    def _attention_block(self, hidden: str, name: str, layer: Layer, one_row: bool) -> str:
        graph = self._graph
        queries = {f"{name}.query": layer.query}
        keys_and_values = {f"{name}.key": layer.key, f"{name}.value": layer.value}
        if one_row:
            key, value = self._products(graph, hidden, keys_and_values)
            hidden = graph.op("Gather", hidden, self._read_rows())
            [query] = self._products(graph, hidden, queries)
        else:
            query, key, value = self._products(graph, hidden, queries | keys_and_values)

        query = self._with_bias(query, f"{name}.query", layer.query)
        per_text = graph.map_sequences(
            partial(graph.fused, "MultiHeadAttention", num_heads=self._config.num_attention_heads),
            [
                self._split(query, graph.constant(1) if one_row else "lengths"),
                self._split(key, "lengths"),
                self._split(value, "lengths"),
            ],
        )
        mixed = graph.op("ConcatFromSequence", per_text, axis=1)
        mixed = graph.op("Squeeze", mixed, graph.constant([0]))
        update = self._project(mixed, f"{name}.attention_out", layer.attention_out, layer.value)
        return self._add_and_norm(*update, hidden, f"{name}.attention_norm", layer.attention_norm)

    def _read_rows(self) -> str:
        """[texts]: each text's first token, or the one that is marked."""
        graph, axis = self._graph, self._graph.constant(0)
        starts = graph.op("CumSum", "lengths", axis, exclusive=1)
        if not self._types_mark_row:
            return starts
        marked = graph.op("Mul", "token_type_ids", "position_ids")
        from_here = graph.op("Gather", graph.op("CumSum", marked, axis, reverse=1), starts)
        shifted = graph.op("Pad", from_here, graph.constant([-1, 1]))  # from the next text on
        return graph.op("Add", starts, graph.op("Sub", from_here, shifted))

    def _split(self, rows: str, lengths: str) -> str:
        """[tokens, hidden] to a sequence of [1, length, hidden], one per text."""
        batch_of_one = self._graph.op("Unsqueeze", rows, self._graph.constant([0]))
        return self._graph.op("SplitToSequence", batch_of_one, lengths, axis=1)

    def _with_bias(self, rows: str, name: str, linear: Linear) -> str:
        return self._graph.op("Add", rows, self._graph.weight(f"{name}.bias", linear.bias))

    def _project(self, mixed: str, name: str, out: Linear, value: Linear) -> tuple[str, str]:
        """Attention's output product, and its bias.

        A key bias shifts all of a query's scores alike, which softmax ignores. Attention weights
        sum to one, so the value bias passes through and joins this one.
        """
        [update] = self._products(self._graph, mixed, {name: out})
        return update, self._graph.weight(f"{name}.bias", out.bias + value.bias @ out.weight)

    def _feed_forward_block(self, hidden: str, name: str, layer: Layer) -> str:
        graph = self._graph
        [wide] = self._products(graph, hidden, {f"{name}.expand": layer.expand})
        bias = graph.weight(f"{name}.expand.bias", layer.expand.bias)
        if self._config.hidden_act == "relu":
            wide = graph.op("Relu", graph.op("Add", wide, bias))
        else:
            exact = self._config.hidden_act == "gelu"  # the other names mean its tanh form
            wide = graph.fused("BiasGelu" if exact else "FastGelu", wide, bias)
        [update] = self._products(graph, wide, {f"{name}.contract": layer.contract})
        bias = graph.weight(f"{name}.contract.bias", layer.contract.bias)
        return self._add_and_norm(update, bias, hidden, f"{name}.output_norm", layer.output_norm)

    def _add_and_norm(
        self, update: str, bias: str | None, residual: str, name: str, norm: Norm
    ) -> str:
        return self._graph.fused(
            "SkipLayerNormalization",
            update,
            residual,
            self._graph.weight(f"{name}.gain", norm.gain),
            self._graph.weight(f"{name}.bias", norm.bias),
            *([bias] if bias else []),
            epsilon=self._config.layer_norm_eps,
        )
