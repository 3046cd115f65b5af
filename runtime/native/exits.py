"""Adds token exits to a plan, so that each later kernel call has fewer rows."""

from typing import NamedTuple

import numpy as np

from ...architectures.family import Family
from ...architectures.ops import Layer
from ...tasks.token_exits import TokenExits
from .plan import Input, Plan, Rows
from .stored import StoredGraph

MAY_STOP, ORIGINS = Input("may stop"), Input("origins")  # c/exits.h describes these


class ExitingPlan(Plan):
    def __init__(self, graph: StoredGraph, family: Family, exits: TokenExits) -> None:
        super().__init__(graph, family)
        self.exits = exits
        self.logits = Input("exit logits", exits.biases.shape[1] - 1, np.float32)
        #: For each exit's depth, the number of the batch's tokens that go on past it.
        self.rows_left = {depth: Input(f"rows left at {depth}") for depth in exits.depths.tolist()}

    def exit_tokens(self, x: Rows, before: Layer) -> Rows:
        if before.index not in self.rows_left:
            return x
        at = list(self.rows_left).index(before.index)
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
            logits=self.logits,
            rows_left=self.rows_left[before.index],
        )


class Pause(NamedTuple):
    calls: int  # how many of the plan's calls come before it
    states: Rows  # what the next layer reads
    sums: Rows  # of each text's `states`


class PausingPlan(Plan):
    """Marks where a pass pauses at an exit, so that the caller can take whole texts out of it."""

    def __init__(self, graph: StoredGraph, family: Family, exits: TokenExits) -> None:
        super().__init__(graph, family)
        self.exits, self.pauses = exits, list[Pause]()

    def exit_tokens(self, x: Rows, before: Layer) -> Rows:
        if before.index in self.exits.depths:
            sums = self.weighted_sum(x)
            self.pauses.append(Pause(len(self.calls), x, sums))
        return x
