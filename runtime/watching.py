"""What a model's queue reports. The service counts it; by default nobody listens."""


class Watcher:
    """Called from any thread, sometimes under the queue's lock."""

    def queued(self, tokens: int) -> None:
        """How much is waiting now."""

    def waited(self, seconds: float) -> None:
        """A request's first work has started."""

    def computed(self, tokens: int, seconds: float) -> None:
        """A batch, or a step of generation, has been run."""
