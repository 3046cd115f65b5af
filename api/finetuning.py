"""`finetune`: from labelled data to a checkpoint and, if asked, to a served model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from ..export.publishing import check_destination
from ..runtime.settings import RuntimeSettings
from ..tasks.errors import InputError, quote, quote_all
from ..tasks.names import HeadChoice
from ..tasks.progress import Progress
from ..tasks.registry import TYPES
from ..tasks.settings import Layers
from .arguments import Data, PathLike, Reading, Recipe, checked
from .call import Call, require_train_extra
from .exporting import Exported, deploy_trained


@dataclass(frozen=True)
class Finetuned:
    """Under torchrun, the processes other than the first get only `output`."""

    output: Path  # the checkpoint's folder, with report.html
    epoch: int = 0  # the one that was kept, from 1; 0 if the baseline was better
    scores: dict[str, float] = field(default_factory=dict)  # on dev, from 0 to 100
    examples: int = 0  # in dev, or in all the folds
    deployed: Exported | None = None
    notes: tuple[str, ...] = field(default=(), repr=False)
    folds: int = 0  # of the cross-validation that gave `scores`, if there was no dev
    baseline: dict[str, float] = field(default_factory=dict)  # the frozen encoder's scores


@checked
def finetune(
    *,
    task: str,
    model: PathLike | None = None,
    train: Data,
    output: PathLike,
    dev: Data | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    search: bool = False,
    restarts: int | None = None,
    head: HeadChoice | None = None,
    sure_accuracy: float | None = None,
    frozen: Layers | None = None,
    document_context: bool = False,
    languages: str | tuple[str, str] | list[str] | None = None,
    both_directions: bool = False,
    back_translation: bool = False,
    tensorboard: bool = False,
    recipe: Recipe | None = None,
    deploy: str | None = None,
    repository: PathLike | None = None,
    progress: Progress | None = None,
    **reading: Unpack[Reading],
) -> Finetuned:
    """Train a checkpoint on labelled data, and keep the epoch that is best on dev.

    A stopped run resumes when it is called again with the same data and `output`.
    """
    with Call(progress, reading) as call:
        if task not in (trained := [name for name, each in TYPES.items() if each.loss]):
            raise InputError(f"task must be one of {quote_all(trained)}, not {quote(task)}")
        require_train_extra()
        from ..training import recipe as recipes

        if isinstance(languages, str):
            languages = [each.strip() for each in languages.split(",")]
        settings = recipes.Recipe.read(
            call.recipe(recipe),
            epochs=epochs,
            learning_rate=learning_rate,
            batch_size=batch_size,
            seed=seed,
            search=search or None,
            restarts=restarts,
            head=head,
            sure_accuracy=sure_accuracy,
            frozen=frozen,
            document_context=document_context or None,
            languages=languages,
            both_directions=both_directions or None,
            back_translation=back_translation or None,
            tensorboard=tensorboard or None,
        )
        folder, models = call.path(output), call.repository(repository)
        if deploy is not None:
            check_destination(models, deploy)
        files = call.data("train", train), None if dev is None else call.data("dev", dev)
        from ..training.finetuning.finetune import finetune as run  # last: torch takes seconds

        if model is None:
            call.note(f"Starting from {(model := TYPES[task].default_model)}")
        outcome = run(
            task,
            os.fspath(model),
            *files,
            folder,
            recipe=settings,
            reading=call.reading,
            progress=call,
            threads=RuntimeSettings.read().thread_count,
            on_step=getattr(progress, "on_step", lambda *_: None),  # a job draws its loss curve
        )
        if outcome is None:
            return Finetuned(folder)
        deployed = None
        if deploy is not None:
            examples = [] if outcome.folds else outcome.dev  # the model has learnt every fold
            given = {"examples": examples, "unlabelled": outcome.train}
            deployed = deploy_trained(folder, models, deploy, call, **given)
    scores, baseline = (
        {name: float(value) for name, value in each.items()}
        for each in (outcome.scores, outcome.baseline)
    )
    found = (outcome.epoch, scores, len(outcome.dev), deployed, tuple(call.notes))
    return Finetuned(folder, *found, folds=outcome.folds, baseline=baseline)
