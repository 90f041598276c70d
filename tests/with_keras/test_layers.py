"""`mt.layers` against Keras: its arguments, its first weights, the files that it exports, and its random layers."""

import inspect

import keras
import numpy as np
import pytest

import mslite_train as mt
from mslite_train import layers as L
from mslite_train.api.layers.kinds import KINDS

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def test_arguments_have_keras_names_order_and_defaults():
    def plain(default):
        return np.unique(default).tolist() if isinstance(default, int | tuple) else str(default).lower()

    mismatches = []
    for kind in KINDS:
        ours = inspect.signature(getattr(L, kind)).parameters
        bases = getattr(keras.layers, kind).__mro__
        signatures = [inspect.signature(base.__init__).parameters for base in reversed(bases)]
        theirs = {name: parameter for signature in signatures for name, parameter in signature.items()}
        for name in ours.keys() - {"name", "input_shape"}:
            if name not in theirs or plain(ours[name].default) != plain(theirs[name].default):
                mismatches.append((kind, name))
        positional = [name for name, parameter in ours.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if positional != list(signatures[-1])[1 : len(positional) + 1]:
            mismatches.append((kind, positional))
    assert not mismatches


def images(k, library):
    return library.Sequential([
        library.Input((12, 10, 3)), k.RandomFlip(), k.RandomRotation(0.1), k.RandomZoom((-0.1, 0.2)),
        k.RandomTranslation(0.1, 0.1), k.RandomShear(0.1), k.RandomBrightness(0.1), k.RandomContrast(0.1),
        k.RandomGrayscale(), k.RandomInvert(), k.RandomColorDegeneration(0.2), k.Rescaling(0.5, [1, 2, 3]),
        k.Normalization(),
        k.ZeroPadding2D((1, 2)), k.Cropping2D(((0, 1), 2)), k.Resizing(12, 12), k.CenterCrop(11, 11),
        k.Conv2D(32, 3, padding="same", kernel_initializer="he_normal", kernel_regularizer="l2"),
        k.BatchNormalization(), k.ReLU(6), k.DepthwiseConv2D(3, 2, depth_multiplier=2), k.PReLU(shared_axes=[1, 2]),
        library.Sequential([k.SeparableConv2D(16, 3, activation="gelu"), k.UpSampling2D(), k.SpatialDropout2D(0.1)]),
        k.Conv2DTranspose(16, 3, 2, kernel_initializer="lecun_uniform"), k.Cropping2D(1), k.GroupNormalization(4),
        k.MaxPooling2D(), k.LeakyReLU(), k.AveragePooling2D(2), k.Flatten(), k.Dropout(0.2, seed=1),
        k.Dense(30, kernel_initializer="truncated_normal", kernel_constraint="max_norm"), k.Softmax(),
    ])  # fmt: skip


def sequences(k, library):
    x = library.Input((7, 8))
    y = k.Conv1D(16, 2, padding="causal")(k.ZeroPadding1D((1, 2))(x))
    y = k.Bidirectional(k.LSTM(16, return_sequences=True))(y)
    y = k.LayerNormalization()(y + k.MultiHeadAttention(4, 8)(y, y, use_causal_mask=True))
    y, state = k.GRU(16, return_sequences=True, return_state=True)(k.TimeDistributed(k.Dense(24))(y))
    return library.Model(x, k.SimpleRNN(16)(y, initial_state=state) * y[:, -1] - k.GlobalMaxPooling1D()(y)[..., ::-1])


def branches(k, library):
    """Its dense layers all have one shape, so a wrong order in the file would only show in the results."""
    inner = library.Input((16,))
    tower = library.Model(inner, k.Dense(16, "tanh")(k.Dense(16)(inner)))
    a, b, shared = library.Input((16,), name="a"), library.Input((16,), name="b"), k.Dense(16)
    short, long = k.Dense(16)(b), k.Dense(16)(shared(k.Dense(16)(shared(a))))
    mixed = k.Concatenate()([k.Maximum()([long, short]), k.Subtract()([tower(a), tower(b)]), (1 - a / 2) ** 2])
    return library.Model([a, b], [k.Dense(16)(short), k.Dot(1)([short, -long]), k.Dense(16)(mixed), tower(long)])


def sounds(k, library):
    x = library.Input((256,))
    mel = k.MelSpectrogram(64, 32, num_mel_bins=8, top_db=500)(x)
    stft = k.STFTSpectrogram("magnitude", 16, trainable=False)(k.Reshape((-1, 2))(x))
    return library.Model(x, k.Dense(3)(k.Concatenate()([k.Flatten()(mel) / 20, k.GlobalAveragePooling1D()(stft)])))


@pytest.mark.parametrize("make", [images, sequences, branches, sounds])
def test_keras_opens_an_export_and_would_have_drawn_like_weights(make):
    net, twin = make(L, L), make(keras.layers, keras)
    net.seed = 0
    model = mt.Model(net, threads=1)
    model.export("net.keras")
    loaded = keras.saving.load_model("net.keras")
    x = [np.float32(np.random.default_rng(seed).normal(size=(3, *x.shape[1:]))) for seed, x in enumerate(twin.inputs)]
    expected = loaded(x if len(x) > 1 else x[0], training=False)
    for ours, theirs in zip(*map(keras.tree.flatten, (model.predict(*x), expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    for ours, theirs in zip(loaded.get_weights(), twin.get_weights(), strict=True):
        assert ours.shape == theirs.shape
        if ours.size < 200 or len(np.unique(theirs)) < 3:
            assert (len(np.unique(theirs)) > 2 and ours.any()) or np.array_equal(ours, theirs)
        else:  # The deviation of two samples of n numbers differs by about 1 / sqrt(n).
            assert ours.std() == pytest.approx(theirs.std(), rel=4 / ours.size**0.5)
            assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.3)


IMAGE = np.float32(np.random.default_rng(0).uniform(0, 255, (1, 6, 7, 3)))
COPIES = np.repeat(IMAGE, 400, 0)


def seen_in_training(source):
    """With this loss and these labels, column i of the dense layer's gradient is what sample i became."""
    count = len(COPIES)
    data = mt.make_trainable(source, loss=lambda labels, y: (labels * y).sum(1), batch_size=count)
    model = mt.TrainModel(data, threads=1, seed=0)
    gradients = model.gradients(COPIES, np.eye(count, dtype=np.float32) * count)
    return model, next(gradient for name, gradient in gradients.items() if name.endswith("kernel")).T


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Rotation", {"factor": (0.07, 0.07)}),
        ("Rotation", {"factor": 0.2, "fill_mode": "constant", "fill_value": 90, "interpolation": "nearest"}),
        ("Zoom", {"height_factor": (0.6, 0.6), "width_factor": (-0.3, -0.3), "fill_mode": "nearest"}),
        ("Zoom", {"height_factor": 0.5}),
        ("Translation", {"height_factor": (0.1, 0.4), "width_factor": 0.3, "fill_mode": "constant"}),
        ("Shear", {"x_factor": (0.1, 0.4), "y_factor": 0.2}),
        ("Brightness", {"factor": (-0.1, 0.4)}),
        ("Contrast", {"factor": 0.6}),
        ("Contrast", {"factor": (0.7, 0.2), "value_range": (20, 200)}),
        ("Grayscale", {"factor": 0.3}),
        ("Invert", {"factor": 0.6}),
        ("ColorDegeneration", {"factor": (0.2, 0.9)}),
    ],
)
def test_a_random_layer_has_keras_distribution_and_is_gone_in_a_prediction(kind, options):
    layer = getattr(keras.layers, f"Random{kind}")(**options)
    theirs = np.reshape(layer(np.repeat(COPIES, 5, 0), training=True), (-1, IMAGE.size))
    tail = [L.Flatten(), L.Dense(len(COPIES))]
    net = L.Sequential([L.Input(IMAGE.shape[1:]), getattr(L, f"Random{kind}")(**options), *tail], seed=0)
    model, ours = seen_in_training(net)
    standard_errors = theirs.std(0) / len(ours) ** 0.5
    np.testing.assert_array_less(np.abs(ours.mean(0) - theirs.mean(0)), 4.5 * standard_errors + 0.02)
    assert ours.std(0).mean() == pytest.approx(theirs.std(0).mean(), rel=0.08, abs=0.01)
    expected = IMAGE.reshape(1, -1) @ model.get_weights()["dense/kernel"]
    np.testing.assert_allclose(model.predict(IMAGE), expected, atol=1e-3)


def test_a_random_crop_takes_every_window_and_is_refused_where_keras_predicts_on_more():
    k = keras.layers
    keras.Sequential([keras.Input((6, 7, 3)), k.RandomCrop(4, 4), k.Flatten(), k.Dense(len(COPIES))]).save("net.keras")
    windows = [IMAGE[0, row : row + 4, column : column + 4].ravel() for row in range(3) for column in range(4)]
    distances = np.abs(seen_in_training("net.keras")[1][:, None] - windows).max(2)
    assert distances.min(1).max() < 1e-3
    assert np.bincount(distances.argmin(1), minlength=12).min() > 15

    pooled = keras.Sequential([keras.Input((6, 7, 3)), k.RandomCrop(4, 4), k.GlobalAveragePooling2D(), k.Dense(2)])
    pooled.save("pooled.keras")
    np.testing.assert_allclose(mt.Model("pooled.keras").predict(IMAGE), pooled(IMAGE, training=False), rtol=1e-5)
    with pytest.raises(mt.ModelError, match=r"RandomCrop layer .*CenterCrop"):
        mt.make_trainable("pooled.keras")


def test_an_adapted_net_goes_to_keras_with_the_statistics_that_keras_finds():
    x = np.float32(np.random.default_rng(0).normal(100, 30, (20, 6, 7, 3)))
    layers = [L.Normalization(axis=(1, 3)), L.RandomCrop(4, 4), L.GlobalAveragePooling2D(), L.Dense(2)]
    model = mt.TrainModel(mt.make_trainable(L.Sequential([L.Input((6, 7, 3)), *layers], seed=0)), threads=1)
    model.fit(x, np.arange(20) % 2)
    model.export("net.keras")
    loaded, reference = keras.saving.load_model("net.keras"), keras.layers.Normalization(axis=(1, 3))
    reference.adapt(x)
    np.testing.assert_allclose(loaded.layers[0](x), reference(x), atol=1e-5)
    np.testing.assert_allclose(loaded(x, training=False), model.predict(x), atol=1e-5)
