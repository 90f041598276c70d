"""`adapts_1` has a training file whose Normalization waits for its first `fit`, as the manifest's `adapts` says."""

from pathlib import Path

import numpy as np

import mslite_train as mt


def test_its_first_fit_adapts_it():
    x = np.float32([[1, 10, 5], [3, 50, 5]])
    model = mt.TrainModel(Path(__file__).with_name("adapts_1") / "net.ms")
    model.fit(x, np.array([0, 1]))
    weights = model.get_weights()
    np.testing.assert_array_equal([weights["norm/mean"], weights["norm/variance"]], [[2, 30, 5], [1, 400, 1]])
