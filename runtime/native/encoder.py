"""Runs an encoder on the native kernels. Its small fp32 head stays on ONNX Runtime."""

import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from itertools import groupby, pairwise
from typing import Any, cast

import numpy as np

from ...architectures.bart import Bart
from ...tasks.registry import task_type
from ...tasks.settings import TaskSettings
from ...tasks.text.tokens import Floats, Ids, Window
from ...tasks.token_exits import TokenExits
from ..repository.blueprint import Blueprint
from ..repository.layout import OUTPUT_NAME
from ..runners.base import Runner
from ..runners.onnx_runtime import open_session, pack, split_logits
from .exits import MAY_STOP, ORIGINS, ExitingPlan, PausingPlan
from .plan import PICKED, PICKED_POSITIONS, POOL_WEIGHTS, PREVIOUS_IDS, Input, Plan, Rows
from .program import KernelThreads, Program
from .stored import StoredGraph

_COPIES = ("Identity", "Concat")  # with one input, these change nothing
# A model this narrow takes less time for a small batch than handing the batch to a thread does.
_NARROW_WIDTH = 128
_EXITING_BATCH_TOKENS = 512  # the last layers have few rows left, and must still fill their tiles


class _Programs:
    """Keeps a pool of programs that compute `results`. It grows to the most that ran at once."""

    def __init__(self, plan: Plan, results: Sequence[Rows], capacity: int) -> None:
        self.plan, self.results, self.capacity = plan, results, capacity
        self.picks = any(call.arguments.get("indices") is PICKED for call in plan.calls)
        self.idle: queue.LifoQueue[Program] = queue.LifoQueue()

    def take(self, tokens: int) -> Program:
        with suppress(queue.Empty):
            if (program := self.idle.get_nowait()).capacity >= tokens:
                return program
        capacity = self.capacity if tokens <= self.capacity else 1 << (tokens - 1).bit_length()
        return Program(self.plan, capacity, self.results)


