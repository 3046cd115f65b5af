"""Generating with a model that is in training, through the searches that serving uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...tasks.decoding import Prompt
from ...tasks.text.tokens import Ids
from ..model.packing import Packed, to_tensor
from .model import Seq2Seq


@torch.no_grad()
def write(model: Seq2Seq, prompts: Sequence[Prompt], device: torch.device) -> list[list[int]]:
    """Each prompt's token ids, with no dropout and no gradient."""
    was_training = model.training
    model.eval()
    cache = _Cache(model, Packed.of([prompt.source for prompt in prompts], device))
    live, position = list(prompts), 0
    while live:
        counts = [len(prompt.search.rows) for prompt in live]
        ids = np.concatenate([prompt.search.rows[:, -1] for prompt in live])
        languages = np.repeat([prompt.language for prompt in live], counts)
        inputs = (to_tensor(each, device) for each in (ids, languages, np.full_like(ids, position)))
        hidden = model.decode(model.embed("decoder", *inputs), cache.to_output, cache.to_source)
        logits = model.project(hidden).float().cpu().numpy()

        kept = []
        for prompt, stop, count in zip(live, np.cumsum(counts), counts, strict=True):
            parents = prompt.search.advance(logits[stop - count : stop])
            if prompt.search.output is None:
                kept.append(stop - count + parents)
        live, position = [each for each in live if each.search.output is None], position + 1
        if live:
            cache.keep(np.concatenate(kept))
    model.train(was_training)
    return [np.asarray(prompt.search.output).tolist() for prompt in prompts]


class _Cache:
    """Keys and values by attention module, each [rows, heads, tokens, head size]."""

    def __init__(self, model: Seq2Seq, source: Packed) -> None:
        self._heads = model.config.decoder_attention_heads
        self._memory = source.grid.spread(model.states(source)[-1])
        self._visible = source.grid.mask[:, None, None]
        self._owners: Ids = np.arange(len(source.lengths))  # each row's prompt
        self._of_output: dict[Any, list[Tensor]] = {}
        self._of_source: dict[Any, list[Tensor]] = {}

    def to_output(self, module: Any, rows: Tensor) -> Tensor:
        entries = self._entries(module, rows[:, None])
        if earlier := self._of_output.get(module):
            entries = [torch.cat(both, 2) for both in zip(earlier, entries, strict=True)]
        self._of_output[module] = entries
        return self._attend(module, rows, entries, None)

    def to_source(self, module: Any, rows: Tensor) -> Tensor:
        if module not in self._of_source:
            self._of_source[module] = self._entries(module, self._memory)
        return self._attend(module, rows, self._of_source[module], self._visible)

    def keep(self, rows: Ids) -> None:
        index, stores = to_tensor(rows, self._memory.device), [self._of_output]
        if not np.array_equal(self._owners[rows], self._owners):  # beams share their source
            self._owners, self._visible = self._owners[rows], self._visible[index]
            stores.append(self._of_source)
        for store in stores:
            for module, entries in store.items():
                store[module] = [each.index_select(0, index) for each in entries]

    def _entries(self, module: Any, tokens: Tensor) -> list[Tensor]:
        return [self._by_head(module.k_proj(tokens)), self._by_head(module.v_proj(tokens))]

    def _attend(
        self, module: Any, rows: Tensor, entries: list[Tensor], visible: Tensor | None
    ) -> Tensor:
        query, (keys, values) = self._by_head(module.q_proj(rows[:, None])), entries
        return functional.scaled_dot_product_attention(query, keys, values, visible).flatten(1)

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.view(*tokens.shape[:2], self._heads, -1).transpose(1, 2)
