"""How long a queue's work has lately been taking."""

import math
import threading
import time

# The past fades by 1/e for each of these: of work by every stream, and of time by the clock.
_BUSY_S = 0.5
_IDLE_S = 30


class Pace:
    """Streams record their work here, and any thread may read it."""

    def __init__(self, streams: int, turn_tokens: int | None = None) -> None:
        self.streams = streams
        self.turn_tokens = turn_tokens  # of a batch; None if each text stays with one stream
        self.token_s: float | None = None  # of one stream's time
        self.done_tokens = 0
        self._tokens = self._seconds = 0.0
        self._recorded_at = time.monotonic()
        self._lock = threading.Lock()

    def record(self, tokens: int, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            kept = math.exp(-seconds / self.streams / _BUSY_S - (now - self._recorded_at) / _IDLE_S)
            self._tokens, self._seconds = (
                kept * self._tokens + tokens,
                kept * self._seconds + seconds,
            )
            self._recorded_at = now
            self.done_tokens += tokens
            self.token_s = self._seconds / self._tokens
