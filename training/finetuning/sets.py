"""One of the labelled sets of a run. It is named before torch is imported."""

from pathlib import Path
from typing import NamedTuple


class LabelledSet(NamedTuple):
    task: str
    train: Path
    dev: Path | None
