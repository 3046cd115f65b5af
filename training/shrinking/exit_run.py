"""Shrinks a model by token exits first, and by pruning for the rest of the goal.

With exits, the later layers run on few tokens and cost little. Pruning knows that, so it takes
from the early layers, and the two speed-ups multiply.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from ...architectures.family import Family
from ...checkpoints.checkpoint import Checkpoint, open_checkpoint
from ...checkpoints.early_exits import save_exits
from ...common.durable import whole_file
from ...tasks.text.tokens import Window
from ...tasks.token_exits import MIN_TRIALS, TokenExits
from ..loop.run_state import STATE_FILE, saving_to
from .budget import Clock, Costs, reaches, stage_speedups
from .exit_layers import ExitDistillation
from .ledger import ExitTrial, Point
from .model import Shrinkable
from .needs import exit_depths
from .run import RESULT_FOLDER, Run
from .text_exits import TextExitDistillation

_MIN_GAIN = 1.15  # the least speed-up for which exits are worth training
#: The thresholds to try, loosest first, as differences from the one that the exits trained with.
_SHIFTS = np.arange(1.5, -3.5, -0.75).tolist()
_MAX_EXTRA_STAGES = 1  # after the planned ones, if the bound on the exits leaves the goal unmet


class ExitRun(Run):
    """Each point of the curve is a model without its exits, and its `trials` are with them."""

    @property
    def objective_type(self) -> type[ExitDistillation]:
        return TextExitDistillation if self.original.head.per_text else ExitDistillation

    def fit_exits(self, held_out: Sequence[Window]) -> bool:
        """Fit exits for the model that pruning starts from, and return whether they help."""
        ledger, number = self.ledger, self._first_number
        is_deep = bool(exit_depths(len(self.original.config.family.layers)))
        if len(ledger.curve) == number + 1 and not (start := ledger.curve[number]).trials:
            if not is_deep or len(held_out) < MIN_TRIALS or not self.benchmark.can_exit():
                return False
            sample = self._sample(0, self.objective_type.fitted_samples)
            progress = self.workspace.progress
            self._save_exits(number, exits := self._exiting.fit_exits(sample, held_out, progress))
            start.trials = [self._try(start, exits)]
            ledger.save(self.workspace.output)
            left = start.trials[0].left[-1]
            progress.note(
                f"Token exits stop {1 - left:.0%} of the tokens, for {start.trials[0].speedup:.2f}x"
            )
        start = ledger.curve[number]
        return any(each.speedup >= _MIN_GAIN * start.speedup for each in start.trials)

    def reach(self, goal: float) -> None:
        """Run stages until the goal is reached within the exits' bound, and save the result."""
        curve, first = self.ledger.curve, self._first_number
        if curve[-1].folder == "":  # the run was stopped after this was done
            return
        head_start = curve[first].trials[0].speedup
        planned = stage_speedups(goal, head_start)[1:] if head_start < goal else [goal]
        targets = [*planned, *[goal] * _MAX_EXTRA_STAGES]
        for number, target in enumerate(targets, first + 1):
            if number == len(curve):
                self.stage(target, is_last=False)
            if number < first + len(planned):
                self._try_thresholds(number, [0], goal)
                continue
            self._try_thresholds(number, _SHIFTS, goal)
            if reaches((self._chosen(curve[number], goal) or curve[number]).speedup, goal):
                break
        self._finish(number, goal)

    def _try_thresholds(self, number: int, shifts: Sequence[float], goal: float) -> None:
        """Tighten the threshold until the exits are within their bound, and miss the goal."""
        if (point := self.ledger.curve[number]).trials:
            return
        exits, trials = self._read_exits(number), list[ExitTrial]()
        for shift in self.workspace.progress.track(shifts, "Trying thresholds", None):
            trials.append(self._try(point, exits._replace(threshold=exits.threshold + shift)))
            if self._is_safe(trials[-1]) and not reaches(trials[-1].speedup, goal):
                break
        point.trials = trials
        self.ledger.save(self.workspace.output)

    def _chosen(self, point: Point, goal: float) -> ExitTrial | None:
        """Return the strictest safe trial that reaches the goal, or else the fastest safe one."""
        safe = [x for x in point.trials if self._is_safe(x) and x.speedup > point.speedup]
        reaching = [each for each in safe if reaches(each.speedup, goal)]
        if reaches(point.speedup, goal) or not safe:
            return None
        return reaching[-1] if reaching else safe[0]

    def _finish(self, number: int, goal: float) -> None:
        ledger, output = self.ledger, self.workspace.output
        model = ledger.curve[number]
        folder, result = output / str(model.folder), output / RESULT_FOLDER
        Shrinkable(open_checkpoint(str(folder))).save(result)
        point = model.model_copy(update={"asked": goal, "folder": "", "losses": [], "trials": []})
        if trial := self._chosen(model, goal):
            exits = self._read_exits(number)._replace(threshold=trial.threshold)
            with saving_to(output):
                save_exits(exits, result)
            point.speedup, point.agreement = trial.speedup, trial.agreement
            point.score = self.benchmark.score_exits(folder, exits)
            point.token_share = 100 * (1 - trial.left[-1])
        ledger.curve.append(point)
        ledger.save(output)
        self._report(f"With {point.token_share:.0f}% of the tokens stopping early", point)

    def _folder_name(self, speedup: float, number: int) -> str:
        return str(number)  # a stage is saved without its exits, and so lacks that speed-up

    def _pruned(self, start: Checkpoint, speedup: float, number: int) -> Shrinkable:
        if reaches(self._working_trial().speedup, speedup):  # it only has to learn its exits
            return Shrinkable(start)
        return super()._pruned(start, speedup, number)

    def _timing(self, family: Family) -> tuple[Costs, Clock]:
        """Weight each layer's cost by the share of the tokens that reach it.

        A layer also takes time to read its weights, however few tokens it has. That part is solved
        for from the measured speed. The final threshold corrects what the estimate still misses.
        """
        (costs, _), trial = super()._timing(family), self._working_trial()
        left = np.array(trial.left)
        whole, least = costs.of_model(family), costs.scaled(trial.left).of_model(family)
        measured = whole * self.ledger.curve[-1].speedup / trial.speedup
        unsaved = np.clip((measured - least) / max(whole - least, 1e-9), 0, 1)
        weighted = costs.scaled((left + unsaved * (1 - left)).tolist())
        correction = 1 / trial.speedup / weighted.of_model(family)
        return weighted, lambda sizes: correction * weighted.of_model(sizes)

    def _working_trial(self) -> ExitTrial:
        """Return the trial of the latest model that the next stage builds on."""
        trials = self.ledger.curve[-1].trials
        return next(filter(self._is_safe, trials), trials[-1])

    def _distil(self, model: Shrinkable, folder: Path, speedup: float, number: int) -> list[float]:
        trained = self._exiting.student_type(model, self._read_exits(number - 1))
        losses = self._train(trained, self._exiting, folder, speedup, number)
        self._save_exits(number, trained.exits)
        return losses

    def _is_safe(self, trial: ExitTrial) -> bool:
        return trial.most_lost <= self.recipe.max_early_disagreement

    def _try(self, point: Point, exits: TokenExits) -> ExitTrial:
        folder = None if point.folder is None else self.workspace.output / point.folder
        return ExitTrial(**self.benchmark.try_exits(folder, exits))

    @cached_property
    def _exiting(self) -> ExitDistillation:
        return cast(ExitDistillation, self._objective)

    @property
    def _first_number(self) -> int:
        """Return the index in the curve of the model that pruning starts from."""
        return int("start" in self.ledger.identity)

    def _exits_file(self, number: int) -> Path:
        return self.workspace.output / f"{STATE_FILE}.exits-{number}"

    def _read_exits(self, number: int) -> TokenExits:
        return TokenExits.read(self._exits_file(number))

    def _save_exits(self, number: int, exits: TokenExits) -> None:
        with saving_to(self.workspace.output), whole_file(self._exits_file(number)) as file:
            file.write(exits.as_bytes())
