"""More windows from the user's few. They need no labels, so they need only be alike."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from ...tasks.text.tokens import Ids, Window
from .pairs import cropped, near_miss
from .words import Words

_SPLICED = 0.5  # of single texts
_NEARBY_ROWS = 40  # rows near each other tend to share a subject, which makes the harder examples
_NEXT_ROW = 0.3  # for a pair, the odds of going no further; the nearest often share a passage
_TOKENS_FOR_A_MEAN = 100_000


class Variants:
    def __init__(self, windows: Sequence[Window], words: Words, frame: Collection[int]) -> None:
        """`frame` has the tokens that stand round a window's texts."""
        self.windows, self._words, self._frame = windows, words, list(frame)
        self._room = max(map(len, windows))
        self.token_count = sum(map(len, windows))
        self.are_pairs = sum(len(self._texts(each)) == 2 for each in windows) > len(windows) / 2

    def draw(self, index: int, share: float, chance: np.random.Generator) -> Window:
        """That window or, for this `share` of draws, one made from it."""
        window = self.windows[index]
        if chance.random() >= share:
            return window
        if len(self._texts(window)) == 2:
            window = self._mismatched(index, chance)
            return Window(self._words.renamed(window.ids, chance), window.type_ids)
        if chance.random() < _SPLICED:
            near = index + int(chance.integers(-_NEARBY_ROWS, _NEARBY_ROWS + 1))
            window = self._spliced(window, self.windows[near % len(self.windows)], chance)
        return Window(self._words.swapped(window.ids, chance), window.type_ids)

    def sample(self, tokens: int, share: float, seed: Sequence[int]) -> list[Window]:
        """With nothing made, it has no window twice."""
        chance, found = np.random.default_rng(seed), list[Window]()
        while tokens > 0 and (share or not found):
            for index in chance.permutation(len(self.windows)).tolist():
                found.append(self.draw(index, share, chance))
                if (tokens := tokens - len(found[-1])) <= 0:
                    break
        return found

    def mean_length(self, share: float) -> float:
        sample = self.sample(min(self.token_count, _TOKENS_FOR_A_MEAN), share, [0])
        return sum(map(len, sample)) / len(sample)

    def _mismatched(self, index: int, chance: np.random.Generator) -> Window:
        """Whatever the task, the shorter text is taken for the question."""
        window = self.windows[index]
        texts = self._texts(window)
        short, long = sorted(texts, key=lambda text: text.stop - text.start)
        near = index + int(chance.geometric(_NEXT_ROW) * chance.choice([-1, 1]))
        donor, question = self.windows[near % len(self.windows)], window.ids[short]
        others = self._texts(donor)
        other = donor.ids[others[texts.index(short)]] if len(others) == 2 else question
        passage = cropped(window.ids[long], question, self._words, chance)
        question = near_miss(question, passage, other, self._words, chance)
        made = [question, passage] if short is texts[0] else [passage, question]
        return self._replaced(self._replaced(window, texts[1], made[1]), texts[0], made[0])

    def _spliced(self, window: Window, donor: Window, chance: np.random.Generator) -> Window:
        """One stretch ends as the donor's does. Special tokens stay, a mask among them."""
        own, others = (_stretches(self._words.is_special[each.ids]) for each in (window, donor))
        if not own or not others:
            return window
        at, share = chance.integers(min(len(own), len(others))), chance.random()
        replaced, given = (
            slice(each.start + int(share * (each.stop - each.start)), each.stop)
            for each in (own[at], others[at])
        )
        return self._replaced(window, replaced, donor.ids[given])

    def _replaced(self, window: Window, stretch: slice, ids: Ids) -> Window:
        """It never outgrows the longest window."""
        before, after = slice(stretch.start), slice(stretch.stop, None)
        ids = ids[: self._room - len(window) + stretch.stop - stretch.start]
        types = np.full(len(ids), window.type_ids[stretch.start])
        return Window(
            np.concatenate([window.ids[before], ids, window.ids[after]]),
            np.concatenate([window.type_ids[before], types, window.type_ids[after]]),
        )

    def _texts(self, window: Window) -> list[slice]:
        return _stretches(np.isin(window.ids, self._frame))


def _stretches(is_edge: np.ndarray) -> list[slice]:
    edges = [-1, *np.flatnonzero(is_edge).tolist(), len(is_edge)]
    return [slice(before + 1, stop) for before, stop in pairwise(edges) if stop > before + 1]
