"""Keras and TFLite files without Keras: its recorded numbers, and files that are damaged or ask for too much."""

import contextlib
import io
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import run_python

import mslite_train as mt
from mslite_train.limits import MAX_CONFIG_BYTES

PATH = Path(__file__).with_name("keras_tagger.keras")
RECORD = np.load(PATH.with_suffix(".npz"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def members():
    with zipfile.ZipFile(PATH) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def archive_with(changes):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members() | changes).items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_it_trains_as_in_keras_and_goes_back(suffix, tmp_path):
    with mt.TrainModel(mt.make_trainable(PATH.with_suffix(suffix), optimizer=mt.SGD(0.05), batch_size=8)) as model:
        np.testing.assert_allclose(model.predict(RECORD["x"]), RECORD["before"], atol=1e-5)
        losses = [model.step(RECORD["x"], RECORD["y"]) for _ in range(10)]
        model.export(tuned := tmp_path / f"tuned{suffix}")
    np.testing.assert_allclose(losses, RECORD["losses"], atol=1e-4)
    np.testing.assert_allclose(mt.Model(mt.convert(tuned)).predict(RECORD["x"]), RECORD["after"], atol=1e-4)


def test_a_tflite_loop_for_one_row_takes_a_batch():
    with mt.TrainModel(mt.make_trainable(PATH.with_suffix(".tflite"), batch_size=8)) as model:
        np.testing.assert_allclose(model.predict(RECORD["x"]), RECORD["before"], atol=1e-5)


def test_neither_keras_nor_tensorflow_is_imported():
    code = f"import sys, mslite_train as mt; mt.convert({str(PATH)!r}); "
    code += "print({'keras', 'tensorflow'} & {*sys.modules})"
    assert run_python(code).stdout == "set()\n"


def test_what_cannot_go_back_is_refused(tmp_path):
    with pytest.raises(mt.Error, match=r"made from a \.keras file"):
        mt.TrainModel(mt.make_trainable(PATH)).export(tmp_path / "net.h5")
    with pytest.raises(mt.Error, match="not made from a Keras file"):
        mt.TrainModel(mt.make_trainable(PATH.with_suffix(".tflite"))).export(tmp_path / "net.keras")
    assert not [*tmp_path.iterdir()]


def test_an_archive_that_unpacks_past_the_limit_is_refused():
    with pytest.raises(mt.ModelError, match=f"unpacks to .* limit is {MAX_CONFIG_BYTES}"):
        mt.convert(archive_with({"config.json": b" " * (MAX_CONFIG_BYTES + 1)}))


@pytest.mark.parametrize(
    ("kind", "message"),
    [("link", "other files"), ("external", "other files"), ("virtual", "other files"), ("huge", "more than the limit")],
)
def test_weights_that_are_not_in_the_file_are_refused(kind, message, tmp_path):
    other, path = tmp_path / "other.h5", tmp_path / "weights.h5"
    with h5py.File(other, "w") as file:
        file["bias"] = np.ones(3, np.float32)
    path.write_bytes(members()["model.weights.h5"])
    with h5py.File(path, "a") as file:
        del file[name := "layers/dense/vars/1"]
        if kind == "link":
            file[name] = h5py.ExternalLink(str(other), "bias")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((3,), "f4")
            layout[:] = h5py.VirtualSource(str(other), "bias", (3,))
            file.create_virtual_dataset(name, layout)
        else:
            options = {"shape": (2**31,), "chunks": True} if kind == "huge" else {"external": [(other, 0, 12)]}
            file.create_dataset(name, **{"shape": (3,), "dtype": "f4"} | options)
    with pytest.raises(mt.ModelError, match=message):
        mt.convert(archive_with({"model.weights.h5": path.read_bytes()}))


def damaged_bytes(data, count):
    random = np.random.default_rng(0)
    for _ in range(count):
        copy = np.frombuffer(data, np.uint8).copy()
        places = np.flatnonzero(copy) if random.random() < 0.7 else len(copy)
        places = random.choice(places, random.integers(1, 6))
        copy[places] = random.choice([0, 1, 2, 3, 7, 64, 127, 128, 255], len(places))
        yield copy[: random.integers(len(copy)) if random.random() < 0.05 else None].tobytes()


def damaged_configs(count):
    def places(item):
        for key, part in item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ():
            if "initializer" not in str(key) and key != "dtype":
                yield item, key
                yield from places(part)

    random, values = np.random.default_rng(0), [None, -1, 0, 2, 10**12, 0.5, 1e400, "", "Dense", [], [0], [3, 3], {}]
    for _ in range(count):
        listed = [*places(config := json.loads(members()["config.json"]))]
        for at in random.choice(len(listed), 2):
            listed[at][0][listed[at][1]] = values[random.integers(len(values))]
        yield archive_with({"config.json": json.dumps(config)})


DAMAGE = {
    "tflite": lambda n: damaged_bytes(PATH.with_name("keras_classifier.tflite").read_bytes(), 8 * n),
    "tflite with a loop": lambda n: damaged_bytes(PATH.with_suffix(".tflite").read_bytes(), 8 * n),
    "h5": lambda n: damaged_bytes(PATH.with_suffix(".h5").read_bytes(), n),
    "archive": lambda n: damaged_bytes(PATH.read_bytes(), n),
    "weights": lambda n: (
        archive_with({"model.weights.h5": x}) for x in damaged_bytes(members()["model.weights.h5"], n)
    ),
    "config": lambda n: damaged_configs(2 * n),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_files_give_a_model_or_a_model_error(kind):
    refused = 0
    for data in DAMAGE[kind](15):
        refused += 1
        with contextlib.suppress(mt.ModelError):
            mt.TrainModel(mt.make_trainable(data, batch_size=2)).close()
            refused -= 1
    assert refused
