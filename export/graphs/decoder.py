"""One step of a decoder, for the rows of any number of requests, as an ONNX graph.

Keys and values lie in one cache that the graph only reads: [layers, 2, heads, slots, head size],
flattened to two axes. A row lists the slots of its earlier tokens, so beams share what they have in
common and nothing is moved when they are reordered. Attention runs once per request, over exactly
its own slots, so no result depends on the other requests.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.config import Seq2SeqConfig
from ...checkpoints.seq2seq import Seq2SeqWeights
from ...checkpoints.weights import Layer
from ...runtime.repository.layout import DECODER_INPUTS, DECODER_OUTPUTS
from .builder import GraphBuilder
from .packed import Products, Stack


def write_decoder(checkpoint: Checkpoint, path: Path, products: Products) -> None:
    graph = GraphBuilder(path)
    _Decoder(graph, checkpoint, products).build_step()
    shapes: list[list[str | int]] = [
        ["rows"],
        ["rows"],
        ["rows"],
        ["requests"],
        ["rows", "longest"],
        ["requests", 2],
        ["cached", "head"],
    ]
    graph.save(
        inputs=[
            helper.make_tensor_value_info(
                name, TensorProto.FLOAT if name == "cache" else TensorProto.INT64, shape
            )
            for name, shape in zip(DECODER_INPUTS, shapes, strict=True)
        ],
        outputs=[
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", f"{name}_width"])
            for name in DECODER_OUTPUTS
        ],
    )


class _Decoder(Stack):
    _config: Seq2SeqConfig
    _weights: Seq2SeqWeights

    def build_step(self) -> None:
        graph, (layers, self._heads, self._head_size) = self._graph, self._config.cache_shape
        cached = graph.op("Shape", "cache", end=1)
        self._slot_count = graph.op("Div", cached, graph.constant([2 * layers * self._heads]))
        self._past = [self._by_request(name) for name in ("past_slots", "position_ids")]
        self._sources = graph.op("SplitToSequence", "source_slots", axis=0, keepdims=0)

        hidden, entries = self._embed(self._weights.embeddings("decoder")), []
        for index in range(layers):
            name, layer = f"layer.{index}", self._weights.decoder_layer(index)
            hidden, *key_and_value = self._attend_to_output(hidden, index, layer)
            entries += key_and_value
            hidden = self._attend_to_source(hidden, index)
            hidden = self._feed_forward_block(hidden, name, layer)

        projection = self._weights.projection()
        [logits] = self._products(graph, hidden, {"vocabulary": projection})
        graph.op("Add", logits, graph.weight("vocabulary.bias", projection.bias), output="logits")
        graph.op("Concat", *entries, axis=1, output="entries")

    def _attend_to_output(self, hidden: str, index: int, layer: Layer) -> tuple[str, str, str]:
        """The new hidden rows, and this step's keys and values."""
        graph, name = self._graph, f"layer.{index}"
        parts = {f"{name}.{part}": getattr(layer, part) for part in ("query", "key", "value")}
        query, key, value = self._products(graph, hidden, parts)
        starts = [self._head_starts(index, part) for part in range(2)]

        def one_request(query: str, key: str, value: str, slots: str, positions: str) -> str:
            zero, one = graph.constant([0]), graph.constant([1])
            slots = graph.op("Slice", slots, zero, graph.op("Gather", positions, zero), one)
            slots = graph.op("Unsqueeze", slots, one)  # [beams, 1, earlier tokens]
            keys, values = (
                graph.op("Concat", self._read(start, slots), new, axis=2)
                for start, new in zip(starts, (key, value), strict=True)
            )
            return self._attention(query, keys, values)

        shape = graph.constant([-1, self._heads, 1, self._head_size])
        rows = (self._with_bias(query, f"{name}.query", layer.query), key, value)
        sequences = [self._by_request(graph.op("Reshape", each, shape)) for each in rows]
        mixed = graph.map_sequences(one_request, floats=sequences, integers=self._past)
        update = self._project(
            self._joined(mixed), f"{name}.attention_out", layer.attention_out, layer.value
        )
        return (
            self._add_and_norm(*update, hidden, f"{name}.attention_norm", layer.attention_norm),
            key,
            value,
        )

    def _attend_to_source(self, hidden: str, index: int) -> str:
        graph, name = self._graph, f"layer.{index}.cross"
        cross = self._weights.cross_attention(index)
        [query] = self._products(graph, hidden, {f"{name}.query": cross.query})
        starts = [self._head_starts(index, part) for part in range(2)]

        def one_request(query: str, bounds: str) -> str:
            first, stop = (graph.op("Gather", bounds, graph.constant(side)) for side in range(2))
            slots = graph.op("Range", first, stop, graph.constant(1))
            by_head = graph.op("Transpose", query, perm=[1, 0, 2])  # beams share the source
            mixed = self._attention(by_head, *(self._read(start, slots) for start in starts))
            return graph.op("Transpose", mixed, perm=[1, 0, 2])

        query = self._with_bias(query, f"{name}.query", cross.query)
        query = graph.op("Reshape", query, graph.constant([-1, self._heads, self._head_size]))
        mixed = graph.map_sequences(one_request, [self._by_request(query)], [self._sources])
        update = self._project(self._joined(mixed), f"{name}.out", cross.out, cross.value)
        return self._add_and_norm(*update, hidden, f"{name}.norm", cross.norm)

    def _attention(self, query: str, keys: str, values: str) -> str:
        scores = self._graph.fused(
            "FusedMatMul", query, keys, transB=1, alpha=self._head_size**-0.5
        )
        return self._graph.op("MatMul", self._graph.op("Softmax", scores, axis=-1), values)

    def _head_starts(self, layer: int, part: int) -> str:
        """[heads, 1]: where the slots of a layer's keys (0) or values (1) begin in the cache."""
        planes = (2 * layer + part) * self._heads + np.arange(self._heads)
        return self._graph.op("Mul", self._graph.constant(planes[:, None]), self._slot_count)

    def _read(self, head_starts: str, slots: str) -> str:
        return self._graph.op("Gather", "cache", self._graph.op("Add", head_starts, slots))

    def _by_request(self, rows: str) -> str:
        return self._graph.op("SplitToSequence", rows, "lengths", axis=0)

    def _joined(self, by_request: str) -> str:
        rows = self._graph.op("ConcatFromSequence", by_request, axis=0)
        return self._graph.op("Reshape", rows, self._graph.constant([-1, self._config.hidden_size]))
