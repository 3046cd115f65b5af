"""Adding, rolling back, removing and listing versions. Running servers follow by themselves."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import ConflictError, ModelError, UnknownModelError
from .layout import HISTORY_FILE, TRITON_CONFIG_FILE
from .manifest import read_manifest
from .repository import History, Repository
from .storage import flush, locked, replace_text
from .triton_config import name_live_version, outdates

_REMOVED_PREFIX = ".maskwell-removed-"


def add_version(
    staged: Path,
    repository: Repository,
    name: str,
    *,
    replaces: Callable[[str, str], bool] = outdates,
    check: Callable[[], None] = lambda: None,
) -> int:
    """Move version 1 out of `staged`, a model's folder on the same disk, and return its number.

    `check` runs once nobody else can change the repository, and may raise.
    """
    model = repository.root / name
    with locked(repository.root):
        check()
        if _rename_unless_taken(staged, model):
            return 1
        check_is_ours(repository, name)
        version = max([repository.history(name).highest, *repository.versions(name)]) + 1
        while not _rename_unless_taken(staged / "1", model / str(version)):
            version += 1  # a writer that takes no lock got there first
        config, new = model / TRITON_CONFIG_FILE, staged / TRITON_CONFIG_FILE
        if not config.exists() or replaces(new.read_text(), config.read_text(errors="replace")):
            with suppress(FileNotFoundError):
                shutil.copy(config, f"{config}.before-{version}")
            new.rename(config)
        name_live_version(model, None)
        return version


def check_is_ours(repository: Repository, name: str) -> None:
    if repository.versions(name) and name not in repository.names():
        raise ModelError(
            f"{repository.root / name} holds a model that Maskwell did not write; "
            "choose another name"
        )


def roll_back(repository: Repository, name: str, version: int | None = None) -> int:
    """Make `version` live, by default the one before the live one. Nothing is deleted."""
    with _changing(repository, name):
        if version is None:
            live, *earlier = repository.standing(name)
            if not earlier:
                raise ConflictError(f"{name} has no version before {live} to go back to")
            version = earlier[0]
        read_manifest(repository.find(name, version))
        later = {each for each in repository.versions(name) if each > version}
        rolled_back = (set(repository.history(name).rolled_back) | later) - {version}
        _record(repository, name, rolled_back)
        name_live_version(repository.root / name, version if later else None)
        return version


def remove(repository: Repository, name: str, version: int | None = None) -> None:
    """Delete a version that is not live, or the whole model."""
    with _changing(repository, name):
        doomed = repository.root / name
        if version is not None:
            doomed = repository.find(name, version)
            if version == repository.standing(name)[0]:
                raise ConflictError(
                    f"version {version} of {name} is live; roll back first, or remove the model"
                )
            _record(repository, name, set(repository.history(name).rolled_back))
        for leftover in repository.root.glob(f"{_REMOVED_PREFIX}*"):  # of a killed removal
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix=_REMOVED_PREFIX, dir=repository.root, ignore_cleanup_errors=True
        ) as trash:
            doomed.rename(Path(trash, "removed"))


def describe_versions(repository: Repository, name: str) -> list[dict[str, Any]]:
    """Newest first."""
    repository.find(name)
    standing, described = repository.standing(name), []
    for version in reversed(repository.versions(name)):
        state = "earlier" if version in standing else "rolled-back"
        entry = {"version": version, "state": "live" if version == standing[0] else state}
        try:
            manifest = read_manifest(repository.root / name / str(version))
            entry |= {"task": manifest.settings.task, "scores": manifest.scores}
            entry |= manifest.model_dump(include={"precision", "target", "origin", "fidelity"})
        except ModelError as error:
            entry["problem"] = str(error)
        described.append(entry)
    return described


@contextmanager
def _changing(repository: Repository, name: str) -> Iterator[None]:
    if not repository.versions(name):
        repository.find(name)  # raises, and lists the names
    with locked(repository.root):
        if name not in repository.names():
            raise UnknownModelError(f"{name} is not a model that Maskwell wrote; it is left alone")
        yield


def _record(repository: Repository, name: str, rolled_back: set[int]) -> None:
    highest = max([repository.history(name).highest, *repository.versions(name)])
    history = History(rolled_back=sorted(rolled_back), highest=highest)
    replace_text(repository.root / name / HISTORY_FILE, history.model_dump_json() + "\n")


def _rename_unless_taken(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    flush(target.parent)
    return True
