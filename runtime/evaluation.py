"""Scoring labelled examples through the path that serves requests."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from ..tasks.base import AnyTask, Example, Scores
from ..tasks.errors import DataError, InputError
from .pipeline import Pipeline

T = TypeVar("T")


class Progress(Protocol):
    """Where long work reports. The library itself prints nothing."""

    def note(self, message: str) -> None: ...

    def track(self, items: Iterable[T], title: str, total: int | None) -> Iterable[T]: ...


def check_examples(task: AnyTask, examples: Sequence[Example], progress: Progress) -> None:
    """Refuse a bad example now, and not an hour into the run."""
    parameters = task.parameters_type()
    cut = 0
    for example in examples:
        try:
            cut += getattr(task.encode(example.input, parameters), "truncated", False)
        except InputError as error:
            raise DataError(f"{example.place}: {error}") from None
    if cut:
        progress.note(f"{cut:,} of {len(examples):,} texts are too long for the model, and are cut")


def score_examples(pipeline: Pipeline, examples: Sequence[Example], progress: Progress) -> Scores:
    task = pipeline.task
    check_examples(task, examples, progress)
    stream = pipeline.stream((example.input for example in examples), task.scoring_parameters)
    results: list[Any] = list(progress.track(stream, "Evaluating", len(examples)))
    return {**task.score(examples, results), "examples": len(examples)}
