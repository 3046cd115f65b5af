"""Arrays for the kernels: aligned, on huge pages where there are any, and returned when freed."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20


class Arena:
    """Arrays lie in the order of asking, so that a prefetch runs on into the next."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def matrix(
        self, rows: int, columns: int, dtype: DTypeLike = np.float32, *, spread: bool = False
    ) -> NDArray[Any]:
        """Zeros. `spread` puts rows an odd number of lines apart, in different cache sets."""
        row_bytes = columns * np.dtype(dtype).itemsize
        stride = _LINE_BYTES * (-(-row_bytes // _LINE_BYTES) | 1) if spread else row_bytes
        size = -(-rows * stride // _LINE_BYTES) * _LINE_BYTES
        if size > len(self._free):
            self._free = _map(max(size, self._block_bytes))
        taken, self._free = self._free[: rows * stride], self._free[size:]
        return taken.view(dtype).reshape(rows, -1)[:, :columns]


def _map(size: int) -> NDArray[np.uint8]:
    """Its pages take no memory until they are first used."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8)
    return block[-block.ctypes.data % _HUGE_PAGE_BYTES :]
