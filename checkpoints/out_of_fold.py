"""out-of-fold.json: what a cross-validated run chose for each row, while it had not learnt it.

The saved model has learnt them all, so only these can compare it fairly with another. This is a
stored format.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..tasks.base import Example
from .errors import CheckpointError

CHOICES_FILE = "out-of-fold.json"
_FORMAT_VERSION = 1


def row_key(example: Example) -> str:
    return hashlib.sha256(json.dumps(example.input).encode()).hexdigest()[:16]


def write_choices(folder: Path, keyed: Mapping[str, Any]) -> None:
    content = json.dumps({"format_version": _FORMAT_VERSION, "choices": keyed}, default=sorted)
    (folder / CHOICES_FILE).write_text(content + "\n", "utf-8")


def read_choices(folder: Path) -> dict[str, Any]:
    """A label or a set of them, by `row_key`. Empty for a run that had a dev part."""
    try:
        choices = json.loads((folder / CHOICES_FILE).read_bytes())["choices"]
        return {key: set(x) if isinstance(x, list) else x for key, x in choices.items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{folder / CHOICES_FILE} is damaged; restore or delete it") from None
