"""Making a job's export the live version of its `deploy` name, at most once."""

from collections.abc import Callable
from contextlib import suppress

from ...runtime.errors import ConflictError, ModelError
from ...runtime.repository.manifest import read_manifest
from ...runtime.repository.versions import add_version, check_same_task
from .record import JobRecord, Promotion
from .store import Job


def promote(
    job: Job, record: JobRecord, reason: str, check: Callable[[], None] = lambda: None
) -> None:
    """Call it while editing the record."""
    if job.is_published(record):  # by a process that was killed before it could say so
        version = _published_version(job, record.deploy)
    else:
        staged = job.export / record.deploy
        version = add_version(staged, job.repository, record.deploy, check=check)
    record.promotion = Promotion(promoted=True, reason=reason, version=version)


def promote_by_hand(job: Job, change_task: bool = False) -> None:
    def check() -> None:
        if not change_task and job.repository.versions(record.deploy):
            check_same_task(job.repository, record.deploy, record.task)

    with job.editing() as record:
        if record.kind == "review":
            raise ConflictError(f"{job.id} is a review, which makes no model")
        if record.status != "succeeded" or not record.promotion:
            raise ConflictError(
                f"{job.id} is {record.status}; only a job that succeeded has a model"
            )
        if record.promotion.promoted:
            raise ConflictError(
                f"{job.id} is version {record.promotion.version} of {record.deploy} already; "
                "roll back to that version to make it live again"
            )
        promote(job, record, f"promoted by hand, although {record.promotion.reason}", check)


def version_state(job: Job, live: int | None) -> str | None:
    """What has become of the version that the job published, if it did."""
    record, repository = job.read(), job.repository
    if not (record.promotion and record.promotion.promoted):
        return None
    version = record.promotion.version
    if version is None or version not in repository.versions(record.deploy):
        return "deleted"
    with suppress(ModelError):
        if not _is_from(job, read_manifest(repository.find(record.deploy, version)).origin.source):
            return "deleted"  # release 1 used a deleted model's numbers again
        if version not in repository.standing(record.deploy):
            return "rolled-back"
    return "live" if version == live else "earlier" if live and live > version else "not-loaded"


def _is_from(job: Job, source: str) -> bool:
    return source.endswith(f"/{job.id}/{job.checkpoint.name}")


def _published_version(job: Job, name: str) -> int | None:
    for version in job.repository.versions(name):
        with suppress(ModelError):
            if _is_from(job, read_manifest(job.repository.find(name, version)).origin.source):
                return version
    return None
