import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_same_weights, batch, open_model

import mslite_train as mt


@pytest.mark.parametrize("kind", ["safetensors", "checkpoint"])
def test_weights_travel(kind, tmp_path):
    model, other = open_model("mobile_bn_momentum"), open_model("mobile_bn_momentum")
    x, y = batch(model.inputs, 0)
    model.fit(x, y, checkpoint=tmp_path / "checkpoint")
    model.save_weights(tmp_path / "safetensors")
    assert_same_weights(load_file(tmp_path / "safetensors"), model.get_weights())
    other.load_weights(tmp_path / kind)
    np.testing.assert_array_equal(other.predict(x), model.predict(x))


@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "cut"])
def test_a_fault_is_named_and_nothing_changes(fault, tmp_path):
    model, path = open_model("mlp_sgd"), tmp_path / "weights.safetensors"
    before = model.get_weights()
    weights, name = {name: array + 1 for name, array in before.items()}, list(before)[-1]
    if fault == "missing":
        del weights[name]
    elif fault != "cut":
        name = "stranger" if fault == "extra" else name
        weights[name] = np.zeros(3, np.float32)
    save_file(weights, path)
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(mt.InputError, match="damaged" if fault == "cut" else name):
        model.load_weights(path)
    assert_same_weights(model.get_weights(), before)
