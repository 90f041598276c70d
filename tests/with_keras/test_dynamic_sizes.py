"""Nets with a dynamic length or image size, as Keras files and as TFLite, against Keras at smaller sizes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mslite_train as mt

pytestmark = [
    pytest.mark.usefixtures("in_a_new_folder"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"),
]


def images(x):
    x = layers.Conv2D(4, 3, 2, "same", activation="tanh")(layers.ZeroPadding2D(1)(x))
    x = layers.SpatialDropout2D(0)(layers.GroupNormalization(2)(layers.Conv2DTranspose(4, 3, 2, "same")(x)))
    x = layers.UpSampling2D(2, interpolation="bilinear")(layers.AveragePooling2D(3, 2, "same")(x))
    return layers.Dense(2)(layers.MaxPooling2D(2)(layers.UpSampling2D(2)(x)))


def signal(x):
    x = layers.Conv1D(4, 3, padding="causal", dilation_rate=2)(x)
    x = layers.Conv1D(4, 3, padding="same", dilation_rate=3)(layers.MaxPooling1D(2, padding="same")(x))
    return layers.Dense(2)(layers.Reshape((-1, 2))(x[:, ::-1]))


def tokens(x):
    x = layers.Embedding(9, 4, mask_zero=True)(x)
    attended = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return layers.Dense(2)(layers.LayerNormalization()(attended))


def recurrent(x):
    return layers.Dense(2)(layers.Bidirectional(layers.GRU(3))(layers.AlphaDropout(0)(x)))


def masked_recurrent(x):
    is_token = x > 0
    x = layers.Embedding(9, 4, mask_zero=True)(x)
    first, *states = layers.LSTM(3, activation="elu", recurrent_activation="hard_sigmoid", return_state=True)(x)
    backwards = layers.LSTM(3, go_backwards=True, return_sequences=True)(x, initial_state=states, mask=is_token)
    unmasked = layers.Bidirectional(layers.GRU(3))(x, initial_state=states)  # With states, Keras ignores x's mask.
    both = layers.Bidirectional(layers.GRU(2, reset_after=False, return_sequences=True))(x)
    return layers.Concatenate()(
        [first, unmasked, layers.SimpleRNN(2)(backwards), layers.GRU(2, zero_output_for_mask=True)(both)]
    )


# Each with its input's declared shape, its largest one, and smaller ones.
NETS = {
    "images": (images, (None, None, 3), (4, 12, 12, 3), [(3, 7, 10, 3), (1, 2, 1, 3)]),
    "signal": (signal, (None, 3), (4, 16, 3), [(3, 9, 3), (2, 12, 3), (1, 1, 3)]),
    "tokens": (tokens, (None,), (4, 8), [(3, 5), (1, 1)]),
    "recurrent": (recurrent, (None, 3), (4, 5, 3), [(3, 5, 3), (2, 3, 3), (1, 1, 3)]),
    "masked recurrent": (masked_recurrent, (None,), (4, 8), [(4, 8), (3, 5), (1, 1)]),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "keras") for name in NETS] + [(name, "tflite") for name in NETS if "recurrent" not in name],
)
def test_smaller_sizes_follow_keras(name, kind):
    apply, declared, largest, smaller = NETS[name]
    start = keras.Input(declared, name="x", dtype="int32" if len(declared) == 1 else "float32")
    net = keras.Model(start, apply(start))
    if kind == "keras":
        net.save(source := "net.keras")
        input_name = "x"
    else:
        source = tf.lite.TFLiteConverter.from_keras_model(net).convert()
        input_name = tf.lite.Interpreter(model_content=source).get_input_details()[0]["name"]
    data = mt.make_trainable(source, loss="mse", batch_size=4, input_shapes={input_name: largest})
    random = np.random.default_rng(0)
    for shape in smaller:
        x = random.normal(size=shape).astype(np.float32)
        if len(declared) == 1:
            x = random.integers(1, 9, shape, np.int32)
            x[1:, -2:] = 0
        expected = np.asarray(net(x))
        errors = (expected**2).mean(-1)
        if name == "tokens" and kind == "keras":  # Only a Keras file masks its loss.
            errors = errors[x > 0]
        with mt.TrainModel(data) as model:
            np.testing.assert_allclose(model.predict(x), expected, atol=1e-4)
            assert model.step(x, np.zeros_like(expected)) == pytest.approx(errors.mean(), rel=1e-4)


def test_a_recurrent_layer_that_ends_in_a_sigmoid_gives_probabilities():
    net = keras.Sequential([keras.Input((5, 3)), layers.SimpleRNN(1, activation="sigmoid")])
    net.save("net.keras")
    x, y = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32), np.float32([[0], [1], [1], [0]])
    expected = float(keras.losses.BinaryCrossentropy()(y, net(x)))
    with mt.TrainModel(mt.make_trainable("net.keras", loss="binary_cross_entropy", batch_size=4)) as model:
        assert model.step(x, y) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("options", [{"lora": mt.LoRA(rank=2)}, {"quantize_frozen": True, "trainable": "head/*"}])
def test_a_recurrent_layers_weights_take_adapters_and_int8(options):
    net = keras.Sequential([keras.Input((5, 32)), layers.LSTM(16, name="lstm"), layers.Dense(2, name="head")])
    net.save("net.keras")
    x = np.random.default_rng(0).normal(size=(4, 5, 32)).astype(np.float32)
    with mt.TrainModel(mt.make_trainable("net.keras", batch_size=4, **options)) as model:
        # Rounding each weight to int8 moves the outputs by up to a hundredth.
        np.testing.assert_allclose(model.predict(x), net(x), atol=1e-5 if "lora" in options else 1e-2)
        assert any(name.startswith("lstm") for name in model.get_weights(trainable=True)) == ("lora" in options)


def test_a_summed_loss_adds_up_the_samples_of_a_short_batch():
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2, name="dense")])
    net.compile(keras.optimizers.SGD(0.1), keras.losses.MeanSquaredError("sum"))
    net.save("net.keras")
    x, y = np.ones((3, 3), np.float32), np.ones((3, 2), np.float32)
    with mt.TrainModel(mt.make_trainable("net.keras", batch_size=8)) as model:
        assert model.step(x, y) == pytest.approx(float(net.train_on_batch(x, y)), rel=1e-5)
        np.testing.assert_allclose(model.get_weights()["dense/kernel"], net.get_weights()[0], atol=1e-6)


@pytest.mark.parametrize("targets", [None, ["head"]])
def test_only_its_own_adapters_make_a_recurrent_layers_length_static(targets):
    net = keras.Sequential([keras.Input((None, 3), name="x"), layers.LSTM(4), layers.Dense(2, name="head")])
    net.save("net.keras")
    lora = mt.LoRA(rank=2, targets=targets)
    x = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    with mt.TrainModel(mt.make_trainable("net.keras", batch_size=4, input_shapes={"x": x.shape}, lora=lora)) as model:
        np.testing.assert_allclose(model.predict(x), net(x), atol=1e-5)
        if targets:
            np.testing.assert_allclose(model.predict(x[:, :2]), net(x[:, :2]), atol=1e-5)
        else:
            with pytest.raises(mt.InputError, match="unrolled for its adapters"):
                model.predict(x[:, :2])
