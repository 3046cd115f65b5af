"""Classifies a text or a pair with one of several labels. Multi-label and regression extend it."""

import warnings
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ..architectures.heads import TextHead
from ..common.choices import LongText
from ..common.errors import InputError, quote, quote_all
from .analysis import Analysis
from .answers import ONE_LABEL, AnswerKind
from .base import (
    TEXT,
    Encoded,
    Example,
    Logits,
    Scores,
    Task,
    object_schema,
    ranked_cells,
    sigmoid,
    softmax,
)
from .calibration import (
    Calibration,
    Probability,
    SureAccuracy,
    SureThreshold,
    Temperature,
    unsure_cell,
)
from .classification_reader import ClassificationReader
from .gate_rules import GateRules, Samples, are_nearly_tied
from .label_calibration import LabelCalibration
from .readers.reader import Reader
from .settings import TaskSettings
from .text.pair_template import PairTemplate, Pieces
from .text.tokens import Floats, Template, TextEncoder, Window
from .text.windows import check_budget, default_overlap, join_logits, plan_windows, truncate
from .unfamiliar import MARKS, known_only
from .validation import Direction, Parameters, check_text_or_pair
from .zero_shot import HYPOTHESIS, ZeroShotParameters, by_entailment, candidate_cells, nli_outputs

LabelScores = list[dict[str, Any]]

_FUNCTIONS: dict[str, Any] = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}
_ZERO_SHOT_ERROR = 0.015


class ClassificationSettings(TaskSettings):
    labels: tuple[str, ...] = Field(min_length=1)
    sigmoid: bool = Field(default=False, description="A regression's output is a probability.")
    temperature: Temperature = None
    sure_threshold: SureThreshold = None
    thresholds: tuple[Probability, ...] = Field(default=(), description="Multi-label: by label.")
    sure_accuracy: SureAccuracy = None
    long_text: LongText | None = Field(default=None, description="By default, the task's join.")
    window_tokens: int | None = Field(default=None, ge=16, description="If under max_length.")
    #: The percentage of ordinary texts that are marked unfamiliar. Unless it is None or 0, the
    #: graph's output has a last column after the logits, which is negative for a text to mark.
    unfamiliar_share: float | None = Field(default=None, ge=0, le=50)
    pair_template: Pieces | None = Field(default=None, description="The prompt around a pair.")

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if len(self.thresholds) not in (0, len(self.labels)):
            raise ValueError("thresholds does not have an entry for each label")
        return self


class LabelParameters(Parameters):
    top_k: int | None = Field(default=None, ge=1, description="Labels to return; all by default.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(
        default=None, description="Logits to scores; by default as the model was trained."
    )
    long_text: Literal["truncate", "error", "windows"] | None = Field(
        default=None, description="What to do with a long text; by default, read it in windows."
    )


class ClassificationParameters(ZeroShotParameters, LabelParameters):
    truncation_direction: Direction = "right"
    max_pair_tokens: int | None = Field(default=None, ge=1, description="Most tokens of text_pair.")


class ClassificationGate(GateRules):
    @property
    def error_aim(self) -> float:
        # Zero-shot compares the logits of several pairs, which lie closer than one pair's labels.
        return _ZERO_SHOT_ERROR if "zero-shot" in self.task.abilities else super().error_aim

    @classmethod
    def sample_inputs(cls, settings: ClassificationSettings, texts: Samples) -> list[Any]:
        # A checkpoint does not say whether it was trained on texts or pairs, so it gets both.
        return super().sample_inputs(settings, texts) + [
            {"text": question, "text_pair": context.partition(". ")[0] + "."}
            for context, question, *_ in texts.passages
        ]

    def is_near_tie(self, reference: LabelScores, candidate: LabelScores) -> bool:
        return are_nearly_tied(reference, candidate, "label")


