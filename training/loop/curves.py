"""TensorBoard logs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CURVES_FOLDER = "tensorboard"
Log = Callable[[int, str, Mapping[str, float]], None]  # the step, a group's name and its values


@contextmanager
def open_curves(folder: Path, steps_done: int, enabled: bool) -> Iterator[Log]:
    if not enabled:
        yield lambda *_: None
        return
    from torch.utils import tensorboard

    writer_type: Any = tensorboard.SummaryWriter
    # Steps that a killed run logged after its last save are logged again, so they are purged.
    with writer_type(folder, purge_step=steps_done + 1, flush_secs=10) as writer:

        def log(step: int, group: str, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(f"{group}/{name}", value, step)

        yield log
