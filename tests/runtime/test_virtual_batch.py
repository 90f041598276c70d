"""Four batches of 8 rows against a float64 NumPy optimizer that sees one batch of 32."""

import numpy as np
import pytest
from linear_net import OPTIMIZERS, Reference, data, linear_model
from support import OFFICIAL

import mslite_train as mt
from mslite_train.capi.runtime import runtime

each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=list(OPTIMIZERS))


class Pair:
    def __init__(self, optimizer):
        self.model, self.reference = mt.TrainModel(linear_model(8, **optimizer)), Reference(**optimizer)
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


def test_the_mean_is_kept_in_a_graph_that_declares_no_shapes(monkeypatch):
    """This is the official library's way."""
    monkeypatch.setattr(runtime().extensions, "can_scale_gradients", False)
    pair = Pair(OPTIMIZERS["adam"])
    pair.model.set_virtual_batch(3)
    pair.update(3)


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
def test_switching_off_in_mid_batch_applies_what_is_there(optimizer):
    pair = Pair(optimizer)
    pair.model.set_virtual_batch(4)
    pair.model.step(*data(0, 8))
    pair.model.set_virtual_batch(1)
    pair.reference.step(*data(0, 8))
    pair.check()
    pair.update(1)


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
