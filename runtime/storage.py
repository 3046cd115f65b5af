"""Changing files that other processes read, so that a kill or a power cut leaves them whole."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Hold a file or folder's lock, which ends with the last process that has the descriptor.

    Without `wait`, raises `BlockingIOError` if another holds it.
    """
    # Over NFS, an exclusive lock on a file needs write access.
    with _opened(path, os.O_RDONLY if path.is_dir() else os.O_RDWR) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor


def flush(path: Path) -> None:
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def replace_text(path: Path, text: str) -> None:
    """For one writer at a time."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, "utf-8", "surrogateescape")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
