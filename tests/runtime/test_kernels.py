"""Each C kernel against NumPy, on every target that this processor has.

Buffers are of exactly the size that is needed, so that AddressSanitizer sees any overrun.
"""

import math
import os
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from maskwell.tasks.first_stage import MAX_ACTIVATION, MAX_WEIGHT, Network, Texts
from tests.helpers.native import needs_kernels

pytestmark = needs_kernels
kernels = pytest.importorskip("maskwell.runtime.native._kernels")
packing = pytest.importorskip("maskwell.runtime.native.packing")
first_stage = pytest.importorskip("maskwell.runtime.native.first_stage")

LENGTHS = st.one_of(st.integers(1, 70), st.integers(1, 512))
WIDTHS = st.one_of(st.integers(1, 140), st.sampled_from([312, 768]))
SEEDS = st.integers(0, 2**32 - 1)
ENDINGS = st.sets(st.sampled_from(["gate", "residual"]))
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
every_target = pytest.mark.parametrize("target", [each for each in kernels.PANELS if each != "amx"])
few = settings(max_examples=15 if "ASAN_OPTIONS" in os.environ else 40)


def floats(chance, *shape, scale=1):
    return (scale * chance.standard_normal(shape)).astype(np.float32)


def blank(*shape, dtype=np.float32):
    return np.full(shape, np.nan if dtype == np.float32 else 77, dtype)


def column(values):
    return np.array(values, np.int64)[:, None]


def call(target, kernel, buffers, tokens, texts=1, **numbers):
    """Runs it whole, and again in three parts, which must give the same bits."""
    copies = {name: array.copy() for name, array in buffers.items()}
    for arrays, parts in [(buffers, 1), (copies, 3)]:
        kernels.Run((kernels.Step(target, kernel, arrays, **numbers),), tokens, texts, parts).lead()
    for name in buffers.keys() - {"scratch", "rotated"}:
        assert buffers[name].tobytes() == copies[name].tobytes(), name


def softmax_mix(queries, keys, values, bias=0, terms=1):
    scores = queries.astype(float) @ keys.T / math.sqrt(terms * keys.shape[1]) + bias
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ values / weights.sum(axis=1, keepdims=True)


def quantising(chance, rows, width):
    return {
        "smoothing": chance.uniform(0.2, 3, (1, width)).astype(np.float32),
        "quantised": blank(rows, width, dtype=np.uint8),
        "row_scales": blank(rows, 1),
    }


def assert_quantised(rows, buffers, zero_point):
    smoothed = rows.astype(float) * buffers["smoothing"]
    fits = [smoothed.max(axis=1) / (255 - zero_point), smoothed.min(axis=1) / -zero_point]
    scales = np.max(fits, axis=0, initial=1e-12)[:, None]
    np.testing.assert_allclose(buffers["row_scales"], scales, rtol=1e-6)
    assert np.abs(buffers["quantised"] - (smoothed / scales + zero_point)).max() < 0.5001


@every_target
@few
@given(st.lists(st.integers(1, 70), min_size=1, max_size=5), WIDTHS, SEEDS)
def test_pool(target, lengths, width, seed):
    chance, tokens = np.random.default_rng(seed), sum(lengths)
    rows, weights = floats(chance, tokens, width), chance.integers(0, 9, (tokens, 1))
    buffers = {"inputs": rows, "weights": weights, "outputs": blank(len(lengths), width)}
    call(
        target, "pool", buffers | {"lengths": column(lengths)}, tokens, len(lengths), per_text=True
    )
    expected = np.add.reduceat(rows * weights, np.cumsum(lengths) - lengths)
    np.testing.assert_allclose(buffers["outputs"], expected, atol=1e-3)
    rows[-1, 0], unweighted = np.nan, {"inputs": rows, "outputs": buffers["outputs"]}
    call(
        target,
        "pool",
        unweighted | {"lengths": column(lengths)},
        tokens,
        len(lengths),
        per_text=True,
    )
    largest = np.maximum.reduceat(rows, np.cumsum(lengths) - lengths)
    np.testing.assert_array_equal(buffers["outputs"], largest)
    for wrong in (0, tokens + 1):
        with pytest.raises(IndexError, match="pool"):
            call(target, "pool", buffers | {"lengths": column([wrong])}, tokens, per_text=True)


