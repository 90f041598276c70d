"""Losses in NumPy on a net whose batch size and length are dynamic, against the function itself at smaller sizes."""

import math

import numpy as np
import pytest
from onnx_text import source, weights

import mslite_train as mt

WEIGHTS = weights(w=(4, 3))
NET = source("float[n, t, 4] x", "y = MatMul (x, w)", WEIGHTS)
LARGEST = 6  # Both dimensions have it, so that no size can be told from its value.


def contrastive(y, p):
    scores = p.mean(1) @ y.mean(1).T
    others = np.where(np.eye(len(p), dtype=bool), 0, np.exp(scores)).sum(1)
    return np.log(1 + others) - scores[np.arange(len(p)), np.arange(len(p))] * np.diag(scores)


def writes(y, p):
    errors, scores = (p - y) ** 2, p[:, 0] @ y[:, 0].T
    errors[..., 0] = 0
    np.fill_diagonal(scores, 0)
    return errors.sum((1, 2)) + scores.sum(1)


def mean_square(errors):
    return (errors**2).sum() / len(errors) + halves(errors, len(errors.shape))


def halves(errors, depth):
    return halves(errors / 2, depth - 1) if depth else (errors[:, 0, 0] * np.arange(len(errors))).sum()


# Each with the dimensions that it makes static.
LOSSES = {
    "plain": (lambda y, p: ((p - y) ** 2).mean((1, 2)), ""),
    "divides": (lambda y, p: (p * y).sum() / p.shape[0] / np.sqrt(p.shape[1]) + 0.5 / p.size * p.sum(), ""),
    "reshapes": (lambda y, p: (p.reshape(p.shape[0], -1) * np.reshape(y, (len(y), y.shape[1] * 3))).sum(1), ""),
    "swaps": (lambda y, p: (p.reshape(p.shape[1], p.shape[0], 3).sum(0) * y.sum(1)).sum(1) + p.ravel()[0], ""),
    "fills": (lambda y, p: p * np.ones_like(y) + np.full(p.shape, 2.0) * p**2 + np.zeros(len(p))[:, None, None], ""),
    "positions": (lambda y, p: (p[..., 0] * np.arange(p.shape[1]) + np.triu(p @ y.swapaxes(1, 2)).sum(1)).sum(1), ""),
    "steps": (lambda y, p: (np.diff(p, axis=1) ** 2).sum((1, 2)) + p[:, -1, 0] + p[:, : p.shape[1] // 2].sum(), ""),
    "statistics": (lambda y, p: p.var(0).sum() + p.std(1, ddof=1).sum() + (np.roll(p, 1, 0) * y).mean(), ""),
    "parts": (lambda y, p: (np.array_split(p, 2, 1)[0] ** 2).sum((1, 2)) + np.repeat(p, 2, 1)[:, 1, 0], ""),
    "for each class": (lambda y, p: np.concatenate([p, p * y], 2).mean((0, 1)) ** 2, ""),
    "contrastive": (contrastive, ""),
    "writes": (writes, ""),
    "helpers": (lambda y, p: mean_square(p - y), ""),
    "diagonal": (lambda y, p: np.einsum("btt->b", p @ y.swapaxes(1, 2)), ""),
    "loops": (lambda y, p: sum((p[i] * y[i]).sum() * i for i in range(len(p))), "n"),
    "needs a float": (lambda y, p: (p * y).sum((1, 2)) / math.sqrt(p.shape[1]), "t"),
    "looks up": (lambda y, p: (p * y).sum() * {2: 5}.get(p.shape[0], 1), "n"),
    "tests the type": (lambda y, p: (p * y).sum() / (len(p) if isinstance(len(p), int) else LARGEST), "n"),
}


def trainable(loss, **options):
    shapes = {"x": (LARGEST, LARGEST, 4)}
    return mt.TrainModel(mt.make_trainable(NET, loss=loss, batch_size=LARGEST, input_shapes=shapes, **options))


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("name", LOSSES)
def test_a_traced_loss_holds_at_smaller_sizes(name):
    loss, static = LOSSES[name]
    for n, t in ((3, 5), (2, 2)):
        size = (LARGEST if "n" in static else n, LARGEST if "t" in static else t)
        x, y = arrays((*size, 4), (*size, 3))
        with trainable(loss) as model:
            assert model.step(x, y) == pytest.approx(np.mean(loss(y, x @ WEIGHTS["w"])), rel=1e-4, abs=1e-5)


def test_a_branch_on_a_size_is_refused_where_it_would_go_the_other_way():
    with trainable(lambda y, p: (p * y).sum((1, 2)) * (2 if p.shape[1] == 3 else 1)) as model:
        x, y = arrays((LARGEST, 4, 4), (LARGEST, 4, 3))
        assert model.step(x, y) == pytest.approx((x @ WEIGHTS["w"] * y).sum() / LARGEST, rel=1e-4)
        with pytest.raises(mt.InputError, match="t != 3"):
            model.step(x[:, :3], y[:, :3])


@pytest.mark.parametrize(
    ("loss", "length"),
    [
        (lambda y, p: ((p**2).sum(2) * y).sum(1), 4),
        (lambda y, p: (p**2).sum((1, 2)) * y.sum(1), LARGEST),  # These labels have the length only by chance.
    ],
)
def test_labels_follow_the_length_if_the_loss_ties_them_to_it(loss, length):
    x, y = arrays((LARGEST, 4, 4), (LARGEST, length))
    with trainable(loss, labels=np.ones((1, LARGEST), np.float32)) as model:
        assert model.step(x, y) == pytest.approx(loss(y, x @ WEIGHTS["w"]).mean(), rel=1e-4)
