"""`mt.Model` runs, evaluates and exports any source as it is. ONNX Runtime and LiteRT are the references."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from export.runners import RUNNERS, in_litert, in_onnx_runtime

import mslite_train as mt
from mslite_train.cli import main

RANDOM = np.random.default_rng(0)


def source(signature, body, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> net {signature} {{ {body} }}')
    for name, shape in weights.items():
        array = np.random.default_rng(1).normal(size=shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


DENSE = source("(float[n,4] x) => (float[n,3] y)", "h = MatMul(x, a) r = Relu(h) y = MatMul(r, b)", a=(4, 8), b=(8, 3))
X = RANDOM.normal(size=(40, 4)).astype("f4")
(Y,) = in_onnx_runtime(DENSE, X)


@pytest.fixture(scope="module")
def sources():
    trainable = mt.make_trainable(DENSE, batch_size=8)
    return {
        "onnx": DENSE,
        "tflite": mt.TrainModel(trainable).export_bytes(format="tflite", batch_size=1),
        "converted": mt.convert(DENSE),
        "exported": mt.TrainModel(trainable).export_bytes(),
        "training": trainable,
    }


@pytest.mark.parametrize("kind", ["onnx", "tflite", "converted", "exported", "training"])
def test_each_source_predicts_evaluates_and_exports(sources, kind):
    model = mt.Model(sources[kind])
    np.testing.assert_allclose(model.predict(X), Y, atol=1e-5)
    labels = np.where(np.arange(40) < 10, Y.argmin(1), Y.argmax(1))
    assert model.evaluate(X, labels)["accuracy"] == np.mean(labels == Y.argmax(1))
    for format in ("ms", "onnx", "tflite"):
        count = 1 if format == kind == "tflite" else 5  # That file keeps its static batch size.
        (found,) = RUNNERS[format](model.export_bytes(format=format), X[:count])
        np.testing.assert_allclose(found, Y[:count], atol=1e-5)


def test_a_net_without_parameters_goes_to_c():
    front = source("(float[n,4] x) => (float[n,4] y)", "p = Mul(x, x) y = Log(p)")
    (found,) = RUNNERS["c"](mt.Model(mt.convert(front)).export_bytes(format="c"), X[:1])
    np.testing.assert_allclose(found, np.log(X[:1] ** 2), atol=1e-5)


def test_an_export_has_all_options():
    model = mt.Model(DENSE)
    data = model.export_bytes(format="tflite", quantize="full", calibration=X, batch_size=40)
    assert np.abs(in_litert(data, X)[0] - Y).max() < 0.05 * np.abs(Y).max()
    assert in_onnx_runtime(model.export_bytes(format="onnx", outputs="r"), X)[0].shape == (40, 8)
    with pytest.raises(mt.InputError, match="no tensor 'q'"):
        model.export_bytes(outputs="q")
    with pytest.raises(mt.InputError, match="for a training model"):
        model.export_bytes(optimize=False)


def test_dynamic_dimensions_stay_dynamic():
    data = source("(float[n,2,t] x) => (float[n,3,u] y)", "y = Conv(x, w)", w=(3, 2, 3))
    with pytest.raises(mt.InputError, match="input_shapes"):
        mt.Model(data)
    model = mt.Model(data, input_shapes={"x": (1, 2, 8)})
    exported = model.export_bytes(format="tflite")
    for shape in ((2, 2, 8), (3, 2, 13), (1, 2, 5)):
        x = RANDOM.normal(size=shape).astype("f4")
        (wanted,) = in_onnx_runtime(data, x)
        np.testing.assert_allclose(model.predict(x), wanted, atol=1e-5)
        np.testing.assert_allclose(in_litert(exported, x)[0], wanted, atol=1e-5)


def test_evaluate_reads_each_kind_of_output():
    model = mt.Model(DENSE)
    assert model.evaluate(X, Y + 2, metrics=["mae"]) == pytest.approx({"mae": 2})
    assert model.evaluate(X, Y + 2, loss=lambda y, p: ((y - p) ** 2).mean(1)) == pytest.approx({"loss": 4})
    with pytest.raises(mt.InputError, match="not a classifier"):
        model.evaluate(X, Y)
    with pytest.raises(mt.InputError):
        model.evaluate(X, np.full(40, 3))
    binary = source("(float[n,4] x) => (float[n,1] y)", "h = MatMul(x, a) y = Sigmoid(h)", a=(4, 1))
    is_positive = in_onnx_runtime(binary, X)[0][:, 0] > 0.5
    assert mt.Model(binary).evaluate(X, is_positive.astype(int), metrics="auc") == {"accuracy": 1, "auc": 1}


def test_a_source_that_has_changed_is_not_exported(tmp_path):
    path = Path(tmp_path, "net.onnx")
    path.write_bytes(DENSE)
    model = mt.Model(path)
    os.remove(path)
    np.testing.assert_allclose(model.predict(X), Y, atol=1e-5)
    with pytest.raises(mt.ModelError, match="changed or removed"):
        model.export_bytes()


def test_the_commands_take_any_source(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.onnx").write_bytes(DENSE)
    np.savez("classes.npz", x=X, y=Y.argmax(1))
    np.savez("numbers.npz", x=X, y=Y + 2)
    assert not main(["export", "net.onnx", "net.tflite"])
    assert not main(["predict", "net.tflite", "classes.npz", "-o", "y.npy"])
    np.testing.assert_allclose(np.load("y.npy"), Y, atol=1e-5)
    assert not main(["evaluate", "net.tflite", "classes.npz"])
    assert not main(["evaluate", "net.onnx", "numbers.npz", "--metrics", "mae"])
    assert capsys.readouterr().out.split() == ["accuracy", "1", "mae", "2"]
