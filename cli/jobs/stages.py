"""One job's process: train, export, judge. Each stage leaves a mark, and is not done twice."""

import os
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...api import finetune, review, shrink
from ...api.call import Call
from ...api.exporting import add_version
from ...api.shrinking import USUAL_LOSS
from ...checkpoints.checkpoint import Checkpoint, open_checkpoint
from ...checkpoints.out_of_fold import read_choices
from ...runtime.repository.root import Repository
from ...runtime.repository.storage import flush
from ...service.jobs.record import JobRecord
from ...service.jobs.store import JOB_ID, Job, JobStore
from ...tasks.errors import InputError, MaskwellError
from ...tasks.holding_out import hold_out
from ...tasks.readers.files import convert_rows, read_examples, read_labelled_rows, sample_inputs
from .comparison import Parts, conclude
from .progress import JobReporter

_Keys = dict[str, Any]


def run(store: JobStore, job: Job, save_every_s: float) -> None:
    record, reporter = job.read(), JobReporter(job)
    if not job.has_model:
        source = record.model
        if JOB_ID.fullmatch(source):
            source = str(store.find(source).checkpoint)
        reporter.begin("Preparing")
        reading = asdict(record.settings.reading())
        shared = {"progress": reporter, "no_header": not reading.pop("header"), **reading}
        if record.kind == "review":
            return _review(job, record, source, shared)
        recipe = record.settings.recipe_keys() | {"save_every_s": save_every_s}
        (_shrink if record.kind == "shrink" else _finetune)(job, record, source, recipe, shared)
    checkpoint = open_checkpoint(str(job.checkpoint))
    parts = _read_parts(job, record, checkpoint)
    if not job.export.exists():
        _export(job, record, checkpoint, parts, reporter)
    return conclude(job, parts, reporter)


def _finetune(job: Job, record: JobRecord, source: str, recipe: _Keys, shared: _Keys) -> None:
    train, dev = job.sources(record)
    files: _Keys = {"train": train, "dev": dev, "output": job.checkpoint}
    finetune(task=record.task, model=source, **files, recipe=recipe, **shared)


def _shrink(job: Job, record: JobRecord, source: str, recipe: _Keys, shared: _Keys) -> None:
    if (task := open_checkpoint(source).settings.task) != record.task:
        raise InputError(f"{record.model} is a model for {task}; send that as `task`")
    texts, dev = job.sources(record)
    asked = {name: recipe.pop(name, None) for name in ("speedup", "max_score_loss")}
    if dev and asked["max_score_loss"] is None:
        asked["max_score_loss"] = USUAL_LOSS
    shrink(source, texts=texts, dev=dev, output=job.checkpoint, **asked, recipe=recipe, **shared)


def _review(job: Job, record: JobRecord, source: str, shared: _Keys) -> None:
    pool, draft = record.files.get("unlabelled"), job.review.with_stem("draft")
    review(
        data=job.sources(record)[0],
        model=source,
        output=draft,
        unlabelled=job.folder / pool.stored_as if pool else None,
        count=record.settings.count,
        task=record.task,
        **shared,
    )
    flush(draft)
    draft.replace(job.review)
    shared["progress"].begin("Done")
    with job.editing() as latest:
        if not latest.is_finished:
            latest.finish("succeeded")


def _read_parts(job: Job, record: JobRecord, checkpoint: Checkpoint) -> Parts:
    """The part that training held out follows from the file alone."""
    train, given = job.sources(record)
    settings, options = checkpoint.settings, record.settings.reading()
    dev = read_examples(given, settings, options, _ignore) if given else []
    if record.kind == "shrink":
        return Parts(sample_inputs(train, settings, options, _ignore), dev)
    rows = read_labelled_rows(train, settings, options, _ignore)
    examples, documents = convert_rows(train, rows, settings, _ignore)
    if given:
        return Parts(examples, dev)
    rest, held_out = hold_out(record.task, examples, documents)
    choices = read_choices(job.checkpoint)
    return Parts(examples if choices else rest, held_out, choices)


def _export(
    job: Job, record: JobRecord, model: Checkpoint, parts: Parts, reporter: JobReporter
) -> None:
    reporter.begin("Exporting")
    draft = job.export.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    given = {"examples": [] if parts.choices else parts.dev, "unlabelled": parts.learnt}
    exported = add_version(model, Repository(draft), record.deploy, Call(reporter), **given)
    draft.rename(job.export)
    flush(job.folder)
    reporter.note(exported.verdict)


def _ignore(_: str) -> None:
    """Training has given these notes."""


def _stop_when_input_ends() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)  # training saves first


def main(repository: str, job_id: str, save_every_s: float) -> None:
    threading.Thread(target=_stop_when_input_ends, daemon=True).start()
    store = JobStore(Path(repository))
    job = store.find(job_id)
    try:
        run(store, job, save_every_s)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = job.plain(error)
        if not isinstance(error, MaskwellError | OSError):
            traceback.print_exc()
            message = f"the worker failed with {type(error).__name__}; the job's log has the cause"
        JobReporter(job).note(f"Error: {message}")
        with job.editing() as record:
            if not record.is_finished:
                record.finish("failed", message)
