import numpy as np
import pytest
from support import PLAIN, batch, open_model

import mslite_train as mt


@pytest.fixture(params=["step", "predict", "exported"])
def run(request):
    model = open_model("mlp_sgd")
    x, y = batch(model.inputs, 0)
    used = mt.Model(model.export_bytes(), threads=2) if request.param == "exported" else model
    return used, lambda **hooks: used.step(x, y, **hooks) if request.param == "step" else used.predict(x, **hooks)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", [LookupError, KeyboardInterrupt])
def test_an_exception_reaches_the_caller_and_the_model_lives_on(run, when, kind):
    calls = []

    def fail(node):
        calls.append(node.type)
        raise kind("mine")

    with pytest.raises(kind, match="mine"):
        run[1](**{when: fail})
    assert calls == ["MatMulFusion"]
    assert np.isfinite(run[1]()).all()


def test_a_callback_cannot_reenter_its_model(run):
    for action in (lambda node: run[1](), lambda node: run[0].close()):
        with pytest.raises(mt.UnsupportedError, match="callback"):
            run[1](after=action)
    assert not run[0].closed


def test_tensors_in_a_callback():
    model, seen = open_model("mlp_sgd"), []
    x, y = batch(model.inputs, 0)
    weight = model.get_weights()["0.weight"]

    def keep(node):
        seen.append((node, node.inputs, node.outputs))

    if PLAIN:
        with pytest.raises(mt.UnsupportedError, match="name and type"):
            model.step(x, y, after=keep)
        return
    model.step(x, y, after=keep)
    node, inputs, outputs = seen[0]
    np.testing.assert_array_equal(inputs[0], x)
    np.testing.assert_allclose(outputs[0], x @ weight.T, atol=1e-5)
    with pytest.raises(mt.ClosedError, match="during its callback"):
        _ = node.inputs
