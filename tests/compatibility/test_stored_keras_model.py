"""`origin_1` has a training model whose stored Keras model has version 1. Run as a program, this writes it."""

from pathlib import Path

import numpy as np

import mslite_train as mt

PATH = Path(__file__).parent / "origin_1" / "tagger.ms"
SOURCE = Path(__file__).parents[1] / "compiler" / "keras_tagger.keras"


def test_it_trains_on_and_goes_back_to_keras():
    record, model = np.load(SOURCE.with_suffix(".npz")), mt.TrainModel(PATH)
    np.testing.assert_allclose([model.step(record["x"], record["y"]) for _ in range(10)], record["losses"], atol=1e-4)
    found = mt.Model(mt.convert(model.export_bytes(format="keras"))).predict(record["x"])
    np.testing.assert_allclose(found, record["after"], atol=1e-4)


if __name__ == "__main__":
    PATH.write_bytes(mt.make_trainable(SOURCE, optimizer=mt.SGD(0.05), batch_size=8))
