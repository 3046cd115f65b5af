"""From a recipe and the data to the runs that are to be tried."""

import hashlib
import json
from collections.abc import Sequence

from accelerate import Accelerator

from ..loop.workspace import describe_hardware
from ..model.pretrained import BaseCheckpoint
from ..recipe import Recipe
from .data import TrainingData
from .epochs import Epochs
from .search import Trial


def plan(base: BaseCheckpoint, sets: Sequence[TrainingData], recipe: Recipe) -> list[Trial]:
    sizes = tuple(len(data.items) for data in sets)
    label_count = max(len(getattr(data.task.settings, "labels", ())) for data in sets)
    epochs = recipe.epochs_for(sum(sizes), label_count, base.config)
    shared = {
        "task": ", ".join(data.task.settings.task for data in sets),
        "model": base.source.name,
        "data": " ".join(map(_digest, sets)),
    }
    trials = []
    for rate in recipe.learning_rates_for(base.config):
        for restart in range(recipe.restarts):
            changes = {"epochs": epochs, "learning_rate": rate, "seed": recipe.seed + restart}
            own = recipe.model_copy(update=changes)
            schedule = Epochs(own, epochs, rate, sizes, is_scored=not sets[0].folds)
            trials.append(Trial(schedule, shared | own.identity()))
    return trials


def describe_plan(trials: Sequence[Trial], accelerator: Accelerator) -> str:
    first = trials[0].schedule
    rates = dict.fromkeys(f"{trial.schedule.peak_rate:g}" for trial in trials)
    return (
        f"{first.epochs} epochs of {first.steps_per_epoch:,} steps, at a learning rate of "
        f"{', '.join(rates)}, {describe_hardware(accelerator)}"
    )


def _digest(data: TrainingData) -> str:
    # Runs that were stopped before these settings existed must keep their digest.
    later = {"document_context", "passage_tokens", "context_tokens", "inside_words"}
    later |= {"strict_tags", "sigmoid", "temperature", "thresholds", "sure_threshold"}
    settings = data.task.settings.model_dump_json(exclude=later)
    digest = hashlib.sha256(settings.encode())
    for item in data.items:
        for window in item.windows:
            digest.update(window.ids.tobytes())
        digest.update(item.target.tobytes())
    digest.update(json.dumps([example.input for example in data.dev]).encode())
    return digest.hexdigest()
