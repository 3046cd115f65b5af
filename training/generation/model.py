"""BART's forward pass with no padding outside attention, and MASS's language embeddings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...checkpoints.config import Seq2SeqConfig
from ..model.blocks import activate, attend
from ..model.encoder import PackedEncoder
from ..model.packing import Packed

#: From an attention module and the rows that ask, to what they read, before its output projection.
Attention = Callable[[Any, Tensor], Tensor]


class Seq2Seq(PackedEncoder):
    """Type ids are languages here."""

    config: Seq2SeqConfig

    def forward(self, source: Packed, fed: Packed, visible: Tensor, predicting: Tensor) -> Tensor:
        """Logits for the `predicting` rows of `fed`.

        `visible` is [texts, longest]: the source's tokens that the decoder may read.
        """
        memory = self.states(source)[-1]
        longest = max(fed.lengths)
        earlier = torch.ones(1, longest, longest, dtype=torch.bool, device=memory.device).tril()

        def attention(
            module: Any, rows: Tensor, read: Tensor, keys: Packed, seen: Tensor
        ) -> Tensor:
            return attend(
                module.q_proj(rows),
                module.k_proj(read),
                module.v_proj(read),
                queries=fed.grid,
                keys=keys.grid,
                visible=seen,
                heads=self.config.decoder_attention_heads,
                rate=self.config.attention_probs_dropout_prob * self.training,
            )

        hidden = self.decode(
            self.embed("decoder", fed.ids, fed.type_ids, fed.positions),
            lambda module, rows: attention(module, rows, rows, fed, earlier),
            lambda module, rows: attention(module, rows, memory, source, visible[:, None]),
        )
        return self.project(hidden.index_select(0, predicting))

    def embed(self, side: str, ids: Tensor, languages: Tensor, positions: Tensor) -> Tensor:
        stack = self.pretrained.model.get_submodule(side)
        places = positions + self.config.first_position
        rows = stack.embed_tokens(ids) + functional.embedding(places, stack.embed_positions.weight)
        if self.config.generation.languages:
            rows = rows + self.pretrained.languages(languages)
        return self.drop(stack.layernorm_embedding(rows))

    def decode(self, hidden: Tensor, to_output: Attention, to_source: Attention) -> Tensor:
        for layer in self.pretrained.model.decoder.layers:
            for module, attention, norm in [
                (layer.self_attn, to_output, layer.self_attn_layer_norm),
                (layer.encoder_attn, to_source, layer.encoder_attn_layer_norm),
            ]:
                hidden = norm(hidden + self.drop(module.out_proj(attention(module, hidden))))
            wide = activate(layer.fc1(hidden), self.config.hidden_act)
            hidden = layer.final_layer_norm(hidden + self.drop(layer.fc2(wide)))
        return hidden

    def project(self, hidden: Tensor) -> Tensor:
        weight, bias = self.pretrained.lm_head.weight, self.pretrained.final_logits_bias[0]
        return functional.linear(hidden, weight, bias)

    def _embed(self, batch: Packed) -> Tensor:
        return self.embed("encoder", batch.ids, batch.type_ids, batch.positions)
