"""Products with int8 weights, against float64 NumPy."""

import numpy as np
import pytest
from compiler.onnx_text import source

import mslite_train as mt

either_way = pytest.mark.parametrize("turned", [0, 1])


def codes(depth, width):
    whole = np.random.default_rng(depth).integers(-127, 128, (depth, width))
    whole[1] = 127
    return whole / 2.0 ** (6 + np.arange(width) % 5)


def layer(dense, rows, turned, ending="Identity", threads=1, spoil=None):
    """y = ending(x * gain @ dense + 1), where only `gain` trains. The source's weights round to `dense`."""
    steps = np.abs(dense).max(0) / 127
    noise = np.random.default_rng(2).uniform(0.05, 0.4, dense.shape) * steps * -np.sign(dense + steps / 2)
    noise[1] = 0
    dense = dense + (spoil(noise) if spoil else noise)
    body = f"a = Mul (x, gain) b = Gemm <transB = {turned}> (a, dense, bias) y = {ending} (b)"
    constants = {"gain": np.ones(len(dense)), "dense": dense.T if turned else dense, "bias": np.ones(dense.shape[1])}
    net = source(f"float[N, {len(dense)}] x", body, constants)
    data = mt.make_trainable(net, loss="mse", batch_size=rows, trainable="gain", quantize_frozen=True)
    assert (b"/dense_scales" in data) == (spoil is None), "The tuned plan would take its other way."
    return mt.TrainModel(data, threads=threads)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_rows_near(found, wanted, low=-np.inf):
    size = np.abs(wanted).max(-1, keepdims=True)
    np.testing.assert_allclose(found / size, np.maximum(wanted, low) / size, atol=5e-4)


@either_way
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 769, 64), (5, 35, 1027), (101, 130, 200), (400, 47, 33)])
def test_any_size_on_any_threads(rows, depth, width, turned):
    dense, x = codes(depth, width), normal(rows, depth) * np.float32(10.0 ** (np.arange(rows) % 7))[:, None]
    one, two = (layer(dense, rows, turned, "Relu", threads) for threads in (1, 2))
    assert_rows_near(one.predict(x), x @ dense + 1, low=0)
    y = np.maximum(x @ dense + 1, 0)
    assert_rows_near(slope := one.gradients(x, 0 * y)["gain"], (2 * y / y.size @ dense.T * x).sum(0))
    np.testing.assert_array_equal(two.gradients(x, 0 * y)["gain"], slope)


@pytest.mark.parametrize("depth", range(769, 785))
def test_a_short_last_piece_reads_nothing_left_from_the_piece_before(depth):
    dense, x = codes(depth, 32), normal(2, depth)
    assert_rows_near(layer(dense, 2, turned=depth % 2).predict(x), x @ dense + 1)


@either_way
def test_the_largest_sums_do_not_overflow(turned):
    dense, x = np.tile([127.0, -127.0], (1536, 16)), np.tile(np.float32([[1], [-1]]), 1536)
    np.testing.assert_allclose(layer(dense, 2, turned).predict(x), x @ dense + 1, 1e-6)


@either_way
@pytest.mark.parametrize("huge", [800, 1e5, 1.8e9])
@pytest.mark.parametrize("ignoring", [70, 20])
def test_huge_columns_that_units_ignore_do_not_wipe_out_the_others(huge, ignoring, turned):
    dense, x = codes(600, 70), np.zeros((9, 600), np.float32)
    dense[2:10, :ignoring], x[:, 2:10], x[range(9), range(50, 59)] = 0, huge * normal(9, 8), 1
    found = layer(dense, 9, turned, spoil=lambda noise: noise * (dense != 0)).predict(x)
    np.testing.assert_allclose(found[:, :ignoring], (x @ dense + 1)[:, :ignoring], 1e-6)


@either_way
def test_huge_columns_that_cancel_do_not_wipe_out_the_others(turned):
    dense, x = codes(64, 64), normal(9, 64)
    dense[3], x[:, 2:4] = -dense[2], x[:, 2:4] + 1e4

    def opposite(noise):
        noise[3] = -noise[2]
        return noise

    np.testing.assert_allclose(layer(dense, 9, turned, spoil=opposite).predict(x), x @ dense + 1, atol=0.02)


@either_way
def test_many_small_numbers_beside_a_large_one_are_not_lost(turned):
    """As in the gradient of a softmax over a vocabulary, whose rows share a mean."""
    dense, x = 100 + codes(768, 64).clip(-1, 1) * 27 // 1, np.full((2, 768), 2e-5, np.float32)
    dense[1], x[:, 5] = 127, -1
    np.testing.assert_allclose(layer(dense, 2, turned).predict(x), x @ dense + 1, 1e-3)


@either_way
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e30])
def test_numbers_that_cannot_be_rounded_spread_as_floats_do(odd, turned):
    dense, x = codes(70, 40), normal(3, 70)
    x[1, 69], x[2] = odd, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(layer(dense, 3, turned).predict(x), x @ dense + 1, 1e-4, 2e-3)
