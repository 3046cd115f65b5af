"""What a model's manifest records about its task. Changes here change a stored format."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

TaskName = Literal["classification", "multi-label", "regression", "ner", "qa"]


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


class QaSettings(_Settings):
    task: Literal["qa"] = "qa"
    window: int = Field(default=384, gt=0, description="Tokens per window, question included.")
    max_answer_tokens: int = Field(default=30, gt=0)
    null_threshold: float = 0.0


TaskSettings = Annotated[
    ClassificationSettings | NerSettings | QaSettings, Field(discriminator="task")
]
