"""What the commands that train share."""

import os
from importlib.util import find_spec

from ..tasks.errors import MaskwellError
from .console import ConsoleProgress

# By default, a thread of torch's spins for milliseconds while it waits for another, on the very
# core that the other needs once a third process has taken its own. 1,000 turns cost about as much
# as going to sleep.
WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}


def limit_spinning() -> None:
    """Before torch is imported, and unless the user has chosen."""
    if not WAITING.keys() & os.environ.keys():
        os.environ.update(WAITING)


def require_train_extra() -> None:
    if not all(map(find_spec, ("torch", "accelerate", "transformers"))):
        raise MaskwellError("training needs the train extra; in a clone: pip install '.[train]'")


def training_progress() -> ConsoleProgress:
    """Under torchrun, only the first process speaks."""
    return ConsoleProgress(silent=os.environ.get("RANK", "0") != "0")
