"""A Keras net gets the pixels that it expects, also after the converter to TFLite has folded its scaling."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

from mslite_train.cli import main

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


def small_filters():
    return [layers.Conv2D(4, 1, kernel_initializer=keras.initializers.RandomNormal(stddev=0.01, seed=1))]


def normalized_for_faint_images():
    """The statistics are those of pixels around 120 with a deviation of 15, so the folded filters are large."""
    start = keras.Sequential([layers.Rescaling(1 / 255), layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.0)])
    start(np.float32(np.random.default_rng(0).normal(120, 15, (16, 8, 8, 3))), training=True)
    return start.layers


# The first layers, and what a program would divide the pixels by.
STARTS = {
    "none": (list, 255),
    "small filters": (small_filters, 255),
    "rescaled and normalized": (normalized_for_faint_images, 1),
    "resized and rescaled": (lambda: [layers.Resizing(6, 6), layers.Rescaling(1 / 127.5, -1)], 1),
    "normalized bytes": (lambda: [layers.Normalization(mean=[120, 115, 100], variance=[3600] * 3)], 1),
}


@pytest.mark.parametrize("name", STARTS)
def test_an_image_is_scaled_once(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    start, divisor = STARTS[name]
    rest = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3)]
    net = keras.Sequential([keras.Input((8, 8, 3)), *start(), *rest])
    net.save("net.keras")
    (tmp_path / "net.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(net).convert())
    Image.fromarray(PIXELS).save("photo.png")
    for line in ("prepare net.keras net.ms", "prepare net.tflite net.ms", "convert net.tflite net.ms"):
        assert main(line.split()) == main(["predict", "net.ms", "photo.png", "-o", "out.npy"]) == 0
        np.testing.assert_allclose(np.load("out.npy"), net(np.float32(PIXELS[None] / divisor)), atol=1e-5)
