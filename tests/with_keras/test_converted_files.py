"""What Keras's converters make of each net: TFLite, also quantized, and ONNX."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from export.runners import in_litert
from export.test_composites import composites_in
from keras import layers
from keras_nets import CLASSES, ROWS, build, follow, nets, predict, trainable

import mslite_train as mt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

LOOPS = {"simple rnn", "lstm", "gru", "bidirectional", "cell", "states", "masked", "masked branches", "masked chain"}
# A converted file has no batch norms, regularizers or frozen layers, and some of its constants are products of weights.
TRAINS_OTHERWISE = {"batch norm", "norms", "regularizers", "activity", "nested"}


def as_tflite(net, calibration=None, **settings):
    converter = tf.lite.TFLiteConverter.from_keras_model(net)
    if calibration is not None:
        converter.representative_dataset = lambda: ([row[None]] for row in calibration)
    for name, value in settings.items():
        setattr(converter, name, value)
    return converter.convert()


def as_onnx(net, folder):
    predict(net, [np.ones((2, *x.shape[1:]), np.float32) for x in net.inputs])
    net.export(path := str(folder / "net.onnx"), format="onnx", verbose=False)
    return path


class InOrder:
    """A converter names the inputs anew, and lists them in any order."""

    def __init__(self, model):
        self.model, self.batch_size = model, getattr(model, "batch_size", None)
        self.names = sorted(x.name for x in model.inputs if x.name != "labels")

    def predict(self, x):
        return self.model.predict(dict(zip(self.names, x, strict=True)))

    def step(self, *arrays):
        return self.model.step(dict(zip(self.names, arrays, strict=False)), arrays[-1])


def check(net, inputs, source, *, follows=True):
    x = inputs(3)
    np.testing.assert_allclose(InOrder(mt.Model(mt.convert(source))).predict(x), predict(net, x), atol=1e-4)
    with trainable(source) as model:
        np.testing.assert_allclose(InOrder(model).predict(x), predict(net, x), atol=1e-4)
        assert not follows or follow(keras, net, InOrder(model), inputs) < 1e-4


@pytest.mark.parametrize("name", [name for name in nets(keras) if name != "conv3d"])  # That needs TensorFlow's own.
def test_tflite(name):
    """A loop converts only for a fixed batch, and one row is what people deploy."""
    data = as_tflite(build(keras, name, 1 if name in LOOPS else None)[0])
    check(*build(keras, name), data, follows=name not in TRAINS_OTHERWISE)


def test_the_norms_and_the_attention_of_a_tflite_file_are_recognized():
    x = keras.Input((5, 4), batch_size=2)
    y = layers.LayerNormalization(gamma_initializer="normal", beta_initializer="normal")(x)
    y = layers.GroupNormalization(2)(layers.MultiHeadAttention(2, 3)(y, y))
    kinds = [composite.op.name for composite in composites_in(as_tflite(keras.Model(x, y)))]
    assert kinds == ["norm", "attention", "norm"]


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("rows", [4, None])
def test_tflite_loops_of_other_batches(name, rows):
    kinds = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    lists = {"_experimental_lower_tensor_list_ops": False, "target_spec": tf.lite.TargetSpec(kinds)}
    check(*build(keras, name), as_tflite(build(keras, name, rows)[0], **{} if rows else lists))


@pytest.mark.parametrize(
    "name", ["dense", "depthwise", "causal", "embedding", "lstm", "gru", "bidirectional", "encoder"]
)
def test_onnx(name, tmp_path):
    net, inputs = build(keras, name)
    check(net, inputs, as_onnx(net, tmp_path))


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_a_fresh_net_gets_its_biases_back_and_keeps_its_preprocessing(kind, tmp_path):
    keras.utils.set_random_seed(0)
    normalization = layers.Normalization(mean=[1.0, 2, 3], variance=[4.0, 2, 9])
    if kind == "onnx":  # That export makes inputs of a Normalization's constants.
        normalization = layers.Rescaling([0.5, 0.7, 0.3], [-0.5, -1.0, -1.0])
    body = layers.Conv1D(4, 3, activation="tanh"), layers.GlobalMaxPooling1D(), layers.Dense(4, "tanh")
    net = keras.Sequential([keras.Input((7, 3)), normalization, *body, layers.Dense(CLASSES, "softmax")])
    random = np.random.default_rng(0)
    source = as_tflite(net) if kind == "tflite" else as_onnx(net, tmp_path)
    check(net, lambda rows: [np.float32(random.normal(2, 3, size=(rows, 7, 3)))], source)


SMALL = {"optimizations": [tf.lite.Optimize.DEFAULT]}
WHOLE = SMALL | {"target_spec": tf.lite.TargetSpec([tf.lite.OpsSet.TFLITE_BUILTINS_INT8])}
SIXTEEN = [tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
QUANTIZED = {
    "dynamic range": SMALL,
    "float16": SMALL | {"target_spec": tf.lite.TargetSpec(supported_types=[tf.float16])},
    "int8 inside": WHOLE,
    "int8": WHOLE | {"inference_input_type": tf.int8, "inference_output_type": tf.int8},
    "int16 inside": SMALL | {"target_spec": tf.lite.TargetSpec(SIXTEEN)},
}


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    body = (
        layers.Conv2D(16, 3, activation="relu"),
        layers.SeparableConv2D(64, 3, activation="relu6"),
        layers.MaxPool2D(),
    )
    head = layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(CLASSES, "softmax")
    net, y = keras.Sequential([keras.Input((8, 8, 3)), *body, *head]), np.arange(128) % CLASSES
    x = np.float32(np.random.default_rng(0).normal(y.reshape(-1, 1, 1, 1) / 4, size=(128, 8, 8, 3)))
    net.compile("adam", "sparse_categorical_crossentropy")
    net.fit(x, y, epochs=8, verbose=0)
    return net, x, y


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_files_predict_as_litert_and_learn(kind, classifier):
    net, x, y = classifier
    data = as_tflite(net, x if "int" in kind else None, **QUANTIZED[kind])
    with pytest.warns(UserWarning, match="quantized") as said:
        model = trainable(data, 0.02)
    assert len(said) == 1
    np.testing.assert_allclose(model.predict(x), in_litert(data, x)[0], atol=0.03)
    assert sum(w.size for w in model.get_weights(trainable=True).values()) == net.count_params()
    losses = model.fit(x, 3 - y, epochs=15, verbose=0)["loss"]
    unquantized = trainable(as_tflite(net), 0.02).fit(x, 3 - y, epochs=15, verbose=0)["loss"]
    assert losses[-1] < min(0.8 * losses[0], 1.15 * unquantized[-1])


def test_an_int8_regression_reaches_new_targets():
    keras.utils.set_random_seed(0)
    net = keras.Sequential([keras.Input((3,)), layers.Dense(8, "relu"), layers.Dense(1)])
    x = np.float32(np.random.default_rng(0).normal(size=(128, 3)))
    model, y = trainable(as_tflite(net, x, **WHOLE), 0.05, loss="mse"), predict(net, [x]) + 3
    assert model.fit(x, y, epochs=20, verbose=0)["loss"][-1] < 0.05


def test_the_constants_of_an_activation_do_not_train_from_onnx(tmp_path):
    body = layers.Conv2D(4, 2, activation="hard_swish"), layers.Conv2D(1, 2, activation="hard_sigmoid")
    net = keras.Sequential([keras.Input((4, 4, 2)), *body, layers.Flatten(), layers.Dense(CLASSES)])
    net.set_weights([weight + 0.1 for weight in net.get_weights()])
    weights = trainable(as_onnx(net, tmp_path)).get_weights(trainable=True)
    assert sum(weight.size for weight in weights.values()) == net.count_params()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers_are_the_files_steps_in_every_call(dtype, classifier, tmp_path):
    net, x, y = classifier
    data = as_tflite(net, x, **WHOLE, inference_input_type=tf.as_dtype(dtype))
    scale, zero = tf.lite.Interpreter(model_content=data).get_input_details()[0]["quantization"]
    steps, y = np.rint(x[:19] / scale + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype), y[:19]

    def results(x):
        trainable(data).save(tmp_path / "net.ms")
        model = mt.TrainModel(tmp_path / "net.ms")
        batches = [(x[:ROWS], y[:ROWS])]
        found = [mt.Model(mt.convert(data)).predict(x), model.step(*batches[0]), model.evaluate(x, y)["loss"]]
        found += [*model.gradients(*batches[0]).values(), model.fit(batches, verbose=0)["loss"]]
        found += [model.fit(x, y, validation_data=(x, y), shuffle=False, verbose=0)["val_loss"], model.predict(x)]
        exported = model.export_bytes(format="tflite", quantize="full", calibration=x, in_place=False)
        found += in_litert(exported, classifier[1])
        return [*found, mt.Model(model.export_bytes()).predict(x)]

    for ours, wanted in zip(results(steps), results(np.float32((steps - np.float32(zero)) * scale)), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)
    with pytest.raises(mt.InputError, match="could mean quantized or real values"):
        trainable(data).fit(steps.astype(np.int64), y)
