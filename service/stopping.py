"""SIGTERM: readiness fails, then new connections are refused, then accepted requests finish."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any

from bentoml._internal.utils.circus import Arbiter

from .lifeline import is_orphaned


def release_port_at_stop() -> None:
    """For BentoML's supervisor, which opens the port for its workers and never accepts on it.

    It would keep its copy until they had ended, and connections would hang in that queue.
    """
    stop = Arbiter.stop

    def stop_and_release(arbiter: Any) -> Any:
        stopping = stop(arbiter)
        arbiter.sockets.close_all()
        return stopping

    Arbiter.stop = stop_and_release  # type: ignore[method-assign,assignment]


async def abandoning_at_sigterm(start: Awaitable[None]) -> None:
    """uvicorn would wait for every model to load. No request has been accepted yet."""
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        await start
    finally:
        signal.signal(signal.SIGTERM, handler)


def drain_at_sigterm(drain_s: float, begin: Callable[[], None], end: Callable[[], None]) -> None:
    """Hold the signal back from uvicorn, which closes the port as soon as it gets one."""
    loop, tell_uvicorn = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
    if not callable(tell_uvicorn):  # another server runs the app
        return

    def close() -> None:
        end()
        tell_uvicorn(signal.SIGTERM, None)

    def drain() -> None:
        begin()
        # An orphan's replacement is waiting for the port.
        loop.call_later(0 if is_orphaned.is_set() else drain_s, close)

    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(drain))
