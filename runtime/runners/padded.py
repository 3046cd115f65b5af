"""Running a GPU graph, which takes a rectangle of tokens and a mask."""

from collections.abc import Callable, Sequence

import numpy as np

from ...tasks.text.tokens import Floats, Ids, Window
from ..repository.layout import MAX_PADDED_TEXTS, PADDED_INPUTS

Execute = Callable[[dict[str, Ids]], Floats]


def pad(windows: Sequence[Window]) -> dict[str, Ids]:
    tensors = np.zeros((len(PADDED_INPUTS), len(windows), max(map(len, windows))), np.int64)
    for row, window in enumerate(windows):
        tensors[:, row, : len(window)] = window.ids, window.type_ids, np.ones_like(window.ids)
    return dict(zip(PADDED_INPUTS, tensors, strict=True))


class PaddedRunner:
    # A GPU runs one batch at a time, and a large one in little more than a small one's time.
    streams = 2  # the second pads and copies while the first computes
    batch_tokens = min_share_tokens = 4096

    def __init__(self, name: str, execute: Execute) -> None:
        self.name, self._execute = name, execute

    def run(self, windows: Sequence[Window]) -> list[Floats]:
        starts = range(0, len(windows), MAX_PADDED_TEXTS)
        return [each for at in starts for each in self._run(windows[at : at + MAX_PADDED_TEXTS])]

    def _run(self, windows: Sequence[Window]) -> list[Floats]:
        logits = self._execute(pad(windows))
        by_text = logits.reshape(len(windows), -1, logits.shape[1])
        return [rows[: len(window)] for rows, window in zip(by_text, windows, strict=True)]
