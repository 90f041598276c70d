"""`composites_1` has a model whose table of composites has version 1. Run as a program, this writes it."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from export.runners import RUNNERS
from onnx import numpy_helper, parser

import mslite_train as mt
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import read_manifest

PATH = Path(__file__).parent / "composites_1" / "tagger.ms"
SHAPES = {"w": (1, 32, 2), "r": (1, 32, 8), "scale": (8,), "shift": (8,), "head": (8, 3)}


def source(weights=None):
    """Has a resize, an LSTM with a dynamic length, a layer norm, attention and a tanh."""
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2, T] x) => (float[N, 3] y)
        <float[3] twice = {1, 1, 2}, int64[1] one = {1}, float root = {0.35}> {
            longer = Resize <mode = "linear"> (x, , twice)
            steps = Transpose <perm = [2, 0, 1]> (longer)
            sequence = LSTM <hidden_size = 8> (steps, w, r)
            squeezed = Squeeze (sequence, one)
            features = Transpose <perm = [1, 0, 2]> (squeezed)
            normalized = LayerNormalization (features, scale, shift)
            keys = Transpose <perm = [0, 2, 1]> (normalized)
            products = MatMul (normalized, keys)
            scores = Mul (products, root)
            probabilities = Softmax (scores)
            attended = MatMul (probabilities, normalized)
            pooled = ReduceMean <axes = [1], keepdims = 0> (attended)
            squashed = Tanh (pooled)
            y = MatMul (squashed, head)
        }""")
    for name, shape in SHAPES.items():
        initial = np.float32(np.sin(np.arange(np.prod(shape)) * len(name) + 1)).reshape(shape)
        net.graph.initializer.append(numpy_helper.from_array(weights[name] if weights else initial, name))
    return net.SerializeToString()


def logits(x, weights=None):
    return onnxruntime.InferenceSession(source(weights)).run(None, {"x": x})[0]


def test_its_table_is_read():
    table = read_manifest(msfile.read(PATH.read_bytes())).composites
    assert {"recurrent", "norm", "attention", "tanh", "cross_entropy"} == {entry.kind for entry in table.entries}


@pytest.mark.parametrize("length", [1, 3])
def test_it_trains_at_each_length(length):
    x, labels = np.random.default_rng(0).normal(size=(2, 2, length)).astype(np.float32), [0, 2]

    def loss(weights=None):
        scores = logits(x, weights).astype(float)
        return np.mean(np.logaddexp.reduce(scores, 1) - scores[[0, 1], labels])

    model, untuned = mt.TrainModel(PATH), mt.TrainModel(PATH, tune=False)
    assert model.step(x, labels) == pytest.approx(loss(), abs=1e-5)
    untuned.step(x, labels)
    weights = model.get_weights()
    assert loss(weights) < loss()
    for name, expected in untuned.get_weights().items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("kind", "length"), [("ms", 2), ("onnx", 9), ("tflite", 9)])
def test_its_network_exports(kind, length):
    x = np.random.default_rng(0).normal(size=(3, 2, length)).astype(np.float32)
    (found,) = RUNNERS[kind](mt.TrainModel(PATH).export_bytes(format=kind), x)
    np.testing.assert_allclose(found, logits(x), atol=1e-4)


if __name__ == "__main__":
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_bytes(mt.make_trainable(source(), optimizer=mt.SGD(0.01), batch_size=2, input_shapes={"x": (2, 2, 3)}))
