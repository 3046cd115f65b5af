"""A checkpoint's config.json: the shape of its model."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from ..tasks.errors import explain, quote
from ..tasks.settings import Layers, Use
from .errors import CheckpointError
from .families import CLASS_PREFIXES, FAMILIES, SEQ2SEQ, SEQ2SEQ_TYPES, Family
from .source import Source

# What fine-tuning adds to config.json. These are part of the stored format.
THRESHOLD_KEY = "maskwell_null_threshold"
DOCUMENTS_KEY = "maskwell_document_context"
INSIDE_WORDS_KEY = "maskwell_inside_words"
TAGGER_KEY = "maskwell_tagger"
GENERATION_KEY = "maskwell_generation"
TAGGER_DEPTH = 2

_TRANSFORMERS_CLASS = re.compile(
    rf"(TF|Flax)?({'|'.join(CLASS_PREFIXES.values())})(Model|For(MaskedLM|PreTraining"
    r"|(Sequence|Token)Classification|QuestionAnswering|MultipleChoice|NextSentencePrediction"
    r"|ConditionalGeneration))"
)


class TaggerConfig(BaseModel):
    format_version: Literal[1] = 1
    layers: Layers


class ModelConfig(BaseModel):
    """The fields that change what a model computes, under BERT's names and with its defaults."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    model_type: str
    architectures: list[str] = []
    auto_map: dict[str, Any] = {}
    tie_word_embeddings: bool = True
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 12
    num_hidden_layers: PositiveInt
    max_position_embeddings: PositiveInt = 512
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    pad_token_id: int = 1  # only RoBERTa's matters, so this is its default
    id2label: dict[int, str] = {}
    problem_type: str | None = None
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    null_threshold: float = Field(default=0.0, alias=THRESHOLD_KEY, allow_inf_nan=False)
    document_context: bool = Field(default=False, alias=DOCUMENTS_KEY)
    inside_words: bool = Field(default=False, alias=INSIDE_WORDS_KEY)
    tagger: TaggerConfig | None = Field(default=None, alias=TAGGER_KEY)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")
        return self

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1 if self.family.positions_follow_padding else 0

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def has_vocabulary_head(self) -> bool:
        return any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in self.architectures)

    @property
    def own_code(self) -> str | None:
        """The name of a model class that transformers does not have, if it was saved from one."""
        classes = [str(name) for key, name in self.auto_map.items() if key.startswith("AutoModel")]
        classes += [name for name in self.architectures if not _TRANSFORMERS_CLASS.fullmatch(name)]
        return next(iter(classes), None)

    @property
    def vocabulary_activation(self) -> str:
        return self.family.vocabulary_head.activation or self.hidden_act

    def states_of(self, layers: Layers) -> range:
        """Which outputs are read: 0 is the embeddings', which a shallow model's four include."""
        last = self.num_hidden_layers
        if layers in ("last", "second-to-last"):
            index = last - (layers != "last")
            return range(index, index + 1)
        return range(max(last - 3, 0), last + 1)

    def feature_width(self, layers: Layers) -> int:
        return self.hidden_size * (len(self.states_of(layers)) if layers == "last-four" else 1)


class GenerationConfig(BaseModel):
    format_version: Literal[1] = 1
    use: Use = "text"
    languages: tuple[str, ...] = ()
    directions: tuple[tuple[str, str], ...] = ()


class Seq2SeqConfig(ModelConfig):
    """The inherited fields describe the encoder."""

    vocab_size: PositiveInt
    decoder_layers: PositiveInt
    decoder_attention_heads: PositiveInt
    decoder_ffn_dim: PositiveInt
    layer_norm_eps: float = 1e-5
    scale_embedding: bool = False
    generation: GenerationConfig = Field(default=GenerationConfig(), alias=GENERATION_KEY)

    @property
    def family(self) -> Family:
        return SEQ2SEQ

    @property
    def first_position(self) -> int:
        return 2

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        heads = self.decoder_attention_heads
        return self.decoder_layers, heads, self.hidden_size // heads


def read_config(source: Source) -> ModelConfig:
    raw: dict[str, Any] = source.read_json("config.json")
    if not raw:
        raise CheckpointError(
            f"{source.name} has no config.json; give a folder written by save_pretrained, "
            "or a Hub id"
        )
    return parse_config(raw, source.name)


def parse_config(raw: dict[str, Any], title: str) -> ModelConfig:
    model_type = raw.get("model_type")
    types = [*FAMILIES, *SEQ2SEQ_TYPES]
    if not isinstance(model_type, str) or model_type not in types:
        raise CheckpointError(
            f"{title} has the model type {quote(model_type)}, which cannot be exported; "
            f"use a checkpoint of one of these types: {', '.join(types)}"
        )
    if raw.get("quantization_config"):
        raise CheckpointError(
            f"{title} has a quantization_config, and only fp32, fp16 and bf16 weights are read; "
            "use the checkpoint that it was quantised from, and export will make it int8"
        )
    names = FAMILIES.get(model_type, SEQ2SEQ).config_names
    renamed = {ours: raw.get(theirs) for ours, theirs in names.items()}
    try:
        return (ModelConfig if model_type in FAMILIES else Seq2SeqConfig).model_validate(
            {name: value for name, value in (raw | renamed).items() if value is not None}
        )
    except ValidationError as error:
        raise CheckpointError(
            f"config.json of {title} describes a variant that cannot be exported "
            f"({explain(error)}); use a checkpoint with the standard encoder"
        ) from None
