"""An encoder on the native kernels. Its head, which is small and in fp32, stays on ONNX Runtime."""

import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...architectures.bart import Bart
from ...tasks.registry import task_type
from ...tasks.settings import TaskSettings
from ...tasks.text.tokens import Floats, Ids, Window
from ..repository.blueprint import Blueprint
from ..repository.layout import INPUT_NAMES, OUTPUT_NAME
from ..runners.onnx_runtime import open_session, pack, split_logits
from .plan import PICKED, PICKED_POSITIONS, Input, Plan
from .program import Program
from .stored import StoredGraph
from .threads import KernelThreads


class NativeEncoder:
    """A runner, and also the encoder of a generation model."""

    def __init__(
        self, graph: StoredGraph, blueprint: Blueprint, settings: TaskSettings, cores: int
    ) -> None:
        self.name, head = f"native-{graph.target}", task_type(settings.task).head
        # Weights are fetched ahead, so a larger batch only spills from the cache.
        self.batch_tokens = 192
        family, tensors, self._picks = blueprint
        self._types_mark_row = head == "mask"
        self.plan = Plan(graph, family)
        states = family.states(self.plan, max(tensors), self._picks)
        self._head: Any = None
        if isinstance(family, Bart) and head == "decoder":
            entries = family.source_entries(self.plan, states[-1])[0]
            self._results = {OUTPUT_NAME: entries.whole or entries}
        else:
            rest = graph.rest_after(set(tensors.values()))
            self._head = open_session(rest.SerializeToString(), 1, graph.folder)
            self._read = [each.name for each in rest.graph.input]
            self._results = {name: states[at] for at, name in tensors.items() if name in self._read}
        self._capacity, self.threads = settings.max_length, KernelThreads(cores, family.hidden_size)
        self._idle: queue.LifoQueue[Program] = queue.LifoQueue()
        self._idle.put(self._new_program(self._capacity))

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        return split_logits(self.compute(pack(windows)), windows)

    def close(self) -> None:
        self.threads.close()

    def compute(self, inputs: Mapping[str, Ids]) -> Floats:
        tokens, lengths = len(inputs["input_ids"]), inputs["lengths"]
        with self._program(tokens) as program:
            for name in INPUT_NAMES:
                program[Input(name)][: len(inputs[name]), 0] = inputs[name]
            if self._picks:
                picked = program[PICKED][: len(lengths), 0] = self._picked_rows(inputs)
                program[PICKED_POSITIONS][: len(lengths), 0] = inputs["position_ids"][picked]
            self.threads.run(program.steps, tokens, len(lengths))
            rows = len(lengths) if self._picks else tokens
            copies = (each[:rows].copy() for each in program.results)
            results = dict(zip(self._results, copies, strict=True))
        if not self._head:
            return results[OUTPUT_NAME]
        given = {**inputs, **results}
        logits: Floats = self._head.run(None, {name: given[name] for name in self._read})[0]
        return logits

    def _picked_rows(self, inputs: Mapping[str, Ids]) -> Ids:
        starts: Ids = np.cumsum(inputs["lengths"]) - inputs["lengths"]
        if self._types_mark_row:
            starts += np.add.reduceat(inputs["token_type_ids"] * inputs["position_ids"], starts)
        return starts

    def _new_program(self, capacity: int) -> Program:
        return Program(self.plan, capacity, list(self._results.values()))

    @contextmanager
    def _program(self, tokens: int) -> Iterator[Program]:
        """There are as many as have ever run at once."""
        try:
            program = self._idle.get_nowait()
        except queue.Empty:
            program = self._new_program(self._capacity)
        if program.capacity < tokens:
            program = self._new_program(1 << (tokens - 1).bit_length())
        try:
            yield program
        finally:
            self._idle.put(program)
