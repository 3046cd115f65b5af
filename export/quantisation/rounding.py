"""Rounding weights so that later inputs' weights make up for earlier ones' errors.

Inputs are correlated, so a product then loses less than with the nearest values. This is GPTQ
(Frantar et al., 2022), in the form that QuIP (Chee et al., 2023) calls LDLQ.
"""

import numpy as np
from numpy.typing import NDArray

from ...tasks.text.tokens import Floats

# Of the mean variance. It is large, as the sample has about as many rows as a layer has inputs.
_DAMPING = 0.1
_BLOCK = 32  # inputs whose share of earlier errors is found in one product


def error_shares(sample: Floats) -> Floats:
    """From [rows, inputs], what each input takes of each earlier one's error: [inputs, inputs]."""
    norms = np.linalg.norm(sample, axis=1, keepdims=True)
    rows = sample / np.maximum(norms, np.finfo(np.float32).tiny)  # as each has its own scale
    gram = (rows.T @ rows).astype(np.float64)
    gram[np.diag_indices_from(gram)] += _DAMPING * gram.diagonal().mean() or 1
    upper = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)


def round_in_turn(steps: Floats, shares: Floats) -> NDArray[np.int8]:
    """[inputs, outputs], in units of the scale. Inputs 2i and 2i + 1 add up to at most 128."""
    rounded, errors = np.empty(steps.shape, np.float32), np.empty(steps.shape, np.float32)
    for start in range(0, len(steps), _BLOCK):
        block = slice(start, start + _BLOCK)
        for at, aim in enumerate(steps[block] + shares[block, :start] @ errors[:start], start):
            nearest = np.rint(aim + shares[at, start:at] @ errors[start:at]).clip(-127, 127)
            if at % 2:
                nearest = nearest.clip(-128 - rounded[at - 1], 128 - rounded[at - 1])
            rounded[at], errors[at] = nearest, steps[at] - nearest
    return rounded.astype(np.int8)
