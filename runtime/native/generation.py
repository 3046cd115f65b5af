"""An encoder-decoder on the native kernels. The search and the cache's slots are as in seq2seq."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...tasks.generation import GenerationSettings
from ...tasks.text.tokens import Floats, Ids, Window
from ..repository.layout import DECODER_FILE, GRAPH_FILE, INPUT_NAMES
from ..runners.onnx_runtime import pack
from ..runners.seq2seq import Seq2SeqRunner, Stepper
from .encoder import NativeEncoder
from .program import Program
from .stored import StoredGraph

_FIRST_CAPACITY = 16  # rows
_SPARE_SCORES = 16  # the kernel rounds a row's scores up to whole vectors


class DecoderProgram(Program):
    def __init__(
        self, graph: StoredGraph, capacity: int, settings: GenerationSettings, cache: Floats
    ) -> None:
        super().__init__(graph, capacity)
        layers, self._heads, head_size = settings.cache
        self._longest = settings.max_length + 1
        self._scores = self._scratch(self._longest + _SPARE_SCORES)
        hidden = self._embed()
        for index, own_cache in enumerate(cache.reshape(layers, -1, head_size)):
            layer = f"layer.{index}"
            parts = (f"{layer}.{part}" for part in ("query", "key", "value"))
            queries, keys, values = self._project(hidden, *parts)
            self._attend(queries, own_cache, "past", keys=keys, values=values)
            self._update(hidden, queries, f"{layer}.attention_out", f"{layer}.attention_norm")
            [queries] = self._project(hidden, f"{layer}.cross.query")
            self._attend(queries, own_cache, "source")
            self._update(hidden, queries, f"{layer}.cross.out", f"{layer}.cross.norm")
            self._feed_forward(hidden, layer)
        [self.logits] = self._project(hidden, "vocabulary", into="logits")

    def fill(self, inputs: Mapping[str, Ids]) -> None:
        rows, past = len(inputs["input_ids"]), inputs["past_slots"]
        for name in INPUT_NAMES[:3]:
            self.integers(name)[:rows, 0] = inputs[name]
        self.integers("past", self._longest)[:rows, : past.shape[1]] = past
        self.integers("past")[:rows, 0] = inputs["position_ids"] + 1
        starts, stops = np.repeat(inputs["source_slots"], inputs["lengths"], axis=0).T
        offsets = np.arange((stops - starts).max())
        self.integers("source", self._longest)[:rows, : len(offsets)] = starts[:, None] + offsets
        self.integers("source")[:rows, 0] = stops - starts

    def _attend(self, queries: Floats, cache: Floats, kind: str, **own: Floats) -> None:
        self._add(
            "attend_to_cache",
            inputs=queries,
            outputs=queries,
            cache=cache,
            slots=self.integers(kind, self._longest),
            lengths=self.integers(kind),
            scratch=self._scores,
            heads=self._heads,
            **own,
        )


class NativeSeq2Seq(Seq2SeqRunner):
    def __init__(self, folder: Path, settings: GenerationSettings, target: str, cores: int) -> None:
        encoder = NativeEncoder(StoredGraph(folder / GRAPH_FILE, target), settings, cores)
        super().__init__(encoder, StoredGraph(folder / DECODER_FILE, target), settings)
        self.name = encoder.name

    def close(self) -> None:
        self.encoder.close()

    def encode(self, source: Window) -> Floats:
        entries: Floats = self.encoder.compute(pack([source]))
        return entries

    def stepper(self, cache: Floats) -> Stepper:
        program = DecoderProgram(self.decoder, _FIRST_CAPACITY, self.settings, cache)

        def step(inputs: Mapping[str, Ids]) -> tuple[Floats, None]:
            nonlocal program
            rows = len(inputs["input_ids"])
            if rows > program.capacity:
                program = DecoderProgram(self.decoder, 2 * rows, self.settings, cache)
            program.fill(inputs)
            self.encoder.threads.run(program.steps, rows, rows)
            return program.logits[:rows].copy(), None

        return step
