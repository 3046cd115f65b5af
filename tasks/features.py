"""Texts to vectors: one for each token, or one for the text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .base import Agreement, Encoded, Task
from .errors import InputError, quote, quote_all
from .pooling import Dense, DenseLayer, Pooling, pool, unit
from .readers.reader import TextReader
from .settings import Layers, TaskSettings
from .text.tokens import Floats, TextEncoder
from .text.windows import WindowPlan, default_overlap, plan_windows
from .validation import Parameters, check_text

# Every token's vector is held until the reply, and without pooling it is also written as JSON.
_MAX_HELD_NUMBERS = 1 << 25
_MAX_SENT_NUMBERS = 1 << 21
_SAME_COSINE = 0.99


class FeatureSettings(TaskSettings):
    task: Literal["features"] = "features"
    layers: Layers = "last"
    width: int = Field(gt=0, description="Numbers in a token's vector.")
    pooling: Literal["none"] | Pooling | tuple[Pooling, ...] = "none"
    normalize: bool = False
    dense: tuple[DenseLayer, ...] = ()
    text_width: int | None = Field(default=None, gt=0, description="Numbers kept after those.")
    prompts: dict[str, str] = Field(default={})
    default_prompt: str | None = Field(default=None, description="A key of `prompts`.")
    pools_prompt: bool = True

    @model_validator(mode="after")
    def _check_default_prompt(self) -> Self:
        if self.default_prompt is not None and self.default_prompt not in self.prompts:
            raise ValueError("the default prompt is not among the prompts")
        return self


class FeatureParameters(Parameters):
    pooling: Literal["none", Pooling] | None = Field(
        default=None, description="'none' gives a vector per token; by default as exported."
    )
    normalize: bool | None = Field(default=None, description="Scale each vector to length 1.")
    truncate: bool = Field(default=False, description="Read only one window of a long text.")
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"
    prompt_name: str | None = Field(default=None, description="Which saved prompt comes first.")


@dataclass(frozen=True, slots=True)
class EncodedTokens(Encoded):
    plan: WindowPlan
    lead: int  # tokens that open every window: special ones, and the prompt's
    skipped: int  # tokens that pooling leaves out


class Features(Task[FeatureSettings, FeatureParameters, EncodedTokens]):
    name, head, loss, route = "features", "features", None, "features"
    settings_type, parameters_type, reader_type = FeatureSettings, FeatureParameters, TextReader
    decisions, probe_count = "vectors", 2

    def __init__(self, settings: FeatureSettings, encoder: TextEncoder) -> None:
        super().__init__(settings, encoder)
        self._dense = [Dense(layer) for layer in settings.dense]

    @property
    def scoring_parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """The vector that is served, where that is one for the text."""
        return {"normalize": True} | (
            {"pooling": "mean"} if self.settings.pooling == "none" else {}
        )

    def token_limit(self, limit: int, parameters: FeatureParameters) -> int:
        is_pooled = (parameters.pooling or self.settings.pooling) != "none"
        numbers = _MAX_HELD_NUMBERS if is_pooled else _MAX_SENT_NUMBERS
        return min(limit, numbers // self.settings.width)

    def encode(
        self, item: object, parameters: FeatureParameters, max_tokens: int | None = None
    ) -> EncodedTokens:
        prompt, template = self._prompt(parameters), self.encoder.single
        text = prompt + check_text(item, "an input")
        room = self.settings.max_length - template.special_count
        ids = self.encoder.encode(text, room if parameters.truncate else max_tokens).ids
        # The prompt's last token may fuse with the text's first, as a trailing space does.
        alone = self.encoder.encode(prompt).ids if prompt else []
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(alone, ids, strict=False))
        opening = [token for token, _ in shared][: room - 1]
        ids, room = ids[len(opening) :], room - len(opening)
        if parameters.truncate and len(ids) > room:
            is_right = parameters.truncation_direction.lower() == "right"
            ids = ids[:room] if is_right else self.encoder.encode_end(text, room)
        reserved = template.special_count + len(opening)
        overlap = default_overlap(self.settings.overlap, room)
        plan = plan_windows(len(ids), self.settings.max_length, reserved, overlap, max_tokens)
        windows = [template.fill(opening + ids[span]) for span in plan]
        before = template.specials_before_last_text
        skipped = before + len(alone) if prompt and not self.settings.pools_prompt else 0
        skipped = min(skipped, len(windows[-1]) - 1)
        return EncodedTokens(windows, plan, before + len(opening), skipped)

    def decode(
        self, encoded: EncodedTokens, logits: Sequence[Floats], parameters: FeatureParameters
    ) -> Any:
        settings, template, lead = self.settings, self.encoder.single, encoded.lead
        after = template.special_count - template.specials_before_last_text
        inner = encoded.plan.merge(logits, lead)
        vectors = np.concatenate([logits[0][:lead], inner, logits[-1][len(logits[-1]) - after :]])

        pooling = parameters.pooling or settings.pooling
        if pooling != "none":
            modes = pooling if isinstance(pooling, tuple) else (pooling,)
            vectors = np.concatenate([pool(x, vectors, logits, encoded.skipped) for x in modes])
        is_as_saved = pooling == settings.pooling  # the layers were trained on no other
        for layer in self._dense if is_as_saved else ():
            vectors = layer(vectors)
        if settings.normalize and parameters.normalize is None:
            vectors = unit(vectors)  # before the cut, as in sentence-transformers
        vectors = vectors[..., : settings.text_width if is_as_saved else None]
        return (unit(vectors) if parameters.normalize else vectors).tolist()

    def cells(self, result: Any, parameters: FeatureParameters) -> dict[str, Any]:
        return {"embedding": np.array(result, np.float32)}

    def _prompt(self, parameters: FeatureParameters) -> str:
        prompts, name = self.settings.prompts, parameters.prompt_name
        if name is None:
            name = self.settings.default_prompt
        elif name not in prompts:
            remedy = f"choose from {quote_all(prompts)}" if prompts else "begin the text with it"
            raise InputError(f"this model was saved with no prompt named {quote(name)}; {remedy}")
        return "" if name is None else prompts[name]

    def agreement(self, reference: Sequence[Any], candidate: Sequence[Any]) -> Agreement:
        cosines = np.multiply(reference, candidate).sum(axis=1)
        return Agreement(int((cosines >= _SAME_COSINE).sum()), len(cosines))