@every_target
@few
@given(LENGTHS, WIDTHS, st.booleans(), SEEDS)
def test_gather(target, rows, width, adds, seed):
    chance = np.random.default_rng(seed)
    table, indices = floats(chance, 9, width), chance.integers(0, 9, (rows, 1))
    buffers = {"inputs": table, "indices": indices, "outputs": blank(rows, width)}
    buffers |= {"residual": floats(chance, rows, width)} if adds else {}
    call(target, "gather", buffers, rows)
    assert np.array_equal(buffers["outputs"], table[indices[:, 0]] + buffers.get("residual", 0))


@every_target
@few
@given(LENGTHS, WIDTHS, st.sampled_from([32, 128]), st.sampled_from([0, 1e-3, 1, 1e6]), SEEDS)
def test_quantise(target, rows, width, zero_point, scale, seed):
    chance = np.random.default_rng(seed)
    buffers = {"inputs": floats(chance, rows, width, scale=scale)} | quantising(chance, rows, width)
    call(target, "quantise", buffers, rows, zero_point=zero_point)
    assert_quantised(buffers["inputs"], buffers, zero_point)


@every_target
@given(st.integers(1, 9), st.integers(1, 4), SEEDS)
@settings(max_examples=10)
def test_quantise_with_a_rotation(target, rows, blocks, seed):
    chance, width = np.random.default_rng(seed), 64 * blocks
    buffers = {"inputs": floats(chance, rows, width)} | quantising(chance, rows, width)
    call(target, "quantise", buffers | {"rotated": blank(3, width)}, rows, zero_point=128)
    rotated = (buffers["inputs"] * buffers["smoothing"]).reshape(-1, 64) @ hadamard(64)
    assert_quantised(rotated.reshape(rows, width), buffers | {"smoothing": 1}, 128)


@every_target
@few
@given(LENGTHS, WIDTHS, st.booleans(), SEEDS)
def test_normalise(target, rows, width, quantises, seed):
    chance = np.random.default_rng(seed)
    inputs, gain, bias = (floats(chance, count, width) + 3 for count in (rows, 1, 1))
    buffers = {"inputs": inputs, "gain": gain, "bias": bias, "outputs": blank(rows, width)}
    buffers |= quantising(chance, rows, width) if quantises else {}
    call(target, "normalise", buffers, rows, epsilon=1e-3, zero_point=128)
    centred = inputs - inputs.mean(axis=1, keepdims=True, dtype=float)
    expected = gain * centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-3) + bias
    np.testing.assert_allclose(buffers["outputs"], expected, atol=1e-4)
    if quantises:
        assert_quantised(buffers["outputs"], buffers, 128)


@every_target
@few
@given(st.integers(1, 20), st.integers(1, 3), WIDTHS, st.booleans(), SEEDS)
def test_rms_norm_of_each_head(target, rows, heads, size, quantises, seed):
    chance = np.random.default_rng(seed)
    inputs, gain = floats(chance, rows, heads, size) + 3, floats(chance, 1, size)
    buffers = {
        "inputs": inputs.reshape(rows, -1),
        "gain": gain,
        "outputs": blank(rows, heads * size),
    }
    buffers |= quantising(chance, rows, heads * size) if quantises else {}
    call(target, "normalise", buffers, rows, epsilon=1e-3, zero_point=128)
    expected = gain * inputs / np.sqrt(np.square(inputs).mean(axis=2, keepdims=True) + 1e-3)
    np.testing.assert_allclose(buffers["outputs"], expected.reshape(rows, -1), atol=1e-4)
    if quantises:
        assert_quantised(buffers["outputs"], buffers, 128)


