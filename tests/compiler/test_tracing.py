"""Losses in NumPy: their values against the function itself, and their gradients against finite differences."""

import numpy as np
import pytest
from onnx_text import DENSE_WEIGHTS, MLP, source, weights

import mslite_train as mt

RANDOM = np.random.default_rng(0)
X, Y, MATRIX = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((4, 4), (4, 3), (3, 3)))
CLASSES, COSTS = np.array([2, 0, 1, 2]), np.array([1.0, 5.0, 0.5])

LOSSES = {
    "arithmetic": lambda y, p: (((2 - p) * y / 3 + -p) ** 2 + 2**p + 1 / (p * p + 1)).sum(1),
    "comparisons": lambda y, p: ((p > y) * p + ((p <= 0) & ~(y < 0) | (y == 7)) * p**2).mean(-1),
    "products": lambda y, p: (p @ MATRIX * y).sum(1) + (p @ p.T).mean(0) + p @ COSTS + np.einsum("ij,ij->i", p, p),
    "slices": lambda y, p: (p[:, ::-1][..., :2] * y[:, 1:]).sum(1) + p[:, -1] ** 2 + p[::-1, None, 0][:, 0] * y[:, 0],
    "indices": lambda y, p: (p[:, [2, 2, 0]] * y).sum(1) + p[np.arange(len(p)), CLASSES] ** 2,
    "reductions": lambda y, p: p.max(1) - (p * y).min(axis=1) + p.std(1) + np.prod(p, 1) + p.var(1, ddof=1),
    "choices": lambda y, p: (np.where(y > 0, p, p**2) + np.clip(p, -0.3, 0.4) + np.maximum(p, y)).sum(1),
    "functions": lambda y, p: (np.exp(p) + np.log(p**2 + 1) + np.log1p(abs(p)) + np.sqrt(np.abs(p - y))).sum(1),
    "shapes": lambda y, p: (np.concatenate([p, y * p], 1).reshape(-1, 2, 3).transpose(0, 2, 1) ** 2)[:, 1].sum(1),
    "norms": lambda y, p: np.linalg.norm(p - y, axis=1) + np.linalg.norm(p, 1, axis=-1),
    "along an axis": lambda y, p: np.take_along_axis(p, y.argmax(1)[:, None], axis=1)[:, 0] ** 2,
    "a table": lambda y, p: COSTS[y.argmax(1)] * ((p - y) ** 2).sum(1),
    "triangles": lambda y, p: np.triu(p @ y.T, 1).sum() + (np.tril(p) * np.full_like(p, 2)).sum(),
    "elements": lambda y, p: np.logaddexp(0, -y * p),
    "one number": lambda y, p: np.mean((p - y) ** 2) + 0.1 * np.abs(p).sum(),
    "the whole batch": lambda y, p: 1 - (p * y).sum() / np.sqrt((p**2).sum() * (y**2).sum()),
    "the branch not taken": lambda y, p: np.where(p > 0, np.sqrt(np.maximum(p, 1e-9)), y * p).sum(1),
}


def outputs_of(w):
    return np.tanh(X @ w["body_weight"].T + w["body_bias"]) @ w["fc_weight"].T + w["fc_bias"]


@pytest.mark.parametrize("name", LOSSES)
def test_a_traced_loss_has_the_functions_value_and_slope(name):
    loss, start = LOSSES[name], {key: value.astype(float) for key, value in DENSE_WEIGHTS.items()}
    with mt.TrainModel(mt.make_trainable(MLP, loss=loss, batch_size=4)) as model:
        gradients, wanted = model.gradients(X, Y), np.mean(loss(Y, outputs_of(start)))
        assert model.evaluate(X, Y)["loss"] == pytest.approx(wanted, rel=1e-5, abs=1e-6)
        assert model.step(X, Y) == pytest.approx(wanted, rel=1e-5, abs=1e-6)
    for key, value in start.items():
        nudge = np.random.default_rng(1).normal(size=value.shape) * 1e-6
        up, down = (np.mean(loss(Y, outputs_of(start | {key: value + sign * nudge}))) for sign in (1, -1))
        assert np.vdot(gradients[key], nudge) == pytest.approx((up - down) / 2, rel=1e-3, abs=1e-11), key


def test_labels_take_the_dtype_and_shape_of_an_example():
    def hinge(labels, outputs):
        own = outputs[np.arange(len(labels)), labels]
        return COSTS[labels] * np.maximum(outputs - own[:, None] + 1, 0).sum(1)

    with mt.TrainModel(mt.make_trainable(MLP, loss=hinge, labels=CLASSES[:1], batch_size=4)) as model:
        assert (model.inputs[1].shape, model.inputs[1].dtype) == ((4,), np.int32)
        assert model.step(X, CLASSES) == pytest.approx(hinge(CLASSES, outputs_of(DENSE_WEIGHTS)).mean(), rel=1e-5)
        with pytest.raises(mt.InputError, match="has 3 in sample 0"):
            model.step(X, CLASSES + 1)


