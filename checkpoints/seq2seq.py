"""Encoder-decoders: BART, and MASS, which is BART's architecture with optional languages."""

import json
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError
from tokenizers import Tokenizer

from ..tasks.errors import explain, quote_all
from ..tasks.settings import MOST_BEAMS, DecodingDefaults, GenerationSettings, SpecialTokens
from ..tasks.tokens import Floats
from .config import Seq2SeqConfig
from .source import CheckpointError, Source
from .weights import Embeddings, Layer, Linear, Norm, Weights

_LANGUAGES_TENSOR = "languages.weight"  # part of the stored format

_TIED_NAMES = (
    "model.shared",
    "model.encoder.embed_tokens",
    "model.decoder.embed_tokens",
    "lm_head",
)
# Options that would change the output and are not implemented, with the values that do nothing.
_NEUTRAL = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "typical_p": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


class CrossAttention(NamedTuple):
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    norm: Norm


class Seq2SeqWeights(Weights):
    """`embeddings` and `layer` are the encoder's."""

    _config: Seq2SeqConfig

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
        if "final_logits_bias" in self._locations:
            bias = self._tensor("final_logits_bias", 1, len(weight))[0]
        return Linear(weight.T, bias)

    def _words(self, own: str) -> Floats:
        """Tied weights are saved once, under any of their names."""
        names = [f"{name}.weight" for name in (own, *_TIED_NAMES)]
        name = next((each for each in names if each in self._locations), names[0])
        return self._tensor(name, self._config.vocab_size, self._config.hidden_size)


def fit_tokenizer(tokenizer: Tokenizer, config: Seq2SeqConfig) -> Tokenizer:
    """bart-large-cnn has no row for <mask>, so that such a token has to be read as text."""
    description = json.loads(tokenizer.to_str())
    added = description["added_tokens"]
    description["added_tokens"] = [each for each in added if each["id"] < config.vocab_size]
    if isinstance(vocabulary := description["model"].get("vocab"), dict):
        for each in added:
            if each["id"] >= config.vocab_size:
                vocabulary.pop(each["content"], None)
    return Tokenizer.from_str(json.dumps(description))


def generation_settings(source: Source, config: Seq2SeqConfig) -> GenerationSettings:
    """As in transformers, an older checkpoint keeps its decoding defaults in config.json."""
    model = source.read_json("config.json")
    saved: dict[str, Any] = source.read_json("generation_config.json") or model
    saved = {name: value for name, value in saved.items() if value is not None}
    if unknown := [name for name, value in _NEUTRAL.items() if saved.get(name, value) != value]:
        raise CheckpointError(
            f"{source.name} decodes with {quote_all(unknown)}, which is not implemented; remove "
            "that from a copy's generation_config.json, and export the copy"
        )
    end = saved.get("eos_token_id", model.get("eos_token_id", 2))
    use = config.generation.use
    if use == "text" and "summarization" in (model.get("task_specific_params") or {}):
        use = "summary"
    try:
        defaults = {name: saved[name] for name in DecodingDefaults.model_fields if name in saved}
        defaults.setdefault("min_new_tokens", max(saved.get("min_length", 0) - 1, 0))
        most = saved.get("max_new_tokens", saved.get("max_length", config.max_length + 1) - 1)
        defaults["max_new_tokens"] = min(most, config.max_length)
        defaults["num_beams"] = min(saved.get("num_beams", 1), MOST_BEAMS)
        return GenerationSettings(
            max_length=config.max_length,
            special=SpecialTokens(
                start=saved.get("decoder_start_token_id", model.get("decoder_start_token_id", 2)),
                end=end[0] if isinstance(end, list) and len(end) == 1 else end,
                forced_first=saved.get("forced_bos_token_id"),
                forced_last=saved.get("forced_eos_token_id"),
            ),
            defaults=DecodingDefaults(**defaults),
            use=use,
            languages=config.generation.languages,
            directions=config.generation.directions,
            cache=config.cache_shape,
        )
    except (ValidationError, TypeError) as error:
        cause = explain(error) if isinstance(error, ValidationError) else error
        raise source.damaged("generation_config.json", cause) from None
