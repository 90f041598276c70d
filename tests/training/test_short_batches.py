"""A batch of fewer than `batch_size` samples trains as it is. Where it has to be filled up, no sample is favoured."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from linear_net import data as foreign_data
from linear_net import linear_model
from support import PLAIN, assert_same_weights

import mslite_train as mt
from mslite_train.formats.msfile import load, write
from mslite_train.formats.msfile.manifest import read_manifest

RATE = 0.1
START = weights(w=(4, 3))
LINEAR = source("float[N, 4] x", "y = MatMul (x, w)", START)
NORM = {"scale": np.ones(4), "shift": np.zeros(4), "mean": np.zeros(4), "variance": np.ones(4)}
NORMED = source(
    "float[N, 4] x", "a = BatchNormalization (x, scale, shift, mean, variance) y = MatMul (a, w)", START | NORM
)


def without_sizes(data):
    """The file as an earlier release wrote it: with one batch size, and a place for sample weights."""
    graph, _ = load(data)
    return write(replace(read_manifest(graph), sizes="").attached_to(graph))


def opened(net=LINEAR, *, static=False, loss="mse", rate=RATE, batch_size=8, seed=None, **options):
    data = mt.make_trainable(net, loss=loss, batch_size=batch_size, optimizer=mt.SGD(rate), **options)
    return mt.TrainModel(without_sizes(data) if static else data, seed=seed)


def samples(count, loss="mse"):
    random = np.random.default_rng(count)
    x = random.normal(size=(count, 4)).astype(np.float32)
    if loss == "mse":
        return x, random.normal(size=(count, 3)).astype(np.float32)
    labels = random.integers(3, size=count)
    labels[1::5] = -100
    return x, labels


def loss_and_slope(w, x, y, factors):
    """Return the sum of the weighted losses, its gradient, and what both are to be divided by."""
    scores = x.astype(np.float64) @ w
    if y.ndim == 2:
        losses, slopes, count = ((scores - y) ** 2).mean(1), 2 * (scores - y) / 3, len(x)
    else:
        probabilities = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
        one_hot, counts = y[:, None] == np.arange(3), y != -100
        losses = -(np.log(probabilities) * one_hot).sum(1)
        slopes, count = (probabilities - one_hot) * counts[:, None], counts.sum()
    return losses @ factors, x.T @ (slopes * factors[:, None]), count


def reference_run(x, y, factors, update_size, epochs):
    w, losses = START["w"].astype(np.float64), []
    for _ in range(epochs):
        totals = np.zeros(2)
        for start in range(0, len(x), update_size):
            rows = slice(start, start + update_size)
            loss, slope, count = loss_and_slope(w, x[rows], y[rows], factors[rows])
            w = w - RATE * slope / count
            totals += loss, count
        losses.append(totals[0] / totals[1])
    return w, losses


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
@pytest.mark.parametrize(
    ("count", "accumulate", "form"),
    [
        (5, 1, "arrays"),
        (21, 1, "weighted"),
        (19, 1, "loader"),
        (29, 2, "arrays"),
        (19, 3, "loader"),
        (27, 2, "weighted"),
    ],
)
def test_an_epoch_follows_numpy(static, loss, count, accumulate, form):
    model, (x, y) = opened(static=static, loss=loss), samples(count, loss)
    factors = np.linspace(0.5, 2, count) if form == "weighted" else np.ones(count)
    data = (lambda: ((x[i : i + 8], y[i : i + 8]) for i in range(0, count, 8)),) if form == "loader" else (x, y)
    options = {"sample_weight": factors} if form == "weighted" else {}
    history = model.fit(*data, epochs=2, shuffle=False, accumulate=accumulate, **options)
    w, losses = reference_run(x, y, factors, 8 * accumulate, epochs=2)
    np.testing.assert_allclose(model.get_weights()["w"], w, atol=1e-5)
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-5)
    total, _, divisor = loss_and_slope(w, x, y, factors)
    assert model.evaluate(*data, **options)["loss"] == pytest.approx(total / divisor, rel=1e-5)
    np.testing.assert_allclose(model.predict(x), x @ w, atol=1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_class_weights_and_metrics_see_each_sample_once(static):
    model, (x, y) = opened(static=static, loss="cross_entropy"), samples(13, "cross_entropy")
    y = y.clip(0)
    seen = {"rows": lambda labels, outputs: np.array_equal(labels, y) * len(outputs)}
    history = model.fit(x, y, shuffle=False, class_weight={1: 3}, metrics=seen)
    w, _ = reference_run(x, y, np.where(y == 1, 3.0, 1.0), 8, epochs=1)
    np.testing.assert_allclose(model.get_weights()["w"], w, atol=1e-5)
    assert history["rows"] == [13]


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_steps_and_gradients_take_any_number_of_samples(loss):
    model = opened(loss=loss)
    for count in 3, 8, 1, 7, 3:
        (x, y), w = samples(count, loss), model.get_weights()["w"]
        factors = np.linspace(1, 2, count) if count == 7 else None
        total, slope, divisor = loss_and_slope(w, x, y, np.ones(count) if factors is None else factors)
        np.testing.assert_allclose(model.gradients(x, y, sample_weight=factors)["w"], slope / divisor, atol=1e-5)
        assert model.step(x, y, sample_weight=factors) == pytest.approx(total / divisor, rel=1e-5)
        np.testing.assert_allclose(model.get_weights()["w"], w - RATE * slope / divisor, atol=1e-5)


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_each_step_of_a_virtual_batch_weighs_by_its_count(loss):
    model, (x, y) = opened(loss=loss), samples(16, loss)
    model.set_virtual_batch(3)
    for rows in slice(3), slice(3, 11), slice(11, 16):
        model.step(x[rows], y[rows])
    np.testing.assert_allclose(model.get_weights()["w"], reference_run(x, y, np.ones(16), 16, 1)[0], atol=1e-5)


def test_sample_weights_may_begin_within_a_virtual_batch():
    model, (x, y), factors = opened(), samples(16), np.append(np.ones(8), np.linspace(0.5, 2, 8))
    model.set_virtual_batch(2)
    model.step(x[:8], y[:8])
    model.step(x[8:], y[8:], sample_weight=factors[8:])
    np.testing.assert_allclose(model.get_weights()["w"], reference_run(x, y, factors, 16, 1)[0], atol=1e-5)


def test_cutting_a_virtual_batch_short_moves_neither_statistics_nor_dropout():
    nodes = "a = BatchNormalization (x, scale, shift, mean, variance) b = Dropout (a, ratio, on) y = MatMul (b, w)"
    net = source("float[N, 4] x", nodes, START | NORM | {"ratio": np.float32(0.5), "on": np.array(True)})
    cut, whole, (x, y) = opened(net, seed=1), opened(net, seed=1), samples(13)
    whole.set_virtual_batch(2)
    for _ in range(2):
        cut.set_virtual_batch(3)
        for model in cut, whole:
            model.step(x[:8], y[:8])
            model.step(x[8:], y[8:])
        cut.predict(x[:1])
    cut.set_virtual_batch(1)
    assert_same_weights(cut.get_weights(), whole.get_weights(), 1e-6)


def test_two_losses_of_a_virtual_batch_weigh_by_their_own_counts():
    net = source(
        "float[N, 4] x", "y = MatMul (x, w) z = MatMul (x, v)", START | {"v": START["w"]}, "float[] y, float[] z"
    )
    (x, labels), (_, targets) = samples(13, "cross_entropy"), samples(13)
    short, whole = (opened(net, loss={"y": "cross_entropy", "z": "mse"}, batch_size=size) for size in (8, 13))
    short.fit(x, labels, targets, shuffle=False, accumulate=2)
    whole.step(x, labels, targets)
    assert_same_weights(short.get_weights(), whole.get_weights(), 1e-5)


def test_a_wrong_number_of_samples_is_refused():
    model, (x, y) = opened(), samples(9)
    for count in 0, 9:
        with pytest.raises(mt.InputError, match="from 1 to 8"):
            model.step(x[:count], y[:count])
    with pytest.raises(mt.InputError, match="exactly 3 samples"):
        model.step(x[:3], y[:1])
    with pytest.raises(mt.InputError, match="needs 3 samples"):
        model.step(x[:3], y[:3], sample_weight=np.ones(8))
    with pytest.raises(mt.InputError, match="exactly 8 samples"):
        opened(static=True).step(x[:3], y[:3])


def spread(labels, outputs):
    return np.mean((outputs - outputs.mean(axis=0) - labels) ** 2)


def test_a_loss_of_the_whole_batch_sees_no_copies():
    model, (x, y) = opened(loss=spread), samples(11)
    scores = x @ START["w"]
    wanted = (8 * spread(y[:8], scores[:8]) + 3 * spread(y[8:], scores[8:])) / 11
    assert model.evaluate(x, y)["loss"] == pytest.approx(wanted, rel=1e-5)
    assert model.fit(x, y, shuffle=False, schedule=0)["loss"] == pytest.approx([wanted], rel=1e-5)


def test_a_model_that_needs_three_samples_gets_weightless_ones():
    net = source("float[N, 4] x", "a = Gather (x, third) b = Add (x, a) y = MatMul (b, w)", START | {"third": [2]})
    model, (x, y) = opened(net, input_shapes={"x": (8, 4)}), samples(4)
    w = START["w"]
    for count, third in (4, 2), (1, 0):  # Copies of one sample fill its batch.
        total, slope, divisor = loss_and_slope(w, x[:count] + x[third], y[:count], np.ones(count))
        assert model.step(x[:count], y[:count]) == pytest.approx(total / divisor, rel=1e-5)
        w = w - RATE * slope / divisor
    np.testing.assert_allclose(model.get_weights()["w"], w, atol=1e-5)


def test_a_batch_norm_takes_the_statistics_of_a_short_batch():
    model, (x, y) = opened(NORMED), samples(19)
    model.fit(x, y, shuffle=False)
    mean, variance = 0, 1
    for rows in x[:8], x[8:16], x[16:]:
        mean, variance = 0.9 * mean + 0.1 * rows.mean(0), 0.9 * variance + 0.1 * rows.var(0, ddof=1)
    np.testing.assert_allclose(
        [model.get_weights()[name] for name in ("mean", "variance")], [mean, variance], atol=1e-5
    )


def test_a_batch_norm_gets_another_sample_beside_a_last_single_one():
    model, (x, y) = opened(NORMED), samples(17)
    model.fit(x, y, shuffle=False)
    before = 0.09 * x[:8].mean(0) + 0.1 * x[8:16].mean(0)
    other = 2 * (model.get_weights()["mean"] - 0.9 * before) / 0.1 - x[16]
    assert np.abs(x[:16] - other).max(axis=1).min() < 1e-4


def test_a_step_of_one_sample_leaves_the_statistics_alone():
    model, (x, y) = opened(NORMED), samples(2)
    wanted = np.mean((model.predict(x[:1]) - y[:1]) ** 2)
    assert model.step(x[:1], y[:1]) == pytest.approx(wanted, rel=1e-5)
    np.testing.assert_array_equal(model.get_weights()["variance"], 1)
    model.step(x, y)
    np.testing.assert_allclose(model.get_weights()["mean"], 0.1 * x.mean(0), atol=1e-6)
    model.set_virtual_batch(2)
    with pytest.raises(mt.InputError, match="at least 2 samples"):
        model.step(x[:1], y[:1])


class StopAfter:
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, step, logs):
        return step == self.step


@pytest.mark.parametrize("file", ["dynamic", "static", "foreign"])
@pytest.mark.parametrize("form", ["arrays", "loader"])
def test_a_resumed_run_has_the_same_filling(file, form, tmp_path):
    def model(seed):
        if file == "foreign":
            return mt.TrainModel(linear_model(8), seed=seed)
        return opened(NORMED, static=file == "static", seed=seed)

    x, y = foreign_data(0, 41) if file == "foreign" else samples(41)
    data = (x, y) if form == "arrays" else (lambda: iter([(x, y)]),)
    whole, resumed, path = model(3), model(None), tmp_path / "run.ckpt"
    history = whole.fit(*data, epochs=3)
    model(3).fit(*data, epochs=3, checkpoint=path, callbacks=[StopAfter(8)])
    assert resumed.fit(*data, epochs=3, checkpoint=path) == history
    assert_same_weights(resumed.get_weights(), whole.get_weights())


def test_one_sample_is_predicted_alone_and_without_a_rebuild(caplog):
    model, (x, _) = opened(), samples(9)
    sizes = []

    def note_size(node):
        sizes.append(None if PLAIN else node.outputs[0].shape[0])  # The official library hides a node's tensors.

    with caplog.at_level(logging.DEBUG, "mslite_train.runtime"):
        np.testing.assert_allclose(model.predict(x[:1], after=note_size), x[:1] @ START["w"], atol=1e-6)
        np.testing.assert_allclose(model.predict(x, after=note_size), x @ START["w"], atol=1e-6)
    assert sizes == ([None] * 3 if PLAIN else [1, 8, 8])  # For so small a model, padding a last batch is cheapest.
    assert not caplog.records


def test_a_larger_model_shortens_the_last_batch_of_a_prediction():
    wide = weights(w=(4, 32768))
    model, (x, _) = opened(source("float[N, 4] x", "y = MatMul (x, w)", wide)), samples(18)
    sizes = []
    scores = model.predict(x, after=lambda node: sizes.append(None if PLAIN else node.outputs[0].shape[0]))
    np.testing.assert_allclose(scores, x @ wide["w"], atol=1e-5)
    assert sizes == ([None] * 3 if PLAIN else [8, 8, 2])
    assert model.evaluate(x, 0 * scores)["loss"] == pytest.approx(np.mean(scores**2), rel=1e-5)


def test_other_sizes_neither_repeat_nor_disturb_the_dropout_masks():
    ones, constants = np.ones((2, 512), np.float32), {"w": np.ones(512), "half": 0.5, "on": True}
    net = source("float[N, 512] x", "a = Mul (x, w) y = Dropout (a, half, on)", constants)

    def masks(*, predicts):
        model, kept = opened(net, batch_size=2), []
        for count in 2, 1, 2, 1:
            model.set_weights({"w": ones[0]})
            model.step(ones[:count], 0 * ones[:count])
            kept.append(model.get_weights()["w"].tobytes())
            if predicts:
                model.predict(ones[:1])
        return kept

    assert len(set(masks(predicts=False))) == 4
    assert masks(predicts=True) == masks(predicts=False)
