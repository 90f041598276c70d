"""How a Keras file says that it trains, without Keras: its config is edited, and the reference is a formula."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import mslite_train as mt

PATH = Path(__file__).with_name("keras_tagger.keras")
RECORD = np.load(PATH.with_suffix(".npz"))
X, Y = RECORD["x"], RECORD["y"]


def edited(folder, change, version=None):
    with zipfile.ZipFile(PATH) as old, zipfile.ZipFile(folder / "net.keras", "w") as new:
        change(config := json.loads(old.read("config.json")))
        texts = {"config.json": config} | ({"metadata.json": {"keras_version": version}} if version else {})
        for name in old.namelist():
            new.writestr(name, json.dumps(texts[name]) if name in texts else old.read(name))
    return folder / "net.keras"


def options_of(config, name):
    return next(entry["config"] for entry in config["config"]["layers"] if entry["config"]["name"] == name)


def with_rmsprop(config):
    optimizer = {"class_name": "RMSprop", "config": {"learning_rate": 0.02, "rho": 0.8, "epsilon": 1e-4}}
    config["compile_config"] = {"optimizer": optimizer, "loss": "sparse_categorical_crossentropy"}
    constraint = {"class_name": "MaxNorm", "config": {"max_value": 0.7, "axis": [0, 1]}}
    options_of(config, "conv")["kernel_constraint"] = constraint


@pytest.mark.parametrize("tune", [True, False])
@pytest.mark.parametrize("parts", [1, 2])
def test_rmsprop_and_a_constraint_follow_their_formulas(tune, parts, tmp_path):
    path, rows = edited(tmp_path, with_rmsprop), len(X) // parts
    model = mt.TrainModel(mt.make_trainable(path, batch_size=rows, freeze_statistics=True), tune=tune)
    model.set_virtual_batch(parts)
    weight, squares = model.get_weights()["conv/kernel"], 0
    for _ in range(3):
        batches = [(X[start : start + rows], Y[start : start + rows]) for start in range(0, len(X), rows)]
        gradient = np.mean([model.gradients(*batch)["conv/kernel"] for batch in batches], 0)
        squares = 0.8 * squares + 0.2 * gradient**2
        weight = weight - 0.02 * gradient / np.sqrt(squares + 1e-4)
        weight = weight * np.minimum(0.7 / np.sqrt((weight**2).sum((0, 1))), 1)
        for batch in batches:
            model.step(*batch)
    np.testing.assert_allclose(model.get_weights()["conv/kernel"], weight, atol=1e-5)


@pytest.mark.parametrize(("version", "reduce"), [("3.14.0", np.mean), ("3.13.2", np.sum)])
def test_an_activity_penalty_has_the_strength_of_its_version(version, reduce, tmp_path):
    def with_penalty(config):
        options_of(config, "dense")["activity_regularizer"] = {"class_name": "L2", "config": {"l2": 0.5}}

    plain, model = (
        mt.TrainModel(mt.make_trainable(path, batch_size=len(X), freeze_statistics=True))
        for path in (PATH, edited(tmp_path, with_penalty, version))
    )
    penalties = 0.5 * (RECORD["before"] ** 2).sum(1)
    found = model.evaluate(X, Y)["loss"] - plain.evaluate(X, Y)["loss"]
    assert found == pytest.approx(reduce(penalties), rel=1e-4)
    assert model.step(X[:5], Y[:5]) - plain.step(X[:5], Y[:5]) == pytest.approx(reduce(penalties[:5]), rel=1e-4)


def test_an_export_that_lacks_memory_raises_a_memory_error(tmp_path):
    """The writer's process gets too little to load h5py."""
    code = f"""
        import resource, mslite_train as mt
        model = mt.TrainModel(mt.make_trainable({str(PATH)!r}), threads=1)
        model.export({str(tmp_path / "first.keras")!r})
        resource.setrlimit(resource.RLIMIT_AS, (2**25, 2**25))
        try:
            model.export({str(tmp_path / "second.keras")!r})
        except MemoryError:
            print("MemoryError")
    """
    assert run_python(code).stdout == "MemoryError\n"
    assert [path.name for path in tmp_path.iterdir()] == ["first.keras"]
