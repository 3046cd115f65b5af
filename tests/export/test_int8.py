import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from maskwell.export.graphs.builder import GraphBuilder
from maskwell.export.quantisation.int8 import Int8Products, quantise_weight
from maskwell.export.quantisation.ranges import Inputs
from maskwell.runtime.runners.onnx_runtime import open_session


def multiply(folder, rows, weight, peaks, is_activated=False, min_gain=math.inf):
    name = "layer"
    graph = GraphBuilder(folder / "model.onnx")
    Int8Products({name: Inputs(peaks, rows)}, min_gain)(graph, "rows", {name: weight}, is_activated)
    graph.save(
        *([helper.make_tensor_value_info(n, TensorProto.FLOAT, None)] for n in ("rows", name))
    )
    return open_session(folder / "model.onnx", 1).run(None, {"rows": rows})[0]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@given(inputs=st.integers(1, 65), seed=st.integers(0, 999), shift=st.sampled_from([0, 1, -50]))
def test_weights_round_to_the_nearest_step_and_no_pair_can_saturate(inputs, seed, shift):
    weight = (np.random.default_rng(seed).standard_t(3, (inputs, 7)) + shift).astype(np.float32)
    quantised, scales = quantise_weight(weight)
    assert (np.abs(quantised * scales - weight) <= 0.5001 * scales).all()
    pairs = np.pad(quantised.astype(int), [(0, inputs % 2), (0, 0)]).reshape(-1, 2, 7)
    assert 255 * pairs.clip(min=0).sum(axis=1).max() <= 32767
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -32768


@pytest.mark.parametrize("is_activated", [False, True])
@pytest.mark.parametrize("count", [1, 9])
def test_the_worst_case_for_saturation_is_right_on_this_processor(tmp_path, is_activated, count):
    rows = np.ones((count, 770), np.float32)
    weight = np.ones((770, 33), np.float32) * np.resize(np.float32([1, -1]), 33)
    assert error(multiply(tmp_path, rows, weight, rows[0], is_activated), rows @ weight) < 0.01


def test_each_row_has_its_own_scale(tmp_path):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(3, 64)).astype(np.float32) * np.float32([[1e-3], [1e3], [0]])
    weight = generator.normal(size=(64, 32)).astype(np.float32)
    product = multiply(tmp_path, rows, weight, np.ones(64, np.float32))
    assert error(product[0], rows[0] @ weight) < 0.02
    assert not product[2].any()


def test_smoothing_tames_an_outlier_channel(tmp_path):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(50, 64)).astype(np.float32)
    weight = generator.normal(size=(64, 32)).astype(np.float32)
    rows[:, 5] *= 100
    weight[5] /= 10
    smoothed = multiply(tmp_path, rows, weight, np.abs(rows).max(axis=0))
    blind = multiply(tmp_path, rows, weight, np.ones(64, np.float32))
    assert error(smoothed, rows @ weight) < error(blind, rows @ weight) / 2


@pytest.mark.parametrize("has_outliers", [False, True])
def test_rotation_is_taken_only_where_it_helps(tmp_path, has_outliers):
    """Each row's outlier is in another channel, so smoothing cannot move it."""
    generator = np.random.default_rng(0)
    rows, weight = (generator.normal(size=x).astype(np.float32) for x in [(128, 128), (128, 32)])
    rows[np.diag_indices(128)] += 60 * has_outliers
    plain, chosen = (
        multiply(tmp_path, rows, weight, np.ones(128, "f"), min_gain=x) for x in (math.inf, 1.3)
    )
    if has_outliers:
        assert error(chosen, rows @ weight) < error(plain, rows @ weight) / 1.3
    else:
        np.testing.assert_array_equal(chosen, plain)
