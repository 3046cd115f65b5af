"""Scoring labelled examples through the path that serves requests."""

from collections.abc import Sequence
from typing import Any

from ..tasks.base import Example, Scores
from ..tasks.progress import Progress, check_examples
from .errors import ModelError, NotFiniteError
from .pipeline import Pipeline


def score_examples(pipeline: Pipeline, examples: Sequence[Example], progress: Progress) -> Scores:
    task = pipeline.task
    check_examples(task, examples, progress)
    inputs = (example.input for example in examples)
    stream = pipeline.stream(inputs, task.scoring_parameters, keep_going=True)
    results: list[Any] = []
    for result in progress.track(stream, "Evaluating", len(examples)):
        if isinstance(result, NotFiniteError):
            raise ModelError(f"{examples[len(results)].place or 'an example'}: {result}")
        results.append(result)
    return {**task.score(examples, results), "examples": len(examples)}
