"""Four batches of 8 rows against a float64 NumPy optimizer that sees one batch of 32."""

import numpy as np
import pytest
from linear_net import OPTIMIZERS, Reference, data, linear_model
from support import OFFICIAL, PLAIN

import mslite_train as mt
from mslite_train.api.train_model import trainer_of

each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=list(OPTIMIZERS))


class Pair:
    def __init__(self, optimizer, tune=True):
        self.model, self.reference = mt.TrainModel(linear_model(8, **optimizer), tune=tune), Reference(**optimizer)
        self.seed = 0

    def update(self, steps, between=lambda: None):
        for _ in range(3):
            self.seed += 1
            x, y = data(self.seed, 8 * steps)
            for start in range(0, len(x), 8):
                self.model.step(x[start : start + 8], y[start : start + 8])
                between()
            self.reference.step(x, y)
            self.check()

    def check(self):
        np.testing.assert_allclose(self.model.get_weights()["weight"], self.reference.weight, atol=2e-6)


@each_optimizer
@pytest.mark.parametrize("sizes", [(4, 1, 4), (1, 4, 2, 1)])
def test_virtual_batches_equal_large_ones(optimizer, sizes):
    pair = Pair(optimizer)
    for size in sizes:
        pair.model.set_virtual_batch(size)
        assert pair.model.learning_rate == pair.reference.rate
        pair.update(size)
        pair.model.learning_rate = pair.reference.rate = pair.reference.rate / 2
        pair.update(size)


@each_optimizer
def test_looking_at_the_model_in_mid_batch_changes_nothing(optimizer, tmp_path):
    pair = Pair(optimizer)
    pair.model.set_virtual_batch(4)

    def look():
        pair.model.predict(data(0)[0])
        pair.model.export_bytes()
        pair.model.export_micro_weights(tmp_path / "weights")
        pair.model.set_weights(pair.model.get_weights())

    pair.update(4, look)


@each_optimizer
def test_a_saved_model_goes_on_from_the_last_update(optimizer, tmp_path):
    pair = Pair(optimizer)
    pair.model.learning_rate = pair.reference.rate = 0.02
    pair.model.set_virtual_batch(4)
    pair.update(4)
    pair.model.save(tmp_path / "saved")
    pair.model = mt.TrainModel(tmp_path / "saved")
    assert pair.model.learning_rate == 0.02
    pair.update(1)


@each_optimizer
@pytest.mark.parametrize("tune", [True, False])
def test_switching_off_in_mid_batch_applies_what_is_there(optimizer, tune):
    pair = Pair(optimizer, tune)
    pair.model.set_virtual_batch(4)
    pair.model.step(*data(0, 8))
    pair.model.set_virtual_batch(1)
    pair.reference.step(*data(0, 8))
    pair.check()
    pair.update(1)


@each_optimizer
@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize("good_steps", [0, 1, 2])
def test_a_loss_that_is_not_finite_drops_its_virtual_batch_and_nothing_else(optimizer, tune, good_steps):
    pair, (x, y) = Pair(optimizer, tune), data(0, 8)
    pair.model.set_virtual_batch(3)
    for scale in 1e30, 3e38 / np.abs(x).max():  # The loss is infinite, and then NaN.
        for _ in range(good_steps):
            pair.model.step(x, y)
        with pytest.raises(mt.DivergenceError, match="were dropped"):
            pair.model.step(x * np.float32(scale), y)
        pair.check()
        pair.update(3)


def test_an_infinite_mean_does_not_outlive_its_update():
    pair, (x, y) = Pair(OPTIMIZERS["sgd"]), data(0, 8)
    pair.model.set_virtual_batch(2)
    pair.model.set_weights({"weight": np.zeros((3, 5))})
    for _ in range(2):  # The loss is finite, and its gradient is not.
        pair.model.step(x * 1e30, y * 1e15)
    assert not np.isfinite(pair.model.get_weights()["weight"]).all()
    pair.model.set_weights({"weight": pair.reference.weight})
    pair.update(2)


@pytest.mark.skipif(PLAIN, reason="There is no tuned plan.")
def test_the_tuned_plan_keeps_a_mean_in_place(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)
    model = Pair(OPTIMIZERS["sgd"]).model
    model.set_virtual_batch(2)
    steps = trainer_of(model).native_model.profile(lambda: model.step(*data(0, 8)))
    labels = [operators for _, operators, _ in steps]
    assert "SGD" in labels
    assert "Assign" not in labels


def test_callbacks_see_only_the_files_nodes_and_their_exceptions_count_as_steps():
    pair, names = Pair(OPTIMIZERS["adam"]), []
    pair.model.set_virtual_batch(2)
    x, y = data(0, 16)
    with pytest.raises(ZeroDivisionError):
        pair.model.step(x[:8], y[:8], before=lambda node: 1 / 0)
    pair.model.step(x[8:], y[8:], after=lambda node: names.append(node.name))
    pair.reference.step(x, y)
    pair.check()
    assert len(names) == 11


def test_the_optimizer_that_the_c_api_skips_obeys_the_rate_and_refuses_virtual_batches():
    if OFFICIAL:  # 2.6 expects a tenth input, which MindSpore does not write.
        with pytest.raises(mt.ModelError, match="AdamWeightDecay"):
            Pair({"op": "AdamWeightDecay"})
        return
    pair = Pair({"op": "AdamWeightDecay"})
    pair.update(1)
    pair.model.learning_rate = pair.reference.rate = 0.01
    pair.update(1)
    with pytest.raises(mt.UnsupportedError, match="SGD, Momentum and Adam"):
        pair.model.set_virtual_batch(2)
