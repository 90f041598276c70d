"""Earlier releases stored weights in the layout of their .ms file, which has changed. `square_runs` wrote these."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from square_runs import RUNS, build
from stored_runs import HERE, fit
from support import assert_same_weights

import mslite_train as mt

FIRST, SECOND = HERE / "247a7e8", HERE / "f8f6cd1"
both_releases = pytest.mark.parametrize("folder", [FIRST, SECOND], ids=lambda path: path.name)


def assert_resumes(model, folder, name, ending, tmp_path):
    fit(model, ending, shutil.copy(folder / f"{name}.ckpt", tmp_path))
    results = np.load(folder / "square_results.npz")
    wanted = {key.removeprefix(f"{name}/"): results[key] for key in results if key.startswith(f"{name}/")}
    assert_same_weights({key: model.get_weights()[key] for key in wanted}, wanted, 2e-4)


@both_releases
@pytest.mark.parametrize(("source", "optimizer", "ending"), RUNS)
def test_a_checkpoint_resumes_into_todays_model(folder, source, optimizer, ending, tmp_path):
    model = mt.TrainModel(build(source, optimizer))
    model.set_weights({name: 0 * array for name, array in model.get_weights().items()})
    assert_resumes(model, folder, f"square_{source}_{optimizer}", ending, tmp_path)


@both_releases
@pytest.mark.parametrize("file_folder", [FIRST, SECOND], ids=lambda path: path.name)
def test_a_checkpoint_resumes_into_the_file_of_either_release(folder, file_folder, tmp_path):
    assert_resumes(mt.TrainModel(file_folder / "square.ms"), folder, "square_onnx_adam", "early_stopping", tmp_path)


@pytest.mark.parametrize("source", [FIRST / "square.ms", SECOND / "square.ms", None])
def test_a_run_of_the_second_release_on_a_file_of_the_first(source, tmp_path):
    model = mt.TrainModel(source or build("onnx", "adam"))
    assert_resumes(model, SECOND, "square_earlier_file", "mid_epoch", tmp_path)


def test_a_checkpoint_of_version_3_resumes(tmp_path):
    assert_resumes(
        mt.TrainModel(build("onnx", "adam")), HERE / "version_3", "square_onnx_adam", "early_stopping", tmp_path
    )


@both_releases
def test_todays_checkpoint_does_not_depend_on_the_file(folder, tmp_path):
    old, new, whole = mt.TrainModel(folder / "square.ms"), *(mt.TrainModel(build("onnx", "adam")) for _ in range(2))
    fit(old, "mid_epoch", tmp_path / "run.ckpt", first_part=True)
    stored = load_file(tmp_path / "run.ckpt")
    assert_same_weights({name: stored[f"state/{name}"] for name in old.get_weights()}, old.get_weights())
    fit(new, "mid_epoch", tmp_path / "run.ckpt")
    fit(whole, "mid_epoch", None)
    assert_same_weights(new.get_weights(), whole.get_weights(), 2e-4)
