"""A model's weights, under names that are the same in every family."""

from typing import NamedTuple

import numpy as np

from ..architectures.heads import POOLED_HEADS, Head
from ..tasks.base import softmax
from ..tasks.text.tokens import Floats
from .config import TAGGER_DEPTH, ModelConfig
from .errors import CheckpointError
from .tensors import Tensors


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
    def __init__(self, tensors: Tensors, config: ModelConfig) -> None:
        self.tensors = tensors
        self._config = config
        self._family = config.family
        self._read: set[str] = set()

    def check_layers(self) -> None:
        """Read each, so that a fault shows before anything is written or trained."""
        for index in range(self._config.num_hidden_layers):
            self.layer(index)

    def check_head(self, head: Head) -> None:
        if head == "mask":
            self.vocabulary_head()
        elif head != "features":
            self.classifier(head)
        if head in POOLED_HEADS:
            if f"{self._family.pooler_of(head)}.weight" not in self.tensors:
                raise self._no_head(self._family.pooler_of(head))
            self.pooler(head)
        if head == "tagger":
            self.tagger_lstms()
            if "tagger.mix" in self.tensors:
                self.tagger_shares()

    def unread(self) -> list[str]:
        return [name for name in self.tensors.stored if name not in self._read]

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
        if f"{name}.weight" not in self.tensors:
            raise self._no_head(name)
        outputs = {"span": 2, "choice": 1}.get(head, len(self._config.id2label) or None)
        return self._linear(name, self._config.hidden_size, outputs)

    def vocabulary_head(self) -> tuple[Linear, Norm, Linear]:
        """Tied weights are saved once, under either of their names."""
        names, hidden = self._family.vocabulary_head, self._config.hidden_size
        if f"{names.dense}.weight" not in self.tensors:
            raise self._no_head(names.dense)
        own_weight, own_bias = f"{names.projection}.weight", f"{names.projection}.bias"
        shared_bias = f"{names.projection.rpartition('.')[0]}.bias"
        is_tied = self._config.tie_word_embeddings and own_weight not in self.tensors
        weight = self._tensor(self._family.words if is_tied else own_weight, None, hidden)
        bias = self._tensor(own_bias if own_bias in self.tensors else shared_bias, len(weight))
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
            f"{self.tensors.source.name} has no trained head: {name}.weight is not among its "
            "weights; train one with maskwell finetune and export the result"
        )

    def _linear(self, name: str, inputs: int, outputs: int | None) -> Linear:
        weight = self._tensor(f"{name}.weight", outputs, inputs)
        return Linear(weight.T, self._tensor(f"{name}.bias", len(weight)))

    def _norm(self, name: str) -> Norm:
        hidden = self._config.hidden_size
        return Norm(self._tensor(f"{name}.weight", hidden), self._tensor(f"{name}.bias", hidden))

    def _tensor(self, name: str, *shape: int | None) -> Floats:
        self._read.add(name)
        return self.tensors.read(name, *shape)
