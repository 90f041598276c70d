"""`predict` and `evaluate` on more samples than one part holds."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import MLP

import mslite_train as mt
from mslite_train.cli import main
from mslite_train.runtime import prediction

X = np.random.default_rng(0).normal(size=(45, 4)).round(3).astype(np.float32)


@pytest.fixture
def scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prediction, "_PART_SIZE", 128)
    Path("net.ms").write_bytes(mt.make_trainable(MLP, batch_size=4))
    np.savetxt("rows.csv", np.c_[np.arange(45), X], "%g", ",", header="id,a,b,c,d", comments="")
    with mt.TrainModel("net.ms") as model:
        model.export("export.ms")
        return model.predict(X)


def test_each_format_has_all_parts_in_order(scores):
    for name in "out.csv", "out.json", "out.npy", "out.npz":
        assert not main(["predict", "net.ms", "rows.csv", "--ignore", "id", "-o", name])
    expected = list(enumerate(scores.argmax(1)))
    for rows in csv.DictReader(Path("out.csv").read_text().splitlines()), json.loads(Path("out.json").read_text()):
        assert [(int(row["id"]), int(row["prediction"])) for row in rows] == expected
    np.testing.assert_array_equal(np.load("out.npy"), scores)
    with np.load("out.npz") as archive:
        np.testing.assert_array_equal(*archive.values(), scores)


def test_an_inference_model_is_scored_over_all_parts(scores):
    labels = np.arange(45) % 3
    with mt.Model("export.ms") as model:
        assert model.evaluate(X, labels)["accuracy"] == np.mean(scores.argmax(1) == labels)
