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


def check(data, theirs):
    with pytest.warns(UserWarning, match="quantized") as said:
        net = mt.TrainModel(mt.make_trainable(data, optimizer=mt.Adam(0.01)))
    assert len(said) == 1
    np.testing.assert_allclose(net.predict(X), theirs, atol=0.05 * np.ptp(theirs))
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
    check(data, run(data, X)[0])
