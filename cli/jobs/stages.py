"""One job's process: train, export, judge. Each stage leaves a mark, and is not done twice."""

import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ...api import finetune
from ...api.call import Call
from ...api.exporting import add_version
from ...checkpoints.checkpoint import Checkpoint, open_checkpoint
from ...runtime.repository.root import Repository
from ...runtime.repository.storage import flush
from ...service.jobs.record import JobRecord
from ...service.jobs.store import JOB_ID, Job, JobStore
from ...tasks.base import Example
from ...tasks.errors import MaskwellError
from ...tasks.holding_out import hold_out
from ...tasks.readers.files import convert_rows, read_labelled_rows
from .comparison import conclude
from .progress import JobReporter


def run(store: JobStore, job: Job, save_every_s: float) -> None:
    record, reporter = job.read(), JobReporter(job)
    if not job.has_model:
        source = record.model
        if JOB_ID.fullmatch(source):
            source = str(store.find(source).checkpoint)
        reporter.begin("Preparing")
        train, dev_file = job.sources(record)
        reading = asdict(record.settings.reading())
        finetune(
            task=record.task,
            model=source,
            train=train,
            dev=dev_file,
            output=job.checkpoint,
            recipe=record.settings.recipe_keys() | {"save_every_s": save_every_s},
            progress=reporter,
            no_header=not reading.pop("header"),
            **reading,
        )
    checkpoint = open_checkpoint(str(job.checkpoint))
    dev = _read_dev(job, record, checkpoint)
    if not job.export.exists():
        _export(job, record, checkpoint, dev, reporter)
    conclude(job, dev, reporter)


def _read_dev(job: Job, record: JobRecord, checkpoint: Checkpoint) -> list[Example]:
    """The part that training held out follows from the file alone."""
    train, given = job.sources(record)
    path = given or train
    rows = read_labelled_rows(path, checkpoint.settings, record.settings.reading(), _ignore)
    examples, documents = convert_rows(path, rows, checkpoint.settings, _ignore)
    return examples if given else hold_out(record.task, examples, documents)[1]


def _export(
    job: Job, record: JobRecord, model: Checkpoint, dev: Sequence[Example], reporter: JobReporter
) -> None:
    reporter.begin("Exporting")
    draft = job.export.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    exported = add_version(model, Repository(draft), record.deploy, Call(reporter), examples=dev)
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
