"""From the vectors of a text's tokens to one for the text, as sentence-transformers does it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .settings import DenseLayer, Pooling, unpacked
from .text.tokens import Floats


def _sigmoid(vector: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -vector))
    return result


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * np.array([(1 + math.erf(each / 2**0.5)) / 2 for each in x], np.float32),
    "Sigmoid": _sigmoid,
    "SiLU": lambda x: x * _sigmoid(x),
}


def pool(mode: Pooling, vectors: Floats, windows: Sequence[Floats], skipped: int) -> Floats:
    """`vectors` is [tokens, width] for the whole text. Its first `skipped` do not count."""
    counted = vectors[skipped:]
    pooled: Floats
    if mode == "cls":
        pooled = np.mean([window[skipped] for window in windows], axis=0)
    elif mode == "lasttoken":
        pooled = np.mean([window[-1] for window in windows], axis=0)
    elif mode == "max":
        pooled = counted.max(axis=0)
    elif mode == "weightedmean":
        places = np.arange(skipped + 1, len(vectors) + 1, dtype=np.float32)
        pooled = np.average(counted, axis=0, weights=places)
    elif mode == "mean_sqrt_len_tokens":
        pooled = counted.sum(axis=0) / len(counted) ** 0.5
    else:
        pooled = counted.mean(axis=0)
    return pooled


def unit(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


class Dense:
    def __init__(self, saved: DenseLayer) -> None:
        shape = saved.outputs, saved.inputs
        self._saved = saved
        self._weight, self._bias = unpacked(saved.weight, *shape), unpacked(saved.bias, -1)
        self._residual = unpacked(saved.residual_weight, *shape) if saved.residual_weight else None

    def __call__(self, vector: Floats) -> Floats:
        output = _ACTIVATIONS[self._saved.activation](_times(self._weight, vector) + self._bias)
        if not self._saved.has_residual:
            return output
        return output + (vector if self._residual is None else _times(self._residual, vector))


def _times(matrix: Floats, vector: Floats) -> Floats:
    """Not by BLAS, whose threads would spin on the cores that run the model."""
    product: Floats = np.einsum("oi,i->o", matrix, vector)
    return product
