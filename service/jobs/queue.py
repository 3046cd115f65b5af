"""The RQ queue. An entry holds a job's id and nothing else, and can be lost or repeated."""

import secrets

from redis import Redis
from rq import Queue
from rq.serializers import JSONSerializer

from ...tasks.errors import InputError
from .store import JobStore

_TIMEOUT_S = 5


def open_queue(url: str, store: JobStore) -> Queue:
    try:
        redis = Redis.from_url(url, socket_timeout=_TIMEOUT_S, socket_connect_timeout=_TIMEOUT_S)
    except ValueError:  # its message can quote the password
        raise InputError("the Redis URL cannot be read; percent-encode its password") from None
    # JSON, because RQ's default would unpickle whatever is in Redis.
    return Queue(f"maskwell-{store.identity()}", redis, serializer=JSONSerializer)


def enqueue(queue: Queue, job_id: str, *, at_front: bool = False) -> None:
    queue.enqueue_call(
        "maskwell.fine_tune",  # only a label: our workers run nothing that an entry names
        args=(job_id,),
        job_id=f"{job_id}_{secrets.token_hex(4)}",
        timeout=-1,
        result_ttl=0,
        failure_ttl=60,
        at_front=at_front,
    )


def restore(queue: Queue, store: JobStore) -> None:
    """Queue again what Redis has forgotten, and what a dead worker has left."""
    unfinished = [record for record in store.records() if not record.is_finished]
    queued = {entry.partition("_")[0] for entry in queue.get_job_ids()} if unfinished else set()
    for record in unfinished:
        if record.id not in queued:
            with store.find(record.id).running() as right:
                is_abandoned = right is not None
            if is_abandoned:
                enqueue(queue, record.id, at_front=record.status == "running")
