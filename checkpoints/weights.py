"""Safetensors weights, read one tensor at a time under family-independent names."""

from typing import NamedTuple

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16, which some checkpoints are saved in
import numpy as np
from safetensors import SafetensorError, safe_open

from ..tasks.base import softmax
from ..tasks.tokens import Floats
from .config import TAGGER_DEPTH, ModelConfig
from .families import Head
from .source import CheckpointError, Source

_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
_ENCODER_PARTS = ("embeddings.", "encoder.", "transformer.", "pooler.", "decoder.", "shared")


class Linear(NamedTuple):
    weight: Floats  # [inputs, outputs]
    bias: Floats  # [outputs]


class Norm(NamedTuple):
    gain: Floats
    bias: Floats


class Embeddings(NamedTuple):
    words: Floats
    positions: Floats  # row 0 is the first token's, in every family
    token_types: Floats | None
    norm: Norm


class Layer(NamedTuple):
    query: Linear
    key: Linear
    value: Linear
    attention_out: Linear
    attention_norm: Norm
    expand: Linear
    contract: Linear
    output_norm: Norm


class Lstm(NamedTuple):
    """Each array is [directions, 4 gates x width, ...], with the gates in torch's order."""

    input: Floats
    recurrent: Floats
    input_bias: Floats
    recurrent_bias: Floats


