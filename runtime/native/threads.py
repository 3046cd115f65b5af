"""Splitting a pass across the cores that are idle. The results are the same however it is split."""

import queue
import threading
import weakref

from ._kernels import Run, Step

MAX_PARTS = 8
_COLUMNS_PER_PART = 128  # with fewer, a step is over before threads can agree on it


class KernelThreads:
    def __init__(self, cores: int, width: int) -> None:
        self._cores = cores
        self._most_parts = max(min(cores, MAX_PARTS, width // _COLUMNS_PER_PART), 1)
        self._calls: queue.SimpleQueue[Run | None] = queue.SimpleQueue()
        helpers = cores - 1 if self._most_parts > 1 else 0
        self.close = weakref.finalize(self, _dismiss, self._calls, helpers)  # also at collection
        for _ in range(helpers):
            arguments = (self._calls, cores)
            threading.Thread(
                target=_help, args=arguments, name="maskwell-help", daemon=True
            ).start()

    def run(self, steps: tuple[Step, ...], tokens: int, texts: int) -> None:
        """A helper leaves as soon as another batch needs its core."""
        parts = max(min(self._cores - Run.working(), self._most_parts), 1)
        run = Run(steps, tokens, texts, parts)
        for _ in range(parts - 1 if self.close.alive else 0):
            self._calls.put(run)
        run.lead()


def _dismiss(calls: "queue.SimpleQueue[Run | None]", helpers: int) -> None:
    for _ in range(helpers):
        calls.put(None)


def _help(calls: "queue.SimpleQueue[Run | None]", cores: int) -> None:
    while run := calls.get():
        run.help(cores)
        del run  # it holds the weights
