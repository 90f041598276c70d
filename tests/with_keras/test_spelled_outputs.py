"""A compiled loss on a sigmoid that the model spells out."""

import keras
import numpy as np
import pytest

import mslite_train as mt


def test_a_step_is_that_of_keras(tmp_path):
    keras.utils.set_random_seed(0)
    start = keras.Input((5,))
    net = keras.Model(start, 1 / (1 + keras.ops.exp(-keras.layers.Dense(2, name="last")(start))))
    net.compile(keras.optimizers.SGD(1.0), "binary_crossentropy")
    net.save(tmp_path / "net.keras")
    x, y = np.float32(np.random.default_rng(0).normal(size=(4, 5))), np.float32([[0, 1], [1, 1], [0, 0], [1, 0]])
    with mt.TrainModel(mt.make_trainable(tmp_path / "net.keras", batch_size=4)) as model:
        assert model.step(x, y) == pytest.approx(float(net.train_on_batch(x, y)), abs=1e-4)
        np.testing.assert_allclose(model.get_weights()["last/kernel"], net.get_weights()[0], atol=1e-4)
