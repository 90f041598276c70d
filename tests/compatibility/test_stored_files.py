"""What earlier versions stored goes on as it did with them. `247a7e8` and `f8f6cd1` have those releases' files, and
`version_2` has the first checkpoints and client state of version 2, with manifests of version 1.
"""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from stored_runs import HERE, MODELS, RUNS, build, data, fit, onnx_source
from support import assert_same_weights

import mslite_train as mt

FOLDERS = [HERE / name for name in ("247a7e8", "version_2", "f8f6cd1")]
pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)


def losses(folder, name):
    return json.loads((folder / "losses.json").read_text())[name]


@pytest.mark.parametrize("run", RUNS, ids="_".join)
def test_a_checkpoint_resumes_into_a_new_model_of_the_same_source(folder, run, tmp_path):
    name, model = "_".join(run), mt.TrainModel(build(*run[:2]))
    path = shutil.copy(folder / f"{name}.ckpt", tmp_path)
    model.set_weights({key: value * 0 for key, value in model.get_weights().items()})
    np.testing.assert_allclose(fit(model, run[2], path)["loss"], losses(folder, name), rtol=1e-4)
    results = np.load(folder / "results.npz")
    wanted = {key.removeprefix(f"{name}/"): results[key] for key in results if key.startswith(f"{name}/")}
    assert_same_weights(model.get_weights(), wanted, 2e-4)


@pytest.mark.parametrize("kind", MODELS, ids="_".join)
def test_a_saved_model_trains_on_and_its_weights_load(folder, kind):
    name = "_".join(kind)
    saved, new = mt.TrainModel(folder / f"{name}.ms"), mt.TrainModel(build(*kind))
    new.load_weights(folder / f"{name}.safetensors")
    assert_same_weights(new.get_weights(), saved.get_weights())
    x, y = data(saved)
    np.testing.assert_allclose(mt.Model(saved.export_bytes()).predict(x), new.predict(x), atol=1e-5)
    np.testing.assert_allclose(saved.fit(x, y, epochs=2, shuffle=False)["loss"], losses(folder, name), rtol=1e-4)


def test_a_checkpoint_resumes_into_the_model_that_was_saved_with_it(folder, tmp_path):
    path = shutil.copy(folder / "onnx_adam_mid_epoch.ckpt", tmp_path)
    history = fit(mt.TrainModel(folder / "onnx_adam.ms"), "mid_epoch", path)
    np.testing.assert_allclose(history["loss"], losses(folder, "onnx_adam_mid_epoch"), rtol=1e-4)


def test_a_converted_model_predicts_and_becomes_trainable(folder):
    x = np.random.default_rng(0).normal(size=(3, 2, 5, 5)).astype(np.float32)
    (wanted,) = ReferenceEvaluator(onnx.load_from_string(onnx_source())).run(None, {"x": x})
    np.testing.assert_allclose(mt.Model(folder / "converted.ms").predict(x), wanted, atol=1e-4)
    again, new = mt.TrainModel(mt.make_trainable(folder / "converted.ms")), mt.TrainModel(build("onnx", "adam"))
    assert_same_weights(again.get_weights(), new.get_weights())
