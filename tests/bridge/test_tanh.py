"""tanh is right to rounding on each way to run it, against NumPy in float64."""

import numpy as np
import pytest
from linear_net import Builder
from onnx import TensorProto, helper, load_from_string, numpy_helper
from support import OFFICIAL, run_python

import mslite_train as mt
from mslite_train import capi
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import Activation
from mslite_train.runtime.open_model import native_of

SMALL = np.geomspace(1e-30, 1, 500)
X = np.concatenate([np.linspace(-12, 12, 3001), SMALL, -SMALL, [0, 3e4, -1e10, 3e38, np.inf, -np.inf]]).astype("f4")[
    None
]
RIGHT = np.tanh(X.astype(float))
bundled_only = pytest.mark.skipif(OFFICIAL, reason="It is about the bridge.")


def source(nodes, size, **weights):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", size]) for name in "xy")
    stored = [numpy_helper.from_array(np.float32(array), name) for name, array in weights.items()]
    nodes = [helper.make_node(op, inputs.split(), [output]) for op, inputs, output in nodes]
    graph = helper.make_graph(nodes, "net", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


LAYER = source([("MatMul", "x w", "h"), ("Tanh", "h", "y")], 4, w=np.eye(4) * 3)


def operators(data):
    return [node.op for node in msfile.read(data).nodes]


@pytest.mark.parametrize("tune", ["0", "1"])
def test_a_converted_model(tune, monkeypatch):
    monkeypatch.setenv("MSLITE_TUNE", tune)
    got = mt.Model(mt.convert(source([("Tanh", "x", "y")], X.size))).predict(X)
    np.testing.assert_allclose(got, RIGHT, rtol=2e-6 if tune == "1" else 5e-7)  # The tuned plan's documented bound.
    assert np.abs(got).max() == 1


@bundled_only
def test_the_file_needs_no_help_from_the_bridge(tmp_path):
    """With the wheel's library loaded first, its kernels find their own tanh, as those of any other runtime do."""
    net = Builder()
    x = net.tensor("x", X.shape)
    y = net.node("tanh", "Activation", x, activation_type=Activation.TANH)
    (tmp_path / "bare.ms").write_bytes(msfile.write(net.graph([x], [y])))
    (tmp_path / "ours.ms").write_bytes(mt.convert(source([("Tanh", "x", "y")], X.size)))
    np.save(tmp_path / "x.npy", X)
    code = f"""
        import ctypes, os, numpy as np
        from mslite_train import Model, capi
        from mslite_train.capi.runtime import BUNDLED
        for name in ["mindspore_glog.so.0", "mindspore_core.so", "mslite_converter_plugin.so", "opencv_core.so.4.5",
                     "opencv_imgproc.so.4.5", "opencv_imgcodecs.so.4.5", "mindspore_converter.so"]:
            ctypes.CDLL(str(BUNDLED / ("lib" + name)))
        os.chdir({str(tmp_path)!r})
        x = np.load("x.npy")
        raw = [capi.Model(name).predict([capi.Tensor("", x)])[0].read() for name in ("bare.ms", "ours.ms")]
        np.save("y.npy", [*raw, Model("bare.ms").predict(x)])
    """
    done = run_python(code, MSLITE_TUNE=0)
    assert done.returncode == 0, done.stderr
    bare, ours, mended = np.load(tmp_path / "y.npy")
    assert np.abs(bare - RIGHT)[0, :3001].max() > 5e-5
    np.testing.assert_allclose([ours, mended], [RIGHT, RIGHT], rtol=5e-7)


@pytest.mark.parametrize("tune", ["0", "1"])
def test_a_nan_that_the_net_makes_stays_one(tune, monkeypatch):
    monkeypatch.setenv("MSLITE_TUNE", tune)
    model = mt.Model(mt.convert(source([("Log", "x", "h"), ("Tanh", "h", "y")], 3)))
    np.testing.assert_allclose(model.predict([[-1, 0, 2]]), [[np.nan, -1, 0.6]], rtol=1e-6)


@bundled_only
def test_the_tuned_plan_runs_one_tanh_for_the_workaround(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)
    model = mt.TrainModel(mt.make_trainable(LAYER, loss="mse", batch_size=2))
    steps = native_of(model).profile(lambda: model.predict(np.ones((2, 4))))
    labels = "+".join(label for _, label, _ in steps)
    assert "Tanh" in labels
    assert "DivFusion" not in labels


def test_the_workaround_is_written_once_and_only_where_it_helps():
    once = mt.convert(LAYER)
    assert operators(mt.convert(once)) == operators(once)
    model = mt.TrainModel(mt.make_trainable(once, loss="mse", batch_size=2))
    exported = load_from_string(model.export_bytes(format="onnx"))
    assert [node.op_type for node in exported.graph.node if node.op_type not in ("MatMul", "Gemm")] == ["Tanh"]
    samples = np.random.default_rng(0).normal(size=(8, 4))
    assert "DivFusion" not in operators(model.export_bytes(quantize="full", calibration=samples))


@bundled_only
def test_the_tanh_inside_the_librarys_lstm():
    """With open gates and no memory, a cell gives tanh(tanh(x)) and keeps tanh(x)."""
    x = np.linspace(-8, 8, 400, dtype="f4").reshape(1, -1, 1)
    net = Builder()
    given, zeros = net.tensor("x", x.shape), net.constant("zeros", np.zeros_like(x))
    weights = net.constant("w", [[[0], [0], [0], [1]]]), net.constant("r", np.zeros((1, 4, 1)))
    bias = net.constant("b", [[50, 50, 0, 0, 0, 0, 0, 0]])
    outputs = tuple(net.tensor(name) for name in ("y", "hidden", "cell"))
    net.nodes.append(msfile.Node("lstm", "LSTM", (given, *weights, bias, zeros, zeros), outputs))
    with capi.Model(msfile.write(net.graph([given], outputs))) as model:
        cell = model.predict([capi.Tensor("", x)])[2].read()
    np.testing.assert_allclose(cell, np.tanh(x.astype(float)), rtol=1e-6)
