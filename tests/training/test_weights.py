import numpy as np
import pytest
from onnx import numpy_helper, parser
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


def scaled(**constants):
    """Multiplies its input by each of the constants."""
    steps = "\n".join(f"x{at + 1} = Mul (x{at}, {name})" for at, name in enumerate(constants))
    net = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3] x0) => (float[N, 3] y) {{ {steps} y = MatMul (x{len(constants)}, weight) }}""")
    arrays = {name: np.float32(values) for name, values in (constants | {"weight": np.eye(3)}).items()}
    net.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return mt.TrainModel(mt.make_trainable(net.SerializeToString(), loss="mse", batch_size=2, optimizer=mt.SGD(1e9)))


@pytest.mark.parametrize("trainable", [False, True])
def test_a_buffer_travels_with_the_weights(trainable, tmp_path):
    model, other, path = scaled(val_3=[1, 1, 1]), scaled(val_3=[1, 1, 1]), tmp_path / "weights.safetensors"
    model.set_weights({"val_3": [2, 3, 4]})
    model.save_weights(path, trainable=trainable)
    other.load_weights(path)
    assert list(load_file(path)) == ["weight"]
    np.testing.assert_array_equal(other.predict(np.ones((1, 3))), [[2, 3, 4]])


def test_a_parameter_of_one_value_may_not_be_missing(tmp_path):
    scaled().save_weights(path := tmp_path / "weights.safetensors")
    with pytest.raises(mt.InputError, match="lacks 'temperature'"):
        scaled(temperature=[2]).load_weights(path)


@pytest.mark.parametrize(("method", "name"), [("save", "net.ms"), ("save_weights", "net.safetensors")])
def test_weights_that_have_diverged_replace_no_file(method, name, tmp_path):
    model, path = scaled(), tmp_path / name
    getattr(model, method)(path)
    good = path.read_bytes()
    model.apply_gradients({"weight": np.full((3, 3), 1e35)})
    with pytest.raises(mt.DivergenceError, match="nothing was written"):
        getattr(model, method)(path)
    assert path.read_bytes() == good


def test_another_head_does_not_answer_under_the_old_class_names(tmp_path):
    named, other, path = scaled(), scaled(), tmp_path / "weights.safetensors"
    named.set_class_names(["a", "b", "c"])
    other.save_weights(path)
    named.load_weights(path)
    assert list(named.class_names) == ["a", "b", "c"]
    other.set_weights({"weight": np.eye(3)[::-1]})
    other.save_weights(path)
    named.load_weights(path)
    assert not named.class_names
