"""Runs one stage of shrinking: prunes the previous model, and distils the original into it."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from ...architectures.family import Family
from ...architectures.pruning import Sublayer
from ...checkpoints.checkpoint import Checkpoint, open_checkpoint
from ...checkpoints.early_exits import save_exits
from ...checkpoints.familiarity import Familiarity
from ...common.durable import whole_file
from ...common.wording import option
from ...tasks.base import AnyTask
from ...tasks.first_stage import FirstStage
from ...tasks.text.tokens import Floats, Window
from ...tasks.token_exits import TokenExits
from ..loop.run_state import STATE_FILE, TrainingError, saving_to
from ..loop.step import scoring_passes
from ..loop.trainer import train
from ..loop.workspace import Workspace, is_finished
from .budget import Clock, Costs, choose_sizes
from .distillation import Distillation, QuickStates, Stream
from .familiarity import carried_over
from .first_stage import FirstStageBuilder
from .ledger import EarlyStops, Ledger, Point
from .mixing import best_mix, next_speedup
from .model import Shrinkable
from .ranking import Batches, Ranking, rank_units
from .recipe import ShrinkRecipe
from .refitting import prune
from .variants import Variants

STAGES_FOLDER = "stages"
RESULT_FOLDER = f"{STATE_FILE}.result"
_FIRST_STAGE_FILE = f"{STATE_FILE}.first-stage"


class Benchmark(Protocol):
    """Exports and measures models for training, which cannot import export or the runtime."""

    dev_digest: str
    main_score: str

    def relative_time(self, family: Family) -> float: ...

    def assess(self, folder: Path | None, with_first_stage: bool = False) -> dict[str, Any]: ...

    def can_exit(self) -> bool: ...

    def try_exits(self, folder: Path | None, exits: TokenExits) -> dict[str, Any]: ...

    def score_exits(self, folder: Path, exits: TokenExits) -> float | None: ...

    def early_time(self, stage: FirstStage, stopping: Sequence[Any]) -> float: ...

    def original_outputs(self, windows: Sequence[Window]) -> Floats: ...

    def quick_states(self) -> QuickStates | None: ...


@dataclass
class Run:
    original: Checkpoint
    task: AnyTask
    variants: Variants
    recipe: ShrinkRecipe
    workspace: Workspace
    benchmark: Benchmark
    ledger: Ledger
    objective_type = Distillation

    def describe(self, stages: int | None) -> None:
        recipe, variants, note = self.recipe, self.variants, self.workspace.progress.note
        count = {None: "Pruning as needed, in stages", 1: "One stage"}.get(
            stages, f"{stages} stages"
        )
        note(f"{count} of {recipe.tokens:,} tokens, {self.workspace.describe_hardware()}")
        if recipe.variants:
            how = "as near misses" if variants.are_pairs else "by splicing and by swapping words"
            note(
                f"The texts have {variants.token_count:,} tokens, and {recipe.variants:.0%} of the "
                f"inputs to learn from are made from them, {how}"
            )

    def add_first_stage(self, held_out: Sequence[Any]) -> None:
        """Train and save a first stage, and record what it can do on the held-out inputs."""
        task, output, progress = self.task, self.workspace.output, self.workspace.progress
        embeddings = self.original.weights.table("words")[: len(self.variants.words.is_special)]
        teacher = self.benchmark.original_outputs
        builder = FirstStageBuilder(task, embeddings, self.variants, teacher, self.recipe, progress)
        stage, stops = builder.build([task.encode(x, task.parameters_type()) for x in held_out])
        with saving_to(output), whole_file(output / _FIRST_STAGE_FILE) as file:
            file.write(stage.as_bytes())
        time = self.benchmark.early_time(stage, [held_out[x.index] for x in stops]) if stops else 1
        self.ledger.early = EarlyStops(stops=stops, text_count=len(held_out), time=time)
        self.ledger.save(output)
        progress.note(
            f"A first stage can answer {len(stops) / len(held_out):.0%} of the texts, and change "
            f"at most {self.recipe.max_early_disagreement:g}% of all answers"
        )

    def mix(self, early: EarlyStops, goal: float) -> None:
        """Prune for as long as that helps, and save the best mix of a model and the first stage."""
        ledger, output = self.ledger, self.workspace.output
        if ledger.curve[-1].folder == "":  # the run was stopped after this was done
            return
        stage = FirstStage.read(output / _FIRST_STAGE_FILE)
        self.variants.ease = stage.network.margins
        while target := next_speedup(early, ledger.curve, goal):
            self.stage(target, is_last=False)
        model, stopped, _, _ = best_mix(early, ledger.curve, goal)
        chosen = open_checkpoint(str(output / model.folder)) if model.folder else self.original
        Shrinkable(chosen).save(result := output / RESULT_FOLDER, chosen.familiarity)
        if stopped:
            threshold = early.stops[stopped - 1].threshold
            with saving_to(output):
                save_exits(stage._replace(threshold=threshold), result)
        found = self.benchmark.assess(result, True) | sizes_of(chosen.config.family)
        share = 100 * stopped / early.text_count
        ledger.curve.append(point := Point(**found, asked=goal, folder="", early_share=share))
        ledger.save(output)
        behind = f"the model of {model.speedup:.2f}x" if model.folder else "the original"
        self._report(f"With {share:.0f}% of the texts stopping before {behind}", point)

    def stage(self, speedup: float, *, is_last: bool) -> None:
        """Prune, distil and assess one stage. Each part is saved, so a resumed run skips it."""
        ledger, output, note = self.ledger, self.workspace.output, self.workspace.progress.note
        number, before = len(ledger.curve), ledger.curve[-1].folder
        name = "" if is_last else f"{STAGES_FOLDER}/{self._folder_name(speedup, number)}"
        pruned, folder = output / f"{STATE_FILE}.pruned-{number}", output / (name or RESULT_FOLDER)
        note(f"Stage {number}, toward {speedup:.3g}x")
        if not is_finished(pruned):
            start = open_checkpoint(str(output / before)) if before else self.original
            self._pruned(start, speedup, number).save(pruned)
        model, losses = Shrinkable(open_checkpoint(str(pruned))), []
        if not is_finished(folder):
            losses = self._distil(model, pruned, speedup, number)
            model.save(folder, self._familiarity_for(model))
        found = self.benchmark.assess(folder) | sizes_of(model.family)
        ledger.curve.append(point := Point(**found, asked=speedup, folder=name, losses=losses))
        ledger.save(output)
        shutil.rmtree(pruned)
        self._report(f"Stage {number}", point)

    def _folder_name(self, speedup: float, number: int) -> str:
        return f"{speedup:.3g}x"

    def _report(self, title: str, point: Point) -> None:
        score = (
            "" if point.score is None else f", dev {self.benchmark.main_score} {point.score:.2f}"
        )
        self.workspace.progress.note(
            f"{title}: {point.speedup:.2f}x in {point.precision}, "
            f"agreement {point.agreement:.2f}{score}"
        )

    def _familiarity_for(self, model: Shrinkable) -> Familiarity | None:
        if not self.original.familiarity:
            return None
        windows = [window for batch in self._sample(0) for window in batch]
        original = Shrinkable(self.original).to(self.workspace.device)
        with self.workspace.accelerator.autocast():
            return carried_over(original, model, self.task, windows, self.workspace.progress)

    def _pruned(self, start: Checkpoint, speedup: float, number: int) -> Shrinkable:
        model, sample = Shrinkable(start).to(self.workspace.device), self._sample(number)
        rankings = dict[Sublayer, Ranking]()
        track = partial(self.workspace.progress.track, total=len(model.family.layers))
        with self.workspace.accelerator.autocast():
            for layer in track(rank_units(model, sample, self.recipe.temperature), "Ranking"):
                rankings |= layer
        errors = {sublayer: ranking.errors for sublayer, ranking in rankings.items()}
        costs, clock = self._timing(model.family)
        counts = choose_sizes(model.family, errors, costs, 1 / speedup, clock)
        if not any(counts.values()):
            raise TrainingError(
                f"no layer is left at {speedup:.3g}x; lower {option('speedup')}, and change "
                f"{option('output')}"
            )
        with self.workspace.accelerator.autocast():
            prune(model, rankings, counts, sample, lambda layers: track(layers, "Refitting"))
        return model

    def _timing(self, family: Family) -> tuple[Costs, Clock]:
        """Return the costs by which a model of this family is pruned, and a clock to check them."""
        assert self.ledger.costs
        return self.ledger.costs, self.benchmark.relative_time

    def _distil(self, model: Shrinkable, folder: Path, speedup: float, number: int) -> list[float]:
        return self._train(model, self._objective, folder, speedup, number)

    def _train(
        self, model: nn.Module, objective: Distillation, folder: Path, speedup: float, number: int
    ) -> list[float]:
        identity = self.ledger.identity
        recipe = self.recipe.model_copy(update={"seed": self.recipe.seed + number})
        objective.recipe = recipe
        batch_tokens = recipe.batch_size * self.variants.mean_length(recipe.variants or 0)
        steps = math.ceil(recipe.tokens / batch_tokens)
        stream = Stream(recipe, recipe.peak_rate(speedup), steps, len(self.variants.windows))
        state = train(model, objective, stream, self.workspace, folder, identity, f"stage-{number}")
        self.workspace.accelerator.free_memory()
        return state.losses

    @cached_property
    def _objective(self) -> Distillation:
        teacher, accelerator = Shrinkable(self.original), self.workspace.accelerator
        # The matrices are converted once here, or autocast would convert them at every step.
        if accelerator.mixed_precision == "bf16":
            for parameter in teacher.parameters():
                if parameter.requires_grad and parameter.ndim > 1:
                    parameter.data = parameter.data.to(torch.bfloat16)
        teacher = accelerator.prepare(teacher.requires_grad_(False))
        quick = self.benchmark.quick_states() if accelerator.device.type == "cpu" else None
        sample = self._sample(0)[::4]
        return self.objective_type(teacher, quick, self.variants, self.recipe, sample)

    def _sample(self, seed: int, times: int = 1) -> Batches:
        tokens, share = times * self.recipe.sample_tokens, self.recipe.variants or 0
        chosen = self.variants.sample(tokens, share, [self.recipe.seed, seed])
        return list(scoring_passes(chosen))


def sizes_of(family: Family) -> dict[str, Any]:
    return {name: [getattr(x, name) for x in family.layers] for name in ("heads", "neurons")}
