"""An encoder on the native kernels. Its head, which is small and in fp32, stays on ONNX Runtime."""

import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...tasks.settings import TaskSettings
from ...tasks.text.tokens import Floats, Ids, Window
from ..repository.layout import INPUT_NAMES, OUTPUT_NAME
from ..runners.onnx_runtime import open_session, pack, split_logits
from .packing import attention_scratch
from .program import Program
from .stored import StoredGraph
from .threads import KernelThreads


class EncoderProgram(Program):
    """`results` has the states that `kept` names; or, for generation, the source's entries."""

    def __init__(self, graph: StoredGraph, capacity: int, kept: Sequence[str]) -> None:
        super().__init__(graph, capacity)
        self.results: dict[str, Floats] = {}
        self._heads = graph.heads()
        longest = min(capacity, len(graph.table("embeddings.positions")))
        self._room = self._scratch(attention_scratch(longest, self.width // self._heads))

        hidden = self._embed()
        for index, state in enumerate(state_names(graph)):
            if index:
                hidden = self._attend(hidden, f"layer.{index - 1}")
                self._feed_forward(hidden, f"layer.{index - 1}")
            if state in kept:
                self.results[state] = hidden if index == graph.depth else self._copy(hidden, state)
        if not kept:
            names = graph.weights_like(r"cross\.\d+\.(key|value)")
            entries = self.buffer("entries", len(names) * self.width)
            self.results[OUTPUT_NAME] = self._multiply(hidden, graph.linear(*names), entries)
        self._settle()

    @property
    def reads_one_row(self) -> bool:
        return self._per_text

    def _attend(self, hidden: Floats, layer: str) -> Floats:
        query, key, value = (f"{layer}.{part}" for part in ("query", "key", "value"))
        if f"{key}.smoothing" in self.graph:  # the last layer, if only one token of a text is read
            keys, values = self._project(hidden, key, value)
            self._per_text = True
            hidden = self._copy(hidden, "read", self.integers("read_rows"))
            [queries] = self._project(hidden, query, into="query")
        else:
            queries, keys, values = self._project(hidden, query, key, value)
        # A head's result takes the place of its queries, which are in the cache and now spent.
        planes = {"inputs": queries, "keys": keys, "values": values, "outputs": queries}
        lengths = self.integers("lengths")
        self._add("attend", lengths=lengths, scratch=self._room, heads=self._heads, **planes)
        self._update(hidden, queries, f"{layer}.attention_out", f"{layer}.attention_norm")
        return hidden

    def _copy(self, rows: Floats, name: str, indices: Ids | None = None) -> Floats:
        if indices is None:
            indices = np.arange(self.capacity)[:, None]
        self._add("gather", inputs=rows, indices=indices, outputs=self.buffer(name, self.width))
        return self.buffer(name, self.width)


def state_names(graph: StoredGraph) -> list[str]:
    """Of the embeddings, and then of each layer's output."""
    norms = ["embeddings.norm", *(f"layer.{index}.output_norm" for index in range(graph.depth))]
    return [graph.norm(name).output for name in norms]


class NativeEncoder:
    """A runner, and also the encoder of a generation model."""

    batch_tokens = 192  # weights are fetched ahead, so a larger batch only spills from the cache

    def __init__(self, graph: StoredGraph, settings: TaskSettings, cores: int) -> None:
        self.name = f"native-{graph.target}"
        self._graph, self._types_mark_row = graph, settings.task == "fill-mask"
        self._head: Any = None
        self._kept: list[str] = []
        if settings.task != "generation":
            head = graph.rest_after(state_names(graph))
            self._head = open_session(head.SerializeToString(), 1, graph.folder)
            self._kept = [each.name for each in head.graph.input]
        first = EncoderProgram(graph, settings.max_length, self._kept)  # this packs the weights
        self._capacity, self.threads = first.capacity, KernelThreads(cores, first.width)
        self._idle: queue.LifoQueue[EncoderProgram] = queue.LifoQueue()
        self._idle.put(first)

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        return split_logits(self.compute(pack(windows)), windows)

    def close(self) -> None:
        self.threads.close()

    def compute(self, inputs: Mapping[str, Ids]) -> Floats:
        tokens, lengths = len(inputs["input_ids"]), inputs["lengths"]
        with self._program(tokens) as program:
            for name in INPUT_NAMES:
                program.integers(name)[: len(inputs[name]), 0] = inputs[name]
            if program.reads_one_row:
                program.integers("read_rows")[: len(lengths), 0] = self._read_rows(inputs)
            self.threads.run(program.steps, tokens, len(lengths))
            rows = len(lengths) if program.reads_one_row else tokens
            results = {name: each[:rows].copy() for name, each in program.results.items()}
        if not self._head:
            return results[OUTPUT_NAME]
        given = {**inputs, **results}
        logits: Floats = self._head.run(None, {name: given[name] for name in self._kept})[0]
        return logits

    def _read_rows(self, inputs: Mapping[str, Ids]) -> Ids:
        starts: Ids = np.cumsum(inputs["lengths"]) - inputs["lengths"]
        if self._types_mark_row:
            starts += np.add.reduceat(inputs["token_type_ids"] * inputs["position_ids"], starts)
        return starts

    @contextmanager
    def _program(self, tokens: int) -> Iterator[EncoderProgram]:
        """There are as many as have ever run at once."""
        try:
            program = self._idle.get_nowait()
        except queue.Empty:
            program = EncoderProgram(self._graph, self._capacity, self._kept)
        if program.capacity < tokens:
            program = EncoderProgram(self._graph, 1 << (tokens - 1).bit_length(), self._kept)
        try:
            yield program
        finally:
            self._idle.put(program)
