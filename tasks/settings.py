"""What a model's manifest records about its task. Changes here change a stored format."""

import base64
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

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
#: Under the names that sentence-transformers gives them.
Pooling = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
MAX_BEAMS = 8


def packed(numbers: NDArray[np.float32]) -> str:
    """Little-endian float32 in base64."""
    return base64.b64encode(numbers.astype("<f4").tobytes()).decode()


def unpacked(text: str, *shape: int) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(shape)


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Settings(_Frozen):
    max_length: int = Field(gt=0, description="Most tokens that the model reads at once.")
    overlap: int = Field(default=128, ge=0, description="Tokens shared by adjacent windows.")


class ClassificationSettings(_Settings):
    task: Literal["classification", "multi-label", "regression"]
    labels: tuple[str, ...] = Field(min_length=1)
    sigmoid: bool = Field(default=False, description="A regression's output is a probability.")


class NerSettings(_Settings):
    task: Literal["ner"] = "ner"
    labels: tuple[str, ...] = Field(min_length=1)
    document_context: bool = Field(default=False, description="Trained and scored on documents.")
    inside_words: bool = Field(default=False, description="Each piece of a word takes a tag.")


class ChoiceSettings(_Settings):
    task: Literal["multiple-choice"] = "multiple-choice"


class DenseLayer(_Frozen):
    """It reads a whole text's vector, so it cannot be in the graph, which reads one window."""

    inputs: int = Field(gt=0)
    outputs: int = Field(gt=0)
    weight: str = Field(repr=False, description="Packed, [outputs, inputs].")
    bias: str = Field(repr=False, description="Packed, [outputs].")
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"]
    has_residual: bool = False
    residual_weight: str | None = Field(default=None, repr=False, description="If sizes differ.")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        unpacked(self.weight, self.outputs, self.inputs)
        unpacked(self.bias, self.outputs)
        return self


class FeatureSettings(_Settings):
    task: Literal["features"] = "features"
    layers: Layers = "last"
    width: int = Field(gt=0, description="Numbers in a token's vector.")
    pooling: Literal["none"] | Pooling | tuple[Pooling, ...] = "none"
    normalize: bool = False
    dense: tuple[DenseLayer, ...] = ()
    text_width: int | None = Field(default=None, gt=0, description="Numbers kept after those.")
    prompts: dict[str, str] = {}
    default_prompt: str | None = Field(default=None, description="A key of `prompts`.")
    pools_prompt: bool = True

    @model_validator(mode="after")
    def _check_default_prompt(self) -> Self:
        if self.default_prompt is not None and self.default_prompt not in self.prompts:
            raise ValueError("the default prompt is not among the prompts")
        return self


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
