"""Span question answering over a context of any length, with BERT's no-answer rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field

from .base import Agreement, Encoded, Example, Scores, Task, softmax
from .errors import InputError
from .metrics import squad as squad_metrics
from .settings import QaSettings
from .text.spans import N_BEST, Passage, best_spans
from .text.tokens import Floats
from .text.windows import WindowPlan, default_overlap, plan_windows
from .validation import Parameters, check_fields

Answer = dict[str, Any]

_SHAPE = '{"question": ..., "context": ...}'
# With less room than this, a window shows too little context to answer from.
_MIN_CONTEXT_TOKENS = 8


class Gold(NamedTuple):
    """One accepted answer. An example's target is a list of these, empty if there is no answer."""

    text: str
    start: int | None = None  # as the file gives it, unchecked


class QaParameters(Parameters):
    top_k: int = Field(default=1, ge=1, le=N_BEST, description="Above 1, the result is a list.")
    null_threshold: float | None = Field(
        default=None, description="No answer is given when null_margin is above this."
    )
    handle_impossible_answer: bool = Field(default=True, description="False always gives a span.")
    align_to_words: bool = Field(default=False, description="Widen answers to whole words.")
    max_answer_len: int | None = Field(default=None, ge=1, description="In tokens.")
    max_question_len: int | None = Field(default=None, ge=1, description="Cut the question here.")
    max_seq_len: int | None = Field(default=None, ge=1, description="Tokens per window.")
    doc_stride: int | None = Field(default=None, ge=0, description="Tokens that windows share.")


@dataclass(frozen=True, slots=True)
class EncodedQuestion(Encoded):
    passage: Passage
    plan: WindowPlan
    context_start: int  # index in each window of its first context token
    truncated: bool


class QuestionAnswering(Task[QaSettings, QaParameters, EncodedQuestion]):
    name = "qa"
    head = "span"
    parameters_type = QaParameters
    decisions = "answers"
    # Keeping the best span beside its margin lets one run be scored at any threshold.
    scoring_parameters: ClassVar[dict[str, Any]] = {"handle_impossible_answer": False}

    @property
    def main_score(self) -> str:
        return "f1"

    def encode(
        self, item: object, parameters: QaParameters, max_tokens: int | None = None
    ) -> EncodedQuestion:
        fields = check_fields(item, _SHAPE, ("question", "context"))
        window = parameters.max_seq_len or self.settings.window
        if window > self.settings.max_length:
            raise InputError(
                f"max_seq_len can be at most {self.settings.max_length} for this model"
            )

        whole_question = self.encoder.encode(fields["question"].strip(), window).ids
        if not whole_question:
            raise InputError("the question is empty; send one to answer")
        question = whole_question[: parameters.max_question_len]
        context = self.encoder.encode(fields["context"], max_tokens)
        context_ids = context.ids
        passage = Passage(fields["context"], context.offsets)
        if not passage.has_text.any():
            raise InputError("the context is empty; send the text that holds the answer")

        template = self.encoder.pair
        reserved = len(question) + template.special_count
        room = window - reserved
        overlap = parameters.doc_stride
        if overlap is None:
            overlap = default_overlap(self.settings.overlap, room)
        if room < len(context_ids) and (room <= overlap or room < _MIN_CONTEXT_TOKENS):
            raise InputError(
                f"a question of {len(question)} tokens leaves {max(room, 0)} for the context in "
                f"a window of {window}, and {max(overlap + 1, _MIN_CONTEXT_TOKENS)} are needed "
                f"with an overlap of {overlap}; shorten the question, lower doc_stride or raise "
                f"max_seq_len (at most {self.settings.max_length})"
            )
        plan = plan_windows(
            len(context_ids),
            window=window,
            reserved=reserved,
            overlap=overlap,
            max_tokens=max_tokens,
        )
        return EncodedQuestion(
            windows=[template.fill(question, context_ids[span]) for span in plan],
            passage=passage,
            plan=plan,
            context_start=len(question) + template.specials_before_last_text,
            truncated=len(question) < len(whole_question),
        )

    def decode(
        self, encoded: EncodedQuestion, logits: Sequence[Floats], parameters: QaParameters
    ) -> Answer | list[Answer]:
        spans = best_spans(
            encoded.passage,
            encoded.plan,
            [rows[encoded.context_start :] for rows in logits],
            max_tokens=parameters.max_answer_len or self.settings.max_answer_tokens,
            whole_words=parameters.align_to_words,
        )
        # The minimum, so that windows without the answer cannot outvote the one that has it.
        null_score = min(float(rows[0].sum()) for rows in logits)
        margin = null_score - spans[0].score
        threshold = parameters.null_threshold
        if threshold is None:
            threshold = self.settings.null_threshold

        # No answer competes at its score less the threshold, so it leads just when it is chosen.
        rivals = [span.score for span in spans]
        if parameters.handle_impossible_answer:
            rivals.append(null_score - threshold)
        chances = softmax(np.array(rivals)).tolist()
        ranked = [(span.start, span.end, p) for span, p in zip(spans, chances, strict=False)]
        if parameters.handle_impossible_answer and margin > threshold:
            ranked.insert(0, (0, 0, chances[-1]))

        flag = {"truncated": True} if encoded.truncated else {}
        answers = [
            {
                "answer": encoded.passage.text[start:end],
                "score": chance,
                "start": start,
                "end": end,
                "no_answer": start == end,
                "null_margin": margin,
                **flag,
            }
            for start, end, chance in ranked[: parameters.top_k]
        ]
        return answers if parameters.top_k > 1 else answers[0]

    def score(self, examples: Sequence[Example], results: Sequence[Answer]) -> Scores:
        golds = [[gold.text for gold in example.target] for example in examples]
        best_f1, best_threshold = squad_metrics.best_threshold(
            golds, [r["answer"] for r in results], [r["null_margin"] for r in results]
        )
        return {
            **squad_metrics.squad_scores(golds, [self._served(result) for result in results]),
            "null_threshold": self.settings.null_threshold,
            "best_f1": best_f1,
            "best_threshold": best_threshold,
        }

    def tuned(self, examples: Sequence[Example], results: Sequence[Answer]) -> Self:
        best = {"null_threshold": self.score(examples, results)["best_threshold"]}
        return type(self)(self.settings.model_copy(update=best), self.encoder)

    def agreement(self, reference: Sequence[Answer], candidate: Sequence[Answer]) -> Agreement:
        pairs = zip(reference, candidate, strict=True)
        return Agreement(sum(self._served(a) == self._served(b) for a, b in pairs), len(reference))

    def _served(self, result: Answer) -> str:
        """The answer that a request with no parameters gets."""
        return "" if result["null_margin"] > self.settings.null_threshold else result["answer"]
