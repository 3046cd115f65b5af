"""Running exported models in process. The names in `__all__` are public and stable."""

from ..tasks.errors import InputError, MaskwellError
from .errors import ModelError, UnknownModelError
from .predictor import Predictor, load

__all__ = ["InputError", "MaskwellError", "ModelError", "Predictor", "UnknownModelError", "load"]
