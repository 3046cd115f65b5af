"""Adding a version to the repository in one rename, so that it is there whole or not at all."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.errors import ModelError
from ..runtime.layout import PYTHON_MODEL_FILE, TRITON_CONFIG_FILE
from ..runtime.repository import Repository
from .triton_config import PYTHON_MODEL, TritonConfig

_SCRATCH_PREFIX = ".maskwell-export-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that is removed afterwards or, if the process is killed, by the next export."""
    parent = parent or Path(tempfile.gettempdir())
    for leftover in parent.glob(f"{_SCRATCH_PREFIX}*"):
        # A live export holds its folder's lock, and takes it before it makes the inner folder.
        with suppress(OSError), _locked(leftover, fcntl.LOCK_NB):
            if any(leftover.iterdir()):
                shutil.rmtree(leftover)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
    with _locked(folder):
        try:
            (folder / "work").mkdir()
            yield folder / "work"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def check_destination(repository: Repository, name: str) -> None:
    """Fail now, and not after minutes of work."""
    if repository.versions(name) and name not in repository.names():
        raise ModelError(
            f"{repository.root / name} holds a model that Maskwell did not write; "
            "choose another name"
        )
    folder = (repository.root / name).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ModelError(f"{existing} is not a folder that you can write to; change --repository")


def publish(
    finished: Path, repository: Repository, name: str, triton: TritonConfig | None = None
) -> int:
    """Move a finished version's folder into the repository, and return its number."""
    repository.root.mkdir(parents=True, exist_ok=True)
    model, triton = repository.root / name, triton or TritonConfig()
    with scratch_folder(repository.root) as scratch:
        staged = scratch / name
        staged.mkdir()
        shutil.move(finished, staged / "1")  # a copy, if it comes from another file system
        (staged / TRITON_CONFIG_FILE).write_text(triton.text())
        (staged / "1" / PYTHON_MODEL_FILE).write_text(PYTHON_MODEL)
        for path in (*staged.rglob("*"), staged):
            _flush(path)

        if _rename_unless_taken(staged, model):
            return 1
        version = max(repository.versions(name), default=0) + 1
        while not _rename_unless_taken(staged / "1", model / str(version)):
            version += 1  # another export got there first
        config = model / TRITON_CONFIG_FILE
        if not config.exists() or triton.replaces(config.read_text(errors="replace")):
            with suppress(FileNotFoundError):
                shutil.copy(config, f"{config}.before-{version}")
            (staged / TRITON_CONFIG_FILE).rename(config)
        return version


def _rename_unless_taken(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    _flush(target.parent)
    return True


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
