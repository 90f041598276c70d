"""Each layer has its own mask, which the seed and the step fix."""

import numpy as np
import pytest
from compiler.onnx_text import source
from support import assert_same_weights

import mslite_train as mt

ONES = np.ones((1, 4096), np.float32)
SETTINGS = {"w": ONES, "half": 0.5, "on": True}


def opened(body="b = Dropout (a, half, on) y = Dropout (b, half, on)", **options):
    data = source("float[1, 4096] x", f"a = Mul (x, w) {body}", SETTINGS)
    return mt.TrainModel(mt.make_trainable(data, loss="mse", optimizer=mt.SGD(1), batch_size=1), **options)


def kept(model):
    """What the next step lets through."""
    model.set_weights({"w": ONES})
    model.step(ONES, 0 * ONES)
    return model.get_weights()["w"] != 1


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"tune": False}, {"threads": 2}])
def test_layers_and_steps_are_independent(options):
    model = opened(**options)
    first, second = kept(model), kept(model)
    assert [first.mean(), second.mean(), (first & second).mean()] == pytest.approx([1 / 4, 1 / 4, 1 / 16], abs=0.025)
    np.testing.assert_array_equal(model.predict(ONES), model.get_weights()["w"])


def test_the_seed_fixes_the_masks_on_any_number_of_threads():
    one, same, other = opened(seed=5, threads=1), opened(seed=5, threads=3), opened(seed=6)
    for _ in range(2):
        mask = kept(one)
        np.testing.assert_array_equal(kept(same), mask)
        assert (kept(other) & mask).mean() == pytest.approx(1 / 16, abs=0.02)


def test_the_seed_of_fit_fixes_the_masks_and_a_resumed_run_has_them(tmp_path):
    whole, resumed, other = opened(), opened(seed=9), opened()
    x, path = np.ones((3, 4096)), tmp_path / "run.ckpt"
    whole.fit(x, 0 * x, epochs=2, seed=1)
    other.fit(x, 0 * x, epochs=2, seed=2)
    opened().fit(x, 0 * x, seed=1, checkpoint=path)
    resumed.fit(x, 0 * x, epochs=2, checkpoint=path)
    assert_same_weights(resumed.get_weights(), whole.get_weights())
    assert (other.get_weights()["w"] != whole.get_weights()["w"]).mean() > 0.5


def test_stochastic_depth_drops_whole_rows():
    body = """a = MatMul (x, w) u = RandomUniform <shape = [2, 1]> () c = Less (u, keep) m = Cast <to = 1> (c)
        s = Div (m, keep) y = Mul (a, s)"""
    data = source("float[2, 1] x", body, {"w": np.ones((1, 3)), "keep": 0.8})
    x = np.ones((500, 1))
    with mt.TrainModel(mt.make_trainable(data, loss="l1", batch_size=500), seed=0) as model:
        np.testing.assert_allclose(model.predict(x), 1, rtol=1e-6)
        rows = model.step(x, np.zeros((500, 3))) * 0.8 * 500
    assert rows == pytest.approx(round(rows), abs=0.01)
    assert rows == pytest.approx(400, abs=30)


def test_a_random_mask_that_is_not_rescaled_is_refused():
    body = "u = RandomUniformLike (x) c = Less (u, keep) m = Cast <to = 1> (c) y = Mul (x, m)"
    with pytest.raises(mt.ModelError, match="neither dropout nor stochastic depth"):
        mt.convert(source("float[2, 1] x", body, {"keep": 0.8}))
