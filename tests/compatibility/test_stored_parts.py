"""`f8f6cd1` has what `stored_parts` wrote with that release, and `version_3` has checkpoints of version 3 and
base records of version 1.
"""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from stored_parts import CLASSES, KERAS_SOURCE, LABELS, TOKENS, adapted, fit, fit_inline, with_an_inline_weight
from stored_runs import HERE

import mslite_train as mt
from mslite_train.training.batching import filling

OLD = HERE / "f8f6cd1"
each_folder = pytest.mark.parametrize("folder", [OLD, HERE / "version_3"], ids=lambda path: path.name)
ROUNDING = 2e-3  # Some processors round the inputs of an int8 layer to 16 bits, and Adam carries that on.


def stored(folder, name):
    return np.load(folder / "adapted_results.npz")[name]


def filled_as_those_releases_did(trainer, batch):
    """They trained a short batch with the epoch's first samples, and the stored losses are those of such runs."""
    size = batch.interface.batch_size
    first = batch.pool.take([*range(size - batch.sample_count)], None)
    return batch._replace(arrays=[*map(np.concatenate, zip(batch.arrays, first, strict=True))], sample_count=size)


@each_folder
@pytest.mark.parametrize("kind", ["loader", "split"])
def test_a_run_on_a_frozen_base_goes_on_with_its_own_split_and_class_names(folder, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "for_training", filled_as_those_releases_did)
    path, model = shutil.copy(folder / f"adapted_{kind}.ckpt", tmp_path), adapted()
    with pytest.raises(mt.CheckpointError, match="another base"):
        fit(adapted(seed=1), kind, path)
    fit(adapted(), kind, path, epochs=2)
    np.testing.assert_allclose(fit(model, kind, path)["loss"], stored(folder, f"{kind}_loss"), rtol=ROUNDING)
    assert tuple(model.class_names) == CLASSES


@each_folder
def test_a_saved_model_its_trained_weights_and_its_adapter_predict_as_they_did(folder):
    saved, from_weights, from_adapter = mt.TrainModel(folder / "adapted.ms"), adapted(), adapted()
    from_weights.load_weights(folder / "adapted.safetensors")
    from_adapter.load_adapter(folder / "adapter")
    for model in (saved, from_weights, from_adapter):
        np.testing.assert_allclose(model.predict(TOKENS), stored(folder, "outputs"), atol=ROUNDING)
        np.testing.assert_allclose(model.predict(TOKENS[:, :3]), stored(folder, "short_outputs"), atol=ROUNDING)
    assert tuple(saved.class_names) == tuple(from_weights.class_names) == CLASSES


@pytest.mark.parametrize("suffix", ["ms", "onnx", "tflite"])
def test_an_export_opens_with_its_class_names(suffix):
    path = OLD / f"exported.{suffix}"
    model = mt.Model(path if suffix == "ms" else mt.convert(path, input_shapes={"x": (1, 6)}))
    np.testing.assert_allclose(model.predict(TOKENS), stored(OLD, "outputs"), atol=ROUNDING)
    assert tuple(model.class_names) == CLASSES


def test_a_model_from_keras_trains_on_and_goes_back():
    record, model = np.load(KERAS_SOURCE.with_suffix(".npz")), mt.TrainModel(OLD / "keras.ms")
    np.testing.assert_allclose([model.step(record["x"], record["y"]) for _ in range(10)], record["losses"], atol=1e-4)
    found = mt.Model(mt.convert(model.export_bytes(format="keras"))).predict(record["x"])
    np.testing.assert_allclose(found, record["after"], atol=1e-4)


def test_a_weight_that_was_a_literal_keeps_its_value_and_trains_from_then_on(tmp_path):
    path, loaded, resumed = shutil.copy(OLD / "inline.ckpt", tmp_path), with_an_inline_weight(), with_an_inline_weight()
    loaded.load_weights(OLD / "inline.safetensors")
    fit_inline(resumed, path, epochs=1)
    wanted = {"first.weight": [[0.5, -1], [2, 0.25]]} | load_file(OLD / "inline.safetensors")
    for model in (loaded, resumed):
        np.testing.assert_equal(model.get_weights(), {name: np.float32(array) for name, array in wanted.items()})
    fit_inline(resumed, path, epochs=2)
    assert not np.array_equal(resumed.get_weights()["first.weight"], wanted["first.weight"])


@pytest.mark.parametrize("length", [6, 3])
def test_the_filling_of_a_saved_models_short_batch_weighs_nothing(length):
    saved, new = mt.TrainModel(OLD / "adapted.ms"), adapted()
    new.load_weights(OLD / "adapted.safetensors")
    x, y = TOKENS[:7, :length], LABELS[-7:]
    wanted = new.fit(x, y, shuffle=False, schedule=0)["loss"]
    np.testing.assert_allclose(saved.fit(x, y, shuffle=False, schedule=0)["loss"], wanted, rtol=ROUNDING)
