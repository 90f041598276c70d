"""A Normalization that was never adapted is adapted by the first `fit`, once, and to the training samples alone."""

import numpy as np
import pytest

import mslite_train as mt
from mslite_train import layers as L

NOISE = np.random.default_rng(0).normal(size=(400, 5))
# A precise reading with an offset, timestamps, a tiny one, a constant, and air pressure.
X = np.float32(NOISE * [0.01, 3000, 1e-4, 0, 20] + [1000, 1.7e9, 0, 7, 101325])
Y = np.int32(NOISE[:, 0] + NOISE[:, 2] > NOISE[:, 1])
NET = L.Sequential([L.Input((5,)), L.Normalization(name="norm"), L.Dense(2)], seed=0)


@pytest.fixture(scope="module")
def file():
    return mt.make_trainable(NET, optimizer=mt.Adam(0.05))


def assert_adapted_to(model, samples, name="norm"):
    weights, samples = model.get_weights(), np.float64(samples)
    variance = samples.var(0)
    np.testing.assert_allclose(weights[f"{name}/mean"], samples.mean(0), rtol=1e-7, atol=1e-5 * variance.min() ** 0.5)
    np.testing.assert_allclose(weights[f"{name}/variance"], np.where(variance, variance, 1), rtol=1e-5)


def batches():
    buffer = np.empty_like(X[:50])
    for start in range(0, len(X), 50):
        buffer[...] = X[start : start + 50]
        yield buffer, Y[start : start + 50]


@pytest.mark.parametrize("data", [lambda: (X, Y), lambda: [batches], lambda: [batches()]])
def test_it_adapts_to_arrays_loaders_and_generators_and_trains_on_all_samples(file, data):
    model, reference = (mt.TrainModel(file, threads=1) for _ in range(2))
    reference.fit(X, Y, epochs=0)
    assert model.fit(*data(), shuffle=False)["loss"] == pytest.approx(reference.fit(X, Y, shuffle=False)["loss"])
    assert_adapted_to(model, X)
    assert model.evaluate(X, Y)["accuracy"] > 0.8


def test_a_new_head_does_not_pass_for_a_trained_one():
    model = mt.TrainModel(mt.make_trainable(NET, num_classes=3), threads=1)
    model.fit(X, Y)
    assert_adapted_to(model, X)


def test_held_out_samples_do_not_count():
    model = mt.TrainModel(mt.make_trainable(NET, loss="mse"), threads=1)
    model.fit(X, NOISE[:, :2], validation_split=0.25, epochs=0)
    assert_adapted_to(model, X[:300])


def test_a_chain_adapts_in_order_and_a_shared_layer_to_all_its_inputs():
    a, b, first = L.Input((None, 2)), L.Input((None, 2)), L.Normalization(name="first")
    peaks = L.GlobalMaxPooling1D()(L.GaussianNoise(5)(first(a) * first(b)))
    net = L.Model([a, b], L.Dense(2)(L.Normalization(name="second")(peaks)), seed=0)
    shapes = {"input_layer": (1, 12, 2), "input_layer_1": (1, 12, 2)}
    model = mt.TrainModel(mt.make_trainable(net, input_shapes=shapes), threads=1)
    x = np.float32(NOISE.reshape(2, 50, 10, 2) * [3, 50] + [[[[40]]], [[[10]]]])
    model.fit(*x, Y[:50])
    assert_adapted_to(model, x.reshape(-1, 2), "first")
    normalized = (x - x.mean((0, 1, 2), float)) / x.std((0, 1, 2), float)
    assert_adapted_to(model, normalized.prod(0).max(1), "second")


def test_it_adapts_only_once_whichever_way_the_weights_travel(file, tmp_path):
    model = mt.TrainModel(file, threads=1, seed=0)
    model.fit(X, Y, checkpoint=tmp_path / "run.ckpt")
    model.save(tmp_path / "saved.ms")
    model.save_weights(tmp_path / "weights.safetensors", trainable=True)
    resumed, loaded, from_checkpoint, given = (mt.TrainModel(file, threads=1, seed=0) for _ in range(4))
    resumed.fit(X, Y, checkpoint=tmp_path / "run.ckpt")
    loaded.load_weights(tmp_path / "weights.safetensors")
    from_checkpoint.load_weights(tmp_path / "run.ckpt")
    given.set_weights(model.get_weights())
    saved = [mt.TrainModel(source) for source in (tmp_path / "saved.ms", mt.make_trainable(tmp_path / "saved.ms"))]
    for other in (model, resumed, loaded, from_checkpoint, given, *saved):
        other.fit(X[:40], Y[:40])
        assert_adapted_to(other, X)


def test_statistics_of_exactly_0_and_1_count_as_adapted(file):
    model = mt.TrainModel(file, threads=1)
    signs = np.float32([[1] * 5, [-1] * 5])
    model.fit(signs, Y[:2], epochs=0)
    model.fit(X, Y, epochs=0)
    assert_adapted_to(model, signs)


def test_steps_on_raw_values_are_refused_and_a_net_that_has_trained_without_it_keeps_that(file):
    model = mt.TrainModel(file, threads=1)
    for call in (model.step, model.gradients):
        with pytest.raises(mt.InputError, match=r"'norm' was never adapted.*epochs=0"):
            call(X[:32], Y[:32])
    with pytest.warns(UserWarning, match="'norm' was never adapted"):
        model.step(NOISE[:32], Y[:32])
    other = mt.TrainModel(file, threads=1)
    other.set_weights(model.get_weights())
    with pytest.warns(UserWarning, match="'norm' was never adapted"):
        other.fit(NOISE, Y)
    assert not other.get_weights()["norm/mean"].any()


def test_what_cannot_be_adapted_is_refused(file):
    model = mt.TrainModel(file, threads=1)
    with pytest.raises(mt.InputError, match="feature 1 is NaN or infinite for some samples, or varies too much"):
        model.fit(NOISE * [1, 1e30, 1, 1, 1], Y)
    with pytest.raises(mt.ModelError, match="never adapted"):
        mt.make_trainable(NET, quantize_aware=True, calibration=X)


@pytest.mark.filterwarnings("ignore:The model is quantized")
@pytest.mark.parametrize("x", [X, np.float32(NOISE * [1, 2, 4, 8, 16])])
def test_an_int8_export_normalizes_before_it_rounds(file, x, tmp_path):
    model = mt.TrainModel(file, threads=1, seed=0)
    model.fit(x, Y, epochs=2)
    assert model.export(tmp_path / "net.tflite", quantize="full", calibration=x).widened == ["norm"]
    expected = model.predict(x)
    assert (mt.Model(tmp_path / "net.tflite").predict(x) - expected).std() < 0.02 * expected.std()
