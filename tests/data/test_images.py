"""`mt.data.images` in each call that takes it, against arrays that Pillow, NumPy and SciPy make of the same files."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper, parser
from PIL import Image, ImageOps
from scipy import ndimage
from support import assert_same_weights

import mslite_train as mt
from mslite_train.cli import main
from mslite_train.data import image_files
from mslite_train.data.image_augmentation import ImageChanges
from mslite_train.training.callbacks import Observer

CLASSES = {"cat": 11, "dog": 6, "eel": 5}
SCALING = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.25, 0.3)}


def source(classes=3):
    net = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3, 8, 6] x) => (float[N, {classes}] y) {{ f = Flatten (x) y = MatMul (f, w) }}""")
    weight = np.random.RandomState(0).normal(0, 0.05, (144, classes)).astype(np.float32)
    net.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return net.SerializeToString()


def new_model(classes=3):
    return mt.TrainModel(mt.make_trainable(source(classes), batch_size=4, optimizer=mt.SGD(0.02)), threads=1)


def write_photos(folder, classes, seed=0):
    random = np.random.RandomState(seed)
    for name, count in classes.items():
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = random.randint(0, 120, (10, 13, 3), np.uint8)
            pixels[..., ord(name[0]) % 3] += 120
            Image.fromarray(pixels).save(Path(folder, name, f"{index}.png"))


