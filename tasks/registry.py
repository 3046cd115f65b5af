"""From saved settings to the task that they describe."""

from .base import AnyTask
from .classification import Classification
from .ner import Ner
from .qa import QuestionAnswering
from .settings import NerSettings, QaSettings, TaskSettings
from .tokens import TextEncoder


def build_task(settings: TaskSettings, encoder: TextEncoder) -> AnyTask:
    if isinstance(settings, QaSettings):
        return QuestionAnswering(settings, encoder)
    if isinstance(settings, NerSettings):
        return Ner(settings, encoder)
    return Classification(settings, encoder)
