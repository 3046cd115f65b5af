"""Encoder-decoders: BART, and MASS, which is BART's architecture with optional languages."""

from typing import NamedTuple

import numpy as np

from ..architectures.heads import Head
from ..tasks.text.tokens import Floats
from .config import Seq2SeqConfig
from .weights import Embeddings, Layer, Linear, Norm, Weights

_LANGUAGES_TENSOR = "languages.weight"  # part of the stored format

_TIED_NAMES = (
    "model.shared",
    "model.encoder.embed_tokens",
    "model.decoder.embed_tokens",
    "lm_head",
)


class CrossAttention(NamedTuple):
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    norm: Norm


class Seq2SeqWeights(Weights):
    """`embeddings` and `layer` are the encoder's."""

    _config: Seq2SeqConfig

    def check_layers(self) -> None:
        super().check_layers()
        self.embeddings("decoder")
        for index in range(self._config.decoder_layers):
            self.decoder_layer(index)
            self.cross_attention(index)

    def check_head(self, head: Head) -> None:
        if head == "decoder":
            self.projection()

    def embeddings(self, side: str = "encoder") -> Embeddings:
        config, hidden = self._config, self._config.hidden_size
        words = self._words(f"model.{side}.embed_tokens")
        rows = config.max_position_embeddings + config.first_position
        positions = self._tensor(f"model.{side}.embed_positions.weight", rows, hidden)
        return Embeddings(
            words=words * np.float32(hidden**0.5) if config.scale_embedding else words,
            positions=positions[config.first_position :],
            token_types=self.languages(),
            norm=self._norm(f"model.{side}.layernorm_embedding"),
        )

    def languages(self) -> Floats | None:
        count = len(self._config.generation.languages)
        return self._tensor(_LANGUAGES_TENSOR, count, self._config.hidden_size) if count else None

    def decoder_layer(self, index: int) -> Layer:
        return self._layer(f"model.decoder.layers.{index}", self._config.decoder_ffn_dim)

    def cross_attention(self, index: int) -> CrossAttention:
        name, hidden = f"model.decoder.layers.{index}.encoder_attn", self._config.hidden_size
        query, key, value, out = (
            self._linear(f"{name}.{part}_proj", hidden, hidden) for part in ("q", "k", "v", "out")
        )
        return CrossAttention(query, key, value, out, self._norm(f"{name}_layer_norm"))

    def projection(self) -> Linear:
        weight = self._words("lm_head")
        bias = np.zeros(len(weight), np.float32)
        if "final_logits_bias" in self.tensors:
            bias = self._tensor("final_logits_bias", 1, len(weight))[0]
        return Linear(weight.T, bias)

    def _words(self, own: str) -> Floats:
        """Tied weights are saved once, under any of their names."""
        names = [f"{name}.weight" for name in (own, *_TIED_NAMES)]
        if own == "lm_head" and not self._config.tie_word_embeddings:
            names = names[:1]
        name = next((each for each in names if each in self.tensors), names[0])
        return self._tensor(name, self._config.vocab_size, self._config.hidden_size)
