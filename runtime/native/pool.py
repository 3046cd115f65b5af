"""Lends out a plan's programs, each filled with one batch's inputs."""

import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from ...tasks.text.tokens import Ids
from .plan import PICKED, PICKED_POSITIONS, PREVIOUS_IDS, Input, Plan, Rows
from .program import Program


class Programs:
    """Keeps a pool of programs that compute `results`. It grows to the most that ran at once."""

    def __init__(
        self, plan: Plan, results: Sequence[Rows], capacity: int, *, reads_mark: bool = False
    ) -> None:
        # With `reads_mark`, the token to pick is the one whose type id is 1.
        self.plan, self.results, self.capacity = plan, results, capacity
        self._picks = any(call.arguments.get("indices") is PICKED for call in plan.calls)
        self._reads_mark = reads_mark
        self.idle: queue.LifoQueue[Program] = queue.LifoQueue()

    def take(self, tokens: int) -> Program:
        with suppress(queue.Empty):
            if (program := self.idle.get_nowait()).capacity >= tokens:
                return program
        capacity = self.capacity if tokens <= self.capacity else 1 << (tokens - 1).bit_length()
        return Program(self.plan, capacity, self.results)

    @contextmanager
    def lend(self, inputs: Mapping[str, Ids]) -> Iterator[Program]:
        program = self.take(len(inputs["input_ids"]))
        try:
            self.fill(program, inputs)
            yield program
        finally:
            self.idle.put(program)

    def fill(self, program: Program, inputs: Mapping[str, Ids]) -> None:
        ids, positions, texts = inputs["input_ids"], inputs["position_ids"], len(inputs["lengths"])
        for name, values in inputs.items():
            program[Input(name)][: len(values), 0] = values
        if (start := self.plan.start_token) is not None:
            program[PREVIOUS_IDS][: len(ids), 0] = np.where(positions, np.roll(ids, 1), start)
        if self._picks:
            picked = program[PICKED][:texts, 0] = self._picked_rows(inputs)
            program[PICKED_POSITIONS][:texts, 0] = positions[picked]

    def _picked_rows(self, inputs: Mapping[str, Ids]) -> Ids:
        starts: Ids = np.cumsum(inputs["lengths"]) - inputs["lengths"]
        if self._reads_mark:
            starts += np.add.reduceat(inputs["token_type_ids"] * inputs["position_ids"], starts)
        elif self.plan.family.picked_token == "lasttoken":
            starts += inputs["lengths"] - 1
        return starts
