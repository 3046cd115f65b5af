"""Taking jobs from RQ, and watching over the process that runs each."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

import rq
from redis import RedisError

from ...service.jobs.queue import restore
from ...service.jobs.record import JobRecord
from ...service.jobs.store import Job, JobStore
from ...tasks.errors import MaskwellError
from ..console import ConsoleProgress

_LOOK_AT_DISK_EVERY_S = 2
_WATCH_EVERY_S = 0.2
_DISK_RETRY_S = 10
_MOST_CRASHES = 3


def take_jobs(queue: rq.Queue, store: JobStore, save_every_s: float) -> None:
    """Until SIGINT or SIGTERM, on which a running job is saved and left for the next worker."""
    stopping, progress = threading.Event(), ConsoleProgress()

    class Entry(rq.job.Job):
        def _execute(self) -> None:
            try:
                _run(store.find(str(self.args[0])), save_every_s, stopping, progress)
            except MaskwellError as error:  # it has been deleted
                progress.note(str(error))
            except OSError as error:
                progress.note(f"A job cannot be run ({error}); check the disk and its permissions")
                stopping.wait(_DISK_RETRY_S)

    class Worker(rq.SimpleWorker):
        def request_stop(self, *_: Any) -> None:
            stopping.set()

        def dequeue_job_and_maintain_ttl(self, *_: Any, **__: Any) -> Any:
            """RQ's own loop would not return while Redis is down, and could not be stopped."""
            while not stopping.is_set():
                try:
                    with suppress(MaskwellError):
                        restore(queue, store)
                    self.heartbeat()
                    return rq.Queue.dequeue_any(
                        [queue],
                        _LOOK_AT_DISK_EVERY_S,
                        queue.connection,
                        job_class=Entry,
                        serializer=queue.serializer,
                    )
                except rq.exceptions.DequeueTimeout:
                    continue
                except RedisError as error:
                    progress.note(f"Redis does not answer ({error}); waiting for it")
                    stopping.wait(_LOOK_AT_DISK_EVERY_S)
            return None

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    progress.note("Waiting for jobs")
    while not stopping.is_set():  # RQ's worker ends if Redis fails during a job
        with suppress(RedisError):
            Worker(
                [queue], connection=queue.connection, serializer=queue.serializer, job_class=Entry
            ).work(logging_level="CRITICAL")
        stopping.wait(_LOOK_AT_DISK_EVERY_S)


def _run(job: Job, save_every_s: float, stopping: threading.Event, log: ConsoleProgress) -> None:
    with job.running() as right:
        if right is None:
            return
        with job.editing() as record:
            if record.is_finished:
                return
            record.status = "running"
        log.note(f"Running {job.id}")
        status = _supervise(job, right, save_every_s, stopping)
        with job.editing() as record:
            if not record.is_finished:
                _note_interruption(record, 0 if stopping.is_set() else status or 1)
        if record.status in ("cancelled", "failed"):  # several times the size of the model
            for state in job.checkpoint.glob("run-state.pt*"):
                state.unlink()
        log.note(f"{job.id}: {record.status}")


def _supervise(job: Job, right: int, save_every_s: float, stopping: threading.Event) -> int:
    """A process of its own gives all its memory back, and can be ended at any stage."""
    arguments = [f"{__package__}.running", job.repository.root, job.id, save_every_s]
    # The folder is empty, so that no Hub id can be read as a path.
    with tempfile.TemporaryDirectory() as empty, job.log.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *map(str, arguments)],
            stdin=subprocess.PIPE,  # it stops when this closes, so also if we are killed
            stdout=log,
            stderr=log,
            pass_fds=[right],
            cwd=empty,
            env={**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            start_new_session=True,  # Ctrl-C is for us to pass on
        )
        with process:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_WATCH_EVERY_S)
                if job.read().status == "cancelled":
                    process.kill()
                elif stopping.is_set() and process.stdin:
                    process.stdin.close()


def _note_interruption(record: JobRecord, exit_status: int) -> None:
    record.status = "queued"
    record.crashes += bool(exit_status)
    if record.crashes >= _MOST_CRASHES:
        record.finish(
            "failed",
            f"its process died {record.crashes} times, last with status {exit_status}; read its "
            "log, and if memory ran out, lower batch_size or choose a smaller model",
        )
