"""The fast paths of `step` and `predict`. A model's first step and first batch never take them."""

import numpy as np
import pytest
from support import assert_same_weights, batch, open_model

import mslite_train as mt


@pytest.mark.parametrize("name", ["mlp_sgd", "mobile_bn_momentum"])
def test_plain_arrays_train_as_lists_do(name):
    with open_model(name) as direct, open_model(name) as checked:
        for seed in range(4):
            x, y = batch(direct.inputs, seed)
            assert direct.step(x, y.astype(np.int64)) == checked.step(x.tolist(), y.tolist())
            if seed == 1:
                np.testing.assert_array_equal(direct.predict(x), checked.predict(x))
        assert_same_weights(direct.get_weights(), checked.get_weights())


@pytest.mark.parametrize(("position", "value"), [(0, np.nan), (0, -np.inf), (1, -1), (1, 10), (1, 2**32)])
def test_a_later_step_refuses_bad_values_and_changes_nothing(position, value):
    with open_model("mlp_sgd") as model:
        x, y = batch(model.inputs, 0)
        model.step(x, y)
        model.step(x, y)
        weights = model.get_weights()
        arrays = [x, y.astype(np.int64)]
        arrays[position][7] = value
        with pytest.raises(mt.InputError, match="in sample 7"):
            model.step(*arrays)
        assert_same_weights(model.get_weights(), weights)
    with pytest.raises(mt.ClosedError):
        model.step(*batch(model.inputs, 0))


def test_many_batches_predict_what_each_does_alone():
    with open_model("mlp_sgd") as trained, mt.Model(trained.export_bytes()) as model:
        size, *shape = model.inputs[0].shape
        x = np.random.default_rng(0).standard_normal((3 * size + 1, *shape), np.float32)
        x[2 * size] = 1e30  # Its square overflows, so the fast path declines this batch.
        expected = np.concatenate([model.predict(sample[None].astype(np.float64)) for sample in x])
        np.testing.assert_allclose(model.predict(x), expected, rtol=1e-5, atol=1e-6)
