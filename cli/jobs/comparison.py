"""Whether a job's export goes live: it must be no worse than the live version, on the job's dev."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...api.shrinking import USUAL_LOSS
from ...checkpoints.out_of_fold import read_choices, row_key
from ...runtime import Predictor, load
from ...runtime.evaluation import score_examples
from ...runtime.health import load_live
from ...runtime.repository.root import Repository
from ...service.jobs.promotion import promote
from ...service.jobs.record import JobRecord, Promotion
from ...service.jobs.store import Job
from ...tasks.base import Example, Scores
from ...tasks.errors import DataError, MaskwellError, quote_all
from ...tasks.readers.labels import label_converter
from ...tasks.readers.options import Notify
from ...tasks.registry import task_type
from ...tasks.settings import TaskSettings
from ...tasks.text.tags import OUTSIDE, split_tag
from .progress import JobReporter


class _OvertakenError(Exception):
    """Another version went live during the comparison."""


class Parts(NamedTuple):
    learnt: Sequence[Example]
    dev: Sequence[Example]
    #: After cross-validation, by `row_key`. The model has then learnt dev too.
    choices: Mapping[str, Any] = {}


def conclude(job: Job, parts: Parts, reporter: JobReporter) -> None:
    while True:
        record = job.read()
        live = _live_version(job.repository, record.deploy)
        if job.is_published(record):
            scores, verdict = record.scores, Promotion(promoted=True, reason="it passed the checks")
        else:
            reporter.begin("Comparing")
            scores, verdict = _judge(job, record, parts, reporter)
            with job.editing() as record:  # in case we are killed just after publishing
                record.scores = scores
        with suppress(_OvertakenError), job.editing() as record:
            if record.is_finished:  # cancelled
                return
            record.promotion = verdict
            if verdict.promoted:
                promote(job, record, verdict.reason, partial(_check_live, job, record.deploy, live))
            reporter.note(f"{'Promoted' if verdict.promoted else 'Not promoted'}: {verdict.reason}")
            reporter.begin("Done")
            record.finish("succeeded")
            return


def _judge(
    job: Job, record: JobRecord, parts: Parts, reporter: JobReporter
) -> tuple[Scores, Promotion]:
    with load(record.deploy, job.export) as candidate:
        task, scores, dev = candidate.pipeline.task, candidate.manifest.scores, parts.dev
        if parts.choices:
            scores = json.loads((job.checkpoint / "training.json").read_bytes())["scores"]
        if not job.repository.versions(record.deploy):
            return scores, Promotion(promoted=True, reason=f"{record.deploy} had no live version")
        try:
            with load_live(
                record.deploy, job.repository.root, lambda why: reporter.note(job.plain(why))
            ) as current:
                title = f"version {current.version} of {record.deploy}"
                if current.task != record.task:
                    reason = f"{title} is for {current.task}, and this model for {record.task}"
                    return scores, Promotion(promoted=False, reason=reason)
                if not dev:
                    reason = f"there is no dev file on which to compare it with {title}"
                    return scores, Promotion(promoted=False, reason=reason)
                name, known = task.main_score, read_choices(Path(current.manifest.origin.source))
                if parts.choices:
                    dev = parts.learnt if known else dev  # as no row then favours either
                    ours = _score_choices(task, dev, parts.choices)[name]
                else:  # the gate may have scored only a sample, so both are scored here, alike
                    scores = score_examples(candidate.pipeline, dev, reporter)
                    del scores["examples"]
                    ours = scores[name]
                to_beat = _score_live(current, dev, known, reporter)[name]
                lost = _lost_labels(current.manifest.settings, candidate.manifest.settings)
        except MaskwellError as error:
            reason = f"the live version could not be scored for comparison: {job.plain(error)}"
            return scores, Promotion(promoted=False, reason=reason)
    reason = (
        f"its {name} on the {len(dev):,} dev examples is {ours:.2f}, "
        f"against {to_beat:.2f} for {title}"
    )
    allowed = record.settings.max_score_loss
    if allowed is None:
        allowed = USUAL_LOSS * (record.kind == "shrink")
    is_no_worse = ours >= to_beat - allowed
    if lost:
        reason = f"it lacks the labels {quote_all(lost)}, which {title} has; {reason}"
    elif is_no_worse and ours <= 0:
        reason = f"{reason}, which does not show that it works"
    return scores, Promotion(promoted=is_no_worse and ours > 0 and not lost, reason=reason)


def _score_choices(task: Any, examples: Sequence[Example], choices: Mapping[str, Any]) -> Scores:
    chosen = [choices[row_key(each)] for each in examples]
    return dict(task.measure([each.target for each in examples], chosen))


def _lost_labels(live: TaskSettings, new: TaskSettings) -> list[str]:
    """What callers get from the live version, and could never get from the new one."""
    had, has = getattr(live, "labels", ()), getattr(new, "labels", ())
    if task_type(live.task).reader_type.reads_tags:
        kinds = [{split_tag(tag)[1] for tag in tags} for tags in (had, has)]
        return sorted(kinds[0] - kinds[1] - {OUTSIDE})
    if not task_type(live.task).has_classes:
        return []
    kept = _respell(has, live, lambda _: None).values()
    return [label for label in had if label not in kept]


def _respell(labels: Sequence[str], model: TaskSettings, notify: Notify) -> dict[str, str]:
    """The model's name for each of these labels that it has."""
    convert, renamed = label_converter(getattr(model, "labels", ()), labels, notify), {}
    for label in labels:
        with suppress(DataError):
            renamed[label] = convert(label)
    return renamed


def _score_live(
    model: Predictor, dev: Sequence[Example], known: Mapping[str, Any], reporter: JobReporter
) -> Scores:
    """It may spell the labels differently, and a label that it lacks counts as a miss.

    `known` has what it chose, before it learnt them, for the rows that it was trained on.
    """
    task = model.pipeline.task
    if not task.has_classes:
        return score_examples(model.pipeline, dev, reporter)
    is_single = task.loss == "cross-entropy"
    used = sorted({x for each in dev for x in ([each.target] if is_single else each.target)})
    if not (renamed := _respell(used, task.settings, reporter.note)):
        raise DataError(f"it has none of the job's labels, but {quote_all(task.settings.labels)}")
    new = [each for each in dev if row_key(each) not in known]
    results = model.predict([each.input for each in new], **task.scoring_parameters)
    choices = {**known, **dict(zip(map(row_key, new), map(task.choice, results), strict=True))}
    names = {label: renamed.get(label, label) for label in used}
    targets = [names[x.target] if is_single else {names[y] for y in x.target} for x in dev]
    labels = tuple(sorted({*task.settings.labels, *names.values()}))
    examples = [each._replace(target=target) for each, target in zip(dev, targets, strict=True)]
    return _score_choices(task.with_settings(labels=labels), examples, choices)


def _live_version(repository: Repository, name: str) -> int | None:
    return next(iter(repository.standing(name)), None)


def _check_live(job: Job, name: str, compared: int | None) -> None:
    if _live_version(job.repository, name) != compared:
        raise _OvertakenError
