"""From saved settings to the task that they describe."""

from .base import AnyTask
from .classification import Classification
from .ner import Ner
from .qa import QuestionAnswering
from .settings import ClassificationSettings, NerSettings, QaSettings, TaskName, TaskSettings
from .tokens import TextEncoder


def new_settings(task: TaskName, max_length: int, labels: tuple[str, ...] = ()) -> TaskSettings:
    """A task's usual settings. Regression needs no labels, and QA takes none."""
    if task == "qa":
        usual = QaSettings(max_length=max_length)
        return usual.model_copy(update={"window": min(usual.window, max_length)})
    labels = labels or ("score",)
    if task == "ner":
        return NerSettings(max_length=max_length, labels=labels)
    return ClassificationSettings(task=task, max_length=max_length, labels=labels)


def build_task(settings: TaskSettings, encoder: TextEncoder) -> AnyTask:
    if isinstance(settings, QaSettings):
        return QuestionAnswering(settings, encoder)
    if isinstance(settings, NerSettings):
        return Ner(settings, encoder)
    return Classification(settings, encoder)
