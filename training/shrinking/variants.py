"""More windows from the user's few. They need no labels, so they need only be alike."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...tasks.text.tokens import Ids, Window

_SWAPPED = 0.15  # of the tokens
_NEIGHBOURS = 24
_SPLICED = 0.5  # of the variants
_NEARBY_ROWS = 40  # rows near each other tend to share a subject, which makes the harder examples
_TOKENS_AT_ONCE = 1024


class Variants:
    def __init__(
        self, windows: Sequence[Window], embeddings: Tensor, special_ids: Sequence[int], room: int
    ) -> None:
        """`embeddings` is the model's table of words, and `room` its longest window."""
        self._windows, self._room = windows, room
        self._is_special = np.isin(np.arange(len(embeddings)), special_ids)
        used = np.unique(np.concatenate([window.ids for window in windows]))
        self._neighbours = np.zeros((len(embeddings), _NEIGHBOURS), np.int32)
        self._neighbours[used] = _nearest(embeddings, used, special_ids)

    def of(self, index: int, chance: np.random.Generator) -> Window:
        """Special tokens stay, and so does the number of them."""
        window = self._windows[index]
        if chance.random() < _SPLICED:
            near = index + int(chance.integers(-_NEARBY_ROWS, _NEARBY_ROWS + 1))
            window = self._spliced(window, self._windows[near % len(self._windows)], chance)
        ids = window.ids.copy()
        swapped = np.flatnonzero((chance.random(len(ids)) < _SWAPPED) & ~self._is_special[ids])
        ids[swapped] = self._neighbours[
            ids[swapped], chance.integers(_NEIGHBOURS, size=len(swapped))
        ]
        return Window(ids, window.type_ids)

    def _spliced(self, window: Window, donor: Window, chance: np.random.Generator) -> Window:
        """One of its texts ends as the donor's does. Of a pair, the whole text may be replaced."""
        runs = list(zip(self._runs(window.ids), self._runs(donor.ids), strict=False))
        if not runs:
            return window
        (start, stop), (other_start, other_stop) = runs[chance.integers(len(runs))]
        share = 0 if len(runs) > 1 and chance.random() < 0.5 else chance.random()
        cut = start + int(share * (stop - start))
        given = donor.ids[other_start + int(share * (other_stop - other_start)) : other_stop]
        given = given[: self._room - len(window) + stop - cut]
        types = np.full(len(given), window.type_ids[start])
        return Window(
            np.concatenate([window.ids[:cut], given, window.ids[stop:]]),
            np.concatenate([window.type_ids[:cut], types, window.type_ids[stop:]]),
        )

    def _runs(self, ids: Ids) -> list[tuple[int, int]]:
        """The stretches between special tokens."""
        edges = [-1, *np.flatnonzero(self._is_special[ids]), len(ids)]
        return [(before + 1, stop) for before, stop in pairwise(edges) if stop > before + 1]


@torch.no_grad()
def _nearest(embeddings: Tensor, tokens: Ids, special_ids: Sequence[int]) -> Ids:
    """[tokens, neighbours]. They bring in words that the user's texts lack, as other names."""
    vectors, found = functional.normalize(embeddings - embeddings.mean(0)), []
    for part in torch.split(torch.from_numpy(tokens), _TOKENS_AT_ONCE):
        cosines = vectors[part] @ vectors.T
        cosines[:, list(special_ids)] = -torch.inf
        found.append(cosines.topk(_NEIGHBOURS + 1).indices[:, 1:].cpu())
    return torch.cat(found).numpy()
