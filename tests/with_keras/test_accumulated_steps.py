"""Accumulated steps that count different numbers of labels, against Keras on the one large batch."""

import keras
import numpy as np
import pytest
from keras import layers

import mslite_train as mt

TOKENS = np.int32(np.tril(np.arange(36).reshape(6, 6) % 8 + 1))
TAGS = np.arange(36).reshape(6, 6) * 5 % 7 % 3


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize(("penalty", "batch_size"), [(None, 2), ("l2", 2), ("l2", 4)])
@pytest.mark.parametrize("left_out_by", ["a mask", "their class"])
def test_accumulated_steps_equal_one_batch(left_out_by, penalty, batch_size, tmp_path):
    keras.utils.set_random_seed(0)
    is_masked = left_out_by == "a mask"
    words = layers.Embedding(9, 4, embeddings_initializer="he_normal", mask_zero=is_masked)
    net = keras.Sequential([keras.Input((6,)), words, layers.Dense(3, activity_regularizer=penalty)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=None if is_masked else -1)
    labels = TAGS if is_masked else np.where(TOKENS, TAGS, -1)
    net.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True)
    net.save(tmp_path / "net.keras")
    model = mt.TrainModel(mt.make_trainable(tmp_path / "net.keras", batch_size=batch_size), threads=1)
    model.fit(TOKENS, labels, epochs=2, accumulate=3, shuffle=False)
    for _ in range(2):
        net.train_on_batch(TOKENS, labels)
    np.testing.assert_allclose(model.predict(TOKENS), net(TOKENS), atol=2e-5)
