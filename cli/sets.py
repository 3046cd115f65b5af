"""From repeated `--task`, `--train` and `--dev` to the arguments of `api.finetune`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..tasks.errors import InputError, quote


def set_arguments(
    tasks: Sequence[str], trains: Sequence[Path], devs: Sequence[Path], note: Callable[[str], None]
) -> dict[str, Any]:
    if len(trains) < 2 or not any(map(_is_named, trains)):
        for option, values in {"--task": tasks, "--train": trains, "--dev": devs}.items():
            if len(values) > 1:
                note(f"Only the last {option} is used. For several sets, repeat --train NAME=FILE")
        return {"task": tasks[-1], "train": trains[-1], "dev": devs[-1] if devs else None}
    train = _by_name("--train", trains)
    if len(tasks) not in (1, len(train)):
        raise InputError("give --task once for all the sets, or once for each, in their order")
    each_task = tasks if len(tasks) > 1 else [*tasks] * len(train)
    task = dict(zip(train, each_task, strict=True))
    return {"task": task, "train": train, "dev": _by_name("--dev", devs)}


def _is_named(value: Path) -> bool:
    """A path may hold a "=" too, as in day=3/rows.csv."""
    return "=" in value.parts[0] and not value.exists() if value.parts else False


def _by_name(option: str, values: Sequence[Path]) -> dict[str, Path]:
    files = dict[str, Path]()
    for value in values:
        if not _is_named(value):
            raise InputError(f"{option} {quote(str(value))} names no set; write it as NAME=FILE")
        name, _, path = str(value).partition("=")
        if name in files:
            raise InputError(f"{option} names {quote(name)} twice; join its files, or rename one")
        files[name] = Path(path).expanduser()  # not every shell does so after a "="
    return files
