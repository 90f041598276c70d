"""`threshold_1` has a trained anomaly detector, and its scores. Run as a program, this writes them."""

from pathlib import Path

import numpy as np

import mslite_train as mt

FOLDER = Path(__file__).parent / "threshold_1"
X = np.sin(np.arange(120.0)).reshape(60, 2)


def test_it_keeps_its_threshold_and_trains_on():
    model = mt.TrainModel(FOLDER / "net.ms")
    threshold, *scores = np.load(FOLDER / "numbers.npy")
    assert model.threshold == threshold
    np.testing.assert_allclose(model.predict(X).ravel(), scores, rtol=1e-4)
    model.fit(X, validation_split=0.25, epochs=20, seed=0, verbose=0)
    assert model.threshold < threshold


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    model = mt.TrainModel(mt.make_autoencoder((2,), batch_size=8, seed=0))
    model.fit(X, validation_split=0.25, seed=0)
    model.save(FOLDER / "net.ms")
    np.save(FOLDER / "numbers.npy", np.append(model.threshold, model.predict(X)))
