"""Fine-tuning, from a labelled file to a checkpoint that export can take."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ...tasks.progress import Progress
from ...tasks.readers.options import ReadOptions
from ...tasks.registry import task_type
from ..generation.data import load_pairs
from ..generation.initial_model import as_seq2seq
from ..loop.run_state import began_in_format_1
from ..loop.trainer import OnStep
from ..loop.workspace import accelerating, claiming_output, describe_hardware
from ..model.pretrained import BaseCheckpoint, check_is_encoder, open_base
from ..recipe import Recipe
from .data import TrainingData, load_data
from .epochs import Epochs
from .finishing import Outcome, finish
from .runs import Runs
from .search import Trial, search
from .vector_runs import VectorRuns


def finetune(
    task: str,
    source: str,
    train_path: Path,
    dev_path: Path | None,
    output: Path,
    *,
    recipe: Recipe,
    reading: ReadOptions,
    progress: Progress,
    threads: int,
    on_step: OnStep = lambda *_: None,
) -> Outcome | None:
    """Train and save. Under torchrun, only the main process returns an outcome."""
    recipe = recipe.for_task(task)
    with claiming_output(output), accelerating(recipe, threads) as accelerator:
        is_old = began_in_format_1(output)
        with accelerator.local_main_process_first():  # one download per machine
            base = open_base(source, progress.note, tokenizer_as_saved=is_old)
        if task_type(task).head == "decoder":
            languages = recipe.languages if recipe.languages and recipe.is_two_way else ()
            base = as_seq2seq(base, languages, dropout=recipe.dropout)
            data = load_pairs(base, train_path, dev_path, reading, progress, recipe)
        else:
            check_is_encoder(base.source, base.config)
            data = load_data(
                task, base, train_path, dev_path, reading, progress, recipe, is_format_1=is_old
            )
        if data.has_vector_head:
            recipe = recipe.for_vector_head(is_small=data.has_few_rows)
        trials = _plan(base, data, recipe)
        first = trials[0].schedule
        rates = ", ".join(f"{rate:g}" for rate in recipe.learning_rates_for(base.config))
        progress.note(
            f"{first.epochs} epochs of {first.steps_per_epoch:,} steps, at a learning rate of "
            f"{rates}, {describe_hardware(accelerator)}"
        )
        shared = (base, data, recipe, accelerator, output, progress, on_step)
        on_vectors = VectorRuns(*shared)
        runs = on_vectors if data.has_vector_head else Runs(*shared)
        trained, searched = None, list[dict[str, Any]]()
        if data.folds:
            state, trained = on_vectors.cross_validate(trials[0])
        elif len(trials) == 1:
            state = runs.run(trials[0], output)
        else:
            score = data.task.main_score
            state, searched = search(trials, runs.run, score, accelerator, output, progress)
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return None
    baseline = on_vectors.baseline() if data.has_baseline else None
    return finish(runs, state, trained or runs.candidate(state), baseline, searched)


def _plan(base: BaseCheckpoint, data: TrainingData, recipe: Recipe) -> list[Trial]:
    label_count = len(getattr(data.task.settings, "labels", ()))
    epochs = recipe.epochs_for(len(data.items), label_count, base.config)
    shared = {"task": data.task.settings.task, "model": base.source.name, "data": _digest(data)}
    trials = []
    for rate in recipe.learning_rates_for(base.config):
        for restart in range(recipe.restarts):
            changes = {"epochs": epochs, "learning_rate": rate, "seed": recipe.seed + restart}
            own = recipe.model_copy(update=changes)
            schedule = Epochs(own, epochs, rate, len(data.items), is_scored=not data.folds)
            trials.append(Trial(schedule, shared | own.identity()))
    return trials


def _digest(data: TrainingData) -> str:
    # Runs that were stopped before these settings existed must keep their digest.
    later = {"document_context", "inside_words", "sigmoid"}
    later |= {"temperature", "thresholds", "sure_threshold"}
    settings = data.task.settings.model_dump_json(exclude=later)
    digest = hashlib.sha256(settings.encode())
    for item in data.items:
        for window in item.windows:
            digest.update(window.ids.tobytes())
        digest.update(item.target.tobytes())
    digest.update(json.dumps([example.input for example in data.dev]).encode())
    return digest.hexdigest()