@every_target
def test_silu_is_close_over_its_whole_range(target):
    x, ones = np.linspace(-40, 40, 4000, dtype=np.float32), np.ones(4000, np.float32)
    weight, panel = np.zeros((4, 4000), np.int8), kernels.PANELS[target]
    buffers = packing.pack_linear(weight, ones, x, 128, panel, Exact) | {"outputs": blank(1, 4000)}
    buffers |= {"quantised": blank(1, 4, dtype=np.uint8), "row_scales": ones[None, :1]}
    buffers["activation"] = packing.activation_table("silu")
    call(target, "product", buffers, 1, pieces_per_unit=packing.pieces_per_unit("silu"))
    np.testing.assert_allclose(buffers["outputs"][0], x / (1 + np.exp(-x)), atol=3e-4)


class Exact:
    @staticmethod
    def matrix(rows, columns, dtype):
        return np.zeros((rows, columns), dtype)


@every_target
@few
@given(LENGTHS, WIDTHS, WIDTHS, st.sampled_from([None, *ACTIVATIONS]), ENDINGS, SEEDS)
@example(512, 3072, 50, None, {"residual"}, 0)  # several blocks of rows
def test_product(target, rows, depth, width, activation, endings, seed):
    chance = np.random.default_rng(seed)
    most = 127 if "vnni" in target else 64  # the others need export's bound on pairs
    weight = chance.integers(-most, most + 1, (depth, width)).astype(np.int8)
    scales = chance.uniform(0.5, 1, width).astype(np.float32) / (2000 * math.sqrt(depth))
    bias = floats(chance, width)
    buffers = packing.pack_linear(weight, scales, bias, 32, kernels.PANELS[target], Exact) | {
        "quantised": chance.integers(0, 256, (rows, depth + -depth % 4)).astype(np.uint8),
        "row_scales": chance.uniform(0.1, 2, (rows, 1)).astype(np.float32),
        "outputs": blank(rows, width),
    }
    buffers |= {"activation": packing.activation_table(activation)} if activation else {}
    buffers |= {name: floats(chance, rows, width) for name in endings}
    call(target, "product", buffers, rows)
    sums = (buffers["quantised"][:, :depth] - 32.0) @ weight.astype(float)
    expected = sums * scales * buffers["row_scales"] + bias
    expected = ACTIVATIONS.get(activation, np.asarray)(expected) * buffers.get("gate", 1)
    expected += buffers.get("residual", 0)
    tolerance = 3e-5 * np.abs(buffers.get("gate", 1)).max(initial=1)
    np.testing.assert_allclose(buffers["outputs"], expected, atol=tolerance, rtol=1e-6)


@settings(max_examples=60, derandomize=True)
@given(
    st.integers(20, 50),
    st.sampled_from([32, 48, 96, 768]),
    st.sampled_from([20, 55]),  # most rows then fit in long runs, or only in short ones
    st.integers(5, 127),
    SEEDS,
)
@example(120, 3072, 20, 20, 0)  # several blocks of rows
@example(120, 3072, 55, 127, 0)
def test_sums_in_16_bits_are_exact_on_both_sides_of_their_limit(rows, depth, usual, size, seed):
    """Rows lie along a column of the weights, where Cauchy and Schwarz leave nothing to spare."""
    chance = np.random.default_rng(seed)
    signs = chance.choice([-1, 1], (depth, 20))
    weight = (signs * chance.integers(10, 65, 20)).astype(np.int8)
    along = signs.T[chance.integers(20, size=rows)] * chance.choice([-1, 1], (rows, 1))
    inputs = 128 + along * chance.integers(1, usual, (rows, 1))
    inputs[-1] = 128 + along[-1] * size  # with more such rows, no run would be tried in 16 bits
    ones = np.ones(20, np.float32)
    buffers = packing.pack_linear(weight, ones, 0 * ones, 128, kernels.PANELS["avx2"], Exact)
    buffers |= {"quantised": inputs.astype(np.uint8), "outputs": blank(rows, 20)}
    call("avx2", "product", buffers | {"row_scales": np.ones((rows, 1), np.float32)}, rows)
    assert (buffers["outputs"] == ((inputs - 128) @ weight).astype(np.float32)).all()


