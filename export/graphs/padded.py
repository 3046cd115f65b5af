"""The graph for GPUs: [texts, longest] with a mask, in standard operators only.

In fp16, only matrix products are halved. The residual stream, layer norms, the mask and softmax
stay fp32, which is where fp16 overflows.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...architectures.heads import POOLED_HEADS
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.weights import Layer, Linear
from ...runtime.repository.layout import OUTPUT_NAME, PADDED_INPUTS
from .builder import GraphBuilder
from .heads import add_head
from .packed import Stack, float_products

_MASKED_SCORE = -1e4  # finite in fp16, should a compiler halve it after all


def write_padded_graph(checkpoint: Checkpoint, path: Path, *, half: bool) -> None:
    graph = _StandardBuilder(path)
    stack = _PaddedStack(graph, checkpoint, half)
    states = stack.build(max(checkpoint.read_states), one_row=False)
    if checkpoint.head in POOLED_HEADS:
        states = [graph.op("Gather", states[-1], graph.constant(0), axis=1)]
    elif checkpoint.head == "mask":  # the type ids mark one token of each text
        marks = graph.op("Unsqueeze", graph.cast("token_type_ids"), graph.constant([2]))
        marked = graph.op("Mul", states[-1], marks)
        states = [graph.op("ReduceSum", marked, graph.constant([1]), keepdims=0)]
    else:
        rows = graph.constant([-1, checkpoint.config.hidden_size])
        read = checkpoint.read_states
        states = [graph.op("Reshape", x, rows) if at in read else x for at, x in enumerate(states)]
    add_head(graph, checkpoint, states, _padded_lstm)
    graph.save(
        inputs=[
            helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", "longest"])
            for name in PADDED_INPUTS
        ],
        outputs=[
            helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, ["rows", "outputs"])
        ],
    )


class _StandardBuilder(GraphBuilder):
    def fused(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Spelled out, in the patterns that TensorRT and ONNX Runtime fuse again."""
        if operator == "SkipLayerNormalization":
            update, residual, gain, bias, *update_bias = inputs
            update = self.op("Add", update, *update_bias) if update_bias else update
            rows = self.op("Add", update, residual)
            return self.op("LayerNormalization", rows, gain, bias, **attributes)

        def by(name: str, value: str, number: float) -> str:
            return self.op(name, value, self.constant(number, np.float32))

        rows = self.op("Add", *inputs) if len(inputs) == 2 else inputs[0]
        if operator == "FastGelu":
            inner = self.op("Add", rows, by("Mul", by("Pow", rows, 3), 0.044715))
            curve = self.op("Tanh", by("Mul", inner, math.sqrt(2 / math.pi)))
        else:
            curve = self.op("Erf", by("Div", rows, math.sqrt(2)))
        return by("Mul", self.op("Mul", rows, by("Add", curve, 1)), 0.5)


def _half_products(graph: GraphBuilder, rows: str, linears: Mapping[str, Linear]) -> list[str]:
    rows = graph.cast(rows, TensorProto.FLOAT16)
    weights = (graph.weight(f"{k}.weight", v.weight.astype(np.float16)) for k, v in linears.items())
    return [graph.cast(graph.op("MatMul", rows, weight)) for weight in weights]


class _PaddedStack(Stack):
    def __init__(self, graph: GraphBuilder, checkpoint: Checkpoint, half: bool) -> None:
        super().__init__(graph, checkpoint, _half_products if half else float_products)
        self._half = half
        longest = graph.op("Gather", graph.op("Shape", "input_ids"), graph.constant(1))
        graph.op("Range", graph.constant(0), longest, graph.constant(1), output="position_ids")
        hidden = graph.op("Sub", graph.constant(1, np.float32), graph.cast("attention_mask"))
        penalty = graph.op("Mul", hidden, graph.constant(_MASKED_SCORE, np.float32))
        self._penalty = graph.op("Unsqueeze", penalty, graph.constant([1, 2]))

    def _attention_block(self, hidden: str, name: str, layer: Layer, one_row: bool) -> str:
        graph, heads = self._graph, self._config.num_attention_heads
        size = self._config.hidden_size // heads
        parts = {f"{name}.{part}": getattr(layer, part) for part in ("query", "key", "value")}
        query, key, value = self._products(graph, hidden, parts)
        query = self._with_bias(query, f"{name}.query", layer.query)
        query = graph.op("Mul", query, graph.constant(size**-0.5, np.float32))

        def by_head(rows: str, order: list[int]) -> str:
            split = graph.op("Reshape", rows, graph.constant([0, 0, heads, size]))
            return graph.op("Transpose", split, perm=order)

        scores = self._multiply(by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1]))
        shares = graph.op("Softmax", graph.op("Add", scores, self._penalty), axis=-1)
        mixed = self._multiply(shares, by_head(value, [0, 2, 1, 3]))
        mixed = graph.op("Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = graph.op("Reshape", mixed, graph.constant([0, 0, heads * size]))
        update = self._project(mixed, f"{name}.attention_out", layer.attention_out, layer.value)
        return self._add_and_norm(*update, hidden, f"{name}.attention_norm", layer.attention_norm)

    def _multiply(self, *factors: str) -> str:
        graph = self._graph
        if not self._half:
            return graph.op("MatMul", *factors)
        return graph.cast(
            graph.op("MatMul", *(graph.cast(x, TensorProto.FLOAT16) for x in factors))
        )


def _padded_lstm(graph: GraphBuilder, rows: str, weights: Sequence[str], width: int) -> str:
    shape = graph.op("Concat", graph.op("Shape", "input_ids"), graph.constant([-1]), axis=0)
    by_step = graph.op("Transpose", graph.op("Reshape", rows, shape), perm=[1, 0, 2])
    counts = graph.op("ReduceSum", graph.cast("attention_mask"), graph.constant([1]), keepdims=0)
    lengths = graph.cast(counts, TensorProto.INT32)
    states = graph.op(
        "LSTM", by_step, *weights, lengths, direction="bidirectional", hidden_size=width
    )
    return graph.op("Transpose", states, perm=[2, 0, 1, 3])
