"""Changing files that other processes read, so that a kill or a power cut leaves them whole."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK_FILE = ".lock"


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Hold a file or folder's lock, which ends with the last process that has the descriptor.

    Without `wait`, raises `BlockingIOError` if another holds it.
    """
    operation, is_folder = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), path.is_dir()
    with ExitStack() as stack:
        # Over NFS, an exclusive lock on a file needs write access.
        descriptor = stack.enter_context(_opened(path, os.O_RDONLY if is_folder else os.O_RDWR))
        fcntl.flock(descriptor, operation)
        # NFS keeps a folder's lock on one host, and shares a file's. The folder's is still taken,
        # because it is the only one that the first release knows.
        if is_folder and (inner := _open_lock_file(path, stack)) is not None:
            fcntl.flock(inner, operation)
        yield descriptor


def _open_lock_file(folder: Path, stack: ExitStack) -> int | None:
    """None for one who may not write there, such as a replica with a read-only mount."""
    try:
        descriptor = stack.enter_context(_opened(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT))
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            return None
        raise
    if os.fstat(descriptor).st_mode & 0o777 != (mode := folder.stat().st_mode & 0o666):
        with suppress(OSError):  # whoever may change the folder must be able to lock it
            os.fchmod(descriptor, mode)
    return descriptor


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
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
