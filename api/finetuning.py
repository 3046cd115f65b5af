"""`finetune`: from labelled data to a checkpoint and, if asked, to a served model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ..export.publishing import check_destination
from ..runtime.repository.root import Repository
from ..runtime.settings import RuntimeSettings
from ..tasks.errors import InputError
from ..tasks.names import HeadChoice
from ..tasks.progress import Progress
from ..tasks.registry import TYPES
from ..tasks.settings import Layers
from .arguments import Data, PathLike, Reading, Recipe, checked
from .call import Call, require_train_extra
from .exporting import Exported, deploy_trained
from .sets import ONLY_SET, check_tasks, find_sets

if TYPE_CHECKING:
    from ..training.finetuning.finishing import Outcome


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
    sets: dict[str, "Finetuned"] = field(default_factory=dict)  # of several, each one's result


@checked
def finetune(
    *,
    task: str | Mapping[str, str],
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

    A stopped run resumes when it is called again with the same data and `output`. To train several
    sets on one encoder, give `task`, `train` and any `dev` as dicts, by the sets' names.
    """
    with Call(progress, reading) as call:
        tasks = check_tasks(task)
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
        served_as = dict[str, str]()
        if deploy is not None:
            served_as = {name: f"{deploy}-{name}" if name else deploy for name in tasks}
        for each in served_as.values():
            check_destination(models, each)
        sets = find_sets(tasks, train, dev, call)
        if model is None:
            call.note(f"Starting from {(model := _default_model(tasks))}")
        # Last, as torch takes seconds.
        from ..training.finetuning.finetune import finetune as finetune_alone
        from ..training.finetuning.multi_task import finetune_together

        options: dict[str, Any] = {
            "recipe": settings,
            "reading": call.reading,
            "progress": call,
            "threads": RuntimeSettings.read().thread_count,
            "on_step": getattr(progress, "on_step", lambda *_: None),  # a job draws its loss curve
        }
        if only := sets.get(ONLY_SET):
            source = os.fspath(model)
            outcome = finetune_alone(only.task, source, only.train, only.dev, folder, **options)
            return _conclude(outcome, folder, models, deploy, call)
        outcomes = finetune_together(sets, os.fspath(model), folder, **options)
        results = {
            name: _conclude(outcome, folder / name, models, served_as.get(name), call)
            for name, outcome in outcomes.items()
        }
    epoch = max((each.epoch for each in results.values()), default=0)
    return Finetuned(folder, epoch, notes=tuple(call.notes), sets=results)


def _default_model(tasks: Mapping[str, str]) -> str:
    usual, *others = {TYPES[task].default_model for task in tasks.values()}
    if others:
        raise InputError("these tasks start from different models by default; choose with --model")
    return usual


def _conclude(
    outcome: "Outcome | None", folder: Path, models: Repository, deploy: str | None, call: Call
) -> Finetuned:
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