def test_a_function_of_several_outputs_gets_a_tuple():
    constants = weights(a=(4, 3), b=(4, 3))
    net = source("float[N, 4] x", "p = MatMul (x, a) q = MatMul (x, b)", constants, "float[] p, float[] q")

    def loss(labels, outputs):
        return ((outputs[0] - labels) ** 2 * np.exp(-outputs[1]) + outputs[1]).mean(1)

    with mt.TrainModel(mt.make_trainable(net, loss=loss, labels=Y[:1], batch_size=4)) as model:
        assert model.step(X, Y) == pytest.approx(loss(Y, [X @ w for w in constants.values()]).mean(), rel=1e-5)


def branches(labels, outputs):
    if outputs.sum() > 0:
        return outputs.sum(1)
    return -outputs.sum(1)


def decomposes(labels, outputs):
    return np.linalg.svd(outputs)[1]


def converts(labels, outputs):
    return np.asarray(outputs).sum(1)


def selects(labels, outputs):
    return outputs[labels > 0].mean()


@pytest.mark.parametrize("loss", [branches, decomposes, converts, selects])
def test_what_cannot_be_traced_is_refused_with_its_line(loss):
    with pytest.raises(mt.UnsupportedError, match=f"line {loss.__code__.co_firstlineno + 1} of .*test_tracing.py"):
        mt.make_trainable(MLP, loss=loss)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda y, p: (p * np.random.default_rng().random()).sum(1), "random numbers"),
        (lambda y, p: y.sum(1), "does not depend on the output"),
        (lambda y, p: p.sum(0), "each of the batch's 32 rows"),
        (lambda y, p: 1.0, "must return an array"),
        (lambda y, p: p[:, 5], "IndexError"),
    ],
)
def test_a_loss_that_would_train_something_else_is_refused(loss, cause):
    with pytest.raises(mt.Error, match=cause):
        mt.make_trainable(MLP, loss=loss)


NOT_BY_ROW = {
    "two lists joined": lambda y, p: np.concatenate([(p[:, 0] - y[:, 0]) ** 2, p[:, 1] ** 2]).mean(),
    "rows last": lambda y, p: np.stack([p[:, 0], y[:, 0] * p[:, 1], p[:, 2], p[:, 1] ** 2]).mean(),
    "classes": lambda y, p: ((p[:, [0, 1, 2, 0]] - y[:, :1]) ** 2).sum(0),
}


@pytest.mark.parametrize("name", NOT_BY_ROW)
def test_a_list_as_long_as_the_batch_is_not_taken_for_its_rows(name):
    with mt.TrainModel(mt.make_trainable(MLP, loss=NOT_BY_ROW[name], batch_size=4)) as model:
        with pytest.raises(mt.UnsupportedError, match="one number for the whole batch"):
            model.step(X, Y, sample_weight=[1, 0, 0, 0])
        assert model.step(X, Y) == pytest.approx(np.mean(NOT_BY_ROW[name](Y, outputs_of(DENSE_WEIGHTS))), rel=1e-5)


@pytest.mark.parametrize("view", [lambda e: e.reshape(-1), lambda e: e[:, 1:], np.transpose, np.ravel])
def test_a_write_through_a_view_is_refused_even_if_trials_miss_it(view):
    def loss(labels, outputs):
        part = view(error := (outputs - labels) ** 2)
        part[part > 1e6] = 0
        return error.mean(1)

    with pytest.raises(mt.UnsupportedError, match="writing to a view"):
        mt.make_trainable(MLP, loss=loss, batch_size=4)


def test_metrics_of_a_users_loss_are_as_asked_for():
    counts, scores = np.array([[0, 1, 1], [1, 0, 0], [1, 1, 0], [0, 0, 1]]), outputs_of(DENSE_WEIGHTS)
    data = mt.make_trainable(MLP, loss=lambda y, p: (np.exp(p) - y * p).sum(1), labels=counts[:1], batch_size=4)
    found = mt.TrainModel(data).evaluate(X, counts, metrics=["mae", "auc"])
    assert found["mae"] == pytest.approx(np.abs(scores - counts).mean(), rel=1e-5)
    assert found["auc"] == pytest.approx((scores[counts == 1][:, None] > scores[counts == 0]).mean())
    with pytest.raises(mt.InputError, match="cannot be negative"):
        mt.TrainModel(data).step(X, counts, sample_weight=[1, -1, 1, 1])
