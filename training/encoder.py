"""The forward pass of every family, with no padding outside attention.

The weights stay in a transformers model, which loads, initialises and saves them. Only its forward
pass is replaced.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..checkpoints.config import ModelConfig
from ..tasks.tokens import Window


@dataclass(frozen=True)
class Packed:
    """The windows of a batch, end to end."""

    ids: Tensor  # [tokens]
    type_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each text
    starts: Tensor  # [texts]
    mask: Tensor  # [texts, longest], true at real tokens
    slots: Tensor  # [tokens]: each token's place in the flattened mask
    features: Tensor | None = None  # [tokens, width], from a frozen encoder

    @classmethod
    def of(cls, windows: Sequence[Window], device: torch.device) -> "Packed":
        lengths = np.array([len(window) for window in windows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        arrays = (
            np.concatenate([window.ids for window in windows]),
            np.concatenate([window.type_ids for window in windows]),
            np.nonzero(mask)[1],
            np.cumsum(lengths) - lengths,
            mask,
            np.flatnonzero(mask),
        )
        return cls(*(torch.from_numpy(np.ascontiguousarray(each)).to(device) for each in arrays))

    def spread(self, rows: Tensor, fill: float = 0.0) -> Tensor:
        """[tokens, width] to [texts, longest, width]."""
        padded = rows.new_full((self.mask.numel(), rows.shape[1]), fill)
        return padded.index_copy(0, self.slots, rows).view(*self.mask.shape, -1)


class PackedEncoder(nn.Module):
    def __init__(self, pretrained: Any, config: ModelConfig) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.config = config

    def states(
        self, batch: Packed, *, depth: int | None = None, first_only: bool = False
    ) -> list[Tensor]:
        """The embeddings, and then each layer's output.

        With `first_only`, the last layer computes only each text's first token.
        """
        count = self.config.num_hidden_layers if depth is None else depth
        states = [self._embed(batch)]
        for index in range(count):
            layer = self.pretrained.base_model.get_submodule(self.config.family.layer.format(index))
            states.append(
                self.apply_layer(layer, states[-1], batch, first_only and index == count - 1)
            )
        return states

    def _embed(self, batch: Packed) -> Tensor:
        tables = self.pretrained.base_model.embeddings
        rows = tables.word_embeddings(batch.ids)
        if self.config.family.has_token_types:
            is_typed = tables.token_type_embeddings.num_embeddings > 1
            rows = rows + tables.token_type_embeddings(batch.type_ids * is_typed)
        rows = rows + tables.position_embeddings(batch.positions + self.config.first_position)
        return self.drop(tables.LayerNorm(rows))

    def apply_layer(
        self, layer: nn.Module, hidden: Tensor, batch: Packed, first_only: bool = False
    ) -> Tensor:
        names = self.config.family.layer_parts
        parts = {ours: layer.get_submodule(theirs) for ours, theirs in names.items()}

        def by_head(rows: Tensor) -> Tensor:  # to [texts, heads, length, head size]
            return rows.view(*rows.shape[:2], self.config.num_attention_heads, -1).transpose(1, 2)

        key, value = (by_head(batch.spread(parts[name](hidden))) for name in ("key", "value"))
        if first_only:
            hidden = hidden.index_select(0, batch.starts)
        query = parts["query"](hidden)
        mixed = functional.scaled_dot_product_attention(
            by_head(query[:, None] if first_only else batch.spread(query)),
            key,
            value,
            attn_mask=batch.mask[:, None, None],
            dropout_p=self.config.attention_probs_dropout_prob * self.training,
        )
        mixed = mixed.transpose(1, 2).flatten(2).flatten(0, 1)
        if not first_only:
            mixed = mixed.index_select(0, batch.slots)
        hidden = parts["attention_norm"](hidden + self.drop(parts["attention_out"](mixed)))

        wide = parts["expand"](hidden)
        if self.config.hidden_act == "relu":
            wide = functional.relu(wide)
        else:
            form = "none" if self.config.hidden_act == "gelu" else "tanh"
            wide = functional.gelu(wide, approximate=form)
        output: Tensor = parts["output_norm"](hidden + self.drop(parts["contract"](wide)))
        return output

    def drop(self, rows: Tensor) -> Tensor:
        return functional.dropout(rows, self.config.hidden_dropout_prob, self.training)
