"""A run's settings, from YAML and the command line, with defaults that fit the model."""

import math
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from ..checkpoints.config import ModelConfig
from ..tasks.errors import InputError, explain, quote_all

_USUAL_EPOCHS = 3
_MOST_EPOCHS = 20
# A small file or many labels need more passes, because a new head needs a number of updates.
_ENOUGH_STEPS = 300
_STEPS_PER_LABEL = 25


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    batch_size: PositiveInt = 32  # windows per update, over all processes
    seed: NonNegativeInt = Field(default=0, lt=2**32)
    warmup: float = Field(default=0.1, ge=0, lt=1)  # a share of all steps
    weight_decay: NonNegativeFloat = 0.01
    max_gradient_norm: PositiveFloat = 1.0
    patience: PositiveInt | None = None  # epochs without a better dev score; None never stops
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    max_pass_tokens: PositiveInt = 4096  # a larger batch is accumulated over several passes
    save_every_s: NonNegativeFloat = 300

    @classmethod
    def read(cls, path: Path | None, **given: Any) -> Self:
        """Given values other than None win over the file's."""
        try:
            saved = (yaml.safe_load(path.read_bytes()) if path else None) or {}
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not YAML ({' '.join(str(error).split())})") from None
        if not isinstance(saved, dict):
            raise InputError(f"{path} must hold settings, as in 'epochs: 3'")
        if unknown := [name for name in saved if name not in cls.model_fields]:
            raise InputError(
                f"{path} has the unknown key {quote_all(unknown)}; "
                f"choose from {', '.join(cls.model_fields)}"
            )
        try:
            return cls(
                **saved | {name: value for name, value in given.items() if value is not None}
            )
        except ValidationError as error:
            raise InputError(f"bad setting {explain(error)}") from None

    def epochs_for(self, window_count: int, label_count: int) -> int:
        steps_per_epoch = math.ceil(window_count / self.batch_size)
        needed = math.ceil(max(_ENOUGH_STEPS, _STEPS_PER_LABEL * label_count) / steps_per_epoch)
        return self.epochs or min(max(needed, _USUAL_EPOCHS), _MOST_EPOCHS)

    def learning_rate_for(self, config: ModelConfig) -> float:
        """The paper's 3e-5 for BERT-base, rising for smaller models to about 4e-4 for BERT-Tiny."""
        scale = (768 / config.hidden_size) ** 1.25 * (12 / config.num_hidden_layers) ** 0.25
        return self.learning_rate or float(f"{3e-5 * scale:.2g}")
