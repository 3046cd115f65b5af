"""Holds what the two kinds of run with token exits share: trying exits, and saving the best."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...checkpoints.checkpoint import open_checkpoint
from ...checkpoints.early_exits import save_exits
from ...common.durable import whole_file
from ...tasks.first_stage import Texts
from ...tasks.text.tokens import Floats, Ids, Window
from ...tasks.token_exits import MIN_TRIALS, TokenExits
from ..loop.run_state import STATE_FILE, saving_to
from .budget import reaches
from .first_stage import common_ngrams
from .ledger import ExitTrial, Point
from .model import Shrinkable
from .needs import exit_depths
from .run import RESULT_FOLDER, Run

_USUAL = 0.99  # the share of held-out windows that are within each limit on new tokens and pairs


@dataclass
class ExitRun(Run, ABC):
    """Each point of the curve is a model without its exits, and its `trials` are with them."""

    held_out: Sequence[Window]
    least_new = (0.0, 0.0)  # the limits on the shares of new tokens and pairs are at least these

    def can_gain(self) -> bool:
        """Return whether exits may help this model, so that `reach` should plan its stages."""
        is_deep = bool(exit_depths(len(self.original.config.family.layers)))
        return is_deep and len(self.held_out) >= MIN_TRIALS and self.benchmark.can_exit()

    @abstractmethod
    def reach(self, goal: float) -> None:
        """Run stages until the goal is reached within the exits' bound, and save the result."""

    def _scoped(self, depths: Ids, weights: Floats, biases: Floats) -> TokenExits:
        """Return exits at which only windows like the user's texts may stop."""
        known, *_ = common_ngrams(self.variants.windows, len(self.variants.words.is_special))
        exits = TokenExits(depths, weights, biases, known, np.ones(2))
        shares = exits.new_shares(*Texts.of(self.held_out)[:2])
        return exits._replace(max_new=np.quantile(shares, _USUAL, axis=0).clip(self.least_new))

    def _chosen(self, point: Point, goal: float) -> ExitTrial | None:
        """Return the strictest safe trial that reaches the goal, or else the fastest safe one."""
        safe = [x for x in point.trials if self._is_safe(x) and x.speedup > point.speedup]
        safe.sort(key=lambda trial: trial.threshold)
        if reaches(point.speedup, goal) or not safe:
            return None
        return next((each for each in safe if reaches(each.speedup, goal)), safe[-1])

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
        stopping = f"{point.token_share:.0f}% of the tokens" if trial else "nothing"
        self._report(f"With {stopping} stopping early", point)

    def _is_safe(self, trial: ExitTrial) -> bool:
        return trial.most_lost <= self.recipe.max_early_disagreement

    def _try(self, point: Point, exits: TokenExits) -> ExitTrial:
        folder = None if point.folder is None else self.workspace.output / point.folder
        return ExitTrial(**self.benchmark.try_exits(folder, exits))

    def _exits_file(self, number: int) -> Path:
        return self.workspace.output / f"{STATE_FILE}.exits-{number}"

    def _read_exits(self, number: int) -> TokenExits:
        return TokenExits.read(self._exits_file(number))

    def _save_exits(self, number: int, exits: TokenExits) -> None:
        with saving_to(self.workspace.output), whole_file(self._exits_file(number)) as file:
            file.write(exits.as_bytes())
