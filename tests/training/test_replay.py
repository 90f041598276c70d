"""`fit(replay=...)`, and early stopping that counts the starting weights."""

import json

import numpy as np
import pytest
from support import assert_same_weights, open_model

import mslite_train as mt
from mslite_train import layers as L
from mslite_train.training.callbacks import Observer

NAMES = ["ant", "bee", "cat"]


def new_model(classes=3, names=NAMES, inputs=4, **options):
    layers = [L.Input((inputs,)), L.Dense(8), L.BatchNormalization(), L.Dropout(0.1), L.Dense(classes)]
    options = {"batch_size": 8, "optimizer": mt.Adam(0.02)} | options
    model = mt.TrainModel(mt.make_trainable(L.Sequential(layers, seed=0), **options), seed=0)
    if names:
        model.set_class_names(names)
    return model


def blobs(classes, count, seed=0):
    y = np.repeat(classes, count)
    return (3 * np.eye(4)[y] + np.random.default_rng(seed).normal(0, 0.5, (len(y), 4))).astype(np.float32), y


def stored(replay):
    """The memory's samples by class, read with NumPy alone."""
    with np.load(replay.path, allow_pickle=False) as file:
        classes = json.loads(file["record"].tobytes())["classes"]
        return {
            entry["name"] or entry["number"]: rows(file["input_0"][file["labels"] == position])
            for position, entry in enumerate(classes)
        }


def rows(x):
    return sorted(map(tuple, x.tolist()))


@pytest.fixture
def replay(tmp_path):
    """It is filled with eight samples of each of the first two classes."""
    new_model().fit(*blobs([0, 1], 30), epochs=0, replay=mt.Replay(tmp_path / "memory.npz", per_class=8))
    return mt.Replay(tmp_path / "memory.npz")


def test_an_epoch_is_plain_training_on_a_balanced_mix(replay):
    kept = stored(replay)
    x, y = blobs([2], 2, seed=1)
    with np.load(replay.path) as file:
        ants, bees = file["input_0"].reshape(2, 8, 4)
    plain, replayed = new_model(), new_model()
    plain.fit(np.stack([ants, bees, np.tile(x, (4, 1))], 1).reshape(-1, 4), np.tile([0, 1, 2], 8), epochs=2)
    replayed.fit(x, y, epochs=2, replay=replay)
    assert_same_weights(replayed.get_weights(), plain.get_weights())
    assert stored(replay) == kept | {"cat": rows(x)}


def test_it_is_bounded_and_a_repeated_call_changes_nothing(replay):
    before = stored(replay)
    x, y = blobs([0, 2], 20, seed=1)
    new_model().fit(x, y, replay=replay)
    after = stored(replay)
    assert [len(set(samples)) for samples in after.values()] == [8, 8, 8]
    assert after["bee"] == before["bee"]
    assert len(set(after["ant"]) & set(before["ant"])) == 6
    assert set(after["cat"]) < set(rows(x[y == 2]))
    new_model().fit(x, y, replay=replay)
    assert stored(replay) == after


def test_it_keeps_one_sample_of_each_cluster(tmp_path):
    x = np.concatenate([blobs([0], 40)[0] / 10, blobs([1, 2], 5)[0] + 5])
    replay = mt.Replay(tmp_path / "memory.npz", per_class=3)
    new_model(1, None, loss="binary_cross_entropy").fit(x, np.ones(50), epochs=0, replay=replay)
    assert len(stored(replay)[1]) == 3
    assert sum(sum(sample) > 10 for sample in stored(replay)[1]) == 2


def test_a_corrected_label_moves_the_sample(replay):
    sample = stored(replay)["ant"][0]
    new_model().fit(np.float32([sample]), ["cat"], replay=replay)
    assert stored(replay)["cat"] == [sample]
    assert sample not in stored(replay)["ant"]


def test_classes_go_by_name_and_one_that_the_model_lacks_waits(replay):
    before = stored(replay)
    model = new_model(names=["dog", "cat", "ant"])
    model.fit(blobs([2, 3], 4)[0], ["cat"] * 4 + ["dog"] * 4, epochs=20, replay=replay)
    assert model.evaluate(blobs([0], 20, seed=2)[0], ["ant"] * 20)["accuracy"] == 1
    assert stored(replay)["bee"] == before["bee"]


