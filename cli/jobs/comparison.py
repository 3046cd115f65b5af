"""Whether a job's export goes live: it must be no worse than the live version, on the job's dev."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ...runtime import Predictor, load
from ...runtime.evaluation import score_examples
from ...runtime.health import load_live
from ...runtime.repository.root import Repository
from ...service.jobs.promotion import promote
from ...service.jobs.record import JobRecord, Promotion
from ...service.jobs.store import Job
from ...tasks.base import Example, Scores
from ...tasks.errors import DataError, MaskwellError, quote_all
from ...tasks.metrics.labels import multi_label_scores
from ...tasks.readers.labels import label_converter
from ...tasks.readers.options import Notify
from ...tasks.registry import task_type
from ...tasks.settings import TaskSettings
from ...tasks.text.tags import OUTSIDE, split_tag
from .progress import JobReporter


class _OvertakenError(Exception):
    """Another version went live during the comparison."""


def conclude(job: Job, dev: Sequence[Example], reporter: JobReporter) -> None:
    while True:
        record = job.read()
        live = _live_version(job.repository, record.deploy)
        if job.is_published(record):
            scores, verdict = record.scores, Promotion(promoted=True, reason="it passed the checks")
        else:
            reporter.begin("Comparing")
            scores, verdict = _judge(job, record, dev, reporter)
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
    job: Job, record: JobRecord, dev: Sequence[Example], reporter: JobReporter
) -> tuple[Scores, Promotion]:
    with load(record.deploy, job.export) as candidate:
        name, scores = candidate.pipeline.task.main_score, candidate.manifest.scores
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
                # The gate may have scored only a sample, so both are scored here, alike.
                scores = score_examples(candidate.pipeline, dev, reporter)
                to_beat = _score_live(current, dev, reporter)[name]
                lost = _lost_labels(current.manifest.settings, candidate.manifest.settings)
        except MaskwellError as error:
            reason = f"the live version could not be scored for comparison: {job.plain(error)}"
            return scores, Promotion(promoted=False, reason=reason)
    reason = (
        f"its {name} on the {scores.pop('examples'):,} dev examples is {scores[name]:.2f}, "
        f"against {to_beat:.2f} for {title}"
    )
    is_no_worse = scores[name] >= to_beat
    if lost:
        reason = f"it lacks the labels {quote_all(lost)}, which {title} has; {reason}"
    elif is_no_worse and scores[name] <= 0:
        reason = f"{reason}, which does not show that it works"
    return scores, Promotion(promoted=is_no_worse and scores[name] > 0 and not lost, reason=reason)


def _has_classes(name: str) -> bool:
    task = task_type(name)
    return task.head == "text" and task.loss != "squared-error"


def _lost_labels(live: TaskSettings, new: TaskSettings) -> list[str]:
    """What callers get from the live version, and could never get from the new one."""
    had, has = getattr(live, "labels", ()), getattr(new, "labels", ())
    if task_type(live.task).reader_type.reads_tags:
        kinds = [{split_tag(tag)[1] for tag in tags} for tags in (had, has)]
        return sorted(kinds[0] - kinds[1] - {OUTSIDE})
    if not _has_classes(live.task):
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


def _score_live(model: Predictor, dev: Sequence[Example], reporter: JobReporter) -> Scores:
    """It may spell the labels differently, and a label that it lacks counts as a miss."""
    if not _has_classes(model.task):
        return score_examples(model.pipeline, dev, reporter)
    task = model.pipeline.task
    is_single = task.loss == "cross-entropy"
    used = sorted({x for each in dev for x in ([each.target] if is_single else each.target)})
    if not (renamed := _respell(used, task.settings, reporter.note)):
        raise DataError(f"it has none of the job's labels, but {quote_all(task.settings.labels)}")
    if is_single:
        examples = [each._replace(target=renamed.get(each.target, each.target)) for each in dev]
        return score_examples(model.pipeline, examples, reporter)
    targets = [{renamed.get(label, label) for label in each.target} for each in dev]
    results = model.predict([each.input for each in dev], **task.scoring_parameters)
    labels = sorted({*task.settings.labels, *(renamed.get(label, label) for label in used)})
    return multi_label_scores(targets, list(map(task.choice, results)), labels)


def _live_version(repository: Repository, name: str) -> int | None:
    return next(iter(repository.standing(name)), None)


def _check_live(job: Job, name: str, compared: int | None) -> None:
    if _live_version(job.repository, name) != compared:
        raise _OvertakenError
