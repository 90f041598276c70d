"""MediaPipe's custom operators, against what its release 0.10.14 gave in benchmarks/mediapipe_runtime.py."""

from array import array

import flatbuffers.flexbuffers
import numpy as np
import pytest
from export.runners import in_litert, in_onnx_runtime
from support import TESTS
from tflite_parts import Net, schema, table

import mslite_train as mt
from mslite_train.formats.flexbuffer import read_map

SHAPE = (1, 4, 6, 2)
X = np.random.RandomState(0).uniform(0, 4, (3, *SHAPE[1:])).astype(np.float32)
RECORDED = TESTS / "compiler/mediapipe_outputs.npz"  # By the name of each net, its outputs for X.
SAME, VALID = 1, 2
CROP = {
    "subset_idxs": array("i", [0, 3, 4, 9, 15]), "left_rotation_idx": 2, "right_rotation_idx": 7,
    "target_rotation_radians": 0.5, "output_width": 5, "output_height": 3, "scale_x": 1.5, "scale_y": 0.75,
}  # fmt: skip


def add_custom(net, name, inputs, outputs, options=b"", version=1):
    net.operator("CUSTOM", inputs, outputs.split()[0])
    net.codes[-1] = table("OperatorCode", builtinCode=32, deprecatedBuiltinCode=32, customCode=name, version=version)
    net.operators[-1].outputs = [net.index(output) for output in outputs.split()]
    net.operators[-1].customOptions = list(bytes(options))
    return net


def with_first_layer():
    """Return a net whose tensor "h" is its input, after a layer that can train."""
    net = Net().tensor("x", SHAPE).tensor("h", SHAPE)
    net.constant("filters", np.eye(2, dtype=np.float32).reshape(2, 1, 1, 2)).constant("bias", np.zeros(2, np.float32))
    return net.operator("CONV_2D", "x filters bias", "h", "Conv2D", strideH=1, strideW=1)


def reshape(net, source, name, shape):
    net.tensor(name, shape).constant(f"{name}_shape", np.int32(shape))
    return net.operator("RESHAPE", f"{source} {name}_shape", name)


def transposed_convolution(padding, size, output_shape):
    random = np.random.RandomState(1)
    net = with_first_layer().tensor("y", output_shape)
    net.constant("w", np.float32(random.randn(3, *size, 2))).constant("b", np.float32(random.randn(3)))
    return add_custom(net, "Convolution2DTransposeBias", "h w b", "y", np.int32([padding, 3, 2]).tobytes())


def pool_and_unpool():
    options = np.int32([SAME, 3, 2, 3, 2, 0, 0, 0, 0, 0]).tobytes()
    net = with_first_layer().tensor("maxima", (1, 2, 2, 2)).tensor("indices", (1, 2, 2, 2)).tensor("y", SHAPE)
    add_custom(net, "MaxPoolingWithArgmax2D", "h", "maxima indices", options)
    return add_custom(net, "MaxUnpooling2D", "maxima indices", "y", options)


def resampler():
    net = with_first_layer().constant("shift", np.float32([0.75])).tensor("points", SHAPE).tensor("y", SHAPE)
    return add_custom(net.operator("SUB", "h shift", "points", "Sub"), "Resampler", "h points", "y")


def with_matrix(options=CROP, version=2):
    net = reshape(with_first_layer(), "h", "landmarks", (1, 16, 3)).tensor("matrix", (1, 4, 4))
    encoded = flatbuffers.flexbuffers.Dumps(options)
    return add_custom(net, "Landmarks2TransformMatrix", "landmarks", "matrix", encoded, version)


def crop():
    options = flatbuffers.flexbuffers.Dumps({"output_height": 3, "output_width": 5})
    return add_custom(with_matrix().tensor("y", (1, 3, 5, 2)), "TransformTensorBilinear", "h matrix", "y", options, 2)


def transformed_landmarks(**changes):
    net = with_matrix(**changes).tensor("y", (1, 16, 3))
    return add_custom(net, "TransformLandmarks", "landmarks matrix", "y", version=2)


NETS = {
    "same": lambda: transposed_convolution(SAME, (4, 4), (1, 8, 18, 3)),
    "odd_same": lambda: transposed_convolution(SAME, (3, 5), (1, 8, 18, 3)),
    "valid": lambda: transposed_convolution(VALID, (3, 2), (1, 9, 17, 3)),
    "unpool": pool_and_unpool,
    "resampler": resampler,
    "crop": crop,
    "landmarks": transformed_landmarks,
}


@pytest.mark.parametrize("name", NETS)
def test_an_operator_predicts_as_in_mediapipe_and_trains(name):
    with np.load(RECORDED) as recorded:
        expected = recorded[name]
    model = mt.TrainModel(mt.make_trainable(NETS[name]().file(), loss="mse", optimizer=mt.SGD(1e-4), batch_size=3))
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-4)
    np.testing.assert_allclose(in_onnx_runtime(model.export_bytes(format="onnx"), X)[0], expected, atol=1e-4)
    first_loss = model.step(X, expected + 1)
    assert model.step(X, expected + 1) < first_loss


@pytest.mark.parametrize(("training", "export"), [({}, {}), ({"num_classes": 5}, {}), ({}, {"batch_size": 3})])
def test_an_export_has_the_custom_transposed_convolution(training, export):
    """LiteRT runs it through XNNPACK."""
    net = transposed_convolution(SAME, (2, 3), (1, 8, 18, 3))
    model = mt.TrainModel(mt.make_trainable(net.file(), loss="mse", batch_size=3, **training))
    model.step(X, model.predict(X) + 1)
    data = model.export_bytes(format="tflite", **export)
    codes = schema.ModelT.InitFromPackedBuf(data, 0).operatorCodes
    assert {code.customCode or code.builtinCode for code in codes} == {
        schema.BuiltinOperator.CONV_2D,
        b"Convolution2DTransposeBias",
    }
    x = X[: export.get("batch_size", 1)]
    np.testing.assert_allclose(in_litert(data, x)[0], model.predict(x), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 1}, "only version 2"),
        ({"options": CROP | {"multiplier": 2.0}}, "it has the options"),
        ({"options": CROP | {"subset_idxs": [16]}}, "landmarks that do not exist"),
        ({"options": [1, 2]}, "damaged"),
    ],
)
def test_unknown_options_are_refused(changes, message):
    with pytest.raises(mt.ModelError, match=f"Landmarks2TransformMatrix.*{message}"):
        mt.convert(transformed_landmarks(**changes).file())


def test_a_flexbuffer_map_has_numbers_of_every_width():
    options = {"a": -3, "b": 70000, "c": 0.1, "d": [1, 300], "e": True, "f": array("f", [0.5, 2]), "g": []}
    assert read_map(bytes(flatbuffers.flexbuffers.Dumps(options))) == options | {"f": [0.5, 2]}
