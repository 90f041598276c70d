import numpy as np
import pytest
from linear_net import Builder
from support import open_model

import mslite_train as mt
from mslite_train.formats.msfile import write

WEIGHT = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


def flattening_model(rows, reshape_to):
    net = Builder()
    x = net.tensor("x", (rows, 2, 3))
    flat = net.node("flat", "Reshape", x, net.constant("shape", reshape_to, np.int32))
    return mt.Model(write(net.graph([x], [net.node("dense", "MatMulFusion", flat, net.constant("weight", WEIGHT))])))


def check(model, rows):
    x = np.random.default_rng(rows).random((rows, 2, 3))
    np.testing.assert_allclose(model.predict(x), x.reshape(rows, 6) @ WEIGHT, atol=1e-5)


@pytest.mark.parametrize(("rows", "reshape_to"), [(4, [4, -1]), (4, [4, 6]), (1, [1, 6]), (-1, [-1, 6])])
def test_any_number_of_rows_before_and_after_a_resize(rows, reshape_to):
    model = flattening_model(rows, reshape_to)
    for count in 1, 0, 4, 9, 70, 2:
        check(model, count)
    model.resize(3)
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((3, 2, 3), (3, 2))
    check(model, 7)
    model.resize((1, 2, 3))
    check(model, 2)


@pytest.mark.parametrize("shapes", [((4, 2, 4),), ((4, 6),), (0,), (2**31 - 1,), ((4, 2, 3), (1,)), ("abc",)])
def test_a_failed_resize_changes_nothing(shapes):
    model = flattening_model(4, [4, -1])
    with pytest.raises(mt.InputError):
        model.resize(*shapes)
    assert model.inputs[0].shape == (4, 2, 3)
    check(model, 5)


def test_images_of_another_size():
    model = mt.Model(open_model("mobile_bn_momentum").export_bytes())
    model.resize((1, 40, 36, 1))
    assert model.predict(np.ones((2, 40, 36, 1))).shape == (2, 10)


def test_several_inputs_and_outputs():
    net = Builder()
    a, b, scale = net.tensor("a", (4, 3)), net.tensor("b", (4, 3)), net.tensor("scale", (1, 3))
    model = mt.Model(
        write(net.graph([a, b, scale], [net.node("sum", "AddFusion", a, b), net.node("scaled", "MulFusion", a, scale)]))
    )
    x, factors = np.arange(18).reshape(6, 3), [[1, 2, 3]]
    total, scaled = model.predict(x, -2 * x, factors)
    np.testing.assert_array_equal(total, -x)
    np.testing.assert_array_equal(scaled, x * factors)
    with pytest.raises(mt.InputError, match=r"different numbers of samples: \[6, 5\]"):
        model.predict(x, x[:5], factors)


def test_an_index_outside_an_embedding_names_its_row():
    net = Builder()
    tokens = net.tensor("tokens", (2,), type=34)
    rows = net.node("embed", "Gather", net.constant("table", WEIGHT), tokens, net.constant("axis", [0], np.int32))
    model = mt.Model(write(net.graph([tokens], [rows])))
    np.testing.assert_array_equal(model.predict([5, 0, 3]), WEIGHT[[5, 0, 3]])
    with pytest.raises(mt.InputError, match=r"6 in sample 2.*0 to 5"):
        model.predict([5, 0, 6])
