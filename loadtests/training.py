"""Fine-tuning against transformers' Trainer, on the same model, rows and settings."""

import argparse
import resource
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from maskwell import api
from maskwell.common.console import ConsoleProgress
from maskwell.runtime.settings import RuntimeSettings
from maskwell.training.model.pretrained import open_base
from maskwell.training.recipe import Recipe

from .common import describe_machine, log, print_table
from .trainer_peer import run_trainer

_ROUTES = ("trainer", "maskwell", "top-layers")
_TURN_STEPS = 5
_LOGGED_STEPS = 50  # Trainer sorts this many batches by length, so only whole groups are typical


class _EnoughStepsError(Exception):
    pass


class Watch(ConsoleProgress):
    """Notes the time and the dev scores after each step, and pauses or ends the run."""

    def __init__(self, steps: int | None, turns: Connection) -> None:
        super().__init__(silent=True)
        self._turns, self._waited_s = turns, 0.0
        self.steps, self.times, self.scores = steps, list[tuple[float, float]](), list[float]()

    def after_step(self, scores: list[float]) -> None:
        self.times.append((time.perf_counter() - self._waited_s, time.process_time()))
        if len(scores) > len(self.scores):
            log(f"Epoch {len(scores)}: {scores[-1]:.2f}")
        self.scores = list(scores)
        if len(self.times) == self.steps:
            raise _EnoughStepsError
        if (done := len(self.times) - 1) % _TURN_STEPS == 0:
            paused = time.perf_counter()
            self._turns.send((done, self.times[-1][1] - self.times[0][1]))
            self._turns.recv()
            self._waited_s += time.perf_counter() - paused

    def on_step(self, state: Any, _: int) -> None:
        self.after_step([each.get("accuracy", each.get("f1")) for each in state.dev_scores])


def measure(route: str, given: argparse.Namespace, turns: Connection) -> None:
    """Send a row of the table. A step's time leaves out the first step, and includes scoring."""
    turns.recv()
    torch.set_num_threads(RuntimeSettings.read().thread_count)
    keys = {"epochs": given.epochs, "learning_rate": given.learning_rate, "head": "standard"}
    keys["save_every_s"] = 10**9  # Trainer saves no state either
    if route == "top-layers":  # the rate rises by the same rule as the default rate does
        layers = open_base(given.source).config.family.num_hidden_layers
        keys["trained_layers"] = given.trained_layers or layers // 2
        keys["learning_rate"] *= layers / keys["trained_layers"]
    if given.task == "ner":
        del keys["head"]
    most_steps = given.trainer_steps if route == "trainer" else None
    watch, started = Watch(most_steps or given.steps, turns), time.process_time()
    with tempfile.TemporaryDirectory() as folder, suppress(_EnoughStepsError):
        if route == "trainer":
            recipe = Recipe(**keys)
            run_trainer(given.source, given.task, given.data, recipe, watch.after_step)
        else:
            output = Path(given.output or folder, route)
            api.finetune(
                task=given.task,
                train=given.data,
                model=given.source,
                output=output,
                recipe=keys,
                progress=watch,
            )
    first, last, steps = watch.times[0], watch.times[-1], len(watch.times) - 1
    row = [
        route,
        str(steps + 1),
        *(f"{(end - start) / steps:.3f}" for start, end in zip(first, last, strict=True)),
        f"{first[1] - started:.0f}",
        f"{time.process_time() - started:.0f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:,.0f}",
        ", ".join(f"{score:.2f}" for score in watch.scores),
    ]
    turns.send(row)


def take_turns(routes: Mapping[str, argparse.Namespace]) -> list[list[str]]:
    """Run a few steps of each route in turn, so that a drift in the machine's speed affects all.

    Each route has its own process, so that the peak memory is its own.
    """
    context, running, rows = get_context("spawn"), {}, {}
    for route, given in routes.items():
        running[route], theirs = context.Pipe()
        context.Process(target=measure, args=(route, given, theirs), daemon=True).start()
        theirs.close()
    while running:
        for route, turns in list(running.items()):
            turns.send(None)
            match turns.recv():
                case list(row):
                    rows[route] = row
                    del running[route]
                case steps, cpu_s if steps and steps % _LOGGED_STEPS == 0:
                    log(f"{route}: {steps} steps in {cpu_s:.1f} CPU seconds")
    return [rows[route] for route in routes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Hub id or a folder")
    parser.add_argument("task", choices=["classification", "ner"])
    parser.add_argument("data", type=Path, help="a labelled file of single, short texts")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--steps", type=int, help="stop early; Trainer groups 50 batches at a time")
    parser.add_argument("--trainer-steps", type=int, help="stop only Trainer early")
    parser.add_argument("--trained-layers", type=int, help="of top-layers; by default, half")
    parser.add_argument("--routes", nargs="+", choices=_ROUTES, default=_ROUTES)
    parser.add_argument("--output", type=Path, help="a folder to keep Maskwell's checkpoints in")
    given = parser.parse_args()

    rows = take_turns(dict.fromkeys(given.routes, given))
    threads = RuntimeSettings.read().thread_count
    print(f"{given.source}, {threads} threads, {describe_machine()}")
    times = ["Seconds a step", "CPU seconds a step", "CPU seconds to start", "CPU seconds in all"]
    print_table(["Route", "Steps", *times, "Peak MB", "Dev score by epoch"], rows)


if __name__ == "__main__":
    main()
