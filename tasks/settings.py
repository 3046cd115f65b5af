"""What a model's manifest records about its task. Changes here change a stored format."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

TaskName = Literal[
    "classification",
    "multi-label",
    "regression",
    "multiple-choice",
    "ner",
    "qa",
    "features",
    "fill-mask",
]
#: Which of an encoder's layers make a token's features.
Layers = Literal["last", "second-to-last", "weighted-sum", "last-four"]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_length: int = Field(gt=0, description="Most tokens that the model reads at once.")
    overlap: int = Field(default=128, ge=0, description="Tokens shared by adjacent windows.")


class ClassificationSettings(_Settings):
    task: Literal["classification", "multi-label", "regression"]
    labels: tuple[str, ...] = Field(min_length=1)


class NerSettings(_Settings):
    task: Literal["ner"] = "ner"
    labels: tuple[str, ...] = Field(min_length=1)
    document_context: bool = Field(default=False, description="Trained and scored on documents.")


class ChoiceSettings(_Settings):
    task: Literal["multiple-choice"] = "multiple-choice"


class FeatureSettings(_Settings):
    task: Literal["features"] = "features"
    layers: Layers = "last"
    width: int = Field(gt=0, description="Numbers in a vector.")
    pooling: Literal["none", "mean", "cls"] = "none"
    normalize: bool = False


class FillMaskSettings(_Settings):
    task: Literal["fill-mask"] = "fill-mask"
    mask_token: str
    mask_id: int = Field(ge=0)


class QaSettings(_Settings):
    task: Literal["qa"] = "qa"
    window: int = Field(default=384, gt=0, description="Tokens per window, question included.")
    max_answer_tokens: int = Field(default=30, gt=0)
    null_threshold: float = 0.0


TaskSettings = Annotated[
    ClassificationSettings
    | ChoiceSettings
    | FeatureSettings
    | FillMaskSettings
    | NerSettings
    | QaSettings,
    Field(discriminator="task"),
]