if "amx" in kernels.PANELS:  # as it always is under the sanitisers, where it is emulated

    @settings(max_examples=25)
    @given(st.integers(1, 100), st.sampled_from([64, 320, 100]), st.integers(1, 70), ENDINGS, SEEDS)
    @example(250, 3072, 33, {"residual"}, 0)  # more rows than stay in the cache
    def test_tiles_give_the_same_bits_as_vectors(rows, depth, width, endings, seed):
        chance, results = np.random.default_rng(seed), []
        weight, columns = (
            chance.integers(-64, 65, (depth, width), np.int8),
            floats(chance, 2, width),
        )
        given = {name: floats(chance, rows, width) for name in endings}
        given |= {"quantised": chance.integers(0, 256, (rows, depth), np.uint8)}
        given["row_scales"] = floats(chance, rows, 1)
        if seed % 2 or "gate" in given:
            given["activation"] = packing.activation_table("gelu")
        for target in list(kernels.PANELS)[:2]:
            buffers = (
                packing.pack_linear(weight, *columns, 32, kernels.PANELS[target], Exact) | given
            )
            buffers["outputs"] = given.get("residual", blank(rows, width)).copy()
            if "residual" in given:  # in place, where a row that was written twice would show
                buffers["residual"] = buffers["outputs"]
            kernels.Run((kernels.Step(target, "product", buffers),), rows, 1, 2).lead()
            results.append(buffers["outputs"].tobytes())
        assert results[0] == results[1]


@every_target
@few
@given(st.integers(1, 20), st.integers(1, 3), st.integers(1, 40), SEEDS)
def test_rotate(target, rows, heads, half, seed):
    chance = np.random.default_rng(seed)
    inputs, angles = floats(chance, rows, heads, 2, half), floats(chance, 9, half)
    buffers = {"inputs": inputs.reshape(rows, -1), "indices": chance.integers(0, 9, (rows, 1))}
    buffers["angles"] = np.hstack([np.cos(angles), np.sin(angles)])
    buffers["outputs"] = blank(*buffers["inputs"].shape)
    call(target, "rotate", buffers, rows)
    turned = (inputs[:, :, 0] + 1j * inputs[:, :, 1]) * np.exp(1j * angles[buffers["indices"]])
    expected = np.stack([turned.real, turned.imag], axis=2).reshape(rows, -1)
    np.testing.assert_allclose(buffers["outputs"], expected, atol=1e-5)


