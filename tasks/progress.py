"""How long work reports on itself. The library prints nothing; its caller decides."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from .base import AnyTask, Example
from .errors import DataError, InputError

T = TypeVar("T")


class Progress(Protocol):
    def note(self, message: str) -> None: ...

    def track(self, items: Iterable[T], title: str, total: int | None) -> Iterable[T]: ...

    def status(self, text: str) -> None:
        """A few words to show beside what is being tracked."""


def check_examples(task: AnyTask, examples: Sequence[Example], progress: Progress) -> None:
    """Refuse a bad example now, and not an hour into the run; and say how many will be cut."""
    parameters = task.parameters_type()
    cut = 0
    for example in examples:
        try:
            cut += task.encode(example.input, parameters).truncated
        except InputError as error:
            raise DataError(f"{example.place}: {error}") from None
    if cut:
        progress.note(f"{cut:,} of {len(examples):,} texts are too long for the model, and are cut")
