"""Quantization-aware training: what a model predicts is what its int8 export gives in that format's own runtime."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from export.runners import RUNNERS, Compiled, in_litert
from onnx_text import source, weights

import mslite_train as mt

pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized", "ignore:Quantizing moved")
RANDOM = np.random.default_rng(0)
BODY = """
    a = Conv <pads = [1, 1, 1, 1]> (x, first)
    b = BatchNormalization (a, gain, shift, mean, variance)
    c = HardSwish (b)
    d = Conv <group = 8> (c, depthwise, depthwise_bias)
    e = Relu (d)
    pooled = GlobalAveragePool (e)
    scores = Conv (pooled, excite)
    gate = HardSigmoid <alpha = 0.16666667> (scores)
    f = Mul (e, gate)
    g = Flatten (f)
    logits = Gemm <transB = 1> (g, last, last_bias)
    y = Softmax (logits)
"""
WEIGHTS = weights(first=(8, 2, 3, 3), depthwise=(8, 1, 3, 3), excite=(8, 8, 1, 1), last=(3, 32))
WEIGHTS |= weights(shift=8, mean=8, depthwise_bias=8, last_bias=3)
WEIGHTS |= {"gain": np.geomspace(0.05, 1, 8), "variance": np.full(8, 2.0)}
NET = source("float[N, 2, 4, 4] x", BODY, WEIGHTS, "float[N, 3] y", 17)
X = RANDOM.normal(size=(64, 2, 4, 4)).astype(np.float32)
Y = X[:, 0, 1, :3].argmax(1)


def tuned(net, **options):
    model = mt.TrainModel(mt.make_trainable(net, optimizer=mt.Adam(0.01), quantize_aware=True, **options))
    losses = model.fit(X, Y, epochs=15, seed=0, verbose=0)["loss"]
    assert losses[-1] < 0.7 * losses[0]
    return model


def assert_ships(model, kind, data):
    """Only the file rounds its probabilities. A number halfway between two steps may go either way in a few samples."""
    if kind == "c":
        run = Compiled(data, "-O0")
        found = np.concatenate([run(x[None])[0] for x in X])
    else:
        (found,) = RUNNERS[kind](data, X)
    assert np.mean(np.abs(found - model.predict(X)).max(1) < 1.01 / 256) > 0.8


def tensor_types(data):
    return {tensor["dtype"] for tensor in Interpreter(model_content=data).get_tensor_details()}


@pytest.fixture(scope="module")
def from_floats():
    return tuned(NET, calibration=X)


@pytest.mark.parametrize("kind", ["tflite", "onnx", "ms", "c"])
@pytest.mark.parametrize("quantize", ["full", False])
def test_a_float_source_ships_what_it_predicts(from_floats, kind, quantize):
    data = from_floats.export_bytes(format=kind, quantize=quantize)
    assert_ships(from_floats, kind, data)
    if kind == "tflite":
        assert (np.float32 in tensor_types(data)) == (not quantize)


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
@pytest.mark.parametrize("num_classes", [None, 4])
def test_an_int8_source_needs_no_calibration(kind, num_classes):
    data = mt.TrainModel(mt.make_trainable(NET)).export_bytes(
        format=kind, quantize="full", calibration=X, keep_float=[]
    )
    if not num_classes:
        assert_ships(mt.TrainModel(mt.make_trainable(data, quantize_aware=True)), kind, data)
    model = tuned(data, num_classes=num_classes)
    for format in ("tflite", "onnx"):
        assert_ships(model, format, model.export_bytes(format=format, quantize="full"))


def test_a_new_head_can_grow_and_names_are_the_sources():
    model = tuned(NET, calibration=X, num_classes=4, trainable="first")
    assert {name.removesuffix("_folded") for name in model.get_weights(trainable=True)} == {
        "first",
        "last",
        "last_bias",
    }
    assert model.predict(X).max() > 0.9
    data = model.export_bytes(format="tflite", quantize="full")
    assert np.float32 not in tensor_types(data)
    assert_ships(model, "tflite", data)


def test_the_weights_of_the_float_model_are_not_taken_for_rescaled_ones(from_floats):
    with pytest.raises(mt.InputError, match="first"):
        from_floats.set_weights({"first": WEIGHTS["first"]})


def test_gradients_go_straight_through_the_rounding_but_not_through_the_clipping():
    body = """q = QuantizeLinear (x, step, zero) a = DequantizeLinear (q, step, zero)
        w = DequantizeLinear (integers, fine, zero) h = MatMul (a, w)
        r = QuantizeLinear (h, step, zero) y = DequantizeLinear (r, step, zero)"""
    integers = RANDOM.integers(-120, 120, (4, 3)).astype(np.int8)
    integers[0, 0] = 127
    constants = {"step": 0.02, "fine": 0.0107, "zero": np.int8(0), "integers": integers}
    net = source("float[N, 4] x", body, constants, "float[N, 3] y", 17)
    model = mt.TrainModel(mt.make_trainable(net, loss="mse", quantize_aware=True))
    model.set_weights({"integers": np.float32((integers + 0.3) * 0.0107)})  # Rounding undoes this.
    x, y = RANDOM.normal(size=(32, 4)).astype(np.float32), RANDOM.normal(size=(32, 3)).astype(np.float32)

    def rounded(array):
        return np.rint(array / 0.02).clip(-128, 127) * 0.02

    h = rounded(x) @ (integers * 0.0107)
    is_inside = (h > -2.56) & (h < 2.54)
    assert 0.5 < is_inside.mean() < 1
    wanted = rounded(x).T @ (2 * (rounded(h) - y) * is_inside / y.size)
    np.testing.assert_allclose(model.gradients(x, y)["integers"], wanted, atol=1e-5)


GRU = source(
    "float[N, 5, 2] x",
    "t = Transpose <perm = [1, 0, 2]> (x) a, h = GRU <hidden_size = 3> (t, w, r) y = Squeeze (h, first)",
    weights(w=(1, 9, 2), r=(1, 9, 3)) | {"first": [0]},
)


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        (NET, {}, "needs calibration="),
        (NET, {"calibration": X[:, :1]}, "calibration takes"),
        (NET, {"calibration": X, "lora": mt.LoRA()}, "does not go with lora"),
        (NET, {"calibration": X, "num_classes": 2, "loss": "mse"}, "range of a new head"),
        (NET, {"calibration": X, "quantize_aware": False}, "calibration is for"),
        (GRU, {"calibration": np.ones((4, 5, 2))}, "recurrent"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_cannot_be_done_is_refused(net, options, cause):
    with pytest.raises(mt.Error, match=cause):
        mt.make_trainable(net, **{"quantize_aware": True} | options)


@pytest.mark.parametrize("options", [{"keep_float": ["first"]}, {"optimize": False}])
def test_an_export_cannot_undo_the_rounding(from_floats, options):
    with pytest.raises(mt.InputError, match=next(iter(options))):
        from_floats.export_bytes(quantize="full", **options)


def test_int8_weights_leave_a_fourier_basis_exact():
    angles = np.outer(np.arange(64), np.arange(32)) * (2 * np.pi / 64)
    body = "h = MatMul (x, basis) s = Mul (h, h) m = MatMul (s, signs) y = Mul (m, gain)"
    constants = {"basis": np.cos(angles), "signs": RANDOM.choice([-1.0, 1.0], (32, 32)), "gain": np.ones(32)}
    net = source("float[N, 64] x", body, constants)  # Int8 holds the signs exactly, so any error is the basis's.
    x = RANDOM.normal(size=(4, 64)).astype(np.float32) / 8
    wanted = np.square(x @ constants["basis"]) @ constants["signs"]
    model = mt.TrainModel(mt.make_trainable(net, loss="mse", trainable="gain"))
    np.testing.assert_allclose(in_litert(model.export_bytes(format="tflite", quantize=True), x)[0], wanted, atol=3e-4)


def test_quantize_frozen_reports_how_far_it_moved_the_outputs(caplog):
    constants = weights(w=(64, 32), gain=32)
    net = source("float[N, 64] x", "h = MatMul (x, w) y = Mul (h, gain)", constants)
    x = RANDOM.normal(size=(64, 64)).astype(np.float32)
    options = {"loss": "mse", "trainable": "gain", "quantize_frozen": True}
    with caplog.at_level("INFO", "mslite_train.export"):
        model = mt.TrainModel(mt.make_trainable(net, calibration=x, **options))
    exact = x @ constants["w"] * constants["gain"]
    error = (np.sqrt(np.square(model.predict(x) - exact).mean(0)) / exact.std(0)).max()
    assert f"moved the output 'y' by {error:.1%}" in caplog.text

    constants["w"][0] = 1000  # It takes the whole range of each channel, and its input is always 0.
    x[:, 0] = 0
    with pytest.warns(UserWarning, match="Quantizing moved the output 'y'.*quantize_frozen"):
        mt.make_trainable(
            source("float[N, 64] x", "h = MatMul (x, w) y = Mul (h, gain)", constants), calibration=x, **options
        )
