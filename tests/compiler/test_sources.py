"""Each format, from Python and from the shell."""

import contextlib
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_text import DENSE, DENSE_WEIGHTS, MLP, evaluate, model, source, weights
from support import TESTS, batch, open_model, run_python

import mslite_train as mt
from mslite_train.cli import main
from mslite_train.compiler.frontends import converter

KERAS = Path(__file__).with_name("keras_classifier.tflite")
X = np.random.default_rng(0).normal(size=(5, 4))


def test_tflite_converts_and_trains_as_in_keras():
    """Its convolutions share one bias of zeros in the file, and it ends in a softmax."""
    keras = np.load(KERAS.with_suffix(".npz"))
    with mt.Model(mt.convert(KERAS)) as converted:
        np.testing.assert_allclose(converted.predict(keras["images"]), keras["before"], atol=1e-5)
    with mt.TrainModel(mt.make_trainable(KERAS, optimizer=mt.SGD(0.05), batch_size=8)) as net:
        losses = [net.step(keras["images"], keras["labels"]) for _ in range(10)]
        np.testing.assert_allclose(losses, keras["losses"], atol=1e-4)
        with mt.Model(net.export_bytes()) as exported:
            exported.resize(3)
            np.testing.assert_allclose(exported.predict(keras["images"]), keras["after"], atol=1e-4)


def test_tflite_gets_a_new_head():
    with mt.TrainModel(mt.make_trainable(KERAS.read_bytes(), num_classes=3, batch_size=2)) as net:
        chances = net.predict(np.ones((4, 8, 8, 1)))
    assert chances.shape == (4, 3)
    np.testing.assert_allclose(chances.sum(1), 1, atol=1e-5)


def test_mindir_converts_and_trains():
    path = KERAS.with_name("mindspore_net.mindir")
    x, y = np.load(path.with_suffix(".npz")).values()
    with mt.Model(mt.convert(path)) as converted:
        np.testing.assert_allclose(converted.predict(x), y, atol=1e-5)
    data = mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.01), batch_size=1)
    with mt.TrainModel(data) as net:
        first, second = (net.step(x[:1], y[:1] + 1) for _ in range(2))
    assert second < first == pytest.approx(1, abs=1e-5)


def test_the_export_of_a_mindspore_model_trains_as_the_model_does():
    with open_model("mlp_sgd") as original:
        optimizer = mt.SGD(original.learning_rate)
        data = mt.make_trainable(original.export_bytes(), optimizer=optimizer, batch_size=original.batch_size)
        with mt.TrainModel(data) as remade:
            for seed in range(2):
                arrays = batch(original.inputs, seed)
                assert remade.step(*arrays) == pytest.approx(original.step(*arrays), abs=1e-5)


