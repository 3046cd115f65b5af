"""Renames that a power cut cannot turn into a finished name for unfinished data."""

import os
from pathlib import Path


def flush(*paths: Path) -> None:
    """A file's content, or a folder's names, reach the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move_flushed(draft: Path, target: Path) -> None:
    """`draft` is a file or a folder."""
    flush(*draft.rglob("*"), draft)
    draft.replace(target)
    flush(target.parent)
