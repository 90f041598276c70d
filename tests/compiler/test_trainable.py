"""The options of make_trainable, and its refusals."""

import re

import numpy as np
import pytest
from onnx_text import DENSE, DENSE_WEIGHTS, MLP, evaluate, source, weights

import mslite_train as mt
from mslite_train.formats.msfile import Node, read, write

X = np.random.default_rng(0).normal(size=(4, 4))
LABELS = np.array([0, 2, 1, 2])


def opened(data, **options):
    return mt.TrainModel(mt.make_trainable(data, **{"batch_size": 4, "optimizer": mt.SGD(0.5)} | options))


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


SCORES = evaluate("float[N, 4] x", DENSE, DENSE_WEIGHTS, X)
ONE_HOT, CHANCES = np.eye(3)[LABELS], 1 / (1 + np.exp(-SCORES))
# The labels, the loss, and its gradient by the scores.
LOSSES = {
    "cross_entropy": (LABELS, -np.log(softmax(SCORES)[range(4), LABELS]).mean(), (softmax(SCORES) - ONE_HOT) / 4),
    "binary_cross_entropy": (ONE_HOT, -np.log(abs(1 - ONE_HOT - CHANCES)).mean(), (CHANCES - ONE_HOT) / 12),
    "mse": (ONE_HOT, ((SCORES - ONE_HOT) ** 2).mean(), (SCORES - ONE_HOT) / 6),
    "l1": (ONE_HOT, abs(SCORES - ONE_HOT).mean(), np.sign(SCORES - ONE_HOT) / 12),
}


