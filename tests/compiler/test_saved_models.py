"""A saved training model as the source of `make_trainable`."""

from pathlib import Path

import numpy as np
import pytest
from export.runners import RUNNERS
from onnx_text import DENSE, DENSE_WEIGHTS, MLP, source, weights
from support import assert_same_weights, batch, model_path

import mslite_train as mt

HERE = Path(__file__).parent
NORM_WEIGHTS = weights(scale=6, shift=6, running_mean=6) | {"running_var": np.ones(6)}
NORMED = source(
    "float[N, 4] x",
    """
    a = Gemm <transB = 1> (x, body_weight, body_bias)
    n = BatchNormalization (a, scale, shift, running_mean, running_var)
    b = Dropout (n, rate, training)
    y = Gemm <transB = 1> (b, fc_weight, fc_bias)
    """,
    DENSE_WEIGHTS | NORM_WEIGHTS | {"rate": 0.3, "training": True},
    outputs="float[N, 3] y",
)
WIDE = source("float[N, 64] x", DENSE, weights(body_weight=(32, 64), body_bias=32, fc_weight=(3, 32), fc_bias=3))
X = np.random.default_rng(1).normal(size=(8, 4)).astype(np.float32)
Y = np.arange(8) % 3
GROUPS = {"fc*": mt.Adam(0.01, weight_decay=0.1, decoupled=True), "*": mt.SGD(0.1, momentum=0.9)}


def some_batch(model, seed):
    return [array % 3 if array.dtype.kind == "i" else array for array in batch(model.inputs, seed)]


def saved(path, net, **options):
    with mt.TrainModel(mt.make_trainable(net, **{"batch_size": 8} | options)) as model:
        for seed in range(3):
            model.step(*some_batch(model, seed))
        model.learning_rate /= 2
        model.save(path / "saved.ms")
    return path / "saved.ms"


def assert_same_steps(first, second):
    one, other = mt.TrainModel(first, seed=0), mt.TrainModel(second, seed=0)
    assert one.inputs == other.inputs
    for seed in range(3):
        assert other.step(*some_batch(one, seed)) == pytest.approx(one.step(*some_batch(one, seed)), rel=1e-6)
    assert_same_weights(other.get_weights(), one.get_weights(), 1e-6)


@pytest.mark.parametrize(
    ("net", "options"),
    [
        (NORMED, {"loss": mt.losses.CrossEntropy(label_smoothing=0.1, weight=[1, 2, 3]), "clip_norm": 0.1}),
        (NORMED, {"optimizer": GROUPS, "freeze_statistics": True, "loss": mt.losses.Huber(delta=0.2)}),
        (NORMED, {"trainable": ["fc*", "scale"], "batch_size": 5}),
        (WIDE, {"lora": mt.LoRA(2, dropout=0.2), "quantize_frozen": True}),
        (MLP, {"quantize_aware": True, "calibration": X}),
        (HERE.parent / "compatibility" / "compiled.keras", {}),
    ],
    ids=["loss", "groups", "frozen", "adapters", "rounding", "keras"],
)
def test_without_arguments_it_takes_the_same_steps(tmp_path, net, options):
    path = saved(tmp_path, net, **options)
    assert_same_steps(path, mt.make_trainable(path))


def test_a_grown_head_goes_on_as_sgd_with_momentum_does(tmp_path):
    """The reference is momentum's own rule, in NumPy, with velocities of zero for the new class."""
    model = mt.TrainModel(mt.make_trainable(MLP, batch_size=8, optimizer=mt.SGD(0.1, momentum=0.9)))
    model.set_class_names(["a", "b", "c"])
    velocities = model.gradients(X, Y)
    model.step(X, Y)
    model.save(tmp_path / "saved.ms")
    grown = mt.TrainModel(mt.make_trainable(tmp_path / "saved.ms", num_classes=4, keep_head=True))
    assert list(grown.class_names) == ["a", "b", "c", "(class 3)"]
    np.testing.assert_allclose(grown.predict(X)[:, :3], model.predict(X), atol=1e-6)
    labels = np.arange(8) % 4
    expected = grown.get_weights()
    for name, gradient in grown.gradients(X, labels).items():
        gradient[: len(velocities[name])] += 0.9 * velocities[name]
        expected[name] -= 0.1 * gradient
    grown.step(X, labels)
    assert_same_weights(grown.get_weights(), expected, 1e-6)


def test_adam_starts_anew_when_a_layer_begins_to_train(tmp_path):
    model = mt.TrainModel(mt.make_trainable(saved(tmp_path, MLP, trainable="fc*"), trainable="*"))
    before = model.get_weights()
    model.step(X, Y)
    for name, array in model.get_weights().items():  # Adam's first step moves each number by the learning rate.
        np.testing.assert_allclose(np.abs(array - before[name]), 0.0005, rtol=0.01)


def test_arguments_replace_what_it_has(tmp_path):
    path = saved(tmp_path, NORMED, freeze_statistics=True, trainable="fc*")
    options = {"batch_size": 16, "loss": "mse", "optimizer": mt.SGD(0.1), "freeze_statistics": False, "trainable": "*"}
    direct = mt.TrainModel(mt.make_trainable(NORMED, **options))
    direct.set_weights(mt.TrainModel(path).get_weights())
    direct.save(tmp_path / "direct.ms")
    assert_same_steps(tmp_path / "direct.ms", mt.make_trainable(path, **options))


def test_a_single_score_grows_into_classes(tmp_path):
    path = saved(tmp_path, MLP, num_classes=1, loss="binary_cross_entropy")
    model = mt.TrainModel(mt.make_trainable(path, num_classes=3, keep_head=True))
    np.testing.assert_allclose(model.predict(X)[:, 1:2], mt.TrainModel(path).predict(X), atol=1e-6)
    assert np.isfinite(model.step(X, Y))


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_it_goes_back_into_its_source_after_growing_twice(tmp_path, kind):
    net = NORMED if kind == "onnx" else mt.Model(MLP).export_bytes(format="tflite")
    path = saved(tmp_path, net)
    for classes in (4, 5):
        path = saved(tmp_path, path, num_classes=classes, keep_head=True)
    model = mt.TrainModel(path)
    data = model.export_bytes(format=kind, in_place=True)
    if kind == "onnx":  # The source's dropout acts in its own runtime too, so only its layers are compared.
        assert b"BatchNormalization" in data
        np.testing.assert_allclose(mt.Model(data).predict(X), model.predict(X), atol=1e-5)
    else:
        np.testing.assert_allclose(RUNNERS[kind](data, X)[0], model.predict(X), atol=1e-5)


def test_a_function_has_to_be_passed_again(tmp_path):
    def loss(labels, outputs):
        return ((labels - outputs) ** 4).mean(-1)

    path = saved(tmp_path, MLP, loss=loss)
    with pytest.raises(mt.ModelError, match=r"its loss is a function.*Pass loss="):
        mt.make_trainable(path)
    assert_same_steps(path, mt.make_trainable(path, loss=loss))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": mt.LoRA()}, "has adapters already"),
        ({"calls": 2}, "too late to pass calls="),
        ({"input_shapes": {"x": (8, 5)}}, "only the size 4 along axis 1"),
    ],
)
def test_what_cannot_change_is_refused(options, message):
    with pytest.raises(mt.ModelError, match=message):
        mt.make_trainable(mt.make_trainable(MLP, lora=mt.LoRA(2)), **options)


def test_a_model_of_mindspore_is_refused():
    with pytest.raises(mt.ModelError, match="without a stored network"):
        mt.make_trainable(model_path("mlp_sgd"))
