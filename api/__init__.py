"""Training, exporting and running models from Python. The names in `__all__` are public."""

from ..checkpoints.errors import CheckpointError
from ..export.exporter import GateError
from ..runtime import InputError, MaskwellError, ModelError, Predictor, UnknownModelError
from ..tasks.errors import DataError
from ..tasks.progress import Progress
from .evaluation import Evaluation, evaluate, load
from .exporting import Exported, export
from .finetuning import Finetuned, finetune
from .pretraining import Pretrained, pretrain
from .reviewing import Reviewed, review
from .shrinking import Shrunk, Stage, shrink

__all__ = [
    "CheckpointError",
    "DataError",
    "Evaluation",
    "Exported",
    "Finetuned",
    "GateError",
    "InputError",
    "MaskwellError",
    "ModelError",
    "Predictor",
    "Pretrained",
    "Progress",
    "Reviewed",
    "Shrunk",
    "Stage",
    "UnknownModelError",
    "evaluate",
    "export",
    "finetune",
    "load",
    "pretrain",
    "review",
    "shrink",
]
