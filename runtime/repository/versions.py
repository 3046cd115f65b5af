"""Adding, rolling back and removing versions. Running servers follow by themselves."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ..errors import ConflictError, ModelError, UnknownModelError
from ..health import Health
from ..triton.config import name_live_version, outdates
from .damage import find_damage
from .layout import HISTORY_FILE, TRITON_CONFIG_FILE
from .manifest import read_manifest
from .root import DamagedHistoryError, History, Repository
from .storage import flush, locked, replace_text

T = TypeVar("T")
_REMOVED_PREFIX = ".maskwell-removed-"


class TaskChangeError(ConflictError):
    def __init__(self, name: str, live_task: str, task: str) -> None:
        self.cause = (
            f"{name} is live for {live_task} and would change to {task}, so its callers would "
            "get other answers, or errors"
        )
        super().__init__(f'{self.cause}; to go ahead, send {{"change_task": true}}')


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
    config, new = model / TRITON_CONFIG_FILE, staged / TRITON_CONFIG_FILE
    with locked(repository.root):
        check()
        check_is_ours(repository, name)
        version = repository.highest(name) + 1
        if version == 1 and _rename_unless_taken(staged, model):
            return 1
        model.mkdir(exist_ok=True)
        flush(repository.root)
        if not config.exists():  # first, as Triton cannot load the version without it
            replace_text(config, new.read_text())
        while not _rename_unless_taken(staged / "1", model / str(version)):
            version += 1  # a writer that takes no lock got there first
        if replaces(new.read_text(), config.read_text(errors="replace")):
            shutil.copy(config, f"{config}.before-{version}")
            new.rename(config)
        name_live_version(model, None)
        repository.tombstone(name).unlink(missing_ok=True)
        return version


def check_is_ours(repository: Repository, name: str) -> None:
    if repository.versions(name) and name not in repository.names():
        raise ModelError(
            f"{repository.root / name} holds a model that Maskwell did not write; "
            "choose another name"
        )


def check_same_task(repository: Repository, name: str, task: str) -> None:
    """Before a new version for `task` goes live. It loads nothing, so it suits `add_version`."""
    folders = (repository.find(name, each) for each in repository.standing(name))
    live = next((folder for folder in folders if not find_damage(folder)), None)
    if live and (live_task := read_manifest(live).settings.task) != task:
        raise TaskChangeError(name, live_task, task)


def roll_back(
    repository: Repository,
    name: str,
    version: int | None = None,
    *,
    expected: int | None = None,
    change_task: bool = False,
    health: Health | None = None,
) -> int:
    """Make `version` live, by default the first that works before the live one."""
    health = health or Health(repository, name)

    def choose() -> int:
        if version is None:
            return _before(health, _check_live(health, expected))
        repository.find(name, version)
        live = None
        with suppress(DamagedHistoryError):  # naming a version writes it anew
            live = _check_live(health, expected)
        if problem := health.problem(version):
            raise ModelError(f"version {version} of {name} was not made live, because {problem}")
        if live and not change_task and health.task(live) != health.task(version):
            raise TaskChangeError(name, health.task(live), health.task(version))
        return version

    with _changing(repository, name, choose) as target:
        later = {each for each in repository.versions(name) if each > target}
        history, highest = History(), max(repository.versions(name))
        with suppress(DamagedHistoryError):
            history = repository.history(name)
            highest = max(highest, history.highest)
        rolled_back = sorted((set(history.rolled_back) | later) - {target})
        _record(repository.root / name / HISTORY_FILE, rolled_back, highest)
        name_live_version(repository.root / name, target if later else None)
        return target


def _check_live(health: Health, expected: int | None) -> int | None:
    live = health.live()
    if expected not in (None, live):
        actual = f"version {live} is" if live else "none is"
        raise ConflictError(
            f"version {expected} of {health.name} is not live ({actual}), so nothing was changed; "
            "look at its versions again"
        )
    return live


def _before(health: Health, live: int | None) -> int:
    name, standing = health.name, health.repository.standing(health.name)
    earlier = [each for each in standing if live is None or each < live]
    if not earlier:
        raise ConflictError(f"{name} has no version before {live} to go back to")
    for version in earlier:
        if not health.problem(version):
            return version
    raise ModelError(f"{name} has no working version to go back to: {health.problem(earlier[0])}")


def remove(
    repository: Repository, name: str, version: int | None = None, health: Health | None = None
) -> None:
    """Delete a version that is not needed, or the whole model."""
    health = health or Health(repository, name)
    with _changing(repository, name, lambda: _check_unneeded(health, version)):
        doomed = repository.root / name
        if version is None:
            highest = max(repository.versions(name))
            with suppress(ModelError):
                highest = repository.highest(name)
            _record(repository.tombstone(name), [], highest)
        else:
            rolled_back = repository.history(name).rolled_back
            _record(doomed / HISTORY_FILE, rolled_back, repository.highest(name))
            doomed /= str(version)
        for leftover in repository.root.glob(f"{_REMOVED_PREFIX}*"):  # of a killed removal
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix=_REMOVED_PREFIX, dir=repository.root, ignore_cleanup_errors=True
        ) as trash:
            doomed.rename(Path(trash, "removed"))
        if version is not None:  # the config may have named it
            head = repository.standing(name)[0]
            is_highest = head == max(repository.versions(name))
            name_live_version(repository.root / name, None if is_highest else head)


def _check_unneeded(health: Health, version: int | None) -> None:
    if version is None:
        return
    repository, name = health.repository, health.name
    repository.find(name, version)
    others = [each for each in reversed(repository.versions(name)) if each != version]
    if version in (health.answering(), health.live()):
        reason = "is live; roll back first"
    elif all(map(health.problem, others)) and not health.problem(version):
        reason = "is the only one whose files work; export another first"
    elif repository.standing(name) == [version]:  # else one that was rolled back would go live
        reason = "is the only one that is not rolled back; make another live first"
    else:
        return
    raise ConflictError(f"version {version} of {name} {reason}, or remove the model")


@contextmanager
def _changing(repository: Repository, name: str, decide: Callable[[], T]) -> Iterator[T]:
    """`decide` runs before the lock too, so that nobody waits while it loads versions."""

    def checked() -> T:
        if not repository.versions(name):
            repository.find(name)  # raises, and lists the names
        if name not in repository.names():
            raise UnknownModelError(f"{name} is not a model that Maskwell wrote; it is left alone")
        return decide()

    checked()
    with locked(repository.root):
        yield checked()


def _record(path: Path, rolled_back: list[int], highest: int) -> None:
    replace_text(path, History(rolled_back=rolled_back, highest=highest).model_dump_json() + "\n")


def _rename_unless_taken(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    flush(target.parent)
    return True
