"""Chooses how much of a speed-up comes from pruning, and how much from texts that stop early."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .budget import reaches, stage_speedups
from .ledger import EarlyStops, Point

MIN_GAIN = 0.5  # the points of agreement for which another stage of pruning is worth its time
MIN_STEP = 1.1  # the least factor by which a stage speeds the model up
_OPTIONS = 64
# About this share of a stopping text's time is the network's, which the other texts pay too.
_NETWORK_SHARE = 0.5


class Mix(NamedTuple):
    model: Point
    stopped: int  # how many of the held-out texts stop, surest first
    speedup: float
    loss: float  # the percentage of held-out texts whose answer is not the original's


def best_mix(early: EarlyStops, curve: Sequence[Point], goal: float) -> Mix:
    """Return the mix that reaches the goal with the least loss, or else the fastest one."""
    mixes = [_mixed(early, model, goal) for model in curve]
    if reaching := [mix for mix in mixes if reaches(mix.speedup, goal)]:
        return min(reaching, key=lambda mix: mix.loss)
    return max(mixes, key=lambda mix: mix.speedup)


def next_speedup(early: EarlyStops, curve: Sequence[Point], goal: float) -> float | None:
    """Return the speed-up to prune to next, or None if more pruning is not expected to help.

    The first stage's loss is measured at every threshold. Pruning's is extrapolated from the last
    model, as the same loss for each doubling of speed.
    """
    last, best = curve[-1], best_mix(early, curve, goal)
    to_beat = best.loss - MIN_GAIN if reaches(best.speedup, goal) else math.inf
    if to_beat <= 0 or reaches(last.asked, goal):
        return None
    if len(curve) == 1:
        return stage_speedups(goal)[0]
    rate = (100 - last.agreement) / math.log(max(last.asked, MIN_STEP))
    losses = {}
    for speedup in np.geomspace(min(MIN_STEP * last.asked, goal), goal, _OPTIONS).tolist():
        mix = _mixed(early, Point(speedup=speedup, agreement=100, score=None, precision=""), goal)
        if round(mix.speedup / goal, 9) >= 1:
            losses[speedup] = mix.loss + rate * math.log(speedup)
    target = min(losses, key=losses.__getitem__)
    return stage_speedups(target, last.asked)[1] if losses[target] < to_beat else None


def _mixed(early: EarlyStops, model: Point, goal: float) -> Mix:
    """Stop the fewest texts with which this model reaches the goal, or comes nearest to it."""
    shares = np.cumsum([0, *(stop.token_share for stop in early.stops)])
    going_on = 1 / model.speedup + (shares > 0) * _NETWORK_SHARE * early.time
    speedups = 1 / (shares * early.time + (1 - shares) * going_on)
    count = int(np.minimum(speedups, goal).argmax())
    stops = early.stops[:count]
    left_wrong = set(model.differing) - {stop.index for stop in stops}
    wrong = len(left_wrong) + sum(stop.is_wrong for stop in stops)
    return Mix(model, count, float(speedups[count]), 100 * wrong / early.text_count)
