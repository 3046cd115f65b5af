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
from ..checkpoints.families import Head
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


class PackedModel(nn.Module):
    """An encoder and its task head: logits with a row per text, or a row per token."""

    def __init__(self, pretrained: Any, config: ModelConfig, head: Head) -> None:
        super().__init__()
        self.pretrained = pretrained
        self._config = config
        self._family = config.family
        self._head = head

    def forward(self, batch: Packed) -> Tensor:
        config, family, part = self._config, self._family, self.pretrained.get_submodule
        hidden = self._embed(batch)
        for index in range(config.num_hidden_layers):
            # A text classifier reads one token, so its last layer computes only that row.
            first_only = self._head == "text" and index == config.num_hidden_layers - 1
            layer = part(f"{family.prefix}.{family.layer.format(index)}")
            parts = {ours: layer.get_submodule(name) for ours, name in family.layer_parts.items()}
            hidden = self._layer(parts, hidden, batch, first_only)

        if self._head == "text":
            hidden = getattr(torch, family.pooler_activation)(part(family.pooler)(hidden))
        logits: Tensor = part(family.classifier_of(self._head))(self._drop(hidden)).float()
        return logits

    def _embed(self, batch: Packed) -> Tensor:
        tables = self.pretrained.base_model.embeddings
        rows = tables.word_embeddings(batch.ids)
        if self._family.has_token_types:
            is_typed = tables.token_type_embeddings.num_embeddings > 1
            rows = rows + tables.token_type_embeddings(batch.type_ids * is_typed)
        rows = rows + tables.position_embeddings(batch.positions + self._config.first_position)
        return self._drop(tables.LayerNorm(rows))

    def _layer(
        self, parts: dict[str, nn.Module], hidden: Tensor, batch: Packed, first_only: bool
    ) -> Tensor:
        def by_head(rows: Tensor) -> Tensor:  # to [texts, heads, length, head size]
            return rows.view(*rows.shape[:2], self._config.num_attention_heads, -1).transpose(1, 2)

        key, value = (by_head(batch.spread(parts[name](hidden))) for name in ("key", "value"))
        if first_only:
            hidden = hidden.index_select(0, batch.starts)
        query = parts["query"](hidden)
        mixed = functional.scaled_dot_product_attention(
            by_head(query[:, None] if first_only else batch.spread(query)),
            key,
            value,
            attn_mask=batch.mask[:, None, None],
            dropout_p=self._config.attention_probs_dropout_prob * self.training,
        )
        mixed = mixed.transpose(1, 2).flatten(2).flatten(0, 1)
        if not first_only:
            mixed = mixed.index_select(0, batch.slots)
        hidden = parts["attention_norm"](hidden + self._drop(parts["attention_out"](mixed)))

        wide = parts["expand"](hidden)
        if self._config.hidden_act == "relu":
            wide = functional.relu(wide)
        else:
            form = "none" if self._config.hidden_act == "gelu" else "tanh"
            wide = functional.gelu(wide, approximate=form)
        output: Tensor = parts["output_norm"](hidden + self._drop(parts["contract"](wide)))
        return output

    def _drop(self, rows: Tensor) -> Tensor:
        return functional.dropout(rows, self._config.hidden_dropout_prob, self.training)
