"""Writes keras_classifier.tflite and what Keras computes with it. It needs TensorFlow, so no test runs it."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
image = keras.Input((8, 8, 1), name="image")
x = layers.Rescaling(2.0, -1.0)(image)
x = layers.Conv2D(12, 3, padding="same", activation="relu")(x)
x = x + layers.Conv2D(12, 1)(layers.DepthwiseConv2D(3, padding="same", activation="relu6")(x))
x = layers.MaxPooling2D(3, 2, padding="same")(x)
x = layers.Conv2D(12, 3, strides=2, activation="swish")(layers.ZeroPadding2D(1)(x))
x = layers.Concatenate()([layers.Flatten()(x), layers.GlobalAveragePooling2D()(x)])
model = keras.Model(image, layers.Dense(10, activation="softmax")(layers.Dense(24, activation="relu")(x)))
# The converter leaves out a dense layer's bias while it is zero.
for layer in model.layers:
    if isinstance(layer, layers.Dense):
        layer.bias.assign(keras.random.normal(layer.bias.shape, stddev=0.1))
here = Path(__file__).parent
(here / "keras_classifier.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())

random = np.random.default_rng(0)
images, labels = random.random((8, 8, 8, 1), np.float32), random.integers(10, size=8)
before = model.predict(images)
model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
losses = []
for _ in range(10):
    model.reset_metrics()
    losses.append(model.train_on_batch(images, labels))
after = model.predict(images)
np.savez(here / "keras_classifier.npz", images=images, labels=labels, before=before, losses=losses, after=after)
