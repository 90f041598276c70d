"""Writes keras_tagger in three formats, and what Keras computes with it. It needs TensorFlow, so no test runs it."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
body = layers.Conv1D(4, 3, name="conv"), layers.BatchNormalization(name="norm"), layers.GRU(3, name="gru")
start = keras.Input((6, 2), 1, name="signal"), layers.Normalization(mean=[1.0, 2], variance=[4.0, 2])
net = keras.Sequential([*start, *body, layers.Dense(3, "softmax", kernel_regularizer="l2", name="dense")])
path = Path(__file__).with_name("keras_tagger.keras")
net.save(path)
net.save(path.with_suffix(".h5"))
path.with_suffix(".tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(net).convert())

x, y, losses = np.random.default_rng(0).normal(size=(8, 6, 2)).astype(np.float32), np.arange(8) % 3, []
net = keras.Sequential([keras.Input((6, 2)), *net.layers])
before = net.predict(x)
net.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
for _ in range(10):
    net.reset_metrics()
    losses.append(net.train_on_batch(x, y))
np.savez(path.with_suffix(".npz"), x=x, y=y, before=before, losses=losses, after=net.predict(x))
