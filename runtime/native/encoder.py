"""Runs an encoder on the native kernels. Its small fp32 head stays on ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import groupby, pairwise
from typing import Any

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
from .exits import ExitingPlan, StoppingTexts, StoppingTokens
from .plan import POOL_WEIGHTS, Plan
from .pool import Programs
from .program import KernelThreads
from .stored import StoredGraph

_COPIES = ("Identity", "Concat")  # with one input, these change nothing
# A model this narrow takes less time for a small batch than handing the batch to a thread does.
_NARROW_WIDTH = 128
_EXITING_BATCH_TOKENS = 512  # the last layers have few rows left, and must still fill their tiles


class NativeEncoder(Runner):
    """Runs an encoder on the native kernels, including that of a generation model."""

    _exiting: ExitingPlan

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
        self._exiting_type = StoppingTexts if head.per_text else StoppingTokens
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
        pool = partial(
            Programs, self.plan, capacity=settings.max_length, reads_mark=head.reads_mark
        )
        self._for_states, self._for_head = pool(states), pool(list(self._results.values()))
        self._for_head.idle.put(self._for_head.take(1))  # so that an unsupported plan fails at load
        self._for_sums = self._for_picked_rows = None
        if head.gives_vectors and not self._head:
            last = family.states(plan := Plan(graph, family), max(tensors))[-1]
            self._for_sums = Programs(plan, [plan.weighted_sum(last)], settings.max_length)
            if getattr(settings, "pooling", None) == family.picked_token:
                last = family.states(plan := Plan(graph, family), max(tensors), pick_last=True)[-1]
                self._for_picked_rows = Programs(plan, [last], settings.max_length)

    def with_exits(self, exits: TokenExits | None) -> Runner:
        twin = copy(self)
        twin.exits = exits
        if exits:
            twin.batch_tokens = max(self.batch_tokens or 0, _EXITING_BATCH_TOKENS)
            twin._exiting = self._exiting_type(self._for_head, exits)
        return twin

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        if not self.exits:
            return split_logits(self.compute(pack(windows)), windows)
        logits, left = self._exiting.run(pack(windows), self.threads, self._logits)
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

    def _pooling_programs(self, window: Window) -> Programs | None:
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

    @contextmanager
    def _running(self, programs: Programs, inputs: Mapping[str, Ids]) -> Iterator[list[Floats]]:
        """Run a batch, and yield its results, which the next batch overwrites."""
        tokens, texts = len(inputs["input_ids"]), len(inputs["lengths"])
        with programs.lend(inputs) as program:
            self.threads.run(program.steps, tokens, texts)
            counts = (texts if rows.per_text else tokens for rows in programs.results)
            yield [each[:n] for each, n in zip(program.results, counts, strict=True)]
