"""New heads and .ms sources with dynamic sizes, against NumPy or the source itself at smaller sizes."""

import numpy as np
import pytest
from onnx_text import source, weights

import mslite_train as mt

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_head_pools_the_tokens_that_a_dynamic_mask_keeps():
    constants = weights(w=(4, 4))
    nodes = """h = MatMul (x, w) t = Transpose <perm = [0, 2, 1]> (h) s = MatMul (h, t) m = Add (s, mask)
        p = Softmax (m) c = MatMul (p, h) y = Tanh (c)"""
    net = source("float[n, t, 4] x, float[n, t, t] mask", nodes, constants)
    shapes = {"x": (4, 6, 4), "mask": (4, 6, 6)}
    with mt.TrainModel(mt.make_trainable(net, num_classes=3, batch_size=4, input_shapes=shapes)) as model:
        head = model.get_weights()
        for length in (4, 1):
            x, is_real = normal(2, length, 4), np.arange(length) < np.array([[length], [1]])
            mask = np.float32(np.where(is_real[:, None], 0, -1e4)).repeat(length, 1)
            h = x @ constants["w"]
            features = np.tanh(softmax(h @ h.swapaxes(1, 2) + mask) @ h)
            pooled = (features * is_real[..., None]).sum(1) / is_real.sum(1, keepdims=True)
            expected = pooled @ head["head.weight"].T + head["head.bias"]
            np.testing.assert_allclose(model.predict([x, mask]), expected, atol=1e-5)


def test_a_sum_of_probabilities_over_a_fixed_number_is_no_mean():
    constants = weights(w=(4, 1)) | {"six": np.float32(6), "axes": np.array([1])}
    nodes = "h = MatMul (x, w) p = Sigmoid (h) s = ReduceSum <keepdims = 0> (p, axes) y = Div (s, six)"
    options = {"loss": "binary_cross_entropy", "batch_size": 2, "input_shapes": {"x": (2, 6, 4)}, "trainable": ["w"]}
    x = normal(2, 3, 4)
    p = 1 / (1 + np.exp(-x @ constants["w"]))
    slope = (x * p * (1 - p)).sum(1) / 6 / (1 - p.sum(1) / 6)  # That of -log(1 - y).
    with mt.TrainModel(mt.make_trainable(source("float[n, t, 4] x", nodes, constants), **options)) as model:
        gradient = model.gradients(x, np.zeros((2, 1), np.float32))["w"]
    np.testing.assert_allclose(gradient[:, 0], slope.mean(0), atol=1e-5)


def test_a_dynamic_export_trains_again_at_smaller_sizes(tmp_path):
    constants = weights(w=(3, 2, 3, 3), v=(2, 3, 3, 3)) | {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 0])}
    nodes = """a = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w) b = Pad <mode = "reflect"> (a, pads)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (b)
        y = Conv <pads = [1, 1, 1, 1]> (c, v)"""
    options = {"loss": "mse", "batch_size": 4, "input_shapes": {"x": (4, 2, 12, 12)}}
    with mt.TrainModel(mt.make_trainable(source("float[n, 2, h, k] x", nodes, constants), **options)) as first:
        first.export(tmp_path / "net.ms")
        with mt.TrainModel(mt.make_trainable(tmp_path / "net.ms", **options)) as second:
            for x in (normal(3, 2, 7, 10), normal(1, 2, 9, 4)):
                y = first.predict(x)
                np.testing.assert_allclose(second.predict(x), y, atol=1e-5)
                assert second.step(x, y) == pytest.approx(0, abs=1e-8)
