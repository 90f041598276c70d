"""Keras's spectrogram layers, from its own file and from the TFLite file that its converter makes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from export.runners import in_c
from export.test_spectrograms import arena_bytes, assert_close
from keras import layers

import mslite_train as mt

pytestmark = [pytest.mark.usefixtures("in_a_new_folder"), pytest.mark.filterwarnings("ignore::UserWarning")]

SOUNDS = (np.random.default_rng(0).normal(size=(3, 1200)) * [[1], [0.1], [0.001]]).astype(np.float32)
SOUNDS[:, :300] = 0  # This silence meets the floor of `top_db`.


def saved(layer, x):
    net = keras.Sequential([keras.Input(x.shape[1:]), layer])
    net.save("net.keras")
    return net


@pytest.mark.parametrize(
    "options",
    [
        {"fft_length": 256},
        {"fft_length": 200, "sequence_length": 150, "window": "hamming", "mag_exp": 1.0, "ref_power": 3.0},
        {"fft_length": 90, "window": None, "mag_exp": 1.5, "power_to_db": False, "min_freq": 300, "max_freq": 4000},
    ],
)
def test_a_mel_spectrogram_is_that_of_keras_for_each_sample_alone(options):
    net = saved(layers.MelSpectrogram(sequence_stride=100, num_mel_bins=12, **options), SOUNDS)
    wanted = np.concatenate([net(sample[None]) for sample in SOUNDS])
    model = mt.Model("net.keras")
    assert_close(model.predict(SOUNDS), wanted)
    assert_close(in_c(model.export_bytes(format="c"), SOUNDS[:1])[0], wanted[:1])


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("log", {"padding": "same", "expand_dims": True}),
        ("magnitude", {"fft_length": 70}),
        ("psd", {"window": "blackman", "scaling": "spectrum"}),
        ("stft", {}),
        ("imag", {}),
    ],
)
def test_an_stft_spectrogram_is_an_fft_if_it_is_frozen(mode, options, trainable):
    x = SOUNDS.reshape(3, -1, 2)
    net = saved(layers.STFTSpectrogram(mode, 50, 20, trainable=trainable, **options), x)
    model = mt.Model("net.keras")
    assert_close(model.predict(x), net(x).numpy())
    assert (b"fft(" in model.export_bytes(format="c")) == (not trainable and mode != "imag")


def test_a_converted_mel_spectrogram_runs_frame_by_frame_in_c():
    x = SOUNDS[:1]
    net = saved(layers.MelSpectrogram(256, 96, num_mel_bins=12), x)
    model = mt.Model(tf.lite.TFLiteConverter.from_keras_model(net).convert())
    assert_close(model.predict(x), net(x).numpy())
    assert_close(in_c(model.export_bytes(format="c"), x)[0], net(x).numpy())
    assert arena_bytes(model) < 3000