def test_validation_samples_neither_enter_it_nor_train(replay):
    held_out = np.float32(stored(replay)["ant"])
    x, y = blobs([2], 4, seed=1)
    seen = []
    metrics = {"seen": lambda labels, outputs: seen.append(set(labels.tolist())) or 0.0}
    validation = np.concatenate([held_out, x[:1]]), [0] * 8 + [2]
    with pytest.warns(UserWarning, match="classes 'ant', so the model forgets"):
        new_model().fit(x, y, validation_data=validation, replay=replay, metrics=metrics)
    assert seen[-2] == {1, 2}
    assert stored(replay)["cat"] == rows(x[1:])
    x, y = blobs([2], 4, seed=2)
    new_model().fit(x, y, validation_split=0.5, replay=replay)
    assert set(stored(replay)["cat"]) & set(rows(x)) == set(rows(x[:2]))


def fail_in_epoch_2(epoch, logs):
    if epoch == 1:
        raise ZeroDivisionError


def test_a_failed_run_resumes_as_an_unbroken_one(replay, tmp_path):
    before = stored(replay)
    other = mt.Replay(tmp_path / "other.npz")
    (tmp_path / "other.npz").write_bytes((tmp_path / "memory.npz").read_bytes())
    data = blobs([0, 2], 5, seed=1)
    unbroken = new_model()
    unbroken.fit(*data, epochs=4, replay=other)
    options = {"epochs": 4, "replay": replay, "checkpoint": tmp_path / "run.ckpt"}
    with pytest.raises(ZeroDivisionError):
        new_model().fit(*data, callbacks=[fail_in_epoch_2], **options)
    assert stored(replay) == before
    for _ in range(2):  # The second call finds the run finished.
        resumed = new_model()
        resumed.fit(*data, **options)
        assert_same_weights(resumed.get_weights(), unbroken.get_weights())
        assert stored(replay) == stored(other)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: new_model(inputs=5), r"another model's inputs.*float32\[4\].*float32\[5\]"),
        (lambda: new_model(names=None), "the model has none of those names"),
        (lambda: open_model("regressor_mse_adam"), "needs a classifier"),
    ],
)
def test_another_model_is_refused(replay, model, message):
    model, before = model(), stored(replay)
    with pytest.raises(mt.Error, match=message):
        model.fit(*(np.zeros(info.shape, info.dtype) for info in model.inputs), replay=replay)
    assert stored(replay) == before


@pytest.mark.parametrize("damage", ["cut", "pickle", "version"])
def test_a_damaged_or_newer_file_is_refused(replay, tmp_path, damage):
    path = tmp_path / "memory.npz"
    with np.load(path) as file:
        arrays = dict(file)
    newer = np.frombuffer(arrays["record"].tobytes().replace(b'"version": 1', b'"version": 2'), np.uint8)
    np.savez(path, **arrays | ({"record": newer} if damage == "version" else {"labels": np.array([{}], object)}))
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(mt.InputError, match="newer version 2" if damage == "version" else "damaged"):
        new_model().fit(*blobs([2], 2), replay=replay)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_bad_day_leaves_no_trace(replay, tmp_path, is_resumed):
    validation = blobs([0, 1, 2], 8, seed=3)
    model = new_model()
    model.fit(*blobs([0, 1, 2], 16), epochs=10)
    model.save(tmp_path / "start.ms")
    before = stored(replay)
    x, y = blobs([0, 1, 2], 16, seed=1)
    stopping = mt.EarlyStopping(patience=3, include_start=True)
    options = {"epochs": 9, "validation_data": validation, "replay": replay, "checkpoint": tmp_path / "run.ckpt"}
    if is_resumed:
        with pytest.raises(ZeroDivisionError):
            model.fit(x, (y + 1) % 3, callbacks=[stopping, fail_in_epoch_2], **options)
        model = mt.TrainModel(tmp_path / "start.ms")
    history = model.fit(x, (y + 1) % 3, callbacks=[stopping], **options)
    assert history.kept_start
    assert len(history["loss"]) == 3
    assert stored(replay) == before
    model.save(tmp_path / "end.ms")
    assert (tmp_path / "end.ms").read_bytes() == (tmp_path / "start.ms").read_bytes()


def test_a_good_day_is_kept():
    model, validation = new_model(), blobs([0, 1, 2], 8, seed=3)
    stopping = mt.EarlyStopping(patience=2, include_start=True)
    history = model.fit(*blobs([0, 1, 2], 16), epochs=3, validation_data=validation, callbacks=[stopping])
    assert not history.kept_start
    assert model.evaluate(*validation)["loss"] == pytest.approx(min(history["val_loss"]))


