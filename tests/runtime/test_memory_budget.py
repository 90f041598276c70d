"""A model stays inside `memory_mb` with the same numbers, and refuses what cannot fit."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from support import PLAIN, assert_same_weights, batch, run_python

import mslite_train as mt
from mslite_train.api.train_model import trainer_of

recomputes = pytest.mark.skipif(PLAIN, reason="Only the bundled runtime's tuned plan can recompute.")


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)


def convolution(x, y, shape, *, norm=True, attributes=""):
    """Return the text and the weights of a convolution that is followed by a batch norm or a bias, and by SiLU."""
    channels = shape[0]
    constants = {name: array / 3 for name, array in weights(**{f"{y}_w": shape, f"{y}_b": channels}).items()}
    operator = f"Conv <pads = {[shape[-1] // 2] * 4} {attributes}>"
    text = f"{y}_n = {operator} ({x}, {y}_w, {y}_b)"
    if norm:
        constants |= {f"{y}_{name}": np.ones(channels) for name in ("scale", "mean", "variance")}
        operands = f"{y}_c, {y}_scale, {y}_b, {y}_mean, {y}_variance"
        text = f"""{y}_c = {operator} ({x}, {y}_w)
            {y}_n, {y}_m, {y}_v = BatchNormalization <training_mode = 1> ({operands})"""
    return f"{text}\n {y}_s = Sigmoid ({y}_n)\n {y} = Mul ({y}_n, {y}_s)", constants


def classifier(layers, features, size):
    head = "p = GlobalAveragePool (last)\n f = Flatten (p)\n y = MatMul (f, head)"
    constants = weights(head=(features, 10))
    for _, layer_constants in layers:
        constants |= layer_constants
    return source(f"float[N, 3, {size}, {size}] x", "\n".join([*(text for text, _ in layers), head]), constants)


def inverted_block(norm):
    """Its widest tensor is so large that two do not fit in the smallest budget."""
    layers = [
        convolution("x", "a", (4, 3, 3, 3), norm=norm),
        convolution("a", "wide", (56, 4, 1, 1), norm=norm),
        convolution("wide", "c", (56, 1, 3, 3), norm=norm, attributes=", group = 56, strides = [2, 2]"),
        convolution("c", "last", (8, 56, 1, 1), norm=norm),
    ]
    return classifier(layers, 8, 45)


def deep_net():
    """It has a skip connection, dropout, and filters that two layers share."""
    layers = [convolution("x", "h0", (8, 3, 3, 3))]
    layers += [convolution(f"h{depth}", f"h{depth + 1}", (8, 8, 3, 3)) for depth in range(3)]
    text = """
        shared = Conv <pads = [1, 1, 1, 1]> (h3, h1_w)
        dropped = Dropout (shared, ratio, training)
        joined = Concat <axis = 1> (dropped, h1)"""
    layers += [(text, {"ratio": 0.2, "training": True}), convolution("joined", "h4", (8, 16, 1, 1))]
    layers += [convolution("h4", "h5", (8, 8, 3, 3)), convolution("h5", "last", (8, 8, 3, 3))]
    return classifier(layers, 8, 40)


@pytest.fixture(scope="module")
def deep():
    return mt.make_trainable(deep_net(), batch_size=16, optimizer=mt.Adam(0.01))


def least_budget(data, **options):
    return mt.TrainModel(data, memory_mb=0, **options).memory_mb


def steps_of(model):
    """Return the labels of the plan's steps, which takes a training step."""
    arrays = batch(model.inputs, 0)
    return [label for _, label, _ in trainer_of(model).session.native.profile(lambda: model.step(*arrays))]


def count_repeats(model):
    return sum("(again)" in label for label in steps_of(model))


def assert_train_alike(data, budget, **options):
    models = [mt.TrainModel(data, seed=1, threads=2, memory_mb=memory_mb) for memory_mb in (None, budget)]
    x, y = batch(models[0].inputs, 0, rows=2 * models[0].batch_size - 3)
    ample, tight = (model.fit(x, y, epochs=2, validation_data=(x, y), verbose=0, **options) for model in models)
    assert (tight["loss"], tight["val_loss"]) == (ample["loss"], ample["val_loss"])
    assert_same_weights(models[1].get_weights(), models[0].get_weights())
    return models[1]