class NativeEncoder(Runner):
    """Runs an encoder on the native kernels, including that of a generation model."""

    _for_exits: _Programs

    def __init__(
        self, graph: StoredGraph, blueprint: Blueprint, settings: TaskSettings, cores: int
    ) -> None:
        self.name, head = f"native-{graph.target}", task_type(settings.task).head
        # Weights are prefetched, so a larger batch gains nothing and spills from the cache.
        # A pruned model's rows are narrower, so more of them fit.
        family, tensors, picks = blueprint
        self.batch_tokens = 384 if family.layer_sizes else 192
        if family.hidden_size <= _NARROW_WIDTH:
            self.batch_tokens, self.min_share_tokens = 1024, 512
        self._types_mark_row, self._per_text, self._picks = head.reads_mark, head.per_text, picks
        self.plan = Plan(graph, family)
        states = family.states(self.plan, max(tensors), picks)
        self._head: Any = None
        if isinstance(family, Bart) and head.generates:
            entries = family.source_entries(self.plan, states[-1])[0]
            self._results = {OUTPUT_NAME: entries.whole or entries}
        elif head.is_quantised:
            self._results = {OUTPUT_NAME: head.logits(family, self.plan, states[-1])}
        else:
            rest = graph.rest_after(set(tensors.values()))
            if not all(x.op_type in _COPIES and len(x.input) == 1 for x in rest.graph.node):
                self._head = open_session(rest.SerializeToString(), 1, graph.folder)
            self._read = [each.name for each in rest.graph.input]
            self._results = {name: states[at] for at, name in tensors.items() if name in self._read}
        self.threads = KernelThreads(cores, family.hidden_size)
        self._for_states = _Programs(self.plan, states, settings.max_length)
        self._for_head = _Programs(self.plan, list(self._results.values()), settings.max_length)
        self._for_head.idle.put(self._for_head.take(1))  # so that an unsupported plan fails at load
        self._for_sums = self._for_picked_rows = None
        if head.gives_vectors and not self._head:
            last = family.states(plan := Plan(graph, family), max(tensors))[-1]
            self._for_sums = _Programs(plan, [plan.weighted_sum(last)], settings.max_length)
            if getattr(settings, "pooling", None) == family.picked_token:
                last = family.states(plan := Plan(graph, family), max(tensors), pick_last=True)[-1]
                self._for_picked_rows = _Programs(plan, [last], settings.max_length)

    def with_exits(self, exits: TokenExits | None) -> Runner:
        twin = copy(self)
        twin.exits = exits
        if exits:
            twin.batch_tokens = max(self.batch_tokens or 0, _EXITING_BATCH_TOKENS)
            plan_type = PausingPlan if self._per_text else ExitingPlan
            plan = plan_type(self.plan.graph, self.plan.family, exits)
            last = plan.family.states(plan, pick_last=self._picks)[-1]
            twin._for_exits = _Programs(plan, [last], self._for_head.capacity)
        return twin

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        if not self.exits:
            return split_logits(self.compute(pack(windows)), windows)
        stopping = self._stopping_texts if self._per_text else self._stopping_tokens
        logits, left = stopping(pack(windows))
        if self.on_exits:
            self.on_exits([before - after for before, after in pairwise([*left, 0])])
        return split_logits(logits, windows)

    def run_pooled(self, windows: Sequence[Window]) -> list[Floats]:
        """Pool inside the call that runs the batch, so that no token's vector reaches Python."""
        outputs = []
        for programs, alike in groupby(windows, self._pooling_programs):
            group = list(alike)
            if not programs:
                outputs += super().run_pooled(group)
                continue
            weights = [x.pool.weights(x.pool.modes[0], len(x)) for x in group if x.pool]
            inputs = pack(group) | {POOL_WEIGHTS.name: np.concatenate(weights)}
            with self._running(programs, inputs) as [pooled]:
                outputs += list(pooled.copy())
        return outputs

    def _pooling_programs(self, window: Window) -> _Programs | None:
        """Return the programs that can pool a window, if any. Their results differ slightly.

        So the choice depends on the window alone, and never on the rest of its batch.
        """
        if not (pool := window.pool) or len(pool.modes) > 1 or pool.modes == ("max",):
            return None
        is_picked = pool.modes == (self.plan.family.picked_token,) and not pool.first_row
        if self._for_picked_rows and is_picked:
            return self._for_picked_rows  # their last layer computes only that token
        return self._for_sums

    def close(self) -> None:
        self.threads.close()

    def states(self, windows: Sequence[Window]) -> list[Floats]:
        """Return what `Family.states` does, up to the last state that the head reads."""
        with self._running(self._for_states, pack(windows)) as states:
            return [each.copy() for each in states]

    def compute(self, inputs: Mapping[str, Ids]) -> Floats:
        with self._running(self._for_head, inputs) as results:
            return self._logits(inputs, results) if self._head else results[0].copy()

    def _logits(self, inputs: Mapping[str, Ids], results: Sequence[Floats]) -> Floats:
        given = {**inputs, **dict(zip(self._results, results, strict=True))}
        logits: Floats = self._head.run(None, {name: given[name] for name in self._read})[0]
        return logits

    def _stopping_tokens(self, inputs: Mapping[str, Ids]) -> tuple[Floats, list[int]]:
        """Return the logits, and how many tokens were left at the start and after each exit."""
        plan, ids = cast(ExitingPlan, self._for_exits.plan), inputs["input_ids"]
        may_stop = plan.exits.may_stop(ids, inputs["lengths"]).repeat(inputs["lengths"])
        given: Any = {**inputs, MAY_STOP.name: may_stop, ORIGINS.name: np.arange(len(ids))}
        with self._program_for(self._for_exits, given) as program:
            self.threads.run(program.steps, len(ids), len(inputs["lengths"]))
            left = [len(ids), *(int(program[each][0, 0]) for each in plan.rows_left.values())]
            logits, [last] = program[plan.logits][: len(ids)].copy(), program.results
            logits[program[ORIGINS][: left[-1], 0]] = self._logits({}, [last[: left[-1]]])
        return logits, left

    def _stopping_texts(self, inputs: Mapping[str, Ids]) -> tuple[Floats, list[int]]:
        """Do the same for a head that answers for a whole text, whose tokens stop together."""
        plan, lengths = cast(PausingPlan, self._for_exits.plan), inputs["lengths"]
        exits, origins = plan.exits, np.arange(len(lengths))  # of the texts that are left
        may_stop, left = exits.may_stop(inputs["input_ids"], lengths), [len(inputs["input_ids"])]
        logits, done = np.empty((len(lengths), exits.biases.shape[1]), np.float32), 0
        with self._program_for(self._for_exits, inputs) as program:
            program[POOL_WEIGHTS][: left[0]] = 1
            for number, (calls, states, sums) in enumerate(plan.pauses):
                self.threads.run(program.steps[done:calls], left[-1], len(origins))
                means = np.divide(program[sums][: len(origins)], lengths[:, None], dtype=np.float32)
                logits[origins], needs = exits.of_texts(number, means)
                goes_on = ~(may_stop[origins] & (needs < exits.threshold))
                rows, done = np.flatnonzero(goes_on.repeat(lengths)), calls
                if not len(rows):
                    return logits, left + [0] * (len(plan.pauses) - number)
                if not goes_on.all():
                    origins, lengths = origins[goes_on], lengths[goes_on]
                    inputs = {k: lengths if k == "lengths" else x[rows] for k, x in inputs.items()}
                    program[states][: len(rows)] = program[states][rows]
                    self._fill(program, self._for_exits, inputs)
                left.append(len(rows))
            self.threads.run(program.steps[done:], left[-1], len(origins))
            last = program.results[0][: len(origins) if self._picks else left[-1]]
            logits[origins] = self._logits(inputs, [last])
        return logits, left

    @contextmanager
    def _running(self, programs: _Programs, inputs: Mapping[str, Ids]) -> Iterator[list[Floats]]:
        """Run a batch, and yield its results, which the next batch overwrites."""
        tokens, texts = len(inputs["input_ids"]), len(inputs["lengths"])
        with self._program_for(programs, inputs) as program:
            self.threads.run(program.steps, tokens, texts)
            counts = (texts if rows.per_text else tokens for rows in programs.results)
            yield [each[:n] for each, n in zip(program.results, counts, strict=True)]

    @contextmanager
    def _program_for(self, programs: _Programs, inputs: Mapping[str, Ids]) -> Iterator[Program]:
        """Lend out a program that holds the batch's inputs."""
        program = programs.take(len(inputs["input_ids"]))
        try:
            self._fill(program, programs, inputs)
            yield program
        finally:
            programs.idle.put(program)

    def _fill(self, program: Program, programs: _Programs, inputs: Mapping[str, Ids]) -> None:
        ids, positions, texts = inputs["input_ids"], inputs["position_ids"], len(inputs["lengths"])
        for name, values in inputs.items():
            program[Input(name)][: len(values), 0] = values
        if (start := self.plan.start_token) is not None:
            program[PREVIOUS_IDS][: len(ids), 0] = np.where(positions, np.roll(ids, 1), start)
        if programs.picks:
            picked = program[PICKED][:texts, 0] = self._picked_rows(inputs)
            program[PICKED_POSITIONS][:texts, 0] = positions[picked]

    def _picked_rows(self, inputs: Mapping[str, Ids]) -> Ids:
        starts: Ids = np.cumsum(inputs["lengths"]) - inputs["lengths"]
        if self._types_mark_row:
            starts += np.add.reduceat(inputs["token_type_ids"] * inputs["position_ids"], starts)
        elif self.plan.family.picked_token == "lasttoken":
            starts += inputs["lengths"] - 1
        return starts
