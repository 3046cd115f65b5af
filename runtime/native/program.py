"""A transformer's parts as a list of kernel calls on buffers of its own, built once and run often.

One call into C then runs a whole pass. Calling each kernel from Python would have to win the GIL
back a hundred times a batch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tasks.text.tokens import Floats
from ._kernels import Step
from .memory import Arena
from .packing import DEPTH
from .stored import Linear, Norm, StoredGraph
from .threads import MAX_PARTS

_BLOCK_BYTES = 64 << 20


class Program:
    """For one batch at a time, of up to `capacity` rows."""

    def __init__(self, graph: StoredGraph, capacity: int) -> None:
        self.graph, self.capacity = graph, capacity
        self.steps: tuple[Step, ...] = ()
        self.width = graph.table("embeddings.words").shape[1]
        self._arena = Arena(_BLOCK_BYTES)
        self._buffers: dict[tuple[str, int], NDArray[Any]] = {}
        self._per_text = False  # whether the steps that follow have only a row for each text
        # A norm waits to be added, so that the product which follows can have it quantise too.
        self._waiting_norm: tuple[Floats, Norm] | None = None

    def buffer(self, name: str, width: int, dtype: type[np.generic] = np.float32) -> NDArray[Any]:
        """The same name and width give the same memory, so every layer reuses it."""
        if (name, width) not in self._buffers:
            matrix = self._arena.matrix(self.capacity, width, dtype, spread=width > 1)
            self._buffers[name, width] = matrix
        return self._buffers[name, width]

    def integers(self, name: str, width: int = 1) -> NDArray[np.int64]:
        return self.buffer(name, width, np.int64)

    def _scratch(self, floats: int) -> Floats:
        return self._arena.matrix(MAX_PARTS, floats, spread=True)

    def _embed(self) -> Floats:
        hidden, residual = self.buffer("hidden", self.width), dict[str, Floats]()
        tables = {
            "words": "input_ids",
            "token_types": "token_type_ids",
            "positions": "position_ids",
        }
        for part, indices in tables.items():
            if f"embeddings.{part}" in self.graph:
                table = self.graph.table(f"embeddings.{part}")
                rows = self.integers(indices if len(table) > 1 else "zeros")
                self._add("gather", inputs=table, indices=rows, outputs=hidden, **residual)
                residual = {"residual": hidden}
        self._normalise(hidden, "embeddings.norm")
        return hidden

    def _multiply(self, rows: Floats, linear: Linear, outputs: Floats, **more: Floats) -> Floats:
        quantised = {
            "quantised": self.buffer("quantised", -(-rows.shape[1] // DEPTH) * DEPTH, np.uint8),
            "row_scales": self.buffer("row_scales", 1),
        }
        quantising = {"smoothing": linear.smoothing, "zero_point": linear.zero_point, **quantised}
        if self._waiting_norm and self._waiting_norm[0] is rows:
            self._settle(**quantising)
        else:
            self._add("quantise", inputs=rows, **quantising)
        self._add("product", outputs=outputs, **quantised, **linear.buffers, **more)
        return outputs

    def _project(self, rows: Floats, *names: str, into: str = "wide") -> list[Floats]:
        """Several layers' outputs, from one product."""
        linear = self.graph.linear(*names)
        outputs = self._multiply(rows, linear, self.buffer(into, linear.width))
        return np.split(outputs, len(names), axis=1)

    def _update(self, hidden: Floats, rows: Floats, name: str, norm: str) -> None:
        self._multiply(rows, self.graph.linear(name), hidden, residual=hidden)
        self._normalise(hidden, norm)

    def _feed_forward(self, hidden: Floats, layer: str) -> None:
        expand = self.graph.linear(f"{layer}.expand")
        activation = self.graph.activation(f"{layer}.expand")
        wide = self._multiply(
            hidden, expand, self.buffer("wide", expand.width), activation=activation
        )
        self._update(hidden, wide, f"{layer}.contract", f"{layer}.output_norm")

    def _normalise(self, hidden: Floats, name: str) -> None:
        self._waiting_norm = hidden, self.graph.norm(name)

    def _settle(self, **quantising: Any) -> None:
        if self._waiting_norm:
            (rows, norm), self._waiting_norm = self._waiting_norm, None
            terms = {"gain": norm.gain, "bias": norm.bias, "epsilon": norm.epsilon}
            self._add("normalise", inputs=rows, outputs=rows, **terms, **quantising)

    def _add(self, kernel: str, **arguments: Any) -> None:
        self._settle()
        buffers = {name: each for name, each in arguments.items() if isinstance(each, np.ndarray)}
        numbers = {name: each for name, each in arguments.items() if name not in buffers}
        step = Step(self.graph.target, kernel, buffers, per_text=self._per_text, **numbers)
        self.steps += (step,)