def arrays_of(files, mean=0, std=1):
    pixels = np.stack([Image.open(file).resize((6, 8), Image.Resampling.BILINEAR) for file in files])
    features = ((pixels / 255 - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)
    return features, np.array([list(CLASSES).index(Path(file).parent.name) for file in files])


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos("photos", CLASSES)
    return sorted(map(str, Path("photos").rglob("*.png")))


def test_a_dataset_needs_no_model_to_describe_itself(photos):
    data = mt.data.images(Path("photos"))
    assert (data.class_names, data.sample_shape, data.files) == (list(CLASSES), (10, 13, 3), photos)
    assert mt.data.images("photos/cat").class_names is None


def test_it_trains_as_its_arrays_do_and_later_calls_know_its_scaling(photos):
    model, reference = new_model(), new_model()
    options = {"epochs": 2, "shuffle": False, "metrics": ["f1"]}
    history = model.fit(mt.data.images("photos", **SCALING), class_weight={"eel": 3}, **options)
    shuffled = [photos[index] for index in np.random.RandomState(0).permutation(len(photos))]
    expected = reference.fit(*arrays_of(shuffled, **SCALING), class_weight={2: 3}, **options)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert history["f1"] == expected["f1"]
    assert model.class_names == list(CLASSES)

    x, y = arrays_of(photos, **SCALING)
    data = mt.data.images("photos", augment=True)  # Only what trains is augmented.
    exported = mt.Model(model.export_bytes())
    for runner in (model, exported):
        np.testing.assert_allclose(runner.predict(data), reference.predict(x), atol=1e-4)
        assert runner.evaluate(data)["accuracy"] == reference.evaluate(x, y)["accuracy"]
    np.testing.assert_allclose(model.predict(mt.data.images(photos[3:0:-1])), reference.predict(x[3:0:-1]), atol=1e-4)


@pytest.mark.filterwarnings("ignore:The model is quantized")
@pytest.mark.parametrize("quantize", [False, "full"])
@pytest.mark.parametrize("suffix", ["tflite", "onnx", "ms"])
def test_an_export_of_raw_pixels_is_not_scaled_twice(photos, suffix, quantize):
    model, data = new_model(), mt.data.images("photos", **SCALING)
    model.fit(data)
    options = {"quantize": quantize, "calibration": data} if quantize else {}
    exported = mt.Model(model.export_bytes(format=suffix, io="uint8", **options))
    expected = model.predict(arrays_of(photos, **SCALING)[0])
    np.testing.assert_allclose(exported.predict(mt.data.images("photos")), expected, atol=0.02 * np.ptp(expected))
    with pytest.raises(mt.InputError, match="takes the pixels' bytes"):
        exported.predict(data)


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_calibration_takes_a_dataset(photos):
    x, _ = arrays_of(photos, 0.5, 0.5)
    data = mt.data.images("photos", mean=0.5, std=0.5)
    options = {"format": "tflite", "quantize": "full", "io": "uint8"}
    model = mt.Model(source())
    files = [model.export_bytes(calibration=data, **options)]
    files.append(model.export_bytes(calibration=x, mean=0.5, std=0.5, **options))
    np.testing.assert_allclose(*(mt.Model(file).predict(x) for file in files), atol=1e-5)
    aware = [mt.make_trainable(source(), quantize_aware=True, calibration=samples) for samples in (data, x)]
    np.testing.assert_allclose(*(mt.TrainModel(file).predict(x) for file in aware), atol=1e-5)


def test_a_split_holds_out_its_share_of_each_class_unchanged(photos):
    seen = []
    metrics = {"seen": lambda labels, outputs: seen.append((labels.copy(), outputs.copy())) or 0}
    model = new_model()
    model.fit(mt.data.images("photos", augment=True), validation_split=0.2, metrics=metrics)
    labels, outputs = seen[-1]
    assert np.bincount(labels).tolist() == [2, 1, 1]
    distances = np.abs(outputs[:, None] - model.predict(arrays_of(photos)[0])).max(-1)
    assert distances.min(1).max() < 1e-5


def test_no_copy_or_thumbnail_of_a_held_out_image_trains(photos):
    for photo in map(Path, photos):
        photo.with_name(f"copy of {photo.name}").write_bytes(photo.read_bytes())
        (photo.parent / "@eaDir" / photo.name).mkdir(parents=True)
        Image.open(photo).resize((5, 5)).save(photo.parent / "@eaDir" / photo.name / "SYNOFILE_THUMB_M.jpg")
    parts = []
    observer = Observer(lambda epoch, logs: None, lambda *both: parts.extend(both))
    new_model().fit(mt.data.images("photos"), validation_split=0.25, callbacks=[observer])
    training, held_out = ({image.tobytes() for image in part.take(part.indices)[0]} for part in parts)
    assert (len(training), len(held_out), len(training | held_out)) == (16, 6, 22)


def test_a_val_folder_validates_and_the_training_images_cannot():
    write_photos("pets/train", CLASSES)
    write_photos("pets/val", {"eel": 3}, seed=1)
    model = new_model()
    history = model.fit(mt.data.images("pets"))
    expected = model.evaluate(*arrays_of(list(Path("pets/val/eel").iterdir())))
    assert history["val_loss"] == [pytest.approx(expected["loss"], rel=1e-5)]
    with pytest.raises(mt.InputError, match="both trained and validated on"):
        model.fit(mt.data.images("photos"), validation_data=mt.data.images("photos"))
    with pytest.raises(mt.InputError, match="another mean="):
        model.fit(mt.data.images("photos"), validation_data=mt.data.images("pets/val", mean=0.5))


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_augmented_run_resumes_exactly(shuffle):
    class Stop:
        def on_train_batch_end(self, step, logs):
            return step == 7

    def fit(augment=True, **options):
        model = new_model()
        model.fit(mt.data.images("photos", augment=augment), epochs=3, shuffle=shuffle, **options)
        return model.get_weights()

    fit(seed=5, checkpoint="run.ckpt", callbacks=[Stop()])
    with pytest.raises(mt.CheckpointError, match="flip=0"):
        fit({"flip": False}, checkpoint="run.ckpt")
    assert_same_weights(fit(checkpoint="run.ckpt"), fit(seed=5))
    assert not np.allclose(fit(seed=5)["w"], fit(False, seed=5)["w"])


def test_the_command_trains_as_python_does():
    model = new_model()
    model.save("net.ms")
    line = "fit net.ms photos -o trained.ms --epochs 2 --seed 3 --validation-split 0.2 --threads 1 --mean 0.5"
    assert main([*line.split(), "--augment-with", "flip=0", "--augment-with", "rotation=30"]) == 0
    data = mt.data.images("photos", augment={"flip": False, "rotation": 30}, mean=0.5)
    model.fit(data, epochs=2, seed=3, validation_split=0.2)
    assert_same_weights(mt.TrainModel("trained.ms").get_weights(), model.get_weights())


def test_each_epoch_has_other_changes():
    model = new_model()
    losses = model.fit(mt.data.images("photos", augment=True), epochs=2, shuffle=False, schedule=1e-30)["loss"]
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


def test_later_data_has_the_classes_of_the_checkpoint():
    new_model().fit(mt.data.images("photos"), checkpoint="run.ckpt")
    write_photos("more", {"eel": 4})
    model = new_model()
    model.fit(mt.data.images("more"), checkpoint="run.ckpt", resume="weights")
    assert model.class_names == list(CLASSES)


def test_a_call_that_is_refused_names_no_class():
    with pytest.raises(mt.InputError, match="num_classes=3"):
        new_model(2).fit(mt.data.images("photos"))
    model = new_model()
    with pytest.raises(mt.InputError, match="'fox'"):
        model.fit(mt.data.images("photos"), class_weight={"fox": 2})
    assert model.class_names is None
    model.set_class_names(["cat", "dog", "fox"])
    with pytest.raises(mt.InputError, match=r"'eel'.*num_classes=4"):
        model.fit(mt.data.images("photos"))


def test_an_image_is_decoded_once_until_its_file_changes(photos, monkeypatch):
    decoded, read_pixels = [], image_files.read_pixels
    monkeypatch.setattr(
        "mslite_train.data.image_cache.read_pixels", lambda *given: decoded.append(given[0]) or read_pixels(*given)
    )
    Image.fromarray(np.full((4, 4), 300, np.uint16)).save(photos[0])
    model, data = new_model(), mt.data.images("photos")
    losses = [model.fit(data, schedule=1e-30, shuffle=False)["loss"] for _ in range(2)]
    assert sorted(decoded) == photos
    assert losses[0] == losses[1]
    Image.new("RGB", (4, 4)).save(photos[1])
    assert model.fit(data, schedule=1e-30, shuffle=False)["loss"] != losses[0]


def test_an_error_in_the_reading_thread_reaches_the_caller(photos):
    last = photos[np.random.RandomState(0).permutation(len(photos))[-1]]
    os.truncate(last, 100)
    with pytest.raises(mt.InputError, match=rf"{last} cannot be read.*after 5 step"):
        new_model().fit(mt.data.images("photos"), shuffle=False)
    for thread in threading.enumerate():
        if thread.name.startswith("mslite-train-reader"):
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_large_jpeg_is_near_its_full_decode(orientation):
    noise = np.random.RandomState(0).rand(403, 613, 3)
    smooth = ndimage.gaussian_filter(noise, (8, 8, 0))
    pixels = 200 * (smooth - smooth.min()) / np.ptp(smooth) + 55 * noise
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels.astype(np.uint8)).save("large.jpg", exif=exif)
    upright = ImageOps.exif_transpose(Image.open("large.jpg"))
    expected = np.asarray(upright.resize((24, 20), Image.Resampling.BILINEAR), int)
    difference = np.abs(image_files.read_pixels("large.jpg", image_files.ImageShape(20, 24, 3)) - expected)
    assert 0 < difference.max() <= 5
    assert difference.mean() < 1.2
    assert mt.data.images("large.jpg").sample_shape == (upright.height, upright.width, 3)


