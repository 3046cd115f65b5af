"""A rotation of each block of channels, which spreads an outlier evenly over its block.

The weights take the inverse at export, so a product is unchanged but for its rounding.
"""

import numpy as np

from ...tasks.text.tokens import Floats

BLOCK = 64  # as in the kernels
#: Sylvester's. It is symmetric, and its square is BLOCK times the identity.
MATRIX = ((-1.0) ** np.bitwise_count(np.arange(BLOCK)[:, None] & np.arange(BLOCK))).astype("f")


def rotate(rows: Floats) -> Floats:
    rotated: Floats = (rows.reshape(-1, BLOCK) @ MATRIX).reshape(rows.shape)
    return rotated


def signs(count: int) -> Floats:
    """To apply first. Without them, what a block's channels have in common would fall on one."""
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)