def test_the_start_needs_validation_and_a_run_that_measured_it(tmp_path):
    data, stopping = blobs([0, 1, 2], 4), mt.EarlyStopping(include_start=True)
    with pytest.raises(mt.InputError, match="needs a metric that validation measures"):
        new_model().fit(*data, callbacks=[stopping])
    options = {"validation_data": data, "checkpoint": tmp_path / "run.ckpt"}
    new_model().fit(*data, **options)
    with pytest.raises(mt.CheckpointError, match="no val_loss of its starting weights"):
        new_model().fit(*data, epochs=2, callbacks=[stopping], **options)


def training_features(model, data, **options):
    """The features of an epoch of `fit`, and their labels."""
    batches = []
    observer = Observer(lambda epoch, logs: None, lambda mixed, _: batches.extend(mixed.augmented(0, 0).batches()))
    model.fit(data, callbacks=[observer], **options)
    return [np.concatenate([batch.arrays[position] for batch in batches]) for position in (0, 1)]


def linear_model(shape):
    model = mt.TrainModel(mt.make_trainable(L.Sequential([L.Input(shape), L.Flatten(), L.Dense(2)], seed=0)))
    model.set_class_names(["new", "old"])
    return model


@pytest.mark.parametrize("shape", [(6, 8, 3), (3, 6, 8), (6, 8)])
def test_images_of_the_memory_are_augmented(tmp_path, shape):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3) if len(shape) == 3 else (2, 6, 8), np.uint8)
    for name, image in zip(["new", "old"], pixels, strict=True):
        (tmp_path / name / name).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / name / name / "0.png")
    model, replay = linear_model(shape), mt.Replay(tmp_path / "memory.npz")
    model.fit(mt.data.images(tmp_path / "old", mean=0.5, std=0.25), epochs=0, replay=replay)
    only_flip = dict.fromkeys(["shift", "zoom", "rotation", "brightness", "contrast"], 0)
    x, y = training_features(model, mt.data.images(tmp_path / "new", augment=only_flip), replay=replay)
    plain = (pixels / 255 - 0.5) / 0.25
    x = x.transpose(0, 2, 3, 1) if shape[0] == 3 else x
    is_flipped = np.array(
        [not np.allclose(sample, plain[label], atol=1e-5) for sample, label in zip(x, y, strict=True)]
    )
    np.testing.assert_allclose(x[is_flipped], plain[y[is_flipped], :, ::-1], atol=1e-5)
    assert set(y[is_flipped]) == set(y[~is_flipped]) == {0, 1}


def test_sounds_of_the_memory_are_augmented(tmp_path):
    import soundfile

    for name, frequency in [("new", 500), ("old", 2000)]:
        (tmp_path / name / name).mkdir(parents=True)
        tone = 0.3 * np.sin(2 * np.pi * frequency * np.arange(1600) / 16000)
        soundfile.write(tmp_path / name / name / "0.wav", tone, 16000)
    model, replay = linear_model((16000,)), mt.Replay(tmp_path / "memory.npz")
    model.fit(mt.data.audio(tmp_path / "old"), epochs=0, replay=replay)
    x, y = training_features(model, mt.data.audio(tmp_path / "new", augment=True), replay=replay)
    # A tone of 0.1 s has a peak that is 10 Hz wide.
    np.testing.assert_allclose(np.abs(np.fft.rfft(x)).argmax(1), np.array([500, 2000])[y], atol=10)
    for label in (0, 1):
        assert np.abs(x[y == label]).argmax(1).std() > 2000
    assert [np.count_nonzero(clip) <= 1600 for (clip,) in stored(replay).values()] == [True, True]


@pytest.mark.parametrize("shape", [(16, 2), (2, 16), (32,)])
def test_no_window_of_the_memory_overlaps_a_validation_window(tmp_path, shape):
    def log(name, label, numbers, stride):
        (tmp_path / name).write_text("a,b,label\n" + "".join(f"{number},0.5,{label}\n" for number in numbers))
        return mt.data.table(tmp_path / name, window=16, stride=stride)

    model, replay = linear_model(shape), mt.Replay(tmp_path / "memory.npz")
    model.fit(log("old.csv", "old", range(160), stride=16), epochs=0, replay=replay)
    validation = log("check.csv", "old", range(40, 72), stride=16)
    today = log("new.csv", "new", range(1000, 1020), stride=2)  # Another stride than the memory's.
    x, y = training_features(model, today, replay=replay, validation_data=validation)
    assert set(x[y == 1].reshape(-1, 32)[:, 0]) == {0, 16, 80, 96, 112, 128, 144}