@recomputes
@pytest.mark.parametrize("accumulate", [None, 2])
def test_recomputing_changes_no_bit(deep, accumulate):
    assert count_repeats(assert_train_alike(deep, least_budget(deep, threads=2) + 1, accumulate=accumulate)) > 5


@recomputes
@pytest.mark.parametrize("norm", [True, False])
def test_a_tensor_that_is_computed_in_slices_has_the_same_bits(norm):
    data = mt.make_trainable(inverted_block(norm), batch_size=15)
    model = assert_train_alike(data, least_budget(data, threads=2) + 0.1)
    assert any("(sliced)" in label for label in steps_of(model))


@recomputes
def test_recomputing_behind_a_frozen_prefix_changes_no_bit():
    data = mt.make_trainable(deep_net(), batch_size=16, trainable=["h[345]_*", "last_*", "head"])
    models = [mt.TrainModel(data, seed=1, memory_mb=memory_mb) for memory_mb in (None, least_budget(data) + 2)]
    x, y = batch(models[0].inputs, 0)
    for model in models:
        trainer_of(model).set_feature_cache(2**26)
        for samples in (16, 16, 2, 2, 16):
            model.step(x[:samples], y[:samples])
    assert_same_weights(models[1].get_weights(), models[0].get_weights())


@recomputes
def test_a_larger_budget_recomputes_less_and_an_ample_one_nothing(deep):
    least, usual = least_budget(deep), mt.TrainModel(deep).memory_mb
    budgets = [least, (least + usual) / 2, usual]
    models = [mt.TrainModel(deep, memory_mb=budget) for budget in budgets]
    assert all(model.memory_mb <= budget for model, budget in zip(models, budgets, strict=True))
    most, some, none = map(count_repeats, models)
    assert most > some > none == 0


@recomputes
def test_gradients_and_predictions_are_the_same_within_a_budget(deep):
    ample, tight = (mt.TrainModel(deep, seed=0, memory_mb=memory_mb) for memory_mb in (None, least_budget(deep) + 4))
    x, y = batch(ample.inputs, 0)
    for _ in range(2):  # Each session has to free its arena for the other.
        assert tight.step(x, y) == ample.step(x, y)
        assert_same_weights(tight.gradients(x, y), ample.gradients(x, y))
        np.testing.assert_array_equal(tight.predict(x), ample.predict(x))


@pytest.mark.parametrize("tune", [True, False])
def test_a_refusal_changes_nothing_and_names_a_size_and_a_batch_that_work(deep, tune):
    budget = 0.8 * least_budget(deep, tune=tune)
    model = mt.TrainModel(deep, memory_mb=budget, tune=tune)
    x, y = batch(model.inputs, 0)
    before = model.get_weights()
    with pytest.raises(MemoryError, match="memory_mb allows") as refusal:
        model.step(x, y)
    assert_same_weights(model.get_weights(), before)
    need, samples = map(int, re.search(r"needs (\d+) MiB.* batch of (\d+) would fit", str(refusal.value)).groups())
    assert need == math.ceil(model.memory_mb)
    mt.TrainModel(deep, memory_mb=need, tune=tune).step(x, y)
    model.step(x[:samples], y[:samples])
    with pytest.raises(MemoryError):
        model.step(x[: samples + 1], y[: samples + 1])
    with pytest.raises(MemoryError, match="predicting"):
        mt.TrainModel(deep, memory_mb=1, tune=tune).predict(x)


@pytest.mark.skipif(PLAIN, reason="The sizes are those of the tuned plan.")
def test_a_refusal_names_a_batch_that_leaves_room_to_accumulate():
    body = "h = MatMul (x, a)\n t = Tanh (h)\n g = MatMul (t, b)\n u = Tanh (g)\n y = MatMul (u, c)"
    net = source("float[N, 40, 30] x", body, weights(a=(30, 900), b=(900, 900), c=(900, 10)))

    def fit(batch_size, memory_mb, **options):
        model = mt.TrainModel(mt.make_trainable(net, batch_size=batch_size), memory_mb=memory_mb, threads=1)
        model.fit(*batch(model.inputs, 0), verbose=0, **options)

    with pytest.raises(MemoryError) as refusal:
        fit(64, 14)
    alone, accumulating = map(int, re.findall(r"batch_size=(\d+)", str(refusal.value)))
    fit(alone, 14)
    fit(accumulating, 14, accumulate=2)
    with pytest.raises(MemoryError, match="Raise accumulate"):
        fit(alone, 14, accumulate=2)
    with pytest.raises(MemoryError, match="no room for a batch"):
        fit(64, 8)


