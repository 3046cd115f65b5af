"""Fine-tuning, from a labelled file to a checkpoint that export can take."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator

from ..checkpoints.config import THRESHOLD_KEY
from ..tasks.base import Example, Scores
from ..tasks.progress import Progress
from ..tasks.readers.options import ReadOptions
from ..tasks.settings import TaskName
from .analysis import analyse
from .data import TrainingData, load_data
from .loop import Schedule, best_epoch, train
from .objective import TaskObjective
from .pretrained import load_model, open_base, save_model
from .recipe import Recipe
from .report import write_report
from .run_state import STATE_FILE, TrainingError

RECORD_FILE = "training.json"
_RECORD_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    epoch: int  # the best one, from 1
    scores: Scores
    dev: list[Example]


def finetune(
    task: TaskName,
    source: str,
    train_path: Path,
    dev_path: Path | None,
    output: Path,
    *,
    recipe: Recipe,
    reading: ReadOptions,
    progress: Progress,
    threads: int,
) -> Outcome | None:
    """Train and save. Under torchrun, only the main process returns an outcome."""
    _check_output(output)
    accelerator = _accelerator(recipe, threads)
    with accelerator.local_main_process_first():  # one download per machine
        base = open_base(source)
    data = load_data(task, base, train_path, dev_path, reading, progress)
    torch.manual_seed(recipe.seed)
    model = load_model(base, data.task.settings, keep_head=data.keeps_head)

    label_count = len(getattr(data.task.settings, "labels", ()))
    schedule = Schedule(
        recipe,
        epochs=recipe.epochs_for(len(data.items), label_count),
        peak_rate=recipe.learning_rate_for(base.config),
        item_count=len(data.items),
    )
    progress.note(
        f"{schedule.epochs} epochs of {schedule.steps_per_epoch:,} steps, at a learning rate of "
        f"{schedule.peak_rate:g}, in {'bf16' if accelerator.mixed_precision == 'bf16' else 'fp32'} "
        f"on {accelerator.num_processes} x {accelerator.device.type}"
    )
    identity = {
        "task": task,
        "model": base.source.name,
        "data": _fingerprint(data),
        # A run may resume on other hardware, so settings that only concern it are left out.
        **recipe.model_dump(exclude={"precision", "max_pass_tokens", "save_every_s"}),
        "epochs": schedule.epochs,
        "learning_rate": schedule.peak_rate,
    }
    output.mkdir(parents=True, exist_ok=True)
    objective = TaskObjective(data.task, data.items, data.dev, accelerator.device)
    try:
        state = train(
            model,
            objective,
            schedule,
            accelerator=accelerator,
            folder=output,
            identity=identity,
            progress=progress,
        )
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return None
    finally:
        accelerator.end_training()

    best = best_epoch(state, objective.main_score)
    scores = state.dev_scores[best]
    record = {
        "format_version": _RECORD_VERSION,
        "settings": identity,
        "best_epoch": best + 1,
        "dev_scores": state.dev_scores,
        "losses": state.losses,
    }
    (output / RECORD_FILE).write_text(json.dumps(record) + "\n", "utf-8")
    save_model(
        model, base, output, {THRESHOLD_KEY: scores["null_threshold"]} if task == "qa" else {}
    )
    analysis = analyse(data.task, data.dev, objective.dev_results(model))
    write_report(output, identity, state, objective.main_score, best, analysis)
    for leftover in output.glob(f"{STATE_FILE}*"):
        leftover.unlink()
    return Outcome(best + 1, scores, data.dev)


def _check_output(output: Path) -> None:
    names = [path.name for path in output.iterdir()] if output.exists() else []
    is_ours = any(name.startswith(STATE_FILE) for name in names)
    if "config.json" in names or (names and not is_ours):
        raise TrainingError(f"{output} is not empty, and nothing is overwritten; change --output")


def _accelerator(recipe: Recipe, threads: int) -> Accelerator:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # without these instructions, bf16 is slower than fp32
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
    use_bf16 = has_bf16 if recipe.precision == "auto" else recipe.precision == "bf16"
    accelerator = Accelerator(cpu=not on_gpu, mixed_precision="bf16" if use_bf16 else "no")
    torch.set_num_threads(max(threads // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1))
    return accelerator


def _fingerprint(data: TrainingData) -> str:
    digest = hashlib.sha256(data.task.settings.model_dump_json().encode())
    for item in data.items:
        digest.update(item.window.ids.tobytes() + item.target.tobytes())
    digest.update(json.dumps([example.input for example in data.dev]).encode())
    return digest.hexdigest()
