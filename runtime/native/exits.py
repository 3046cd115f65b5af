"""Runs a batch with token exits, so that each later kernel call has fewer rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...architectures.ops import Layer
from ...tasks.text.tokens import Floats, Ids
from ...tasks.token_exits import TokenExits
from .plan import POOL_WEIGHTS, Input, Plan, Rows
from .pool import Programs
from .program import KernelThreads

MAY_STOP, ORIGINS = Input("may stop"), Input("origins")  # c/exits.h describes these
#: Computes the logits of the inputs that ran every layer, from their last states.
Head = Callable[[Mapping[str, Ids], Sequence[Floats]], Floats]


class ExitingPlan(Plan, ABC):
    def __init__(self, full: Programs, exits: TokenExits) -> None:
        # `full` runs the same model without exits.
        super().__init__(full.plan.graph, full.plan.family)
        self.exits, self._picks = exits, full.results[0].per_text
        last = self.family.states(self, pick_last=self._picks)[-1]
        self.programs = Programs(self, [last], full.capacity)

    @abstractmethod
    def run(
        self, inputs: Mapping[str, Ids], threads: KernelThreads, head: Head
    ) -> tuple[Floats, list[int]]:
        """Return the logits, and how many tokens were left at the start and after each exit."""


class StoppingTokens(ExitingPlan):
    """Has a kernel at each exit, which stops single tokens."""

    def __init__(self, full: Programs, exits: TokenExits) -> None:
        self._logits = Input("exit logits", exits.biases.shape[1] - 1, np.float32)
        #: For each exit's depth, the number of the batch's tokens that go on past it.
        self._rows_left = {depth: Input(f"rows left at {depth}") for depth in exits.depths.tolist()}
        super().__init__(full, exits)

    def exit_tokens(self, x: Rows, before: Layer) -> Rows:
        if before.index not in self._rows_left:
            return x
        at = list(self._rows_left).index(before.index)
        bias = self.exits.biases[at, None].copy()
        bias[0, -1] -= self.exits.threshold
        return self._call(
            "exit_tokens",
            Rows(x.width),
            inputs=x,
            weights=self.exits.weights[at],
            bias=bias,
            may_stop=MAY_STOP,
            origins=ORIGINS,
            indices=Input("position_ids"),
            lengths=Input("lengths"),
            logits=self._logits,
            rows_left=self._rows_left[before.index],
        )

    def run(
        self, inputs: Mapping[str, Ids], threads: KernelThreads, head: Head
    ) -> tuple[Floats, list[int]]:
        ids, lengths = inputs["input_ids"], inputs["lengths"]
        may_stop = self.exits.may_stop(ids, lengths).repeat(lengths)
        given: Any = {**inputs, MAY_STOP.name: may_stop, ORIGINS.name: np.arange(len(ids))}
        with self.programs.lend(given) as program:
            threads.run(program.steps, len(ids), len(lengths))
            left = [len(ids), *(int(program[each][0, 0]) for each in self._rows_left.values())]
            logits, [last] = program[self._logits][: len(ids)].copy(), program.results
            logits[program[ORIGINS][: left[-1], 0]] = head({}, [last[: left[-1]]])
        return logits, left


class _Pause(NamedTuple):
    calls: int  # how many of the plan's calls come before it
    states: Rows  # what the next layer reads
    sums: Rows  # of each text's `states`


class StoppingTexts(ExitingPlan):
    """Pauses at each exit, and takes the texts that stop there out of the batch."""

    def __init__(self, full: Programs, exits: TokenExits) -> None:
        self._pauses: list[_Pause] = []
        super().__init__(full, exits)

    def exit_tokens(self, x: Rows, before: Layer) -> Rows:
        if before.index in self.exits.depths:
            sums = self.weighted_sum(x)
            self._pauses.append(_Pause(len(self.calls), x, sums))
        return x

    def run(
        self, inputs: Mapping[str, Ids], threads: KernelThreads, head: Head
    ) -> tuple[Floats, list[int]]:
        exits, lengths, done = self.exits, inputs["lengths"], 0
        may_stop, left = exits.may_stop(inputs["input_ids"], lengths), [len(inputs["input_ids"])]
        logits = np.empty((len(lengths), exits.biases.shape[1]), np.float32)
        origins = np.arange(len(lengths))  # the index in the batch of each text that is left
        with self.programs.lend(inputs) as program:
            program[POOL_WEIGHTS][: left[0]] = 1
            for number, (calls, states, sums) in enumerate(self._pauses):
                threads.run(program.steps[done:calls], left[-1], len(origins))
                means = np.divide(program[sums][: len(origins)], lengths[:, None], dtype=np.float32)
                logits[origins], needs = exits.of_texts(number, means)
                goes_on = ~(may_stop[origins] & (needs < exits.threshold))
                rows, done = np.flatnonzero(goes_on.repeat(lengths)), calls
                if not len(rows):
                    return logits, left + [0] * (len(self._pauses) - number)
                if not goes_on.all():
                    origins, lengths = origins[goes_on], lengths[goes_on]
                    inputs = {k: lengths if k == "lengths" else x[rows] for k, x in inputs.items()}
                    program[states][: len(rows)] = program[states][rows]
                    self.programs.fill(program, inputs)
                left.append(len(rows))
            threads.run(program.steps[done:], left[-1], len(origins))
            last = program.results[0][: len(origins) if self._picks else left[-1]]
            logits[origins] = head(inputs, [last])
        return logits, left
