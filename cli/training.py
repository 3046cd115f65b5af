"""What the commands that train share."""

import os
from importlib.util import find_spec

from ..tasks.errors import MaskwellError
from .console import ConsoleProgress


def require_train_extra() -> None:
    if not all(map(find_spec, ("torch", "accelerate", "transformers", "sentencex"))):
        raise MaskwellError("training needs the train extra; in a clone: pip install '.[train]'")


def training_progress() -> ConsoleProgress:
    """Under torchrun, only the first process speaks."""
    return ConsoleProgress(silent=os.environ.get("RANK", "0") != "0")
