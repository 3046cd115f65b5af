"""Shrinks a reranker or a classifier by pruning, and by exits as far as they lose less.

At these exits, all of a window's tokens stop together. The other windows run as before, so the
model is not trained with the exits. They are fitted to each pruned model by regression.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...checkpoints.checkpoint import open_checkpoint
from ...tasks.text.tokens import Floats
from ...tasks.token_exits import TokenExits
from ..loop.step import scoring_passes
from ..model.ops import Rows
from .budget import reaches, stage_speedups
from .exit_run import ExitRun
from .ledger import ExitTrial, Point
from .mixing import MIN_GAIN, MIN_STEP
from .model import Shrinkable
from .needs import exit_depths

_FITTED_SAMPLES = 16  # times `sample_tokens`; a window is only one row to fit on
_RIDGE = 0.05  # for each window, on features of unit variance
_STOPPING_SHARES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1)  # of the windows, at the thresholds to try


class TextExitRun(ExitRun):
    def reach(self, goal: float) -> None:
        curve = self.ledger.curve
        if curve[-1].folder == "":  # the run was stopped after this was done
            return
        if len(curve) == 1:
            self.stage(stage_speedups(goal)[0], is_last=False)
        while True:
            self._try_thresholds(goal)
            mixes = {at: self._chosen(x, goal) or x for at, x in enumerate(curve) if at}
            reaching = [at for at, mix in mixes.items() if reaches(mix.speedup, goal)]
            best = max(reaching, key=lambda at: mixes[at].agreement, default=None)
            safe = list(filter(self._is_safe, curve[-1].trials))
            to_beat = 100 - mixes[best].agreement - MIN_GAIN if best else math.inf
            if not (target := next_speedup(curve[-1], safe, goal, to_beat)):
                break
            self.stage(target, is_last=False)
        self._finish(best or max(mixes, key=lambda at: mixes[at].speedup), goal)

    def _try_thresholds(self, goal: float) -> None:
        """Loosen the latest model's threshold until it reaches the goal, or passes the bound."""
        point, trials = self.ledger.curve[-1], list[ExitTrial]()
        if point.trials or reaches(point.speedup, goal):
            return
        exits, needs = self._fit(point)
        self._save_exits(len(self.ledger.curve) - 1, exits)
        thresholds = np.quantile(needs, _STOPPING_SHARES).tolist()
        for threshold in self.workspace.progress.track(thresholds, "Trying thresholds", None):
            trials.append(self._try(point, exits._replace(threshold=threshold)))
            if not self._is_safe(trials[-1]) or reaches(trials[-1].speedup, goal):
                break
        point.trials = trials
        self.ledger.save(self.workspace.output)

    @torch.no_grad()
    def _fit(self, point: Point) -> tuple[TokenExits, Floats]:
        """Fit exits to a model's own logits, and return them with each window's least need."""
        model = Shrinkable(open_checkpoint(str(self.workspace.output / str(point.folder))))
        model.to(self.workspace.device)
        depths, means, logits = exit_depths(count := len(model.family.layers)), [], []
        # The last layer computes only the token that the head reads, so skipping it saves little.
        depths = [depth for depth in depths if depth < count - 1] or depths
        windows = self.variants.sample(_FITTED_SAMPLES * self.recipe.sample_tokens, 0, [0])
        for part in scoring_passes(windows, self.workspace.progress, "Fitting the exits"):
            states, outputs = model(*(packed := model.pack(part)))
            mean = model.ops(*packed).mean
            means.append(torch.stack([mean(Rows(states[at])).values for at in depths]).cpu())
            logits.append(outputs.values.cpu())
        inputs = torch.cat(means, 1)
        exits = self._scoped(np.array(depths), *_ridge_regression(inputs, torch.cat(logits)))
        needs = [
            np.concatenate([exits.of_texts(number, x.numpy())[1] for x in rows.split(64)])
            for number, rows in enumerate(inputs)
        ]
        return exits, np.min(needs, axis=0)


def next_speedup(
    last: Point, trials: Sequence[ExitTrial], goal: float, to_beat: float
) -> float | None:
    """Return the speed-up to prune to next, or None unless that should lose less than `to_beat`.

    The exits are expected to gain and lose what they did in the last model's `trials`. Pruning's
    loss is expected to grow with the square of the logarithm of its speed-up.
    """
    if reaches(last.asked, goal):
        return None
    rate = (100 - last.agreement) / math.log(max(last.asked, MIN_STEP)) ** 2
    losses: dict[float, float] = {}
    with_exits = [(trial.speedup, trial.agreement) for trial in trials]
    for speedup, agreement in [(last.speedup, last.agreement), *with_exits]:
        needed = min(max(goal * last.speedup / speedup, MIN_STEP * last.asked), goal)
        loss = max(last.agreement - agreement, 0) + rate * math.log(needed) ** 2
        losses[needed] = min(loss, losses.get(needed, loss))
    target = min(losses, key=losses.__getitem__)
    return stage_speedups(target, last.asked)[1] if losses[target] < to_beat else None


def _ridge_regression(inputs: Tensor, targets: Tensor) -> tuple[Floats, Floats]:
    """Fit [texts, logits] from each exit's [texts, width], and return the weights and biases."""
    mean, spread = inputs.mean(1, keepdim=True), inputs.std(1, keepdim=True) + 1e-3
    inputs, (count, width) = (inputs - mean) / spread, inputs.shape[1:]
    gram = inputs.mT @ inputs + _RIDGE * count * torch.eye(width)
    weights = torch.linalg.solve(gram, inputs.mT @ (targets - targets.mean(0))).mT / spread
    return weights.contiguous().numpy(), (targets.mean(0) - (weights * mean).sum(2)).numpy()
