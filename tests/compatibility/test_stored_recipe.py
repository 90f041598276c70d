"""`recipe_1` has a training model with a compiled optimizer, a constraint and an activity penalty from Keras, and an
export of it. Run as a program, this writes them, and Keras's own results beside them.
"""

from pathlib import Path

import numpy as np
import pytest

import mslite_train as mt

FOLDER = Path(__file__).parent / "recipe_1"
X, Y = np.float32(np.sin(range(12))).reshape(4, 3), np.float32(np.cos(range(8))).reshape(4, 2)


@pytest.mark.parametrize("source", ["training file", "stored export", "new export"])
def test_it_trains_as_keras_did(source):
    model, record = mt.TrainModel(FOLDER / "net.ms"), np.load(FOLDER / "keras.npz")
    if source != "training file":
        export = FOLDER / "export.keras" if source == "stored export" else model.export_bytes(format="keras")
        model = mt.TrainModel(mt.make_trainable(export, batch_size=4))
    np.testing.assert_allclose([model.step(X, Y) for _ in range(3)], record["losses"], atol=1e-5)
    np.testing.assert_allclose(model.predict(X), record["after"], atol=1e-5)


if __name__ == "__main__":
    import tempfile

    import keras

    keras.utils.set_random_seed(0)
    options = {"kernel_constraint": keras.constraints.MaxNorm(0.5), "activity_regularizer": "l2"}
    net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh", **options), keras.layers.Dense(2)])
    net.compile(keras.optimizers.RMSprop(0.01), "mae")
    with tempfile.TemporaryDirectory() as folder:
        net.save(path := Path(folder) / "net.keras")
        (FOLDER / "net.ms").write_bytes(mt.make_trainable(path, batch_size=4))
    mt.TrainModel(FOLDER / "net.ms").export(FOLDER / "export.keras")
    losses = [net.fit(X, Y, shuffle=False, verbose=0).history["loss"][0] for _ in range(3)]
    np.savez(FOLDER / "keras.npz", losses=losses, after=net.predict(X, verbose=0))