@pytest.mark.parametrize(
    ("loss", "ending"),
    [*((loss, "Identity") for loss in LOSSES), ("cross_entropy", "Softmax"), ("binary_cross_entropy", "Sigmoid")],
)
def test_loss(loss, ending):
    labels, value, gradient = LOSSES[loss]
    body = DENSE.replace("y =", "z =") + f"y = {ending} (z)"
    with opened(source("float[N, 4] x", body, DENSE_WEIGHTS), loss=loss) as model:
        np.testing.assert_allclose(model.predict(X), evaluate("float[N, 4] x", body, DENSE_WEIGHTS, X), atol=1e-4)
        assert model.evaluate(X, labels)["loss"] == pytest.approx(value, abs=1e-4)
        assert model.step(X, labels) == pytest.approx(value, abs=1e-4)
        np.testing.assert_allclose(
            model.get_weights()["fc_bias"], DENSE_WEIGHTS["fc_bias"] - gradient.sum(0) / 2, atol=1e-4
        )


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    "optimizer",
    [
        mt.SGD(0.2, weight_decay=0.1),
        mt.SGD(0.2, momentum=0.9),
        mt.SGD(0.2, momentum=0.5, nesterov=True, weight_decay=0.1),
        mt.Adam(0.1, eps=0.01, weight_decay=0.1),
        mt.Adam(0.1, betas=(0.5, 0.8), weight_decay=0.3, decoupled=True),
    ],
    ids=repr,
)
def test_optimizer(optimizer, parts):
    """Both parameters have the same gradient tensor."""
    start = weights(u=(1, 4), v=(1, 4))
    data = source("float[N, 4] x", "w = Add (u, v) y = Add (x, w)", start)
    w, first, second, rate = np.concatenate([start["u"], start["v"]]).astype(float), 0, 0, optimizer.learning_rate
    with opened(data, loss="mse", optimizer=optimizer, batch_size=4 // parts) as model:
        model.set_virtual_batch(parts)
        for step in range(1, 6):
            for rows in np.split(X, parts):
                model.step(rows, np.zeros_like(rows))
            gradient, decay = (X + w.sum(0)).mean(0) / 2, optimizer.weight_decay * w
            if isinstance(optimizer, mt.SGD):
                first = optimizer.momentum * first + gradient + decay
                w -= rate * (gradient + decay + optimizer.momentum * first if optimizer.nesterov else first)
            else:
                (a, b), gradient = optimizer.betas, gradient + decay * (not optimizer.decoupled)
                first, second = a * first + (1 - a) * gradient, b * second + (1 - b) * gradient**2
                w -= rate * decay * optimizer.decoupled
                w -= rate * first / (1 - a**step) / (np.sqrt(second / (1 - b**step)) + optimizer.eps)
            model.learning_rate = rate = rate * 0.7
        got = model.get_weights()
    np.testing.assert_allclose(np.concatenate([got["u"], got["v"]]), w, atol=1e-5)


def test_the_frozen_part_has_no_gradients_and_no_state():
    data = mt.make_trainable(MLP, batch_size=4, trainable=["fc_*"])
    graph = read(data)
    assert [tensor.name for tensor in graph.tensors if "body_" in tensor.name] == ["body_weight", "body_bias"]
    assert not any(node.op == "ActivationGrad" for node in graph.nodes)
    with mt.TrainModel(data) as model:
        model.step(X, LABELS)
        changed = {name for name, value in model.get_weights().items() if (value != DENSE_WEIGHTS[name]).any()}
    assert changed == {"fc_weight", "fc_bias"}


def test_nodes_are_named_as_upstream_names_them():
    names = {node.op: node.name for node in read(mt.make_trainable(MLP)).nodes}
    assert re.match(r"Gradients/Default/", names["SparseSoftmaxCrossEntropyWithLogits"])
    assert names["ActivationGrad"].startswith("Gradients/")
    assert names["Adam"].startswith("Default/optimizer-Adam/")


@pytest.mark.parametrize("data", [MLP, mt.convert(MLP)], ids=["onnx", "ms"])
def test_a_new_head_trains_and_the_rest_is_kept(data):
    with opened(data, num_classes=7, trainable=[]) as model:
        assert {name: w.shape for name, w in model.get_weights(trainable=True).items()} == {
            "fc_weight": (7, 6),
            "fc_bias": (7,),
        }
        np.testing.assert_array_equal(model.get_weights()["body_weight"], DENSE_WEIGHTS["body_weight"])
        for _ in range(100):
            model.step(X, LABELS + 4)
        np.testing.assert_array_equal(model.predict(X).argmax(1), LABELS + 4)


def test_merged_biases_train_apart_and_a_shared_layer_stays_one():
    body = "a = Gemm (x, w, zeros) b = Gemm (a, w, zeros) y = Gemm (b, v, zeros)"
    constants = weights(w=(4, 4), v=(4, 4)) | {"zeros": np.zeros(4)}
    w, v = constants["w"], constants["v"]
    last = (X @ w @ w @ v).sum(0) / 8
    with opened(source("float[N, 4] x", body, constants), loss="mse") as model:
        model.step(X, np.zeros((4, 4)))
        shared, own = (value for name, value in model.get_weights().items() if name.startswith("zeros"))
    np.testing.assert_allclose(own, -last / 2, atol=1e-5)
    np.testing.assert_allclose(shared, -(v @ last + w @ v @ last) / 2, atol=1e-5)


def test_an_operator_without_a_rule_is_named_with_the_patterns_that_avoid_it():
    constants = {name.replace("_", "."): value for name, value in DENSE_WEIGHTS.items()}
    body = re.sub(r"(body|fc)_(\w+)", r'"\1.\2"', DENSE)
    graph = read(mt.convert(source("float[N, 4] x", body.replace("Tanh", "Neg"), constants)))
    data = write(
        graph.edited(
            graph.tensors,
            (
                Node(n.name, "L2NormalizeFusion", n.inputs, n.outputs, {"axis": (1,)}) if n.op == "Neg" else n
                for n in graph.nodes
            ),
        )
    )
    with pytest.raises(mt.UnsupportedError, match=r"L2NormalizeFusion node.*trainable=\['fc\.\*'\]"):
        opened(data)
    scores = evaluate("float[N, 4] x", body.replace("Tanh", "LpNormalization"), constants, X)
    with opened(data, trainable=["fc.*"]) as model:
        assert model.step(X, LABELS) == pytest.approx(-np.log(softmax(scores)[range(4), LABELS]).mean(), rel=1e-4)


def test_one_of_several_outputs_is_chosen():
    data = source("float[N, 4] x", DENSE, DENSE_WEIGHTS, "float[] b, float[] y")
    with pytest.raises(mt.InputError, match="outputs 'b', 'y'"):
        opened(data)
    with opened(data, output="b") as model:
        assert list(model.get_weights()) == ["body_weight", "body_bias"]


def test_a_batch_of_one_that_would_mix_rows_is_refused():
    body = "a = Mul (x, w) b = Reshape (a, flat) c = Softmax (b) y = Reshape (c, row)"
    data = source("float[1, 4] x", body, weights(w=4) | {"flat": [4], "row": [1, 4]})
    with pytest.raises(mt.ModelError, match=r"rows get mixed.*dynamic batch axis"):
        opened(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["head.*"]}, "matches no parameter.*'body_weight', 'body_bias', 'fc_weight', 'fc_bias'"),
        ({"trainable": []}, "nothing to train"),
        ({"trainable": 3}, "list of names"),
        ({"loss": "hinge"}, "one of 'cross_entropy'"),
        ({"optimizer": "adam"}, "mt.Adam"),
        ({"batch_size": 0}, "batch_size must be from 1"),
        ({"batch_size": 2**30}, "bytes"),
        ({"num_classes": 1}, "binary_cross_entropy"),
        ({"output": "z"}, "no output 'z'"),
        ({"input_shapes": {"z": (1, 4)}}, "no input"),
        ({"input_shapes": {"x": (1, 5)}}, "cannot multiply"),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(mt.Error, match=message):
        mt.make_trainable(MLP, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (mt.SGD, {"learning_rate": -1}),
        (mt.SGD, {"momentum": 1}),
        (mt.SGD, {"nesterov": True}),
        (mt.Adam, {"betas": (0.9, 1.0)}),
        (mt.Adam, {"betas": 0.9}),
        (mt.Adam, {"eps": 0}),
        (mt.Adam, {"weight_decay": float("nan")}),
        (mt.Adam, {"decoupled": "yes"}),
    ],
)
def test_bad_optimizer_settings(kind, options):
    with pytest.raises(mt.InputError, match=next(iter(options))):
        kind(**options)


def test_a_training_model_is_not_converted():
    with pytest.raises(mt.ModelError, match="training model already"):
        mt.convert(mt.make_trainable(MLP))
