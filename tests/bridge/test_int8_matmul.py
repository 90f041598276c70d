"""Matmuls with int8 weights, against float64 NumPy."""

import numpy as np
import pytest
from compiler.onnx_text import source

import mslite_train as mt

both_layouts = pytest.mark.parametrize("transposed", [0, 1])


def int8_weights(depth, width):
    """Return float weights that int8 holds exactly, with a power of two as each column's scale."""
    integers = np.random.default_rng(depth).integers(-127, 128, (depth, width))
    integers[1] = 127
    return integers / 2.0 ** (6 + np.arange(width) % 5)


def layer(dense, rows, transposed, ending="Identity", threads=1, change_noise=None):
    """Return a model of y = ending(x * gain @ dense + 1), in which only `gain` trains.

    The source's weights are `dense` plus noise that quantization removes. Without that noise the plan would multiply
    floats, which `change_noise` can bring about on purpose.
    """
    scales = np.abs(dense).max(0) / 127
    noise = np.random.default_rng(2).uniform(0.05, 0.4, dense.shape) * scales * -np.sign(dense + scales / 2)
    noise[1] = 0
    dense = dense + (change_noise(noise) if change_noise else noise)
    body = f"a = Mul (x, gain) b = Gemm <transB = {transposed}> (a, dense, bias) y = {ending} (b)"
    constants = {
        "gain": np.ones(len(dense)),
        "dense": dense.T if transposed else dense,
        "bias": np.ones(dense.shape[1]),
    }
    net = source(f"float[N, {len(dense)}] x", body, constants)
    data = mt.make_trainable(net, loss="mse", batch_size=rows, trainable="gain", quantize_frozen=True)
    assert (b'"is_dense":true' in data) == (change_noise is None), "The tuned plan would take the other kind of matmul."
    return mt.TrainModel(data, threads=threads)


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_rows_near(actual, wanted, low=-np.inf):
    size = np.abs(wanted).max(-1, keepdims=True)
    np.testing.assert_allclose(actual / size, np.maximum(wanted, low) / size, atol=5e-4)


@both_layouts
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 769, 64), (5, 35, 1027), (101, 130, 200), (400, 47, 33)])
def test_any_size_on_any_threads(rows, depth, width, transposed):
    dense, x = int8_weights(depth, width), normal(rows, depth) * np.float32(10.0 ** (np.arange(rows) % 7))[:, None]
    one, two = (layer(dense, rows, transposed, "Relu", threads) for threads in (1, 2))
    assert_rows_near(one.predict(x), x @ dense + 1, low=0)
    y = np.maximum(x @ dense + 1, 0)
    gradient = one.gradients(x, 0 * y)["gain"]
    assert_rows_near(gradient, (2 * y / y.size @ dense.T * x).sum(0))
    np.testing.assert_array_equal(two.gradients(x, 0 * y)["gain"], gradient)


@both_layouts
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 403, 64), (5, 35, 147), (14, 331, 13)])
def test_dequantized_weights_of_any_size(rows, depth, width, transposed):
    dense, x = int8_weights(depth, width), normal(rows, depth)
    model = layer(dense, rows, transposed, change_noise=np.zeros_like)
    y = x @ dense + 1
    assert_rows_near(model.predict(x), y)
    assert_rows_near(model.gradients(x, 0 * y)["gain"], (2 * y / y.size @ dense.T * x).sum(0))


@pytest.mark.parametrize("depth", range(769, 785))
def test_a_short_last_piece_reads_nothing_left_from_the_piece_before(depth):
    dense, x = int8_weights(depth, 32), normal(2, depth)
    assert_rows_near(layer(dense, 2, transposed=depth % 2).predict(x), x @ dense + 1)


@both_layouts
def test_the_largest_sums_do_not_overflow(transposed):
    dense, x = np.tile([127.0, -127.0], (1536, 16)), np.tile(np.float32([[1], [-1]]), 1536)
    np.testing.assert_allclose(layer(dense, 2, transposed).predict(x), x @ dense + 1, 1e-6)


@both_layouts
@pytest.mark.parametrize("huge", [800, 1e5, 1.8e9])
@pytest.mark.parametrize("ignoring", [70, 20])
def test_huge_columns_that_units_ignore_do_not_wipe_out_the_others(huge, ignoring, transposed):
    dense, x = int8_weights(600, 70), np.zeros((9, 600), np.float32)
    dense[2:10, :ignoring] = 0
    x[:, 2:10] = huge * normal(9, 8)
    x[range(9), range(50, 59)] = 1
    actual = layer(dense, 9, transposed, change_noise=lambda noise: noise * (dense != 0)).predict(x)
    np.testing.assert_allclose(actual[:, :ignoring], (x @ dense + 1)[:, :ignoring], 1e-6)


@both_layouts
def test_huge_columns_that_cancel_do_not_wipe_out_the_others(transposed):
    dense, x = int8_weights(64, 64), normal(9, 64)
    dense[3] = -dense[2]
    x[:, 2:4] += 1e4

    def opposite(noise):
        noise[3] = -noise[2]
        return noise

    np.testing.assert_allclose(layer(dense, 9, transposed, change_noise=opposite).predict(x), x @ dense + 1, atol=0.02)


@both_layouts
def test_many_small_numbers_beside_a_large_one_are_not_lost(transposed):
    """As in the gradient of a softmax over a vocabulary, whose rows share a mean."""
    dense, x = 100 + int8_weights(768, 64).clip(-1, 1) * 27 // 1, np.full((2, 768), 2e-5, np.float32)
    dense[1] = 127
    x[:, 5] = -1
    np.testing.assert_allclose(layer(dense, 2, transposed).predict(x), x @ dense + 1, 1e-3)


@both_layouts
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 1e30])
def test_numbers_that_cannot_be_rounded_spread_as_floats_do(special, transposed):
    dense, x = int8_weights(70, 40), normal(3, 70)
    x[1, 69] = special
    x[2] = 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(layer(dense, 3, transposed).predict(x), x @ dense + 1, 1e-4, 2e-3)
