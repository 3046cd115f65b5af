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
    "generation",
]
#: Which of an encoder's layers make a token's features.
Layers = Literal["last", "second-to-last", "weighted-sum", "last-four"]
Use = Literal["text", "summary", "translation"]
MOST_BEAMS = 8


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Settings(_Frozen):
    max_length: int = Field(gt=0, description="Most tokens that the model reads at once.")
    overlap: int = Field(default=128, ge=0, description="Tokens shared by adjacent windows.")


class ClassificationSettings(_Settings):
    task: Literal["classification", "multi-label", "regression"]
    labels: tuple[str, ...] = Field(min_length=1)


class NerSettings(_Settings):
    task: Literal["ner"] = "ner"
    labels: tuple[str, ...] = Field(min_length=1)
    document_context: bool = Field(default=False, description="Trained and scored on documents.")
    inside_words: bool = Field(default=False, description="Each piece of a word takes a tag.")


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


class SpecialTokens(_Frozen):
    start: int = Field(ge=0, description="What the decoder reads first.")
    end: int = Field(ge=0)
    forced_first: int | None = None
    forced_last: int | None = None


class DecodingDefaults(_Frozen):
    """Under transformers' names, and with its defaults."""

    max_new_tokens: int = Field(gt=0)
    min_new_tokens: int = 0
    num_beams: int = Field(default=1, gt=0)
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = 0
    do_sample: bool = False
    temperature: float = Field(default=1.0, gt=0)
    top_k: int = 50
    top_p: float = 1.0


class GenerationSettings(_Settings):
    task: Literal["generation"] = "generation"
    special: SpecialTokens
    defaults: DecodingDefaults
    cache: tuple[int, int, int] = Field(description="The decoder's layers, heads and head size.")
    use: Use = "text"
    languages: tuple[str, ...] = Field(default=(), description="Those that have an embedding.")
    directions: tuple[tuple[str, str], ...] = Field(default=(), description="The usual one first.")

    def language_row(self, language: str) -> int:
        return self.languages.index(language) if self.languages else 0


TaskSettings = Annotated[
    ClassificationSettings
    | ChoiceSettings
    | FeatureSettings
    | FillMaskSettings
    | GenerationSettings
    | NerSettings
    | QaSettings,
    Field(discriminator="task"),
]
