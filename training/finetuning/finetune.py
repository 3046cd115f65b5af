"""Fine-tuning, from a labelled file to a checkpoint that export can take."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from torch import nn

from ...checkpoints.saved_task import config_keys
from ...tasks.base import Example, Scores
from ...tasks.generation import Generation
from ...tasks.progress import Progress
from ...tasks.readers.options import ReadOptions
from ...tasks.registry import task_type
from ..generation.data import load_pairs
from ..generation.initial_model import Seq2SeqBase, as_seq2seq, load_seq2seq, save_seq2seq
from ..generation.model import Seq2Seq
from ..generation.objective import GenerationObjective
from ..loop.curves import CURVES_FOLDER
from ..loop.run_state import RunState, began_in_format_1
from ..loop.trainer import OnStep, Selection, best_epoch, train
from ..loop.workspace import (
    accelerating,
    claiming_output,
    describe_hardware,
    remove_state,
    write_record,
)
from ..model.pretrained import BaseCheckpoint, check_is_encoder, load_encoder, open_base, save_model
from ..model.tagger import FeatureStore
from ..recipe import Recipe
from .data import TrainingData, load_data
from .epochs import Epochs
from .initial_model import load_model, load_tagger, save_tagger
from .objective import TaskObjective
from .report import write_report
from .search import Trial, search


@dataclass(frozen=True)
class Outcome:
    epoch: int  # the best one, from 1
    scores: Scores
    dev: list[Example]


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
        trials = _plan(base, data, recipe)
        first = trials[0].schedule
        rates = ", ".join(f"{rate:g}" for rate in recipe.learning_rates_for(base.config))
        progress.note(
            f"{first.epochs} epochs of {first.steps_per_epoch:,} steps, at a learning rate of "
            f"{rates}, {describe_hardware(accelerator)}"
        )
        job = _FineTuning(base, data, recipe, accelerator, output, progress, on_step)
        summaries: list[dict[str, Any]] = []
        if len(trials) == 1:
            state = job.run(trials[0], output)
        else:
            score = data.task.main_score
            state, summaries = search(trials, job.run, score, accelerator, output, progress)
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return None
    return job.finish(state, summaries)


def _plan(base: BaseCheckpoint, data: TrainingData, recipe: Recipe) -> list[Trial]:
    label_count = len(getattr(data.task.settings, "labels", ()))
    epochs = recipe.epochs_for(len(data.items), label_count, base.config)
    shared = {"task": data.task.settings.task, "model": base.source.name, "data": _digest(data)}
    trials = []
    for rate in recipe.learning_rates_for(base.config):
        for restart in range(recipe.restarts):
            changes = {"epochs": epochs, "learning_rate": rate, "seed": recipe.seed + restart}
            own = recipe.model_copy(update=changes)
            trials.append(
                Trial(Epochs(own, epochs, rate, len(data.items)), shared | own.identity())
            )
    return trials


class _FineTuning:
    """What the runs of a search share."""

    def __init__(
        self,
        base: BaseCheckpoint,
        data: TrainingData,
        recipe: Recipe,
        accelerator: Accelerator,
        output: Path,
        progress: Progress,
        on_step: OnStep,
    ) -> None:
        self._on_step = on_step
        self._base, self._data, self._recipe = base, data, recipe
        self._accelerator, self._output, self._progress = accelerator, output, progress
        self._objective: TaskObjective | GenerationObjective
        if data.task.head == "decoder":
            self._objective = GenerationObjective(
                cast(Generation, data.task), data.items, data.dev, recipe, accelerator.device
            )
            return
        self._objective = TaskObjective(data.task, data.items, data.dev, accelerator.device)
        if recipe.frozen:
            self._objective.pack = FeatureStore(
                load_encoder(base),
                recipe.frozen,
                self._objective.windows(),
                folder=output,
                device=accelerator.device,
                progress=progress,
            ).pack

    def run(self, trial: Trial, folder: Path) -> RunState:
        self._accelerator.free_memory()  # it holds the last run's model
        torch.manual_seed(trial.schedule.recipe.seed)
        return train(
            self._new_model(),
            self._objective,
            trial.schedule,
            Selection(self._recipe.patience),
            accelerator=self._accelerator,
            folder=folder,
            curves=self._output / CURVES_FOLDER / trial.name,
            identity=trial.identity,
            progress=self._progress,
            on_step=self._on_step,
        )

    def finish(self, state: RunState, runs: list[dict[str, Any]]) -> Outcome:
        """The model comes last, as it is what marks the folder as finished."""
        task, output = self._data.task, self._output
        self._accelerator.free_memory()
        model = self._new_model()
        model.load_state_dict(state.best_model)
        best = best_epoch(state, task.main_score)
        scores = state.dev_scores[best]
        if not any(each[task.main_score] for each in state.dev_scores):
            self._progress.note(
                f"Dev's {task.main_score} is 0 at every epoch, so the last is kept: the model "
                "learnt nothing, or dev is too small to show it"
            )
        write_record(
            output,
            settings=state.identity,
            best_epoch=best + 1,
            dev_scores=state.dev_scores,
            losses=state.losses,
            runs=runs,
        )
        results = self._objective.dev_results(model.to(self._accelerator.device))
        write_report(output, state, task.main_score, task.analyse(self._data.dev, results), runs)

        extra = config_keys(task.settings, scores)
        if isinstance(model, Seq2Seq) and isinstance(self._base, Seq2SeqBase):
            save_seq2seq(model, self._base, task.settings, output)
        elif self._recipe.frozen:
            save_tagger(model, self._recipe.frozen, task.settings.labels, self._base, output, extra)
        else:
            save_model(model.pretrained, self._base, output, extra)
        remove_state(output)
        return Outcome(best + 1, scores, self._data.dev)

    def _new_model(self) -> nn.Module:
        if isinstance(self._base, Seq2SeqBase):
            return load_seq2seq(self._base)
        settings, keep_head = self._data.task.settings, self._data.keeps_head
        if self._recipe.frozen:
            return load_tagger(
                self._base, self._recipe.frozen, settings.labels, keep_head=keep_head
            )
        return load_model(self._base, settings, keep_head=keep_head)


def _digest(data: TrainingData) -> str:
    # Runs that were stopped before these settings existed must keep their digest.
    later = {"document_context", "inside_words", "sigmoid"}
    settings = data.task.settings.model_dump_json(exclude=later)
    digest = hashlib.sha256(settings.encode())
    for item in data.items:
        for window in item.windows:
            digest.update(window.ids.tobytes())
        digest.update(item.target.tobytes())
    digest.update(json.dumps([example.input for example in data.dev]).encode())
    return digest.hexdigest()
