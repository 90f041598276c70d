"""ONNX Runtime's quantized files, and our own, as sources."""

import numpy as np
import onnx
import pytest
from export.runners import in_litert, in_onnx_runtime
from onnx_text import model, weights
from onnxruntime import quantization

import mslite_train as mt

BODY = """
    a = Conv <pads = [1, 1, 1, 1]> (x, first, first_bias)
    b = Relu (a)
    c = Conv (b, second)
    d = Sigmoid (c)
    e = Add (b, d)
    f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)
    g = Flatten (f)
    h = MatMul (g, third)
    i = Relu (h)
    y = Gemm <transB = 1> (i, last, last_bias)
"""
SHAPES = {"first": (4, 2, 3, 3), "first_bias": 4, "second": (4, 4, 1, 1), "third": (16, 64), "last": (3, 64)}
WEIGHTS = {name: x / 2 for name, x in weights(**SHAPES, last_bias=3).items()}
NET = model("float[N, 2, 4, 4] x", BODY, WEIGHTS, "float[N, 3] y", 17)
X, Y = np.random.default_rng(0).normal(size=(64, 2, 4, 4)).astype(np.float32), np.arange(64) % 3


class Rows(quantization.CalibrationDataReader):
    def __init__(self):
        self.rows = iter([{"x": X}])

    def get_next(self):
        return next(self.rows, None)


def by_formula(store):
    """Return the output of NET for X, with `store` applied to each activation that a quantized file rounds."""
    padded = np.pad(store(X), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    a = np.einsum("niyxab,oiab->noyx", windows, WEIGHTS["first"]) + WEIGHTS["first_bias"][:, None, None]
    b = store(np.maximum(a, 0))
    c = store(np.einsum("niyx,oi->noyx", b, WEIGHTS["second"][..., 0, 0]))
    e = store(b + store(1 / (1 + np.exp(-c))))
    g = e.reshape(-1, 4, 2, 2, 2, 2).max((3, 5)).reshape(-1, 16)
    i = store(np.maximum(g @ WEIGHTS["third"], 0))
    return store(i @ WEIGHTS["last"].T + WEIGHTS["last_bias"])


def round_to_8_bits(array):
    scale = (array.max() - min(array.min(), 0)) / 255
    return np.rint(array / scale) * scale


def rms(array):
    return np.sqrt(np.mean(np.square(array)))


# The imported model has the file's weights, and differs from it only in that it does not round its activations.
ROUNDING_NOISE = rms(by_formula(round_to_8_bits) - by_formula(lambda array: array))
FLOAT32_NOISE = 1e-6  # Two steps of float32 at the size of the outputs.


def check(data, theirs, noise=ROUNDING_NOISE):
    with pytest.warns(UserWarning, match="quantized") as said:
        net = mt.TrainModel(mt.make_trainable(data, optimizer=mt.Adam(0.01), quantize_aware=False))
    assert len(said) == 1
    error = net.predict(X) - theirs
    # The root mean square of 192 random errors varies by 5%, and the mean of 64 by an eighth. These are 5 such sigmas.
    assert rms(error) < 1.25 * noise
    assert np.abs(error.mean(0)).max() < 5 / 8 * noise
    assert np.abs(error).max() < 5 * noise
    assert sum(x.size for x in net.get_weights(trainable=True).values()) >= sum(x.size for x in WEIGHTS.values())
    losses = net.fit(X, Y, epochs=30, verbose=0)["loss"]
    assert losses[-1] < losses[0] / 3
    return net


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_onnx_runtimes_files(kind, per_channel, tmp_path):
    onnx.save(NET, given := tmp_path / "net.onnx")
    path, types = tmp_path / "small.onnx", quantization.QuantType
    if kind == "dynamic":
        quantization.quantize_dynamic(given, path, per_channel=per_channel, weight_type=types.QUInt8)
    else:
        options = {"per_channel": per_channel, "reduce_range": True, "activation_type": types.QUInt8}
        quantization.quantize_static(given, path, Rows(), quantization.QuantFormat[kind], **options)
    net = check(path, in_onnx_runtime(path.read_bytes(), X)[0])
    assert {name.removesuffix("_Transposed") for name in net.get_weights()} == WEIGHTS.keys()


@pytest.mark.parametrize("quantize", [True, "full"])
@pytest.mark.parametrize(("kind", "run"), [("tflite", in_litert), ("onnx", in_onnx_runtime)])
def test_our_own_exports(kind, run, quantize):
    options = {"calibration": X} if quantize == "full" else {}
    data = mt.TrainModel(mt.make_trainable(NET.SerializeToString())).export_bytes(
        format=kind, quantize=quantize, **options
    )
    check(data, run(data, X)[0], ROUNDING_NOISE if quantize == "full" else FLOAT32_NOISE)


def test_int8_weights_leave_the_inputs_of_onnx_runtime_exact():
    """One large feature would take the whole range of a kernel that rounds its inputs."""
    constants = weights(first=(32, 32), last=(8, 32))
    constants["first"][0] = 0.001
    body = "h = MatMul (x, first) m = ReduceMean <axes = [1], keepdims = 0> (h) y = Gemm <transB = 1> (m, last)"
    x = np.random.default_rng(0).normal(size=(4, 2, 32)).astype(np.float32)
    x[..., 0] = 1013
    net = mt.TrainModel(
        mt.make_trainable(model("float[N, 2, 32] x", body, constants, "float[N, 8] y", 17).SerializeToString())
    )
    wanted = mt.Model(net.export_bytes(quantize=True)).predict(x)
    for kind, run in (("onnx", in_onnx_runtime), ("tflite", in_litert)):
        (found,) = run(net.export_bytes(format=kind, quantize=True), x)
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The model is quantized")
@pytest.mark.parametrize(("kind", "run"), [("tflite", in_litert), ("onnx", in_onnx_runtime)])
def test_a_converted_file_rounds_as_its_runtime_does(kind, run):
    data = mt.TrainModel(mt.make_trainable(NET.SerializeToString())).export_bytes(
        format=kind, quantize="full", calibration=X
    )
    x = 1.2 * X  # Some of these are clipped.
    error = mt.Model(mt.convert(data)).predict(x) - run(data, x)[0]
    # A number that is nearly halfway between two steps may go either way, and change a few results by a step.
    assert np.mean(np.abs(error) > 1e-4) < 0.05
