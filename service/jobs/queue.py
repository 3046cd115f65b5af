"""A list in Redis that wakes idle workers. An entry can be lost or repeated, and is never run."""

import os
import secrets

from redis import Redis

from ...tasks.errors import InputError
from .store import JobStore

_TIMEOUT_S = 5


class Queue:
    """Its key and entries are named as in release 1, whose servers queue through RQ."""

    def __init__(self, url: str, store: JobStore) -> None:
        try:
            self.redis = Redis.from_url(
                url, socket_timeout=_TIMEOUT_S, socket_connect_timeout=_TIMEOUT_S
            )
            pool = self.redis.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # it does not connect yet
        except ValueError:  # its message can quote the password
            raise InputError("the Redis URL cannot be read; percent-encode its password") from None
        except TypeError:
            raise InputError(
                "the Redis URL has an option that is not known; for TLS, start it with rediss://"
            ) from None
        self._key = f"rq:queue:maskwell-{store.identity()}"

    def announce(self, job_id: str) -> None:
        self.redis.rpush(self._key, f"{job_id}_{secrets.token_hex(4)}")

    def wait(self, seconds: int) -> None:
        """Until a job is announced, or that time has passed. It works when Redis is full."""
        if popped := self.redis.blpop([self._key], seconds):
            self.redis.delete(b"rq:job:" + os.fsencode(popped[1]))  # RQ keeps this beside an entry
