"""The forward pass of every family, with no padding outside attention.

The weights stay in a transformers model, which loads, initialises and saves them. Only its forward
pass is replaced.
"""

from typing import Any

from torch import Tensor, nn

from ...checkpoints.config import ModelConfig
from .blocks import activate, attend, dropout
from .packing import Grid, Packed, Picked


class PackedEncoder(nn.Module):
    def __init__(self, pretrained: Any, config: ModelConfig) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.config = config

    def states(
        self,
        batch: Packed,
        *,
        depth: int | None = None,
        picked: Picked | None = None,
        visible: Tensor | None = None,
    ) -> list[Tensor]:
        """The embeddings, and then each layer's output: of the last, only the `picked` rows.

        `visible` is [texts, queries or 1, keys], and by default is every real token.
        """
        count = self.config.num_hidden_layers if depth is None else depth
        visible = batch.grid.mask[:, None] if visible is None else visible
        states = [self._embed(batch)]
        for index in range(count):
            only = picked if index == count - 1 else None
            states.append(
                self.apply_layer(self.layer(index), states[-1], batch.grid, visible, only)
            )
        return states

    def layer(self, index: int) -> nn.Module:
        name = self.config.family.layer.format(index)
        layer: nn.Module = self.pretrained.base_model.get_submodule(name)
        return layer

    def apply_layer(
        self, layer: nn.Module, hidden: Tensor, grid: Grid, visible: Tensor, picked: Picked | None
    ) -> Tensor:
        config = self.config
        parts = {ours: layer.get_submodule(its) for ours, its in config.family.layer_parts.items()}
        key, value = parts["key"](hidden), parts["value"](hidden)
        if picked:
            hidden = hidden.index_select(0, picked.rows)
        mixed = attend(
            parts["query"](hidden),
            key,
            value,
            queries=picked.grid if picked else grid,
            keys=grid,
            visible=visible,
            heads=config.num_attention_heads,
            rate=config.attention_probs_dropout_prob * self.training,
        )
        hidden = parts["attention_norm"](hidden + self.drop(parts["attention_out"](mixed)))
        wide = activate(parts["expand"](hidden), config.hidden_act)
        output: Tensor = parts["output_norm"](hidden + self.drop(parts["contract"](wide)))
        return output

    def drop(self, rows: Tensor) -> Tensor:
        return dropout(rows, self.config.hidden_dropout_prob * self.training)

    def _embed(self, batch: Packed) -> Tensor:
        tables = self.pretrained.base_model.embeddings
        rows = tables.word_embeddings(batch.ids)
        if self.config.family.has_token_types:
            is_typed = tables.token_type_embeddings.num_embeddings > 1
            rows = rows + tables.token_type_embeddings(batch.type_ids * is_typed)
        rows = rows + tables.position_embeddings(batch.positions + self.config.first_position)
        return self.drop(tables.LayerNorm(rows))
