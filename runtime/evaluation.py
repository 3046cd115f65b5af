"""Scoring labelled examples through the path that serves requests."""

from collections.abc import Sequence
from typing import Any

from ..tasks.base import Example, Scores
from ..tasks.progress import Progress, check_examples
from .pipeline import Pipeline


def score_examples(pipeline: Pipeline, examples: Sequence[Example], progress: Progress) -> Scores:
    task = pipeline.task
    check_examples(task, examples, progress)
    stream = pipeline.stream((example.input for example in examples), task.scoring_parameters)
    results: list[Any] = list(progress.track(stream, "Evaluating", len(examples)))
    return {**task.score(examples, results), "examples": len(examples)}
