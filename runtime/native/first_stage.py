"""Runs a first stage's convolutions on a kernel, which is quicker than NumPy and as exact."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tasks.first_stage import Network, Texts
from ...tasks.text.tokens import Floats
from ._kernels import PANELS, Run, Step
from .packing import Arena


class NativeNetwork(Network):
    target = next(iter(PANELS), "")  # empty on a processor with no AVX2

    @cached_property
    def _buffers(self) -> dict[str, NDArray[Any]]:
        width = self.table.shape[1]
        # The weights of two neighbouring inputs share each 32-bit lane.
        pairs = self.weights.reshape(-1, 2, width).transpose(0, 2, 1).astype(np.int16, order="C")
        aligned = Arena(pairs.nbytes).matrix(len(pairs), width, np.int32)
        aligned[:] = pairs.view(np.int32)[..., 0]
        weights = {"weights": aligned, "column_scales": self.scales, "bias": self.biases}
        return weights | {"inputs": self.table}

    def pools(self, texts: Texts) -> Floats:
        width, count = 2 * self.table.shape[1], len(texts.lengths)
        pools = np.empty((count, width), np.float32)
        scratch = np.empty((texts.lengths.max(), width), np.float32)
        given = {"indices": texts.ids[:, None], "lengths": texts.lengths[:, None]}
        buffers = self._buffers | given | {"scratch": scratch, "outputs": pools}
        Run((Step(self.target, "convolve", buffers, per_text=True),), 1, count, 1).lead()
        return pools
