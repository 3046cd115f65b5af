"""Shrinks a tagger or a QA model by token exits first, and by pruning for the rest of the goal.

With exits, the later layers run on few tokens and cost little. Pruning knows that, so it takes
from the early layers, and the two speed-ups multiply.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from ...architectures.family import Family
from ...checkpoints.checkpoint import Checkpoint
from .budget import Clock, Costs, reaches, stage_speedups
from .exit_layers import ExitDistillation, WithExits
from .exit_run import ExitRun
from .ledger import ExitTrial
from .model import Shrinkable

_MIN_GAIN = 1.15  # the least speed-up for which exits are worth training
_FITTED_SAMPLES = 3  # the exits are fitted on this many times `sample_tokens`
_TRAINING_THRESHOLD = -3.5  # in log-odds; the real threshold is set after training
#: The thresholds to try, loosest first, as differences from the one that the exits trained with.
_SHIFTS = np.arange(1.5, -3.5, -0.75).tolist()
_MAX_EXTRA_STAGES = 1  # after the planned ones, if the bound on the exits leaves the goal unmet


class TokenExitRun(ExitRun):
    objective_type = ExitDistillation
    # Held-out texts tend to share their subjects with the others, and a token that is plainly
    # outside every entity or answer is so on any subject.
    least_new = (0.35, 0.85)

    def can_gain(self) -> bool:
        """Fit exits for the model that pruning starts from, and return whether they help."""
        ledger, number = self.ledger, self._first_number
        if len(ledger.curve) == number + 1 and not (start := ledger.curve[number]).trials:
            if not super().can_gain():
                return False
            sample, progress = self._sample(0, _FITTED_SAMPLES), self.workspace.progress
            exits = self._scoped(*self._exiting.fit_exits(sample, progress))
            self._save_exits(number, exits := exits._replace(threshold=_TRAINING_THRESHOLD))
            start.trials = [self._try(start, exits)]
            ledger.save(self.workspace.output)
            left = start.trials[0].left[-1]
            progress.note(
                f"Token exits stop {1 - left:.0%} of the tokens, for {start.trials[0].speedup:.2f}x"
            )
        start = ledger.curve[number]
        return any(each.speedup >= _MIN_GAIN * start.speedup for each in start.trials)

    def reach(self, goal: float) -> None:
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
        trained = WithExits(model, self._read_exits(number - 1))
        losses = self._train(trained, self._exiting, folder, speedup, number)
        self._save_exits(number, trained.exits)
        return losses

    @cached_property
    def _exiting(self) -> ExitDistillation:
        return cast(ExitDistillation, self._objective)

    @property
    def _first_number(self) -> int:
        """Return the index in the curve of the model that pruning starts from."""
        return int("start" in self.ledger.identity)
