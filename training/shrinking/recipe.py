"""The settings of a shrinking run."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...checkpoints.config import ModelConfig
from ..recipe import LoopSettings, usual_rate

_BATCH_TOKENS = 768
_BETAS = (0.9, 0.98)
_RATE_FACTOR = 4  # over fine-tuning's, as there is far more to learn
_MOST_VARIANTS = 0.75


class ShrinkRecipe(LoopSettings):
    tokens: PositiveInt = 500_000  # that each stage trains on
    learning_rate: PositiveFloat | None = None
    temperature: PositiveFloat = 2
    state_weight: NonNegativeFloat = 1  # of the hidden states' error, beside the outputs'
    variants: float | None = Field(default=None, ge=0, le=1)  # the share of made-up windows
    sample_tokens: PositiveInt = 16_384  # on which units are ranked and weights refitted
    warmup: float = Field(default=0.05, ge=0, lt=1)

    def fitted(self, config: ModelConfig, lengths: Sequence[int], stages: int) -> Self:
        """With what was left open chosen for this model, and for windows of these lengths."""
        lacking = 1 - sum(lengths) / (stages * self.tokens)
        usual = {
            "batch_size": max(round(_BATCH_TOKENS * len(lengths) / sum(lengths)), 1),
            "betas": _BETAS,
            "learning_rate": float(f"{_RATE_FACTOR * usual_rate(config):.2g}"),
            "variants": round(min(max(lacking, 0), _MOST_VARIANTS), 2),
        }
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        return self.model_copy(update={k: v for k, v in usual.items() if k not in given})
