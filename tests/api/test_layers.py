"""`mt.layers` without Keras. tests/with_keras/test_layers.py compares it with Keras."""

import importlib.util

import numpy as np
import pytest
from guides import follow
from PIL import Image

import mslite_train as mt
from mslite_train import layers as L

X = np.float32(np.random.default_rng(0).normal(size=(8, 5)))


def small(**options):
    return L.Sequential([L.Input((5,)), L.Dense(4, "relu"), L.Dense(3, name="out")], **options)


def weights_of(net):
    return mt.TrainModel(mt.make_trainable(net), threads=1).get_weights()


def test_a_net_is_a_source_without_h5py(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    net = small()
    weights = weights_of(net)
    expected = np.maximum(X @ weights["dense/kernel"], 0) @ weights["out/kernel"]
    for source in (net, mt.convert(net), mt.Model(net).export_bytes(format="ms")):
        np.testing.assert_allclose(mt.Model(source).predict(X), expected, atol=1e-6)


def test_a_seed_fixes_the_weights():
    first, again, other, unseeded = (weights_of(small(seed=seed))["dense/kernel"] for seed in (0, 0, 1, None))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(unseeded, weights_of(small())["dense/kernel"])


def test_a_shared_layer_has_one_set_of_weights_and_a_frozen_net_does_not_train():
    a, b, tower = L.Input((5,), name="a"), L.Input((5,), name="b"), small()
    tower.trainable = False
    net = L.Model([a, b], {"score": L.Dense(1, name="head")(tower(a) - tower(b))})
    model = mt.TrainModel(mt.make_trainable(net, loss="mse"), threads=1)
    assert list(model.get_weights(trainable=True)) == ["head/kernel", "head/bias"]
    assert not model.predict(X, X).any()


def test_the_summary_has_shapes_and_counts(capsys):
    L.Sequential([L.Input((None, 3)), L.Conv1D(4, 3), L.GlobalMaxPooling1D(), L.Dense(2)]).summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == "conv1d Conv1D (None, None, 4) 40"
    assert lines[-2:] == ["dense Dense (None, 2) 10", "Total 50"]


def test_the_example_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert follow("docs/reference/layers.md")["model"].outputs[0].name == "state"


def test_images_come_in_the_range_that_a_random_layer_counts_on(tmp_path):
    for name, pixel in {"gray": 200, "white": 250}.items():
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4), pixel).save(tmp_path / name / "0.png")
    net = on((4, 4, 1), L.RandomFlip(), L.RandomBrightness(0.1), L.Normalization(), L.Flatten(), L.Dense(2))
    model = mt.TrainModel(mt.make_trainable(net), threads=1)
    model.fit(mt.data.images(tmp_path))
    assert model.get_weights()["normalization/mean"] == pytest.approx([225])


def on(shape, *layers):
    return L.Sequential([L.Input(shape), *layers])


def with_two_widths():
    dense = L.Dense(2)
    return dense(L.Input((3,))), dense(L.Input((4,)))


def in_two_parts():
    x, dense = L.Input((3,)), L.Dense(3)
    return L.Model(x, L.Sequential([dense])(dense(x)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Dense(3, activaton="relu"), r"Dense\(3, activaton='relu'\).*closest names are 'activation'"),
        (lambda: L.Dense(3, "rellu"), r"Dense.*activation cannot be 'rellu'.*'relu'"),
        (lambda: L.Conv2D(3), "Conv2D.*needs kernel_size"),
        (lambda: L.Conv2D(0, 3), "filters must be from 1"),
        (lambda: L.Conv2D(4, 3, padding="causal"), "padding must be 'valid' or 'same'"),
        (lambda: L.Dropout(1.5), "Dropout.*below 1"),
        (lambda: L.Input(4), "must be a tuple"),
        (lambda: on((9, 4), L.Dense(2), L.Conv2D(4, 3)), r"index 2.*Conv2D\(4, 3\).*\(None, 9, 2\).*4 axes"),
        (lambda: on((9, 9, 1), L.Conv2D(4, (3, 3, 3))), "kernel_size must be one number, or 2"),
        (lambda: on((2, 2, 1), L.Conv2D(4, 3)), "larger than its padded input"),
        (lambda: on((4,), L.LSTM(2)), r"LSTM.*\(batch, time, features\)"),
        (lambda: on((4,), L.Reshape((3,))), r"Reshape.*cannot take \(None, 4\)"),
        (lambda: on((None, 3), L.Flatten(), L.Dense(2)), "Dense.*needs a fixed size"),
        (lambda: on((4, 4, 3), L.RandomZoom(3)), "height_factor must lie from -1 to 1"),
        (lambda: on((4,), L.Dense), "expected a layer"),
        (lambda: on((4,), L.Dense(2, name="a"), L.Dense(2, name="a")), "2 layers with the name 'a'"),
        (lambda: on((4,), L.Add()), "Add.*list"),
        (lambda: L.Dense(2)([L.Input((3,)), L.Input((3,))]), "Dense.*one tensor"),
        (lambda: L.Input((3,)) + L.Input((4,)), r"Add cannot take \(None, 3\) and \(None, 4\)"),
        (lambda: L.Dense(2)(X), "mt.Model"),
        (lambda: L.Model(L.Input((3,)), L.Dense(2)(L.Input((3,)))), "no output depends on it"),
        (lambda: mt.make_trainable(L.Sequential([L.Dense(2)])), "Start it with mt.layers.Input"),
        (lambda: small()(L.Input((5, 5))), r"inputs of the shapes \[\(None, 5\)\]"),
        (lambda: L.ZeroPadding2D((1, 2, 3)), "come in pairs"),
        (lambda: on((10**5,), L.Dense(10**6)), "over 2 GiB"),
        (lambda: mt.TrainModel(small()), "make_trainable"),
        (with_two_widths, r"its kernel has the shape \(3, 2\)"),
        (in_two_parts, "in two parts of one net"),
    ],
)
def test_a_mistake_is_named_with_its_layer(make, message):
    with pytest.raises(mt.InputError, match=message):
        make()
