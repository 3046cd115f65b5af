"""From saved settings to the task that they describe."""

from .base import AnyTask
from .classification import Classification, MultiLabel, Regression
from .features import Features
from .fill_mask import FillMask
from .generation import Generation
from .multiple_choice import MultipleChoice
from .ner import Ner
from .qa import QuestionAnswering
from .settings import (
    ChoiceSettings,
    ClassificationSettings,
    NerSettings,
    QaSettings,
    TaskName,
    TaskSettings,
)
from .text.tokens import TextEncoder

_TYPES: tuple[type[AnyTask], ...] = (
    *(Classification, MultiLabel, Regression, MultipleChoice, Ner, QuestionAnswering),
    *(Generation, Features, FillMask),
)


def task_type(name: str) -> type[AnyTask]:
    return {each.name: each for each in _TYPES}[name]


def new_settings(task: TaskName, max_length: int, labels: tuple[str, ...] = ()) -> TaskSettings:
    """A task's usual settings. Regression needs no labels, and QA and choices take none."""
    if task == "features" or task == "fill-mask" or task == "generation":
        raise ValueError(f"the settings of {task} depend on the model")
    if task == "multiple-choice":
        return ChoiceSettings(max_length=max_length)
    if task == "qa":
        usual = QaSettings(max_length=max_length)
        return usual.model_copy(update={"window": min(usual.window, max_length)})
    labels = labels or ("score",)
    if task == "ner":
        return NerSettings(max_length=max_length, labels=labels)
    return ClassificationSettings(task=task, max_length=max_length, labels=labels)


def build_task(settings: TaskSettings, encoder: TextEncoder) -> AnyTask:
    return task_type(settings.task)(settings, encoder)
