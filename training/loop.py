"""The one training loop. What is learned is an `Objective`; how, and how it survives, is here."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..tasks.base import Scores
from ..tasks.progress import Progress
from .recipe import Recipe
from .run_state import RunState, TrainingError, load_state, save_state


class Objective(Protocol):
    lengths: Sequence[int]  # of each item, in tokens
    main_score: str

    def target_count(self, items: Sequence[int]) -> int:
        """What the summed loss of these items is divided by."""

    def loss_sum(self, model: nn.Module, items: Sequence[int]) -> Tensor: ...

    def dev_scores(self, model: nn.Module) -> Scores: ...


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    epochs: int
    peak_rate: float
    item_count: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.item_count / self.recipe.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def rate(self, step: int) -> float:
        """A linear rise, then a linear fall that would reach zero just after the last step."""
        warmup = int(self.recipe.warmup * self.steps)
        return self.peak_rate * min(
            (step + 1) / (warmup + 1), (self.steps - step) / (self.steps - warmup)
        )

    def batches(self, first_step: int) -> Iterator[list[int]]:
        first_epoch, skipped = divmod(first_step, self.steps_per_epoch)
        size = self.recipe.batch_size
        for epoch in range(first_epoch, self.epochs):
            order = np.random.default_rng([self.recipe.seed, epoch]).permutation(self.item_count)
            for start in range(skipped * size, self.item_count, size):
                yield order[start : start + size].tolist()
            skipped = 0


def train(
    model: nn.Module,
    objective: Objective,
    schedule: Schedule,
    *,
    accelerator: Accelerator,
    folder: Path,
    identity: dict[str, Any],
    progress: Progress,
) -> RunState:
    """Train, or resume from `folder`, and leave `model` with the weights that were best on dev.

    On Ctrl-C or SIGTERM, this saves at the end of the step and raises `KeyboardInterrupt`.
    """
    recipe = schedule.recipe
    state = load_state(folder, identity)
    wrapped = accelerator.prepare(model)
    optimizer = _optimizer(model, recipe)
    if state.step:
        model.load_state_dict(state.model)
        optimizer.load_state_dict(state.optimizer)
        progress.note(f"Resuming after step {state.step:,} of {schedule.steps:,}")

    def save() -> None:
        if accelerator.is_main_process:
            state.model, state.optimizer = model.state_dict(), optimizer.state_dict()
            save_state(state, folder)
        accelerator.wait_for_everyone()

    last_save = time.monotonic()
    batches = progress.track(schedule.batches(state.step), "Training", schedule.steps - state.step)
    with _deferred_signals() as asked_to_stop:
        for items in batches:
            if _is_out_of_patience(state, objective.main_score, recipe):
                progress.note(f"Stopping early: no gain on dev in {recipe.patience} epochs")
                break
            _step(wrapped, objective, optimizer, schedule, accelerator, items, state)
            progress.status(f"loss {np.mean(state.losses[-20:]):.3f}")
            if state.step % schedule.steps_per_epoch == 0:
                _end_epoch(model, objective, state, progress)

            # Every process must take the same branch, or the others would wait for ever.
            wishes = [asked_to_stop.is_set(), time.monotonic() - last_save >= recipe.save_every_s]
            stop, is_due = _sum(accelerator, wishes)
            if stop or is_due:
                save()
                last_save = time.monotonic()
            if stop:
                progress.note(f"Stopped after step {state.step:,}; the same command resumes")
                raise KeyboardInterrupt
    model.load_state_dict(state.best_model)
    return state


def best_epoch(state: RunState, main_score: str) -> int:
    """From 0. Of equal scores, the earliest."""
    return int(np.argmax([scores[main_score] for scores in state.dev_scores]))


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    biases_and_norms = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [
        {"params": matrices, "weight_decay": recipe.weight_decay},
        {"params": biases_and_norms, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, eps=1e-6, fused=True)


def _step(
    model: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    accelerator: Accelerator,
    items: list[int],
    state: RunState,
) -> None:
    recipe, rank, processes = schedule.recipe, accelerator.process_index, accelerator.num_processes
    torch.manual_seed(np.random.SeedSequence([recipe.seed, state.step, rank]).generate_state(1)[0])
    model.train()
    own = sorted(items, key=objective.lengths.__getitem__, reverse=True)[rank::processes]
    # Dividing by the whole batch's count makes any split over passes and processes equivalent.
    # A process with no share still takes part in averaging gradients, with a weight of zero.
    weight = bool(own) / max(objective.target_count(items), 1)
    passes = _split_passes(own or items[:1], objective.lengths, recipe.max_pass_tokens)
    total = 0.0
    for part in passes:
        with nullcontext() if part is passes[-1] else accelerator.no_sync(model):
            loss = objective.loss_sum(model, part) * weight
            accelerator.backward(loss * processes)
        total += loss.item()

    [total] = _sum(accelerator, [total])
    norm = nn.utils.clip_grad_norm_(model.parameters(), recipe.max_gradient_norm).item()
    if not math.isfinite(total + norm):
        raise TrainingError(
            f"the loss or its gradient is not finite at step {state.step + 1:,}; train into a new "
            f"--output with a --learning-rate below {schedule.peak_rate:g}, and scale regression "
            "targets to a small range"
        )
    for group in optimizer.param_groups:
        group["lr"] = schedule.rate(state.step)
    optimizer.step()
    optimizer.zero_grad()
    state.step += 1
    state.losses.append(total)


def _split_passes(longest_first: list[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Runs of items that fit `budget` tokens even when padded, as they are in attention."""
    passes: list[list[int]] = []
    for item in longest_first:
        if passes and (len(passes[-1]) + 1) * lengths[passes[-1][0]] <= budget:
            passes[-1].append(item)
        else:
            passes.append([item])
    return passes


def _end_epoch(model: nn.Module, objective: Objective, state: RunState, progress: Progress) -> None:
    state.dev_scores.append(objective.dev_scores(model))
    epoch, name = len(state.dev_scores), objective.main_score
    if best_epoch(state, name) == epoch - 1:
        state.best_model = {key: value.cpu().clone() for key, value in model.state_dict().items()}
    loss = np.mean(state.losses[-(state.step // epoch) :])
    progress.note(f"Epoch {epoch}: loss {loss:.4f}, dev {name} {state.dev_scores[-1][name]:.2f}")


def _is_out_of_patience(state: RunState, main_score: str, recipe: Recipe) -> bool:
    if recipe.patience is None or not state.dev_scores:
        return False
    return len(state.dev_scores) - 1 - best_epoch(state, main_score) >= recipe.patience


def _sum(accelerator: Accelerator, values: Sequence[float]) -> list[float]:
    """Each value, added up over the processes."""
    own = torch.tensor(values, dtype=torch.float32, device=accelerator.device)
    return list(accelerator.reduce(own, "sum").tolist())


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Note SIGINT and SIGTERM instead of acting on them, as half a step cannot be saved."""
    received = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {number: signal.signal(number, lambda *_: received.set()) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
