"""What a model's queue reports. The service counts it; by default nobody listens."""


class Watcher:
    """Called from any thread, sometimes under the queue's lock."""

    def queued(self, tokens: int) -> None:
        """How much is waiting now."""

    def waited(self, seconds: float) -> None:
        """A request's first work has started."""

    def computed(self, tokens: int, seconds: float) -> None:
        """A batch, or a step of generation, has been run."""


class LaneWatcher(Watcher):
    """Reports one of a model's queues, with what waits in all of them."""

    def __init__(self, whole: Watcher, waiting: list[int], lane: int) -> None:
        self._whole, self._waiting, self._lane = whole, waiting, lane

    def queued(self, tokens: int) -> None:
        self._waiting[self._lane] = tokens
        self._whole.queued(sum(self._waiting))

    def waited(self, seconds: float) -> None:
        self._whole.waited(seconds)

    def computed(self, tokens: int, seconds: float) -> None:
        self._whole.computed(tokens, seconds)
