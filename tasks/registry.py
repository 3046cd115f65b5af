"""From saved settings to the task that they describe."""

from .base import AnyTask
from .classification import Classification
from .features import Features
from .fill_mask import FillMask
from .generation import Generation
from .multiple_choice import MultipleChoice
from .ner import Ner
from .qa import QuestionAnswering
from .settings import (
    ChoiceSettings,
    ClassificationSettings,
    FeatureSettings,
    FillMaskSettings,
    GenerationSettings,
    NerSettings,
    QaSettings,
    TaskName,
    TaskSettings,
)
from .text.tokens import TextEncoder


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
    if isinstance(settings, QaSettings):
        return QuestionAnswering(settings, encoder)
    if isinstance(settings, NerSettings):
        return Ner(settings, encoder)
    if isinstance(settings, ChoiceSettings):
        return MultipleChoice(settings, encoder)
    if isinstance(settings, FeatureSettings):
        return Features(settings, encoder)
    if isinstance(settings, FillMaskSettings):
        return FillMask(settings, encoder)
    if isinstance(settings, GenerationSettings):
        return Generation(settings, encoder)
    return Classification(settings, encoder)
