"""Int8 products: smoothed inputs, a scale per token, and weights that cannot saturate."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...tasks.text.tokens import Floats
from ..graphs.builder import GraphBuilder

# Rows are stored unsigned, which is what the fast kernels take. The zero point divides the range
# between the signs. GELU's outputs, the largest source of error, never go below -0.17, so their
# positive side gets most of the range.
_ZERO_POINT = 128
_ZERO_POINT_AFTER_ACTIVATION = 32
_ALPHA = 0.6  # the share of an outlier that smoothing moves into the weights
_TINY = 1e-12


@dataclass(frozen=True)
class Int8Products:
    #: For each linear layer, the largest magnitude seen in each of its input channels.
    input_peaks: Mapping[str, Floats]

    def __call__(
        self, graph: GraphBuilder, rows: str, weights: Mapping[str, Floats], is_activated: bool
    ) -> list[str]:
        first = next(iter(weights))
        weight_peaks = np.max([np.abs(each).max(axis=1) for each in weights.values()], 0)
        divisors = smoothing_divisors(self.input_peaks[first], weight_peaks)
        rows = graph.op("Mul", rows, graph.weight(f"{first}.smoothing", 1 / divisors))
        zero_point = _ZERO_POINT_AFTER_ACTIVATION if is_activated else _ZERO_POINT
        quantised, row_scales = _quantise_rows(graph, rows, zero_point)

        products = []
        for name, floats in weights.items():
            weight, scales = quantise_weight(floats * divisors[:, None])
            product = graph.fused(
                "MatMulIntegerToFloat",
                quantised,
                graph.weight(f"{name}.weight", weight),
                graph.constant(1, np.float32),
                graph.weight(f"{name}.scale", scales),
                graph.constant(zero_point, np.uint8),
            )
            products.append(graph.op("Mul", product, row_scales, output=name))
        return products


def smoothing_divisors(input_peaks: Floats, weight_peaks: Floats) -> Floats:
    """SmoothQuant: an outlier channel's range is shared with its weights."""
    # A channel that was quiet during calibration may not be later, so it is not amplified.
    input_peaks = np.maximum(input_peaks, max(float(np.median(input_peaks)), _TINY))
    weight_peaks = np.maximum(weight_peaks, max(float(np.median(weight_peaks)) / 8, _TINY))
    divisors: Floats = (input_peaks**_ALPHA / weight_peaks ** (1 - _ALPHA)).astype(np.float32)
    return divisors


def quantise_weight(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """[inputs, outputs] to int8, symmetric, with a scale per output.

    Without VNNI, x86 adds the products of inputs 2i and 2i + 1 in 16 bits, and clips silently.
    Inputs reach 255, so the sum is safe if each such pair of weights adds up to at most 128.
    Bounding the pairs keeps most of the bit that the usual remedy, 7-bit weights, gives up.
    """
    pair_sums = np.add.reduceat(weight, np.arange(0, len(weight), 2), axis=0)
    # 127, because rounding can add one to a pair.
    peaks = np.maximum(np.abs(weight).max(axis=0), np.abs(pair_sums).max(axis=0))
    scales = np.maximum(peaks / 127, _TINY).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales


def _quantise_rows(graph: GraphBuilder, rows: str, zero_point: int) -> tuple[str, str]:
    """[tokens, channels] to uint8, and the [tokens, 1] scales that undo it."""
    channels = graph.constant([1])

    def scale_to_fit(reduction: str, steps: int) -> str:
        extremes = graph.op(reduction, rows, channels, keepdims=0)
        return graph.op("Mul", extremes, graph.constant(1 / steps, np.float32))

    scales = graph.op(
        "Max",
        scale_to_fit("ReduceMax", 255 - zero_point),
        scale_to_fit("ReduceMin", -zero_point),
        graph.constant(_TINY, np.float32),
    )
    zeros = graph.op("Expand", graph.constant(zero_point, np.uint8), graph.op("Shape", scales))
    quantised = graph.op("QuantizeLinear", rows, scales, zeros, axis=0)
    return quantised, graph.op("Unsqueeze", scales, channels)
