"""From the vectors of a text's tokens to one for the text, as sentence-transformers does it."""

import base64
import math
from collections.abc import Callable, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .base import sigmoid
from .settings import Frozen
from .text.tokens import Floats

#: Under the names that sentence-transformers gives them.
Pooling = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def packed(numbers: Floats) -> str:
    """Little-endian float32 in base64."""
    return base64.b64encode(numbers.astype("<f4").tobytes()).decode()


def unpacked(text: str, *shape: int) -> Floats:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(shape)


class DenseLayer(Frozen):
    """It reads a whole text's vector, so it cannot be in the graph, which reads one window."""

    inputs: int = Field(gt=0)
    outputs: int = Field(gt=0)
    weight: str = Field(repr=False, description="Packed, [outputs, inputs].")
    bias: str = Field(repr=False, description="Packed, [outputs].")
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"]
    has_residual: bool = False
    residual_weight: str | None = Field(default=None, repr=False, description="If sizes differ.")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        unpacked(self.weight, self.outputs, self.inputs)
        unpacked(self.bias, self.outputs)
        return self


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * np.array([(1 + math.erf(each / 2**0.5)) / 2 for each in x], np.float32),
    "Sigmoid": sigmoid,
    "SiLU": lambda x: x * sigmoid(x),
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
        output = _ACTIVATIONS[self._saved.activation](times(self._weight, vector) + self._bias)
        if not self._saved.has_residual:
            return output
        return output + (vector if self._residual is None else times(self._residual, vector))


def times(matrix: Floats, vector: Floats) -> Floats:
    """Not by BLAS, whose threads would spin on the cores that run the model."""
    product: Floats = np.einsum("oi,i->o", matrix, vector)
    return product
