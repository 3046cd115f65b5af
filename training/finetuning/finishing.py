"""The end of a run: choose the model, calibrate it, and save it with its record and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...checkpoints.out_of_fold import row_key, write_choices
from ...checkpoints.saved_task import config_keys
from ...tasks.base import AnyTask, Example, Scores
from ..loop.run_state import RunState
from ..loop.trainer import best_epoch
from ..loop.workspace import remove_state, write_record
from .report import Summary, write_report
from .runs import Candidate, Runs


@dataclass(frozen=True)
class Outcome:
    epoch: int  # the one that was kept, from 1; 0 if the baseline was
    scores: Scores
    dev: list[Example]  # with folds, every row
    train: list[Example]
    folds: int
    baseline: Scores


class _Scored(NamedTuple):
    candidate: Candidate
    task: AnyTask
    results: Sequence[Any]
    scores: Scores


def finish(
    runs: Runs,
    state: RunState,
    trained: Candidate,
    baseline: Candidate | None,
    searched: Sequence[Mapping[str, Any]],
    epoch: int | None = None,
) -> Outcome:
    """The model comes last, as it is what marks the folder as finished.

    `epoch` is the one that `trained` comes from, if this task's score did not choose it.
    """
    data, note, name = runs.data, runs.progress.note, runs.data.task.main_score
    if state.dev_scores and not any(each[name] for each in state.dev_scores):
        so = "" if epoch else ", so the last is kept"
        note(
            f"Dev's {name} is 0 at every epoch{so}: the model learnt nothing, or dev is too small "
            "to show it"
        )
    if epoch is None:
        epoch = best_epoch(state, name) + 1 if state.dev_scores else int(state.identity["epochs"])
    if data.task.has_chances and state.first_format > 1:
        kept = _calibrated(data.task, data.dev, trained)
    else:
        kept = _Scored(trained, data.task, trained.results, state.dev_scores[epoch - 1])

    floor = baseline and _calibrated(data.task, data.dev, baseline)
    if floor:
        scores = f"{name} {floor.scores[name]:.2f}, against {kept.scores[name]:.2f} after training"
        note(f"The baseline, logistic regression on the frozen encoder's vectors, has {scores}")
        if floor.scores[name] > kept.scores[name] and data.may_keep_baseline:
            note("The baseline is better, so it is what is saved")
            kept, epoch = floor, 0

    task, results, final = kept.task, kept.results, kept.scores
    if (percent := runs.recipe.sure_accuracy) is not None:
        task = task.promising(percent, data.dev, results, note)
        final = task.score(data.dev, results)
    summary = Summary(epoch, final, floor.scores if floor else {}, len(data.folds))
    write_record(
        runs.output,
        settings=state.identity,
        best_epoch=epoch,
        dev_scores=state.dev_scores,
        losses=state.losses,
        runs=searched,
        scores=final,
        baseline=summary.baseline,
        folds=summary.folds,
    )
    write_report(runs.output, state, name, summary, task.analyse(data.dev, results), searched)
    if data.folds:
        choices = zip(map(row_key, data.dev), map(task.choice, results), strict=True)
        write_choices(runs.output, data.earlier_choices | dict(choices))
    if data.has_vector_head or not epoch:
        note(
            "The result opens in sentence-transformers. transformers' pipeline would not read its "
            "head; for that, train with --head standard"
        )
    temperature = getattr(task.settings, "temperature", None) or 1
    kept.candidate.save(temperature, config_keys(task.settings, final))
    remove_state(runs.output)
    return Outcome(epoch, final, data.dev, data.train, summary.folds, summary.baseline)


def _calibrated(task: AnyTask, dev: Sequence[Example], candidate: Candidate) -> _Scored:
    task = task.calibrated(dev, candidate.logits)
    temperature = task.settings.temperature or 1
    results = task.decode_all(dev, [[x / temperature for x in own] for own in candidate.logits])
    return _Scored(candidate, task, results, task.score(dev, results))
