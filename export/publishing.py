"""Adding a version to the repository in one rename, so that it is there whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.errors import ModelError
from ..runtime.repository.layout import PYTHON_MODEL_FILE, TRITON_CONFIG_FILE
from ..runtime.repository.root import Repository
from ..runtime.repository.storage import flush, locked
from ..runtime.repository.versions import add_version, check_is_ours
from .triton_config import PYTHON_MODEL, TritonConfig

_SCRATCH_PREFIX = ".maskwell-export-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that is removed afterwards or, if the process is killed, by the next export."""
    parent = parent or Path(tempfile.gettempdir())
    # A live export holds its folder's lock, and takes it before it makes the inner folder.
    for work in list(parent.glob(f"{_SCRATCH_PREFIX}*/work")):
        with suppress(OSError):
            with locked(work.parent, wait=False):
                shutil.rmtree(work)
            shutil.rmtree(work.parent)  # NFS cannot remove a folder while its lock file is open
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
    try:
        with locked(folder):
            (folder / "work").mkdir()
            yield folder / "work"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_destination(repository: Repository, name: str) -> None:
    """Fail now, and not after minutes of work."""
    check_is_ours(repository, name)
    repository.highest(name)
    folder = (repository.root / name).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ModelError(f"{existing} is not a folder that you can write to; change --repository")


def publish(
    finished: Path, repository: Repository, name: str, triton: TritonConfig | None = None
) -> int:
    """Move a finished version's folder into the repository, and return its number."""
    repository.root.mkdir(parents=True, exist_ok=True)
    triton = triton or TritonConfig()
    with scratch_folder(repository.root) as scratch:
        staged = scratch / name
        staged.mkdir()
        shutil.move(finished, staged / "1")  # a copy, if it comes from another file system
        (staged / TRITON_CONFIG_FILE).write_text(triton.text())
        (staged / "1" / PYTHON_MODEL_FILE).write_text(PYTHON_MODEL)
        for path in (*staged.rglob("*"), staged):
            flush(path)
        return add_version(staged, repository, name, replaces=lambda _, old: triton.replaces(old))
