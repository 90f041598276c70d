"""Training from .keras and .h5 files against Keras's own, and the way back."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from keras_nets import CLASSES, ROWS, build, follow, nets, predict, trainable

import mslite_train as mt

WAYS = {"keras": (keras, "keras"), "h5 of Keras 2": (tf_keras, "h5")}
pytestmark = pytest.mark.filterwarnings("ignore:.*(legacy|compiled|mask)")


def check(library, net, inputs, path):
    net.save(path)
    x = inputs(3)
    np.testing.assert_allclose(mt.Model(mt.convert(path)).predict(*x), predict(net, x), atol=1e-4)
    with trainable(path) as model:
        assert follow(library, net, model, inputs) < 1e-4
        model.export(path)
        ours = model.predict(*x)
    np.testing.assert_allclose(ours, predict(net, x), atol=2e-4)
    np.testing.assert_allclose(predict(library.models.load_model(path), x), ours, atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", nets(keras))
def test_it_follows_keras_and_goes_back(name, way, tmp_path):
    library, suffix = WAYS[way]
    check(library, *build(library, name), tmp_path / f"net.{suffix}")


@pytest.mark.parametrize("name", ["batch norm", "bidirectional", "nested", "depthwise"])
def test_h5_files_that_keras_3_wrote(name, tmp_path):
    check(keras, *build(keras, name), tmp_path / "net.h5")


def test_weights_have_keras_names_layouts_and_statistics(tmp_path):
    net = keras.Sequential([keras.Input((7, 7, 3)), layers.Conv2D(4, 3, name="conv")])
    for layer in layers.DepthwiseConv2D(2, depth_multiplier=2), layers.BatchNormalization(momentum=0.5):
        net.add(layer)
    for layer in layers.Conv2DTranspose(2, 3), layers.Reshape((-1, 2)), layers.Conv1D(3, 2), layers.Flatten():
        net.add(layer)
    net.add(layers.Dense(CLASSES, "softmax", kernel_regularizer="l2", name="dense"))
    net.save(path := tmp_path / "net.keras")
    random = np.random.default_rng(0)
    with trainable(path, batch_size=2) as model:
        follow(keras, net, model, lambda rows: [np.float32(random.normal(size=(rows, 7, 7, 3)))], steps=3)
        weights, x, y = model.get_weights(), np.float32(random.normal(size=(5, 7, 7, 3))), np.arange(5) % CLASSES
        assert weights.keys() == {weight.path.partition("/")[2] for weight in net.weights} >= {"dense/kernel"}
        for weight in net.weights:
            np.testing.assert_allclose(weights[weight.path.partition("/")[2]], weight.numpy(), atol=1e-5)
        assert model.evaluate(x, y)["loss"] == pytest.approx(net.evaluate(x, y, verbose=0), abs=1e-4)
        assert model.gradients(x[:2], y[:2])["conv/kernel"].shape == (3, 3, 3, 4)


def test_several_outputs_and_dicts(tmp_path):
    inputs = {"b": keras.Input((3,), name="first"), "a": keras.Input((2,), name="second")}
    hidden = layers.Dense(5, "relu")(layers.Concatenate()([*inputs.values()]))
    net = keras.Model(inputs, {"kind": layers.Dense(3, "softmax")(hidden), "box": layers.Dense(2)(hidden)})
    net.save(path := tmp_path / "net.keras")
    net.compile(keras.optimizers.SGD(0.05), {"kind": "sparse_categorical_crossentropy", "box": "mse"})
    random = np.random.default_rng(0)
    x = {name: np.float32(random.normal(size=(ROWS, tensor.shape[1]))) for name, tensor in inputs.items()}
    y = {"kind": np.arange(ROWS) % 3, "box": x["a"] * 2}
    with trainable(path, loss={"kind": "cross_entropy", "box": "mse"}) as model:
        losses = model.fit(x, y, epochs=5, verbose=0)["loss"]
    np.testing.assert_allclose(losses, net.fit(x, y, epochs=5, verbose=0).history["loss"], atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_a_base_that_is_called_with_training_false(way, tmp_path):
    library, suffix = WAYS[way]
    k, random = library.layers, np.random.default_rng(0)
    base = library.Sequential([library.Input((5,)), k.Dense(6), k.BatchNormalization(), k.Dropout(0.5)])
    net = library.Model(x := library.Input((5,)), k.Dense(CLASSES, "softmax")(base(x, training=False)))
    check(library, net, lambda rows: [np.float32(random.normal(size=(rows, 5)))], tmp_path / f"net.{suffix}")


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["3", "2"])
@pytest.mark.parametrize("renamed", [False, True])
def test_h5_weights_of_a_frozen_base_with_a_thawed_layer(library, renamed, tmp_path):
    k, x = library.layers, np.float32(np.random.default_rng(0).normal(size=(3, 4)))
    body = [k.Dense(4, "tanh"), k.BatchNormalization(), k.Dense(4, "tanh")]
    end = body[2](body[1](body[0](start := library.Input((4,)))))
    if renamed:
        setattr(body[0], "name" if library is keras else "_name", "other")
    base = library.Model(start, end)
    base.trainable, body[2].trainable = False, True
    net = library.Sequential([library.Input((4,)), base, k.Dense(2)])
    net.save(path := tmp_path / "net.h5")
    np.testing.assert_allclose(mt.Model(mt.convert(path)).predict(x), predict(net, [x]), atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_operations_between_layers(way, tmp_path):
    """In Keras 2 they drop a mask."""
    library, suffix = WAYS[way]
    k, start = library.layers, library.Input((6,), dtype="int32")
    y = k.Embedding(9, 6, mask_zero=True)(start) * 20.0
    if library is keras:
        a, b = keras.ops.split(y, [2], -1)
    else:
        a, b = tf.split(tf.nn.leaky_relu(tf.clip_by_value(y, -0.5, 0.7), alpha=0.3), [2, 4], -1)
    y = k.TimeDistributed(library.Model(inner := library.Input((4,)), k.Dense(2)(inner)))(b) + a
    net = library.Model(start, k.Dense(CLASSES, "softmax")(k.GlobalAveragePooling1D()(y)))
    check(library, net, lambda rows: [np.arange(6 * rows, dtype="i").reshape(-1, 6) % 5], tmp_path / f"net.{suffix}")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", ["sequential", "functional", "nested"])
@pytest.mark.parametrize("has_a_top", [True, False])
def test_a_new_head_goes_back(way, shape, has_a_top, tmp_path):
    library, suffix = WAYS[way]
    k, x = library.layers, np.float32(np.random.default_rng(0).normal(size=(ROWS, 6, 6, 3)))
    top = [k.Flatten(), k.Dense(9), k.Softmax()] if has_a_top else [k.BatchNormalization(), k.ReLU()]
    net = library.Sequential([library.Input(x.shape[1:]), k.Conv2D(4, 3), *top])
    net = net if shape == "sequential" else library.Model(net.inputs[0], net.outputs[0])
    net = library.Model(start := library.Input(x.shape[1:]), net(start)) if shape == "nested" else net
    net.save(path := tmp_path / f"net.{suffix}")
    with trainable(path, num_classes=3) as model:
        model.step(x, np.arange(ROWS) % 3)
        model.save(tmp_path / "saved.ms")
        mt.TrainModel(tmp_path / "saved.ms").export(path)
        np.testing.assert_allclose(predict(library.models.load_model(path), [x]), model.predict(x), atol=1e-4)


@pytest.mark.parametrize(
    "layer",
    [layers.Dropout(0.3), layers.Dropout(0.3, (None, 1, 40)), layers.SpatialDropout1D(0.3), layers.AlphaDropout(0.3)],
    ids=lambda layer: layer.name,
)
def test_dropouts_have_keras_moments_and_do_nothing_in_eval_mode(layer, tmp_path):
    net = keras.Sequential([keras.Input((6, 40)), layers.Dense(40), layer])
    net.save(path := tmp_path / "net.keras")
    x = np.float32(np.random.default_rng(0).normal(1, 1, size=(256, 6, 40)))
    theirs = np.asarray(net(x, training=True))

    def moments(labels, y):
        return np.abs(y.mean(1)).mean(1) + (y**2).mean((1, 2))

    with trainable(path, 0, loss=moments, batch_size=256) as model:
        assert model.step(x, x) == pytest.approx(moments(x, theirs).mean(), rel=0.04)
        np.testing.assert_allclose(model.predict(x), predict(net, [x]), atol=1e-5)


class Dense(layers.Dense):
    """It has the name of Keras's own."""


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Lambda(lambda x: x * 2, name="twice"), "Lambda layer 'twice'.*never run.*TFLite or ONNX"),
        (lambda: Dense(3, name="mine"), "custom Dense layer 'mine'.*TFLite or ONNX"),
        (lambda: layers.LSTM(2, stateful=True), "stateful"),
        (lambda: layers.Dense(2, "sparsemax"), "activation 'sparsemax'"),
        (lambda: layers.BatchNormalization(renorm=True), "renorm|other weights"),
    ],
)
def test_a_refusal_names_the_layer(make, message, tmp_path):
    keras.Sequential([keras.Input((4, 3), 2), make(), layers.Dense(2)]).save(tmp_path / "net.keras")
    with pytest.raises(mt.ModelError, match=message):
        mt.make_trainable(tmp_path / "net.keras")


@pytest.mark.parametrize("name", ["MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ResNet50"])
def test_applications(name, tmp_path):
    """Fresh deep nets with batch norms magnify any rounding, so the rate is low."""
    keras.utils.set_random_seed(0)
    options = {"dropout_rate": 0} if "V3" in name else {}
    net = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classes=CLASSES, **options)
    for layer in (layer for layer in net.layers if isinstance(layer, layers.Dropout)):
        layer.rate = 0
    net.save(path := tmp_path / "net.keras")
    random = np.random.default_rng(0)

    def inputs(rows):
        return [np.float32(random.uniform(0, 255, (rows, 64, 64, 3)))]

    # At 1e-6, Keras's own ResNet50 ends 0.17 apart if the rows of each batch are reversed.
    with trainable(path, rate := 1e-8 if name == "ResNet50" else 1e-6) as model:
        print(name, gap := follow(keras, net, model, inputs, rate))
        assert gap < 1e-3
        model.export(path)
        np.testing.assert_allclose(model.predict(*(x := inputs(2))), predict(net, x), atol=5e-3)
        np.testing.assert_allclose(predict(keras.models.load_model(path), x), model.predict(*x), atol=1e-4)
