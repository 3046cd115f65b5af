"""What a shrinking run has measured so far, kept so that a stopped run goes on from there.

This is a stored format. A change to it raises `format_version`, and earlier ones must still load.
"""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from ..loop.flushing import move_flushed
from ..loop.run_state import STATE_FILE, TrainingError, check_same_run
from .budget import Costs

_FILE = f"{STATE_FILE}.stages.json"


class Point(BaseModel):
    """One model on the way, as it would be served."""

    speedup: float
    agreement: float  # with the original, on held-out texts, from 0 to 100
    score: float | None  # on dev
    precision: str
    asked: float = 1
    folder: str | None = None  # within the output, but for that of `--start`
    heads: list[int] = []  # of each layer
    neurons: list[int] = []
    losses: list[float] = []  # of each step


class Ledger(BaseModel):
    format_version: Literal[1] = 1
    identity: dict[str, Any]
    costs: Costs | None = None
    curve: list[Point] = []  # the original first

    @classmethod
    def open(cls, output: Path, identity: dict[str, Any]) -> Self:
        if not (path := output / _FILE).exists():
            return cls(identity=identity)
        try:
            saved = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise TrainingError(
                f"{path} is damaged, or was written by a later release; choose another --output"
            ) from None
        check_same_run(output, saved.identity, identity)
        return saved

    def save(self, output: Path) -> None:
        draft = output / f"{_FILE}.draft"
        draft.write_text(self.model_dump_json(), "utf-8")
        move_flushed(draft, output / _FILE)
