"""An If whose condition depends on the data."""

import flatbuffers
import numpy as np
import pytest
from export.runners import in_litert, in_onnx_runtime
from onnx_text import source, weights
from tflite_parts import Net, schema

import mslite_train as mt

X = np.random.default_rng(1).normal(size=(8, 4)).astype(np.float32)
WEIGHTS = weights(first=(4, 1), second=(4, 1))


def branches(then_body, else_body):
    """Return the text of an If on `taken`. Its branches compute `a` and `b`."""
    then_branch = f"then_branch = yes () => (float[1, 1] a) {{ {then_body} }}"
    return f"y = If (taken) <{then_branch}, else_branch = no () => (float[1, 1] b) {{ {else_body} }}>"


def verifier():
    """Return a net for one sample, whose second layer has the last word if the first one gives over a half."""
    body = "z = MatMul (x, first) p = Sigmoid (z) taken = Greater (p, half) "
    body += branches("v = MatMul (x, second) a = Sigmoid (v)", "b = Identity (p)")
    return source("float[1, 4] x", body, WEIGHTS | {"half": 0.5}, outputs="float[1, 1] y")


def one_by_one(run, data):
    return np.concatenate([run(data, sample[None])[0] for sample in X])


def test_each_sample_takes_its_own_branch():
    assert 0 < (X @ WEIGHTS["first"] > 0).sum() < len(X)
    expected = one_by_one(in_onnx_runtime, verifier())
    model = mt.TrainModel(mt.make_trainable(verifier(), loss="binary_cross_entropy", batch_size=8))
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-5)
    np.testing.assert_allclose(mt.Model(mt.convert(verifier())).predict(X), expected, rtol=1e-5)
    assert model.step(X, np.ones((8, 1))) == pytest.approx(-np.log(expected).mean(), rel=1e-4)
    for format, run in ("onnx", in_onnx_runtime), ("tflite", in_litert):
        np.testing.assert_allclose(
            one_by_one(run, model.export_bytes(format=format, in_place=False)), model.predict(X), rtol=1e-5
        )


def test_a_branch_that_is_not_taken_leaves_the_gradient_finite():
    body = "z = MatMul (x, first) taken = Greater (z, zero) " + branches("a = Sqrt (z)", "b = Neg (z)")
    net = source("float[1, 4] x", body, {"first": WEIGHTS["first"], "zero": 0.0})
    model = mt.TrainModel(mt.make_trainable(net, loss="l1", optimizer=mt.SGD(1.0), batch_size=8))
    model.step(X, np.full((8, 1), -1.0))
    z = X @ WEIGHTS["first"]
    gradient = X.T @ np.where(z > 0, 0.5 / np.sqrt(abs(z)), -1) / len(X)
    np.testing.assert_allclose(model.get_weights()["first"], WEIGHTS["first"] - gradient, rtol=1e-4)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_a_scalar_input_decides_for_the_whole_batch(rate):
    body = "taken = Equal (rate, high) " + branches("a = MatMul (x, first)", "b = MatMul (x, second)")
    net = source("float[N, 4] x, int64 rate", body, WEIGHTS | {"high": 16000})
    used, unused = ("first", "second") if rate == 16000 else ("second", "first")
    model = mt.TrainModel(mt.make_trainable(net, loss="mse", batch_size=4))
    np.testing.assert_allclose(model.predict(X, np.array(rate)), X @ WEIGHTS[used], rtol=1e-5)
    model.fit(X, np.array(rate), X[:, :1], verbose=False)
    assert (model.get_weights()[used] != WEIGHTS[used]).all()
    assert (model.get_weights()[unused] == WEIGHTS[unused]).all()


def test_a_setting_whose_other_branch_is_for_other_sizes_takes_one_value():
    body = "taken = Equal (rate, high) " + branches("z = MatMul (x, first) a = Sigmoid (z)", "b = MatMul (x, short)")
    net = source("float[N, M] x, int64 rate", body, WEIGHTS | weights(short=(2, 1)) | {"high": 16000})
    model = mt.TrainModel(mt.make_trainable(net, loss="binary_cross_entropy", input_shapes={"x": (8, 4)}, batch_size=8))
    with pytest.raises(mt.RangeError, match="takes only 16000"):
        model.predict(X, np.array(8000))
    assert np.isnan(in_litert(model.export_bytes(format="tflite", batch_size=8), X, np.array(8000))).all()
    loss = np.log1p(np.exp(-X @ WEIGHTS["first"])).mean()
    assert model.step(X, np.array(16000), np.ones((8, 1))) == pytest.approx(loss, rel=1e-4)


def test_branches_of_different_shapes_are_refused():
    body = "z = MatMul (x, first) taken = Greater (z, zero) " + branches("a = Neg (z)", "b = Neg (x)")
    with pytest.raises(mt.ModelError, match=r"need one shape, and they give \(1, 1\) and \(1, 4\)"):
        mt.convert(source("float[1, 4] x", body, WEIGHTS | {"zero": 0.0}))


def test_tflite_passes_weights_into_its_branches():
    net = Net().tensor("x", (1, 4)).tensor("z", (1, 1)).tensor("y", (1, 1))
    net.constant("first", WEIGHTS["first"].T).constant("second", WEIGHTS["second"].T).constant("zero", np.float32([0]))
    net.tensor("positive", (1, 1), "BOOL").tensor("taken", (1,), "BOOL").constant("shape", np.int32([1]))
    net.dense("x first -", "z").operator("GREATER", "z zero", "positive").operator("RESHAPE", "positive shape", "taken")
    net.operator("IF", "taken x second z", "y", "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    model = schema.ModelT.InitFromPackedBuf(net.file(), 0)
    for add_operator in (lambda net: net.dense("x w -", "y"), lambda net: net.operator("NEG", "z", "y")):
        branch = add_operator(Net().tensor("x", (1, 4)).tensor("w", (1, 4)).tensor("z", (1, 1)).tensor("y", (1, 1)))
        (subgraph,) = schema.ModelT.InitFromPackedBuf(branch.file(), 0).subgraphs
        subgraph.inputs = [0, 1, 2]
        subgraph.operators[0].opcodeIndex = len(model.operatorCodes)
        model.operatorCodes += branch.codes
        model.subgraphs.append(subgraph)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    data = bytes(builder.Output())

    trained = mt.TrainModel(mt.make_trainable(data, loss="mse", batch_size=8))
    np.testing.assert_allclose(trained.predict(X), one_by_one(in_litert, data), rtol=1e-5)
    trained.step(X, X[:, :1])
    assert (trained.get_weights()["second"] != WEIGHTS["second"].T).all()
    np.testing.assert_allclose(one_by_one(in_litert, trained.export_bytes(format="tflite")), trained.predict(X), 1e-5)