@pytest.mark.parametrize(("channels", "dtype"), [(3, np.uint8), (1, np.uint8), (3, np.float32)])
def test_the_changes_are_those_that_were_drawn(channels, dtype):
    pixels = np.random.RandomState(0).randint(0, 256, (14, 19, channels)).astype(dtype)
    changes = ImageChanges(vertical_flip=True, shift=0.4, zoom=0.5, rotation=180, brightness=0.5, contrast=0.5)
    for seed in range(8):
        flip, vertical, x, y, zoom, turn, brightness, contrast = 2 * np.random.default_rng(seed).random(8) - 1
        cos, sin = (1 + zoom / 2) * np.array([np.cos(np.pi * turn), np.sin(np.pi * turn)])
        matrix, center = np.array([[cos, sin], [-sin, cos]]), np.array([6.5, 9])
        offset = center + 0.4 * np.array([14 * y, 19 * x]) - matrix @ center
        planes = pixels.astype(float).transpose(2, 0, 1)
        warped = np.stack([ndimage.affine_transform(p, matrix, offset, order=1, mode="reflect") for p in planes], -1)
        warped = warped[:: int(np.sign(vertical)), :: int(np.sign(flip))]
        expected = ((warped - warped.mean()) * (1 + contrast / 2) + warped.mean()) * (1 + brightness / 2)
        # Pillow rounds bytes down, and the light then multiplies that by up to 2.25.
        np.testing.assert_allclose(changes.apply(pixels, np.random.default_rng(seed)), expected.clip(0, 255), atol=2.3)


@pytest.mark.parametrize(
    ("augment", "message"),
    [({"flips": False}, "'flip'"), ({"zoom": 2}, "0 to 0.5"), ({"flip": 0.5}, "True or False"), ("flip", "a dict")],
)
def test_wrong_changes_are_refused(augment, message):
    with pytest.raises(mt.InputError, match=message):
        mt.data.images("photos", augment=augment)


def test_labels_may_be_class_names(photos):
    x, y = arrays_of(photos)
    names = np.array(list(CLASSES))[y]
    model, reference = new_model(), new_model()
    with pytest.raises(mt.InputError, match="set_class_names"):
        model.evaluate(x, names)
    for labels, runner in ((names, model), (y, reference)):
        runner.fit(x, labels.tolist(), validation_data=(x[-3:], labels[-3:].astype(object)), seed=0)
        runner.fit([(x[:5], tuple(labels[:5]))])
        runner.step(x[-3:], labels[-3:].tolist())
    assert model.class_names == list(CLASSES)
    assert_same_weights(model.get_weights(), reference.get_weights())
    assert model.evaluate(x, names) == reference.evaluate(x, y)
    assert mt.Model(model.export_bytes()).evaluate(x, names)["accuracy"] == reference.evaluate(x, y)["accuracy"]
    with pytest.raises(mt.InputError, match="'fox', which is none"):
        model.step(x[:1], ["fox"])
