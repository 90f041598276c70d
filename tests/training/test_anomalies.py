"""Anomaly detectors: their threshold, and its way into each export."""

import json
import re

import numpy as np
import onnx
import pytest
from export.runners import RUNNERS, Compiled

import mslite_train as mt
from mslite_train import layers as L

pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized")


def windows(count, seed, swing=0.3, tone=0.0):
    """A vibration, gravity, a pressure that dwarfs both, and a constant."""
    random = np.random.default_rng(seed)
    angles = 0.5 * np.arange(32) + random.uniform(0, 7, (count, 1))
    x = random.normal([0, 9.81, 101325, 3.3], [0.03, 0.03, 5, 0], (count, 32, 4))
    x[..., 0] += swing * np.sin(angles) + tone * np.sin(4 * angles)
    return x.astype(np.float32)


TRAINING, HELD_OUT, NORMAL = windows(320, 0), windows(100, 1), windows(200, 2)
FAULTS = np.concatenate([windows(5, 3, swing=0), windows(5, 4, swing=0.6), windows(5, 5, tone=0.2), NORMAL[:5] * 50])


@pytest.fixture(scope="module")
def detector():
    with mt.TrainModel(mt.make_autoencoder((32, 4), seed=0), seed=0) as model:
        model.fit(TRAINING, validation_data=HELD_OUT, epochs=40, verbose=0)
        yield model


def test_the_threshold_follows_the_held_out_scores(detector):
    scores = detector.predict(HELD_OUT)
    median, high = np.percentile(scores, [50, 99])
    assert detector.threshold == pytest.approx(high + 0.6 * (high - median), rel=1e-5)
    assert detector.evaluate(HELD_OUT, verbose=0)["loss"] == pytest.approx(scores.mean(), rel=1e-5)


def test_an_export_is_not_evaluated_as_a_classifier(detector, tmp_path):
    detector.export(tmp_path / "net.ms")
    with pytest.raises(mt.InputError, match="is an anomaly detector"):
        mt.Model(tmp_path / "net.ms").evaluate(NORMAL, np.zeros(len(NORMAL), int))


@pytest.mark.parametrize(
    ("kind", "quantize"), [("c", "full"), ("tflite", "full"), ("onnx", "full"), ("ms", "full"), ("c", False)]
)
def test_it_holds_in_each_runtime(detector, tmp_path, kind, quantize):
    path = tmp_path / f"net.{kind}"
    detector.export(path, quantize=quantize, calibration=TRAINING if quantize else None)
    x = np.concatenate([NORMAL, FAULTS])
    if kind == "c":
        threshold = np.float32(re.search(r"#define NET_THRESHOLD (.*)f", (tmp_path / "net.h").read_text())[1])
        run = Compiled(path.read_bytes())
        scores = np.concatenate([run(sample[None])[0] for sample in x])
    else:
        threshold = mt.Model(path).threshold
        scores = RUNNERS[kind](path.read_bytes(), x)[0]
    if kind == "onnx":
        properties = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        assert json.loads(properties["mslite-train legend"])["threshold"] == threshold
    assert threshold == detector.threshold
    assert (scores[: len(NORMAL)] > threshold).mean() <= 0.02
    assert (scores[len(NORMAL) :] > threshold).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "full", "calibration": HELD_OUT, "io": "int8"}, "would be an integer"),
        ({"quantize": "full", "calibration": HELD_OUT, "keep_float": []}, "would be an integer"),
        ({"quantize": True}, "needs calibration="),
    ],
)
def test_an_export_that_could_hide_faults_is_refused(detector, options, message):
    with pytest.raises(mt.Error, match=message):
        detector.export_bytes(format="tflite", **options)


def test_the_threshold_goes_with_the_weights(detector, tmp_path):
    detector.save(tmp_path / "net.ms")
    detector.save_weights(tmp_path / "net.safetensors")
    fresh = mt.TrainModel(mt.make_autoencoder((32, 4)))
    assert fresh.threshold is None
    fresh.load_weights(tmp_path / "net.safetensors")
    assert fresh.threshold == mt.Model(tmp_path / "net.ms").threshold == detector.threshold
    assert mt.TrainModel(mt.make_trainable(tmp_path / "net.ms", loss="mse")).threshold is None

    for held_out, message in ({}, "Pass validation_split"), ({"validation_data": HELD_OUT[:9]}, "at least 10"):
        with pytest.raises(mt.InputError, match=message):
            fresh.fit(TRAINING, **held_out)
    assert fresh.threshold == detector.threshold
    with pytest.raises(ZeroDivisionError):
        fresh.fit(TRAINING, validation_data=HELD_OUT, callbacks=[lambda epoch, logs: 1 / 0], verbose=0)
    assert fresh.threshold is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.step(TRAINING[:32]),
        lambda model: model.set_weights(model.get_weights()),
        lambda model: model.apply_gradients(model.gradients(TRAINING[:32])),
    ],
)
def test_other_weights_have_no_threshold(detector, tmp_path, change):
    detector.save(tmp_path / "net.ms")
    model = mt.TrainModel(tmp_path / "net.ms")
    assert model.threshold == detector.threshold
    change(model)
    assert model.threshold is None


def test_a_finished_checkpoint_gives_the_same_threshold(tmp_path):
    thresholds = []
    for _ in range(2):
        model = mt.TrainModel(mt.make_autoencoder((4,), seed=0))
        model.fit(TRAINING[:, 0], validation_split=0.2, epochs=2, checkpoint=tmp_path / "run.ckpt", verbose=0)
        thresholds.append(model.threshold)
    assert thresholds[0] == thresholds[1] > 0


def test_only_a_table_and_a_score_will_do():
    with pytest.raises(mt.InputError, match="is for a table"):
        mt.make_autoencoder((28, 28, 1))
    with pytest.raises(mt.Error, match="one number for each sample"):
        mt.make_trainable(L.Sequential([L.Input((3,)), L.Dense(3)]), loss="anomaly_score")
