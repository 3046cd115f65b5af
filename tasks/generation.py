"""Text to text: translations, summaries and replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field

from .base import Agreement, Example, Scores, Task
from .classification import EncodedText
from .decoding import Beams, Greedy, Prompt, Rules, Sampling, Search
from .errors import InputError, quote, quote_all
from .metrics.text import text_scores
from .settings import MAX_BEAMS, GenerationSettings, Use
from .text.tokens import Window
from .text.windows import check_budget
from .validation import Parameters, check_text

_RESULT_KEYS = {"summary": "summary_text", "translation": "translation_text"}


class GenerationParameters(Parameters):
    """Whatever is left out is as the checkpoint's generation_config.json says."""

    max_new_tokens: int | None = Field(default=None, ge=1)
    min_new_tokens: int | None = Field(default=None, ge=0)
    max_length: int | None = Field(default=None, ge=2, description="With the start token.")
    min_length: int | None = Field(default=None, ge=0, description="With the start token.")
    num_beams: int | None = Field(default=None, ge=1, le=MAX_BEAMS)
    length_penalty: float | None = Field(default=None, ge=-10, le=10)
    early_stopping: bool | Literal["never"] | None = None
    no_repeat_ngram_size: int | None = Field(default=None, ge=0)
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=1e-6, le=1e6)
    top_k: int | None = Field(default=None, ge=0, description="0 keeps every token.")
    top_p: float | None = Field(default=None, ge=1e-6, le=1)
    seed: int | None = Field(default=None, ge=0, description="Makes sampling repeatable.")
    src_lang: str | None = None
    tgt_lang: str | None = None
    long_text: Literal["truncate", "error"] = "truncate"
    use: Use | None = Field(default=None, description="Adds summary_text or translation_text.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """InferenceClient nests some options, and has its own names for others."""
        flat = dict(given)
        if isinstance(flat.get("generate_parameters"), Mapping):
            flat = {**flat.pop("generate_parameters"), **flat}
        if flat.pop("truncation", None) == "do_not_truncate":
            flat["long_text"] = "error"
        flat.pop("clean_up_tokenization_spaces", None)  # the tokenizer's own decoder decides
        for unused in ("stop", "details", "return_full_text", "decoder_input_details", "watermark"):
            if not flat.get(unused):
                flat.pop(unused, None)
        return super().parse(flat)


@dataclass(frozen=True, slots=True)
class EncodedSource(EncodedText):
    language: int  # of the output
    output_tokens: int  # the most that its beams can take

    @property
    def token_count(self) -> int:
        return len(self.windows[0]) + self.output_tokens


class Generation(Task[GenerationSettings, GenerationParameters, EncodedSource]):
    name = "generation"
    head = "decoder"
    parameters_type = GenerationParameters
    decisions = "tokens"

    @property
    def main_score(self) -> str:
        return "bleu" if self.settings.use == "translation" else "rougeL"

    def encode(
        self, item: object, parameters: GenerationParameters, max_tokens: int | None = None
    ) -> EncodedSource:
        if not (text := check_text(item, "an input")).strip():
            raise InputError("the text is empty; give something to generate from")
        longest, template = self.settings.max_length, self.encoder.single
        ids, room = self.encoder.encode(text, longest).ids, longest - template.special_count
        if len(ids) > room and parameters.long_text == "error":
            raise InputError(
                f"the text has more than the {longest} tokens that the model reads; shorten it, "
                "or set long_text to 'truncate'"
            )
        encoded = self.encoded(template.fill(ids[:room]), parameters, len(ids) > room)
        check_budget(encoded.token_count, max_tokens)
        return encoded

    def encoded(
        self, source: Window, parameters: GenerationParameters, truncated: bool = False
    ) -> EncodedSource:
        source.type_ids[:], language = self._languages(parameters)
        output_tokens = self._width(parameters) * self._rules(parameters).max_new_tokens
        return EncodedSource([source], truncated, language, output_tokens)

    def is_repeatable(self, parameters: GenerationParameters) -> bool:
        return parameters.seed is not None or not self._option(parameters, "do_sample")

    def prompt(self, encoded: EncodedSource, parameters: GenerationParameters) -> Prompt:
        rules, width = self._rules(parameters), self._width(parameters)

        def option(name: str) -> Any:
            return self._option(parameters, name)

        search: Search = Greedy(rules)
        if width > 1:
            search = Beams(rules, width, option("length_penalty"), option("early_stopping"))
        elif option("do_sample"):
            shape = {name: option(name) for name in ("temperature", "top_k", "top_p")}
            search = Sampling(rules, seed=parameters.seed, **shape)
        return Prompt(encoded.windows[0], encoded.language, search)

    def decode(
        self, encoded: EncodedSource, logits: Sequence[Any], parameters: GenerationParameters
    ) -> dict[str, Any]:
        """Here, what the model gave for the window is the output's token ids."""
        text = self.text_of(logits[0].tolist())
        result: dict[str, Any] = {"generated_text": text}
        if key := _RESULT_KEYS.get(parameters.use or self.settings.use):
            result[key] = text
        if len(logits[0]) >= self._rules(parameters).max_new_tokens:
            result["finish_reason"] = "length"
        return result | ({"truncated": True} if encoded.truncated else {})

    def text_of(self, ids: Sequence[int]) -> str:
        special = {self.settings.special.end, *self.encoder.single.fill([]).ids.tolist()}
        return self.encoder.decode([i for i in ids if i not in special], skip_special=True).strip()

    def score(self, examples: Sequence[Example], results: Sequence[Any]) -> Scores:
        texts = [result["generated_text"] for result in results]
        return text_scores([example.target for example in examples], texts)

    def agreement(self, reference: Sequence[Any], candidate: Sequence[Any]) -> Agreement:
        """Of each step's likeliest token, with both runs led along the same text."""
        pairs = [
            pair
            for both in zip(reference, candidate, strict=True)
            for pair in zip(*both, strict=True)
        ]
        return Agreement(sum(a == b for a, b in pairs), len(pairs))

    def _option(self, parameters: GenerationParameters, name: str) -> Any:
        given = getattr(parameters, name)
        return getattr(self.settings.defaults, name) if given is None else given

    def _width(self, parameters: GenerationParameters) -> int:
        """What a request asks for wins over a default that would contradict it."""
        if parameters.do_sample and (parameters.num_beams or 1) > 1:
            raise InputError("sampling has one beam; leave out num_beams or do_sample")
        is_sampled = self._option(parameters, "do_sample")
        return parameters.num_beams or (1 if is_sampled else self.settings.defaults.num_beams)

    def _rules(self, parameters: GenerationParameters) -> Rules:
        defaults, limit = self.settings.defaults, self.settings.max_length
        most, least = parameters.max_new_tokens, parameters.min_new_tokens
        if most is None:
            most = parameters.max_length - 1 if parameters.max_length else defaults.max_new_tokens
        if least is None and parameters.min_length is not None:
            least = parameters.min_length - 1
        if most > limit:
            raise InputError(f"this model writes at most {limit} tokens; lower max_new_tokens")
        if least is not None and least > most:
            raise InputError(f"the least length is over the most, {most}; raise max_new_tokens")
        least = defaults.min_new_tokens if least is None else least
        size = self._option(parameters, "no_repeat_ngram_size")
        return Rules(self.settings.special, most, least, size)

    def _languages(self, parameters: GenerationParameters) -> tuple[int, int]:
        """The first direction that fits, as rows of the language embeddings."""
        asked, directions = (parameters.src_lang, parameters.tgt_lang), self.settings.directions
        for direction in directions:
            if all(wanted in (None, own) for wanted, own in zip(asked, direction, strict=True)):
                source, target = map(self.settings.language_row, direction)
                return source, target
        if asked == (None, None):
            return 0, 0
        known = quote_all([" to ".join(direction) for direction in directions], most=50)
        wish = " to ".join(quote(each) if each else "any language" for each in asked)
        remedy = f"it knows {known}" if known else "it has no languages, so leave them out"
        raise InputError(f"this model cannot write {wish}; {remedy}")