@recomputes
def test_a_step_with_callbacks_is_refused_if_only_recomputing_fits(deep):
    model = mt.TrainModel(deep, memory_mb=least_budget(deep))
    with pytest.raises(MemoryError, match="without callbacks"):
        model.step(*batch(model.inputs, 0), after=lambda node: None)


@pytest.mark.parametrize("memory_mb", [-1, math.nan, "400", True])
def test_a_budget_is_a_number(deep, memory_mb):
    with pytest.raises(mt.InputError, match="memory_mb"):
        mt.TrainModel(deep, memory_mb=memory_mb)


MEASURE = """
import resource, mslite_train as mt
from support import batch

def status(name):
    return int(open("/proc/self/status").read().split(name + ":")[1].split()[0]) / 1024

def added_by(call):
    open("/proc/self/clear_refs", "w").write("5")  # This resets the peak.
    before = status("VmRSS")
    call()
    return status("VmHWM") - before
"""


def measure(code, data, tmp_path):
    (tmp_path / "net.ms").write_bytes(data)
    done = run_python(f"{MEASURE}\npath = {str(tmp_path / 'net.ms')!r}\n{code}")
    assert done.returncode == 0, done.stderr
    return [float(word) for word in done.stdout.split()]


@recomputes
def test_the_estimate_is_close_to_the_peak_and_the_default_follows_a_limit(tmp_path):
    code = """
model = mt.TrainModel(path, threads=1, memory_mb=40)
x, y = batch(model.inputs, 0)
print(added_by(lambda: (model.step(x, y), model.predict(x), model.step(x, y))), model.memory_mb)
model = mt.TrainModel(path, threads=1)
print(model.memory_mb)
resource.setrlimit(resource.RLIMIT_AS, (int(status("VmSize") + 45) * 2**20,) * 2)
model.step(x, y)
print(model.memory_mb)
"""
    added, expected, usual, limited = measure(code, mt.make_trainable(deep_net(), batch_size=80), tmp_path)
    assert 0.85 * expected < added <= 40
    assert limited < 45 < usual


@recomputes
def test_accumulation_costs_one_copy_of_the_gradients(tmp_path):
    body = "h = MatMul (x, a)\n g = MatMul (h, b)\n y = MatMul (g, c)"
    net = source("float[N, 1024] x", body, weights(a=(1024, 1024), b=(1024, 1024), c=(1024, 10)))
    code = """
model = mt.TrainModel(path, threads=1)
x, y = batch(model.inputs, 0)
model.step(x, y)
print(added_by(lambda: (model.set_virtual_batch(2), model.step(x, y), model.step(x, y), model.set_virtual_batch(1))))
"""
    (added,) = measure(code, mt.make_trainable(net, batch_size=4, optimizer=mt.Adam(1e-6)), tmp_path)
    assert added < 8 + 6  # The weights take 8 MiB, and with Adam's state 24.


@recomputes
def test_a_short_batch_gets_the_room_of_a_long_ones_output(tmp_path):
    net = source("float[N, T, 8] x", "y = MatMul (x, head)", weights(head=(8, 40_000)))
    (tmp_path / "net.ms").write_bytes(mt.make_trainable(net, batch_size=1, input_shapes={"x": (1, 256, 8)}))
    with mt.TrainModel(tmp_path / "net.ms", memory_mb=100) as model:
        resident_mib = []
        for length in 256, 8:
            model.step(np.ones((1, length, 8), np.float32), np.zeros((1, length), int))
            resident_mib.append(int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
    assert resident_mib[0] - resident_mib[1] > 30  # The long batch's logits take 39 MiB.