class Weights:
    def __init__(self, source: Source, config: ModelConfig) -> None:
        self._source = source
        self._config = config
        self._family = config.family
        self._locations: dict[str, tuple[str, str]] = {}  # name -> (file, name as stored)
        source.fetch_weights()
        shards = source.read_json("model.safetensors.index.json").get("weight_map", {})
        if (source.folder / "model.safetensors").is_file():
            files = ["model.safetensors"]
        elif not (files := sorted(set(shards.values()))):
            raise CheckpointError(
                f"{source.name} has no model.safetensors, and pickled weights are never read; "
                "load the model with transformers, call save_pretrained(FOLDER) on it and on its "
                "tokenizer, and export FOLDER"
            )
        for file in files:
            try:
                with safe_open(source.folder / file, framework="numpy") as tensors:
                    stored_names = tensors.keys()
            except (SafetensorError, OSError) as error:
                raise source.damaged(file, error) from None
            for stored in stored_names:
                module, _, leaf = stored.rpartition(".")
                if module.startswith(_ENCODER_PARTS):  # a bare encoder is saved with no prefix
                    module = f"{self._family.prefix}.{module}"
                name = f"{module}.{_OLD_NORM_NAMES.get(leaf, leaf)}".lstrip(".")
                self._locations[name] = (file, stored)

    def embeddings(self) -> Embeddings:
        config = self._config
        prefix = f"{self._family.prefix}.embeddings"

        def table(name: str, rows: int | None = None) -> Floats:
            return self._tensor(f"{prefix}.{name}_embeddings.weight", rows, config.hidden_size)

        return Embeddings(
            words=table("word"),
            positions=table("position", config.max_position_embeddings)[config.first_position :],
            token_types=table("token_type") if self._family.has_token_types else None,
            norm=self._norm(f"{prefix}.LayerNorm"),
        )

    def layer(self, index: int) -> Layer:
        prefix = f"{self._family.prefix}.{self._family.layer.format(index)}"
        return self._layer(prefix, self._config.intermediate_size)

    def _layer(self, prefix: str, wide: int) -> Layer:
        names = {ours: f"{prefix}.{theirs}" for ours, theirs in self._family.layer_parts.items()}
        hidden = self._config.hidden_size
        return Layer(
            query=self._linear(names["query"], hidden, hidden),
            key=self._linear(names["key"], hidden, hidden),
            value=self._linear(names["value"], hidden, hidden),
            attention_out=self._linear(names["attention_out"], hidden, hidden),
            attention_norm=self._norm(names["attention_norm"]),
            expand=self._linear(names["expand"], hidden, wide),
            contract=self._linear(names["contract"], wide, hidden),
            output_norm=self._norm(names["output_norm"]),
        )

    def pooler(self, head: Head) -> Linear:
        hidden = self._config.hidden_size
        return self._linear(self._family.pooler_of(head), hidden, hidden)

    def classifier(self, head: Head) -> Linear:
        name = self._family.classifier_of(head)
        if f"{name}.weight" not in self._locations:
            raise self._no_head(name)
        outputs = {"span": 2, "choice": 1}.get(head, len(self._config.id2label) or None)
        return self._linear(name, self._config.hidden_size, outputs)

    def vocabulary_head(self) -> tuple[Linear, Norm, Linear]:
        """Tied weights are saved once, under either of their names."""
        names, hidden = self._family.vocabulary_head, self._config.hidden_size
        if f"{names.dense}.weight" not in self._locations:
            raise self._no_head(names.dense)
        words = f"{self._family.prefix}.embeddings.word_embeddings.weight"
        own_weight, own_bias = f"{names.projection}.weight", f"{names.projection}.bias"
        shared_bias = f"{names.projection.rpartition('.')[0]}.bias"
        weight = self._tensor(own_weight if own_weight in self._locations else words, None, hidden)
        bias = self._tensor(own_bias if own_bias in self._locations else shared_bias, len(weight))
        dense = self._linear(names.dense, hidden, hidden)
        return dense, self._norm(names.norm), Linear(weight.T, bias)

    def tagger_shares(self) -> Floats:
        """Each layer's part in a weighted sum."""
        return softmax(self._tensor("tagger.mix", len(self._config.states_of("weighted-sum"))))

    def tagger_lstms(self) -> list[Lstm]:
        assert self._config.tagger
        hidden = self._config.hidden_size

        def both_ways(name: str, *columns: int) -> Floats:
            names = (f"tagger.lstm.{name}{direction}" for direction in ("", "_reverse"))
            return np.stack([self._tensor(each, 2 * hidden, *columns) for each in names])

        first_width = self._config.feature_width(self._config.tagger.layers)
        return [
            Lstm(
                both_ways(f"weight_ih_l{index}", hidden if index else first_width),
                both_ways(f"weight_hh_l{index}", hidden // 2),
                both_ways(f"bias_ih_l{index}"),
                both_ways(f"bias_hh_l{index}"),
            )
            for index in range(TAGGER_DEPTH)
        ]

    def _no_head(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self._source.name} has no trained head: {name}.weight is not among its weights; "
            "train one with maskwell finetune and export the result"
        )

    def _linear(self, name: str, inputs: int, outputs: int | None) -> Linear:
        weight = self._tensor(f"{name}.weight", outputs, inputs)
        return Linear(weight.T, self._tensor(f"{name}.bias", len(weight)))

    def _norm(self, name: str) -> Norm:
        hidden = self._config.hidden_size
        return Norm(self._tensor(f"{name}.weight", hidden), self._tensor(f"{name}.bias", hidden))

    def _tensor(self, name: str, *shape: int | None) -> Floats:
        """A float32 tensor of the given shape, in which None stands for any size."""
        if name not in self._locations:
            raise self._source.damaged("model.safetensors", f"{name} is missing")
        file, stored = self._locations[name]
        with safe_open(self._source.folder / file, framework="numpy") as tensors:
            tensor: Floats = tensors.get_tensor(stored).astype(np.float32, copy=False)
        if tensor.ndim != len(shape) or any(
            wanted not in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        ):
            raise self._source.damaged(
                file, f"{name} has the shape {tensor.shape}, and config.json implies {shape}"
            )
        if not np.isfinite(tensor).all():
            raise CheckpointError(
                f"{name} of {self._source.name} holds NaN or infinity, so its training diverged; "
                "export an earlier checkpoint, or train again at a lower learning rate"
            )
        return tensor
