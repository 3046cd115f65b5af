"""Plans the stages of a shrinking run, resumes a stopped one, and writes the result."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoints.checkpoint import Checkpoint, open_checkpoint
from ...common.errors import InputError
from ...common.progress import Progress
from ...common.wording import option
from ...tasks.base import AnyTask
from ...tasks.text.tokens import Window
from ..loop.run_state import check_same_run, move_checkpoint
from ..loop.workspace import is_finished, open_workspace, read_record, write_record
from .budget import Costs, stage_speedups
from .ledger import Ledger, Point, write_report
from .recipe import ShrinkRecipe
from .run import RESULT_FOLDER, Benchmark, Run, sizes_of
from .text_exit_run import TextExitRun
from .token_exit_run import TokenExitRun
from .variants import Variants, Words


def shrink(
    original: Checkpoint,
    task: AnyTask,
    inputs: Sequence[Any],
    speedup: float,
    output: Path,
    *,
    start: Path | None = None,
    unrelated: Sequence[Any] = (),
    may_exit: Sequence[Any] = (),
    benchmark: Benchmark,
    recipe: ShrinkRecipe,
    progress: Progress,
    threads: int,
) -> list[Point]:
    """Write the last stage's checkpoint to `output`, and the others to folders inside it.

    A first stage is tried if there are `unrelated` inputs to check it on, and token exits if there
    are inputs that `may_exit`. Either must be those that `benchmark` holds out. The run can be
    resumed until the caller, which may deploy it first, calls `remove_state`.
    """
    windows, speedups = _windows_of(task, inputs), stage_speedups(speedup)
    words = Words.of(original, task, windows)
    variants = Variants(windows, words, task.encoder.pair.fill([], []).ids)
    recipe = recipe.fitted(original.config, variants, len(speedups))
    digest = hashlib.sha256(b"".join(window.ids.tobytes() for window in windows)).hexdigest()
    identity = {"model": original.source.name, "task": task.name, "speedup": speedup}
    identity |= {"data": digest, "dev": benchmark.dev_digest} | recipe.identity()
    identity |= {"start": str(start)} if start else {}
    started = _open_start(start, original).config.family if start else None

    with open_workspace(output, recipe, threads, progress, deploys=True) as workspace:
        if workspace.accelerator.num_processes > 1:
            raise InputError("shrink runs in one process; start it without torchrun")
        ledger = Ledger.open(output, identity)
        if is_finished(output):
            check_same_run(output, (record := read_record(output))["settings"], identity)
            return [Point(**point) for point in record["curve"]]
        if not ledger.curve:
            reached = 1 / benchmark.relative_time(started) if started else 1
            if reached >= speedup:
                raise InputError(
                    f"{option('start')} is {reached:.3g} times as fast already; ask for a higher "
                    f"{option('speedup')}, or start from an earlier stage"
                )
            if not ledger.costs:
                ledger.costs = _measure_costs(original, benchmark, speedup, progress)
                ledger.save(output)
            ledger.curve.append(Point(**benchmark.assess(None), **sizes_of(original.config.family)))
            if started:
                found = benchmark.assess(start) | sizes_of(started)
                ledger.curve.append(Point(**found, asked=reached, folder=str(start)))
            ledger.save(output)
        if start:
            speedups = stage_speedups(speedup, ledger.curve[1].asked)
        parts = original, task, variants, recipe, workspace, benchmark, ledger
        exiting_type = TextExitRun if original.head.per_text else TokenExitRun
        run, exiting = Run(*parts), exiting_type(*parts, _windows_of(task, may_exit))
        if unrelated and not ledger.early:
            run.add_first_stage(unrelated)
        if ledger.early and ledger.early.stops:
            run.describe(None)
            run.mix(ledger.early, speedup)
        elif may_exit and exiting.can_gain():
            exiting.describe(None)
            exiting.reach(speedup)
        else:
            run.describe(len(speedups) - bool(start))
            for target in speedups[len(ledger.curve) - 1 :]:
                run.stage(target, is_last=len(ledger.curve) == len(speedups))
        curve = [point.model_dump(exclude={"differing"}) for point in ledger.curve]
        write_record(output, settings=identity, curve=curve)
        write_report(output, identity, ledger.curve, benchmark.main_score)
        move_checkpoint(output / RESULT_FOLDER, output)
    return ledger.curve


def _windows_of(task: AnyTask, inputs: Sequence[Any]) -> list[Window]:
    parameters = task.parameters_type()
    return [window for item in inputs for window in task.encode(item, parameters).windows]


def _measure_costs(
    original: Checkpoint, benchmark: Benchmark, speedup: float, progress: Progress
) -> Costs:
    family = original.config.family
    costs = Costs.measure(family, original.head.picks(family), benchmark.relative_time, progress)
    if speedup > (most := costs.best_speedup(family)):
        raise InputError(
            f"{speedup:g}x cannot be reached: with no layers at all, tokenising, decoding and the "
            f"rest take {costs.fixed:.0%} of this model's time on these texts; ask for a "
            f"{option('speedup')} under {most:.3g}"
        )
    return costs


def _open_start(folder: Path, original: Checkpoint) -> Checkpoint:
    fault = "is not a checkpoint"
    if is_finished(folder):
        start = open_checkpoint(str(folder))
        if start.config.family.layer_sizes and _differs_only_in_layers(start, original):
            return start
        fault = f"was not shrunk from {original.source.name}"
    raise InputError(
        f"{option('start')} {folder} {fault}; give the {option('output')} of an earlier run on the "
        "same source, or a folder in its stages"
    )


def _differs_only_in_layers(start: Checkpoint, original: Checkpoint) -> bool:
    """Return whether the embeddings and the head match, as shrinking trains neither of them."""
    family, ours, theirs = original.config.family, start.weights.tensors, original.weights.tensors
    return start.config.family.resized(()) == family.resized(()) and all(
        name in ours.stored
        and ours.stored[name].shape == stored.shape
        and np.array_equal(ours.read(name, *stored.shape), theirs.read(name, *stored.shape))
        for name, stored in theirs.stored.items()
        if stored.is_float and not name.startswith(family.layers_prefix)
    )