@every_target
@few
@given(
    st.lists(LENGTHS, min_size=1, max_size=3),
    st.integers(1, 4),
    st.one_of(st.just(64), st.integers(1, 80)),
    st.booleans(),
    st.sampled_from([1, 5]),
    st.sampled_from([0, 0, 1, 8, 64]),
    st.sampled_from([[], [], ["bias"], ["keys"], ["queries"], ["keys", "queries"]]),
    st.booleans(),
    st.booleans(),
    SEEDS,
)
@example([512, 1], 2, 64, False, 1, 0, [], False, False, 0)
@example([300], 4, 256, False, 1, 0, [], True, True, 0)
def test_attend(
    target, lengths, heads, size, one_query, sharpness, window, terms, causal, grouped, seed
):
    chance, tokens = np.random.default_rng(seed), sum(lengths)
    group = max(heads // 2, heads % 2 * heads) if grouped else 1
    queries = floats(chance, len(lengths) if one_query else tokens, heads * size, scale=sharpness)
    shared = floats(chance, 2, tokens, heads // group, size)
    buffers = dict(zip(["keys", "values"], shared.reshape(2, tokens, -1), strict=True))
    buffers |= {"inputs": queries, "lengths": column(lengths)}
    keys, values = shared.repeat(group, axis=2).reshape(2, tokens, -1)
    middle, vectors = max(lengths) - 1, [each for each in terms if each != "bias"]
    shapes = {"bias": (heads, 2 * middle + 1)} | dict.fromkeys(vectors, (70, heads * size))
    buffers |= {f"distance_{each}": floats(chance, *shapes[each]) for each in terms}
    buffers |= {"buckets": chance.integers(3, 70, (1, 2 * middle + 1))} if vectors else {}
    buffers |= {"indices": column(chance.integers(lengths))} if one_query else {}
    buffers["scratch"] = blank(3, packing.attention_scratch(max(lengths), size, 70 * bool(vectors)))
    buffers["outputs"] = blank(*queries.shape)
    options = {"heads": heads, "per_text": one_query, "window": window, "causal": causal}
    call(target, "attend", buffers, tokens, len(lengths), **options)
    for text, stop in enumerate(np.cumsum(lengths)):
        own, places = slice(stop - lengths[text], stop), np.arange(lengths[text])
        asking = slice(text, text + 1) if one_query else own
        ahead = places - (buffers["indices"][text] if one_query else places)[:, None]
        for index, head in enumerate(np.arange(heads * size).reshape(heads, size)):
            query, key = queries[asking, head], keys[own, head]
            bias = np.where(np.abs(ahead) <= (window or middle), 0, -np.inf)
            bias[causal & (ahead > 0)] = -np.inf
            bias += buffers["distance_bias"][index, middle + ahead] if "bias" in terms else 0
            for term in vectors:
                products = (query if term == "keys" else key) @ buffers[f"distance_{term}"][
                    :, head
                ].T
                rows = np.arange(len(query))[:, None] if term == "keys" else places
                found = products[rows, buffers["buckets"][0, middle + ahead]]
                bias += found / math.sqrt(size * (1 + len(vectors)))
            expected = softmax_mix(query, key, values[own, head], bias, 1 + len(vectors))
            error = np.abs(buffers["outputs"][asking, head] - expected).max()
            # With scores of a usual size, it is under a fifth of a step of the int8 that follows.
            assert error < sharpness * np.abs(values).max() / 127 / 5


@every_target
@few
@given(
    st.lists(LENGTHS, min_size=1, max_size=4),
    st.integers(1, 4),
    st.integers(1, 80),
    st.booleans(),
    SEEDS,
)
def test_attend_to_cache(target, counts, heads, size, has_own, seed):
    chance, rows, slot_count = np.random.default_rng(seed), len(counts), 40
    cache = floats(chance, 2, heads, slot_count, size)
    slots = chance.integers(rows, slot_count, (rows, max(counts)))
    slots[np.arange(rows), np.array(counts) - 1] = np.arange(rows)  # each row's own
    queries, *own = (floats(chance, rows, heads * size) for _ in range(3))
    buffers = {"inputs": queries, "slots": slots, "lengths": column(counts)}
    buffers |= {"cache": cache.reshape(-1, size).copy(), "outputs": blank(*queries.shape)}
    buffers["scratch"] = blank(3, max(counts) + -max(counts) % 16)
    if has_own:
        buffers |= {"keys": own[0], "values": own[1]}
        cache[:, :, :rows] = np.reshape(own, (2, rows, heads, size)).swapaxes(1, 2)
    call(target, "attend_to_cache", buffers, rows, heads=heads)
    assert np.array_equal(buffers["cache"], cache.reshape(-1, size))
    for row, head in np.ndindex(rows, heads):
        part, (keys, values) = slice(head * size, (head + 1) * size), cache[:, head]
        read = slots[row, : counts[row]]
        [expected] = softmax_mix(queries[row : row + 1, part], keys[read], values[read])
        np.testing.assert_allclose(buffers["outputs"][row, part], expected, atol=2e-5)


def valid_steps(target):
    chance, rows, width = np.random.default_rng(0), 3, 8

    def some(*names, height=rows):
        return {name: floats(chance, height, width) for name in names}

    weight, ones = np.ones((width, width), np.int8), np.ones(width, np.float32)
    packed = packing.pack_linear(weight, ones, ones, 128, kernels.PANELS[target], Exact)
    quantised, usual = quantising(chance, rows, width), some("inputs", "outputs")
    attending = usual | some("keys", "values")
    del (multiplied := packed | quantised | some("outputs", "residual"))["smoothing"]
    return {
        "gather": usual | {"indices": column([0, 1, 2])},
        "quantise": some("inputs") | quantised,
        "normalise": usual | some("gain", "bias", height=1) | quantised,
        "product": multiplied | {"activation": packing.activation_table("relu").copy()},
        "rotate": usual | {"indices": column([0, 1, 2]), "angles": floats(chance, 3, width)},
        "attend": attending
        | {"lengths": column([3]), "scratch": blank(1, packing.attention_scratch(3, 4))},
        "attend_to_cache": attending
        | {"scratch": blank(1, 16)}
        | {"cache": blank(20, 4), "slots": column([0, 1, 4]), "lengths": column([1, 1, 1])},
    }


def run_once(target, kernel, buffers, parts=1, **numbers):
    step = kernels.Step(target, kernel, buffers, **{"heads": 2, "zero_point": 128} | numbers)
    kernels.Run((step,), 3, 1, parts).lead()


@every_target
def test_every_buffer_is_checked(target):
    for kernel, buffers in valid_steps(target).items():
        run_once(target, kernel, buffers)
        for name, array in buffers.items():
            frozen, shifted = array.copy(), np.zeros(array.nbytes + 1, np.uint8)[1:]
            frozen.flags.writeable = False
            faults = [
                array.astype(np.float64),
                np.zeros(array.shape, np.int16),
                array[0],
                array[:-1],
                None,
            ]
            faults += [
                array[:, : min(array.shape[1] // 3, 7) + (name == "angles")],
                array.tobytes(),
            ]
            faults += [array[::-1]] if len(array) > 1 else []
            faults += [np.repeat(array, 2, axis=1)[:, ::2]] if array.shape[1] > 1 else []
            faults += [frozen] if name in ("outputs", "scratch", "cache") else []
            if array.itemsize > 1:
                faults += [shifted.view(array.dtype).reshape(array.shape), array.view(">f4")]
            for fault in faults:
                with pytest.raises((TypeError, ValueError, IndexError, BufferError)):
                    run_once(target, kernel, buffers | {name: fault})
        with pytest.raises(TypeError, match="unknown name"):
            run_once(target, kernel, buffers | {"extra": blank(1, 1)})
        with pytest.raises(TypeError, match="is missing"):
            run_once(target, kernel, {})


@every_target
def test_numbers_and_indices_out_of_range_are_refused(target):
    steps = valid_steps(target)
    for kernel, name, wrong in [
        *(("gather", "indices", [0, 0, each]) for each in (-1, 3, 2**62)),
        *(("rotate", "indices", [0, 0, each]) for each in (-1, 3)),
        *(("attend", "lengths", [each]) for each in (-1, 0, 4, 2**62)),
        *(("attend_to_cache", "slots", [0, 0, each]) for each in (-1, 5)),
        *(("attend_to_cache", "lengths", [1, 1, each]) for each in (0, 2)),
    ]:
        with pytest.raises(IndexError, match=kernel):
            run_once(target, kernel, steps[kernel] | {name: column(wrong)})
    roomy = steps["attend"] | {"scratch": blank(1, packing.attention_scratch(3, 4, 2))}
    for buckets in ([0, 0, 2, 0, 0], [0, -1, 0, 0, 0], [0, 0, 0]):  # the last reach too few keys
        with pytest.raises(IndexError):
            run_once(
                target,
                "attend",
                roomy | {"buckets": column(buckets).T, "distance_keys": blank(2, 8)},
            )
    with pytest.raises(IndexError):
        run_once(target, "attend", steps["attend"], parts=2)  # it has scratch for one
    for kernel, numbers in [
        *(("attend", {"heads": each}) for each in (0, -2, 3)),
        *(("quantise", {"zero_point": each}) for each in (0, 255)),
        ("attend", {"window": -1}),
        ("gather", {"parts": 0}),
    ]:
        with pytest.raises(ValueError, match=next(iter(numbers))):
            run_once(target, kernel, steps[kernel], **numbers)
    with pytest.raises(ValueError, match="cannot run"):
        kernels.Step("z80", "gather", steps["gather"])
    with pytest.raises(TypeError):
        kernels.Run((1,), 1, 1, 1)


@every_target
def test_threads_that_share_a_run_keep_its_steps_in_order(target):
    """Each step reads rows that another part of the step before it wrote."""
    rows, steps_in_all = 64, 400
    planes = [np.arange(rows * 32, dtype=np.float32).reshape(rows, 32), blank(rows, 32)]
    start, shift = planes[0].copy(), column(np.roll(np.arange(rows), 27))
    both = [{"inputs": a, "outputs": b, "indices": shift} for a, b in (planes, planes[::-1])]
    steps = tuple(kernels.Step(target, "gather", both[at % 2]) for at in range(steps_in_all))
    for turn in range(1, 21):
        run = kernels.Run(steps, rows, 1, 4)
        helpers = [threading.Thread(target=run.help, args=[cores]) for cores in (2, 3, 8)]
        for helper in helpers:
            helper.start()
        run.lead()
        assert np.array_equal(planes[0], np.roll(start, 27 * steps_in_all * turn, axis=0))
        for helper in helpers:
            helper.join()
    assert kernels.Run.working() == 0


@every_target
@few
@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=5), width=WIDTHS, seed=SEEDS)
def test_exit_tokens(target, lengths, width, seed):
    chance, tokens = np.random.default_rng(seed), sum(lengths)
    rows, weights, bias = (
        floats(chance, *shape) for shape in [(tokens, width), (4, width), (1, 4)]
    )
    origins, may_stop = chance.permutation(tokens), chance.random(tokens) < 0.8
    positions = np.concatenate([np.arange(each) for each in lengths])
    buffers = {
        "inputs": rows,
        "weights": weights,
        "bias": bias,
        "may_stop": column(may_stop),
        "logits": blank(tokens, 3),
        "origins": column(origins),
        "indices": column(positions),
        "lengths": column(lengths),
        "rows_left": column([0]),
        "outputs": blank(tokens, width),
    }
    call(target, "exit_tokens", buffers, tokens, len(lengths))
    outputs, is_first = rows.astype(float) @ weights.T + bias, positions == 0
    stops = (outputs[:, -1] < 0) & may_stop[origins] & ~is_first & ~np.roll(is_first, -1)
    [[left]] = buffers["rows_left"]
    assert buffers["outputs"][:left].tolist() == rows[~stops].tolist()
    assert buffers["origins"][:left, 0].tolist() == origins[~stops].tolist()
    assert buffers["indices"][:left, 0].tolist() == positions[~stops].tolist()
    kept = np.add.reduceat(~stops, np.flatnonzero(is_first), dtype=int)
    assert buffers["lengths"][:, 0].tolist() == kept.tolist()
    np.testing.assert_allclose(buffers["logits"][origins[stops]], outputs[stops, :-1], atol=1e-3)
    assert np.isnan(buffers["logits"][origins[~stops]]).all()


def network_and_texts(target, lengths, seed):
    chance, lengths = np.random.default_rng(seed), np.array(lengths)
    parts = [
        chance.integers(-MAX_ACTIVATION, MAX_ACTIVATION + 1, (50, 64)).astype(np.int16),
        chance.integers(-MAX_WEIGHT, MAX_WEIGHT + 1, (3, 192, 64)).astype(np.float32),
        # Powers of two put many updates exactly halfway between whole numbers.
        np.exp2(chance.integers(-14, 2, (3, 64))).astype(np.float32)
        * np.float32([[1], [1.1], [1]]),
        floats(chance, 3, 64, scale=20).round(),
        *[None] * 3,
    ]
    native = first_stage.NativeNetwork(*parts)
    native.target = target
    texts = Texts(chance.integers(0, 50, lengths.sum()), lengths, lengths.cumsum() - lengths)
    return Network(*parts), native, texts


@every_target
@few
@given(lengths=st.lists(LENGTHS, min_size=1, max_size=5), seed=SEEDS)
def test_a_first_stage_has_the_same_bits_as_in_numpy(target, lengths, seed):
    plain, native, texts = network_and_texts(target, lengths, seed)
    np.testing.assert_array_equal(native.pools(texts), plain.pools(texts))


@every_target
def test_a_first_stage_refuses_what_is_out_of_range(target):
    _, native, texts = network_and_texts(target, [3, 4], 0)
    for changes in ({"ids": texts.ids + 50}, {"ids": -1 - texts.ids}, {"ids": texts.ids[:-1]}):
        with pytest.raises(IndexError, match="out of range"):
            native.pools(texts._replace(**changes))
    native = native._replace(weights=native.weights[:2])
    with pytest.raises(ValueError, match="weights does not fit"):
        native.pools(texts)
