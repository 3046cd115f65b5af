"""A checkpoint's config.json: the shape of its encoder, and the task of its head."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from ..tasks.errors import explain, quote
from ..tasks.settings import ClassificationSettings, NerSettings, QaSettings, TaskSettings
from .families import FAMILIES, Family
from .source import CheckpointError, Source


class ModelConfig(BaseModel):
    """The fields that change what a model computes, under BERT's names and with its defaults."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    model_type: str
    architectures: list[str] = []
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


Head = Literal["text", "token", "span"]
_HEADS: dict[str, Head] = {
    "ForSequenceClassification": "text",
    "ForTokenClassification": "token",
    "ForQuestionAnswering": "span",
}


def read_config(source: Source) -> ModelConfig:
    raw: dict[str, Any] = source.read_json("config.json")
    if not raw:
        raise CheckpointError(
            f"{source.name} has no config.json; give a folder written by save_pretrained, "
            "or a Hub id"
        )
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"{source.name} has the model type {quote(model_type)}, which cannot be exported; "
            f"use a checkpoint of one of these types: {', '.join(FAMILIES)}"
        )
    renamed = {ours: raw.get(theirs) for ours, theirs in FAMILIES[model_type].config_names.items()}
    try:
        return ModelConfig.model_validate(
            {name: value for name, value in (raw | renamed).items() if value is not None}
        )
    except ValidationError as error:
        raise CheckpointError(
            f"config.json of {source.name} describes a variant that cannot be exported "
            f"({explain(error)}); use a checkpoint with the standard encoder"
        ) from None


def find_head(config: ModelConfig, source: Source) -> Head:
    for architecture in config.architectures:
        for suffix, head in _HEADS.items():
            if architecture.endswith(suffix):
                return head
    saved_as = ", ".join(map(quote, config.architectures)) or "a bare encoder"
    raise CheckpointError(
        f"{source.name} has no trained head for classification, NER or QA (it was saved as "
        f"{saved_as}); fine-tune it on your labelled data and export the result, or choose a "
        f"checkpoint whose architecture ends in {', '.join(_HEADS)}"
    )


def task_settings(config: ModelConfig, head: Head, output_count: int) -> TaskSettings:
    max_length = config.max_length
    if head == "span":
        usual = QaSettings(max_length=max_length)
        return usual.model_copy(update={"window": min(usual.window, max_length)})
    labels = tuple(config.id2label.get(index, f"LABEL_{index}") for index in range(output_count))
    if head == "token":
        return NerSettings(max_length=max_length, labels=labels)
    if config.problem_type == "multi_label_classification":
        return ClassificationSettings(task="multi-label", max_length=max_length, labels=labels)
    if config.problem_type == "regression" or output_count == 1:
        return ClassificationSettings(task="regression", max_length=max_length, labels=labels)
    return ClassificationSettings(task="classification", max_length=max_length, labels=labels)