class Classification(Task[ClassificationSettings, ClassificationParameters, Encoded]):
    name, head, route = "classification", TextHead(), "classify"
    settings_type, parameters_type = ClassificationSettings, ClassificationParameters
    reader_type: ClassVar[type[Reader]] = ClassificationReader
    main_score = "accuracy"
    recipe_keys = ("long_text", "window_tokens")
    input_schema: ClassVar = {"anyOf": [TEXT, object_schema(text=TEXT, text_pair=TEXT)]}
    gate_type: ClassVar[type[GateRules]] = ClassificationGate
    calibration_type: ClassVar[type[Calibration] | None] = LabelCalibration
    answer_kind: ClassVar[AnswerKind | None] = ONE_LABEL
    wraps_lone_result = has_classes = has_plain_answers = True
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    function = "softmax"  # from logits to scores, unless a request says otherwise

    def __init__(self, settings: ClassificationSettings, encoder: TextEncoder) -> None:
        super().__init__(settings, encoder)
        self._nli_outputs = nli_outputs(settings.labels) if self.function == "softmax" else None
        if settings.pair_template:  # a hypothesis is no document
            self._nli_outputs = None
        self._prompt = settings.pair_template and PairTemplate(encoder, settings.pair_template)
        if len(settings.labels) == 1:
            self.abilities = {"rerank": {}}
        elif self._nli_outputs:
            self.abilities = {"zero-shot": {}}
        if settings.long_text not in (None, "truncate"):
            self.join = settings.long_text
        elif settings.sigmoid:
            self.join = "max"  # a reranker's document is as relevant as its best passage

    def _reads_whole(self, parameters: ClassificationParameters) -> bool:
        """Return whether a long text is read in windows rather than truncated.

        Unless the request sets `long_text`, the text is truncated if the request asks to cut from
        the left, or if the model was saved to truncate.
        """
        if parameters.long_text:
            return parameters.long_text == "windows"
        is_left = parameters.truncation_direction.lower() == "left"
        return not (is_left or self.settings.long_text == "truncate")

    def parse_parameters(self, given: Mapping[str, Any]) -> ClassificationParameters:
        parameters = super().parse_parameters(given)
        if parameters.candidate_labels:
            if not self._nli_outputs:
                raise InputError(
                    "candidate_labels needs an embedding model, or an NLI model, which has the "
                    f"label 'entailment'; this one has {quote_all(self.settings.labels, most=5)}"
                )
            if parameters.function_to_apply or parameters.max_pair_tokens:
                raise InputError(
                    "candidate_labels takes no function_to_apply or max_pair_tokens; leave it out"
                )
        return parameters

    def may_stop_early(self, parameters: ClassificationParameters) -> bool:
        # A first stage learns the softmax, which does not determine the logits themselves.
        is_softmax = self.function == "softmax" == (parameters.function_to_apply or "softmax")
        return is_softmax and len(self.settings.labels) > 1 and not parameters.candidate_labels

    def encode(
        self, item: object, parameters: ClassificationParameters, max_tokens: int | None = None
    ) -> Encoded:
        checked = check_text_or_pair(item)
        texts = [checked] if isinstance(checked, str) else list(checked.values())
        if parameters.candidate_labels:
            return self._with_hypotheses(texts, parameters, max_tokens)
        texts = self._prompt.spaced(texts) if self._prompt else texts
        parts, step = self._read(texts, parameters, max_tokens)
        is_truncated = False
        if (most := parameters.max_pair_tokens) and len(parts) > 1 and len(parts[1]) > most:
            parts[1], is_truncated = parts[1][::step][:most][::step], True
        template = self.encoder.single if len(parts) == 1 else self._prompt or self.encoder.pair
        room = self.settings.max_length - template.special_count
        length = sum(map(len, parts))

        if length + template.special_count <= self._window_tokens:
            check_budget(length + template.special_count, max_tokens)
            return Encoded([template.fill(*parts)], truncated=is_truncated)
        if self._reads_whole(parameters):
            windows, is_pair_truncated = self._slide(parts, template, max_tokens)
            return Encoded(windows, truncated=is_truncated or is_pair_truncated)
        self._check_fits(length + template.special_count, parameters)
        kept = truncate([part[::step] for part in parts], room)
        window = template.fill(*(part[::step] for part in kept))
        check_budget(len(window), max_tokens)
        return Encoded([window], truncated=is_truncated or length > room)

    @property
    def _window_tokens(self) -> int:
        longest = self.settings.max_length
        return min(self.settings.window_tokens or longest, longest)

    def _read(
        self, texts: list[str], parameters: ClassificationParameters, max_tokens: int | None
    ) -> tuple[list[list[int]], int]:
        """Tokenise as much of each text as is needed, and return the ids with a slice step.

        The step is 1 if truncation keeps the start of a text, and -1 if it keeps the end.
        """
        longest = self.settings.max_length
        if self._reads_whole(parameters):
            return self.encoder.encode_parts(texts, max_tokens), 1
        if parameters.truncation_direction.lower() == "right":
            return self.encoder.encode_parts(texts, longest), 1
        return [self.encoder.encode_end(text, longest) for text in texts], -1

    def _check_fits(self, length: int, parameters: ClassificationParameters) -> None:
        if length > self.settings.max_length and parameters.long_text == "error":
            raise InputError(
                f"the text has at least {length} tokens and the model reads "
                f"{self.settings.max_length}; shorten it, or set long_text to 'windows' or "
                "'truncate'"
            )

    def _with_hypotheses(
        self, texts: list[str], parameters: ClassificationParameters, max_tokens: int | None
    ) -> Encoded:
        """Pair each candidate with each window of the text. Only the text is truncated."""
        if len(texts) > 1:
            raise InputError("candidate_labels classifies one text; leave out text_pair")
        [text], step = self._read(texts, parameters, max_tokens)
        template, longest = self.encoder.pair, self.settings.max_length
        hypotheses = parameters.hypotheses(HYPOTHESIS)
        tokenised = [self.encoder.encode(each).ids for each in hypotheses]
        reserved = template.special_count + len(most := max(tokenised, key=len))
        if (room := longest - reserved) < longest // 4:
            raise InputError(
                f"{quote(hypotheses[tokenised.index(most)])} takes {len(most)} of the model's "
                f"{longest} tokens, which leaves too few for the text; shorten the label or "
                "hypothesis_template"
            )
        self._check_fits(reserved + len(text), parameters)
        overlap = default_overlap(self.settings.overlap, room)
        is_truncated = not self._reads_whole(parameters) and len(text) > room
        plan = plan_windows(0 if is_truncated else len(text), longest, reserved, overlap)
        windows, tokens = [], 0
        for ids in tokenised:
            own_room = room + len(most) - len(ids)
            parts = [text[::step][:own_room][::step]] if is_truncated else (text[x] for x in plan)
            for part, weight in zip(parts, plan.weights(), strict=True):
                windows.append(replace(template.fill(part, ids), weight=weight))
                check_budget(tokens := tokens + len(windows[-1]), max_tokens)
        return Encoded(windows, truncated=is_truncated)

    def _slide(
        self, parts: list[list[int]], template: Template, max_tokens: int | None
    ) -> tuple[list[Window], bool]:
        """Return windows over the longer text, and whether a pair's other text was truncated.

        That other text is repeated in every window, so it cannot take all of one.
        """
        longer, window = max(range(len(parts)), key=lambda at: len(parts[at])), self._window_tokens
        shorter, is_truncated = sum(map(len, parts)) - len(parts[longer]), False
        if template.special_count + shorter > window * 3 // 4:
            shorter, is_truncated = (window - template.special_count) // 2, True
        reserved = template.special_count + shorter
        overlap = default_overlap(self.settings.overlap, window - reserved)
        if self.settings.window_tokens:
            overlap = min(overlap, window // 4)
        plan = plan_windows(len(parts[longer]), window, reserved, overlap, max_tokens)
        windows = (
            template.fill(*(x[span] if at == longer else x[:shorter] for at, x in enumerate(parts)))
            for span in plan
        )
        weighted = zip(windows, plan.weights(), strict=True)
        return [replace(x, weight=weight) for x, weight in weighted], is_truncated

    def decode(
        self, encoded: Encoded, logits: Sequence[Floats], parameters: ClassificationParameters
    ) -> LabelScores:
        if parameters.candidate_labels and self._nli_outputs:
            by_candidate = np.split(np.concatenate(logits), len(parameters.candidate_labels))
            windows = encoded.windows[: len(by_candidate[0])]
            rows = np.stack([join_logits(each, windows, "mean") for each in by_candidate])
            return by_entailment(encoded, rows, self._nli_outputs, parameters)[: parameters.top_k]
        outputs = self.joined_logits(encoded, logits)
        joined = outputs[: len(self.settings.labels)]
        default = "sigmoid" if self.settings.sigmoid else self.function
        function = parameters.function_to_apply or default
        scores, flags = _FUNCTIONS[function](joined), encoded.flagged({})
        if self.settings.unfamiliar_share and (outputs[-1] < 0 or self._is_empty(encoded)):
            flags |= MARKS
        shown = (-joined).argsort(kind="stable")[: parameters.top_k].tolist()
        unsure: Container[int] = ()
        if (threshold := self.settings.sure_threshold) is not None:
            usual = scores if function == default else _FUNCTIONS[default](joined)
            unsure = self.unsure_labels(usual, shown, threshold)
        thresholds = self.settings.thresholds if function == default else ()
        labels, numbers = self.settings.labels, scores.tolist()
        entries = [{"label": labels[at], "score": numbers[at]} for at in shown]
        if thresholds or flags or unsure:
            for at, entry in zip(shown, entries, strict=True):
                if thresholds:
                    entry["threshold"] = thresholds[at]
                entry |= flags
                if at in unsure:
                    entry["unsure"] = True
        return entries

    def _is_empty(self, encoded: Encoded) -> bool:
        """Return whether the input has no tokens but those that frame a text or a pair."""
        ids, pair = encoded.windows[0].ids, self.encoder.pair
        return len(ids) <= pair.special_count and bool(np.isin(ids, pair.fill([], []).ids).all())

    def joined_logits(self, encoded: Encoded, logits: Logits) -> Floats:
        if len(logits) == 1:
            return logits[0][0]  # type: ignore[no-any-return]
        return join_logits(np.concatenate(logits), encoded.windows, self.join)

    def unsure_labels(self, scores: Floats, shown: list[int], threshold: float) -> Container[int]:
        """Return which of the `shown` labels to mark. `scores` is in the model's order."""
        return range(len(scores)) if float(scores.max()) <= threshold else ()

    def cells(self, result: LabelScores, parameters: ClassificationParameters) -> dict[str, Any]:
        if parameters.candidate_labels:
            return candidate_cells(result, parameters)
        return ranked_cells(result, parameters) | self._doubt_cells(result)

    def score_cells(self, result: LabelScores) -> dict[str, Any]:
        """Return a score cell for each label, in the model's order."""
        scores = {entry["label"]: entry["score"] for entry in result}
        cells = {f"score_{label}": scores.get(label) for label in self.settings.labels}
        flag = {"truncated": True} if "truncated" in result[0] else {}
        return cells | flag | self._doubt_cells(result)

    def _doubt_cells(self, result: LabelScores) -> dict[str, bool]:
        if not self.settings.unfamiliar_share:
            return unsure_cell(self.settings.sure_threshold, result)
        return {mark: any(mark in entry for entry in result) for mark in MARKS}

    def target(self, answer: Any) -> NDArray[Any]:
        return super().target(self.settings.labels.index(answer))

    def choice(self, result: LabelScores) -> Any:
        return result[0]["label"]

    def score(self, examples: Sequence[Example], results: Sequence[LabelScores]) -> Scores:
        known, chosen = known_only(self, examples, list(map(self.choice, results)))
        scores = self.measure([each.target for each in known], chosen) if known else {}
        return scores | (self.calibration.scores(examples, results) if self.calibration else {})

    def measure(self, targets: Sequence[Any], chosen: Sequence[Any]) -> Scores:
        """Return accuracy, F1 and Matthews correlation.

        With two labels, F1 is that of the second, as in GLUE. Otherwise it is the macro average.
        """
        from sklearn import metrics  # slow to import

        scored = [self.settings.labels[1]] if len(self.settings.labels) == 2 else None
        with warnings.catch_warnings(action="ignore"):  # a file that holds one label is legitimate
            f1 = metrics.f1_score(targets, chosen, labels=scored, average="macro", zero_division=0)
            return {
                "accuracy": 100 * float(metrics.accuracy_score(targets, chosen)),
                "f1": 100 * float(f1),
                "matthews": 100 * float(metrics.matthews_corrcoef(targets, chosen)),
            }

    def compare(self, example: Example, result: LabelScores, analysis: Analysis) -> None:
        right, chosen = example.target, self.choice(result)
        analysis.confusion[right, chosen] += 1
        if right != chosen:
            scores = {entry["label"]: entry["score"] for entry in result}
            analysis.add(example, scores[chosen] - scores[right], right, chosen)