def test_external_data_is_found_beside_the_file(tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(
        model("float[N, 4] x", DENSE, DENSE_WEIGHTS), path, save_as_external_data=True, location="w", size_threshold=0
    )
    with mt.Model(mt.convert(path)) as converted:
        assert [info.name for info in converted.inputs + converted.outputs] == ["x", "y"]
        np.testing.assert_allclose(converted.predict(X), evaluate("float[N, 4] x", DENSE, DENSE_WEIGHTS, X), atol=1e-4)
    with pytest.raises(mt.ModelError, match="pass its path"):
        mt.convert(path.read_bytes())
    (tmp_path / "w").unlink()
    with pytest.raises(mt.ModelError, match="external data"):
        mt.convert(path)


def test_open_sizes_besides_the_batch_must_be_given():
    data = source("float[N, L] x", "y = Relu (x)", {})
    with pytest.raises(mt.InputError, match="input_shapes"):
        mt.convert(data)
    with mt.Model(mt.convert(data, input_shapes={"x": (2, 4)})) as converted:
        np.testing.assert_allclose(converted.predict(X), X.clip(0), atol=1e-6)


def test_masks_integers_and_several_outputs():
    body = "big = Greater (n, two) both = And (keep, big) y = Where (both, x, low) z = Dropout (y, half, on)"
    constants = {"two": 2, "low": np.float32(-7), "half": np.float32(0.5), "on": True}
    data = source("float[N, 4] x, int64[N, 1] n, bool[N, 4] keep", body, constants, "float[] z, bool[] both")
    n, keep = np.arange(5)[:, None], X > 0
    with mt.Model(mt.convert(data)) as converted:
        z, both = converted.predict(X, n, keep)
    np.testing.assert_array_equal(both, keep & (n > 2), strict=True)
    np.testing.assert_allclose(z, np.where(both, X, -7), atol=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"hello", "no Keras, ONNX, TFLite, MindIR or .ms"),
        (b"PK\x03\x04", "cut short"),
        (b"PK\x05\x06" + bytes(18), "no Keras"),
        (MLP[:-40], "cut short"),
        (KERAS.read_bytes()[:500], "damaged"),
        (b"\n\x01" + bytes(50), "converter"),
        (source("float[N, 4] x", "y = Det (x)", {}), "Det node.*not supported"),
        (source("float[N, 4] x", "y = Add (x, w)", {}), "reads 'w'"),
        (source("float[N, 1, 3, 3] x", "y = Conv (x, w)", weights(w=(1, 1, 2, 2, 2))), "do not fit"),
        (source("float[N, 4] x", "y = Relu <slope = 2> (x)", {}), "unknown attribute 'slope'"),
        (source("float[N, 4] x", "y = Add <broadcast = 1, axis = 0> (x, x)", {}, opset=6), "=. is not supported"),
        (source("float[N, 4] x", "y = Relu (x)", {}, opset=99), "opset 99"),
        (source("string[N, 4] x", "y = Identity (x)", {}), "STRING"),
        (source("float[N, 4] x", "y = other.Relu (x)", {}), "domain 'other'"),
        (3, "path or bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sources(data, message):
    with pytest.raises(mt.Error, match=message):
        mt.convert(data)


def test_damaged_onnx_files_give_a_model_or_an_error():
    random, refused = np.random.default_rng(0), 0
    for place, value in zip(random.integers(len(MLP), size=300), random.integers(128, size=300), strict=True):
        refused += 1
        with contextlib.suppress(mt.Error):
            mt.make_trainable(MLP[:place] + bytes([value]) + MLP[place + 1 :])
            refused -= 1
    assert 0 < refused < 300


def test_a_missing_converter_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(converter, "PROGRAM", tmp_path / "absent")
    with pytest.raises(mt.LoadError, match="bundled converter"):
        mt.convert(KERAS.with_name("mindspore_net.mindir"))
    assert mt.convert(KERAS)


def test_onnx_is_imported_only_for_onnx_files():
    done = run_python(f"import sys, mslite_train as mt; mt.convert({str(KERAS)!r}); print('onnx' in sys.modules)")
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_commands(tmp_path, capsys):
    given, result = tmp_path / "net.onnx", tmp_path / "net.ms"
    given.write_bytes(MLP)
    assert main(["convert", str(given), "-o", str(result), "--input-shape", "x=2,4"]) == 0
    with mt.Model(result) as converted:
        assert converted.inputs[0].shape == (2, 4)
    options = "--optimizer sgd --lr 0.25 --momentum 0.9 --batch-size 6 --num-classes 5 --trainable body_bias --loss mse"
    assert main(["prepare", str(given), str(result), *options.split()]) == 0
    with mt.TrainModel(result) as net:
        assert (net.learning_rate, net.inputs[1].shape) == (0.25, (6, 5))
        assert net.get_weights(trainable=True).keys() == {"body_bias", "fc_weight", "fc_bias"}
    assert main(["prepare", str(given), str(result), "--momentum", "0.9"]) == 1
    assert main(["convert", str(given), str(given)]) == 1
    assert re.search("--momentum does not apply.*\n.*named twice", capsys.readouterr().err)


def test_quickstart():
    done = run_python(
        f"import runpy; runpy.run_path({str(TESTS.parent / 'examples' / 'quickstart.py')!r}, run_name='__main__')"
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"exported model: ([\d.]+)%", done.stdout)[1]) >= 95


def test_a_state_with_its_batch_second_takes_any_number_of_samples():
    net = source("float[N, T] x, float[2, M, 4] state", "h = Gather (state, one) y = Add (x, h)", {"one": 1})
    x, state = weights(x=(3, 4), state=(2, 3, 4)).values()
    np.testing.assert_allclose(mt.Model(mt.convert(net, input_shapes={"x": (1, 4)})).predict(x, state), x + state[1])


def test_a_batch_norm_may_get_statistics_that_the_graph_computes():
    body = """
        mean = ReduceMean <keepdims = 0> (x, axes)
        variance = ReduceSumSquare <keepdims = 0> (x, axes)
        y = BatchNormalization (x, scale, shift, mean, variance)
    """
    constants = weights(scale=3, shift=3) | {"axes": [0, 2]}
    x = weights(x=(1, 3, 4))["x"]
    actual = mt.Model(source("float[1, 3, 4] x", body, constants)).predict(x)
    np.testing.assert_allclose(actual, evaluate("float[1, 3, 4] x", body, constants, x), atol=1e-5)
