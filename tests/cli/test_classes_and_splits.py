"""Class names stay as typed and are matched by name, and the splits of a data set are no classes."""

import json
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import source
from PIL import Image

import mslite_train as mt

EYE = np.eye(3, dtype=np.float32)


@pytest.fixture
def run(command):
    """The models answer with the largest of three features, or of the three channels of an image."""
    for name, shape, first in (("net.ms", "3", "Identity"), ("pixel.ms", "3, 2, 2", "GlobalAveragePool")):
        net = source(f"float[N, {shape}] x", f"p = {first} (x) f = Flatten (p) y = MatMul (f, w)", {"w": 9 * EYE})
        Path(name).write_bytes(mt.make_trainable(net, batch_size=2, optimizer=mt.SGD(1e-3)))

    def succeed(line):
        status, out, err = command(line)
        assert status == 0, err
        return json.loads(out) if "--json" in line else out

    return succeed


def write_table(labels, path="data.csv", classes=(0, 1, 2)):
    rows = [",".join([*map(str, EYE[at]), label]) for at, label in zip(classes, labels, strict=True)]
    Path(path).write_text("\n".join(["a,b,c,label", *rows]))


def write_images(folder, names, classes=(0, 1, 2)):
    for name, at in zip(names, classes, strict=False):
        Path(folder.format(name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * EYE[at]).reshape(1, 1, 3)).save(f"{folder.format(name)}/{at}.png")


@pytest.mark.parametrize(
    "names",
    [
        "007 08 100", "00 01 02", "0.0 1.0 2.0", "1.1 1.10 1.2", "20 1e2 1e3", "FALSE TRUE maybe", "001 01 1",
        "12345678901234567890 12345678901234567891 12345678901234567892",
    ],
)  # fmt: skip
def test_names_stay_as_typed(run, names):
    names = names.split()
    write_table(names)
    write_images("photos/{}", names)
    for model, data in (("net.ms", "data.csv"), ("pixel.ms", "photos")):
        run(f"fit {model} {data} --export out.ms")
        assert mt.Model("out.ms").class_names == names
        assert run(f"evaluate out.ms {data} --json")["accuracy"] == 1
    assert sorted(row["prediction"] for row in run("predict out.ms photos --json")) == sorted(names)


def test_a_number_in_another_spelling_matches_only_one_class(run, command):
    write_table(["007", "8.1", "8.10"])
    run("fit net.ms data.csv -o out.ms")
    write_table(["7", "8.10"], classes=(0, 2))
    assert run("evaluate out.ms data.csv --json")["accuracy"] == 1
    write_table(["8.100"], classes=[1])
    assert "none of the model's classes" in command("evaluate out.ms data.csv")[2]


def test_a_folders_name_is_never_a_missing_label(run):
    write_images("photos/{}", ["-", "NA", "null"])
    run("fit pixel.ms photos -o out.ms")
    assert mt.TrainModel("out.ms").class_names == ["-", "NA", "null"]


def test_class_names_in_another_order_are_matched_by_name(run, command):
    write_table(["ant", "bee", "cow"])
    run("fit net.ms data.csv -o named.ms")
    write_table(["1", "2", "0"], "numbers.csv")
    np.savez("numbers.npz", x=EYE, y=[1, 2, 0])
    np.savez("bytes.npz", x=EYE, y=np.array([b"ant", b"bee", b"cow"]))
    order = "--class-names cow ant bee"
    for data in ("data.csv", "numbers.csv", "numbers.npz", "bytes.npz"):
        assert run(f"evaluate named.ms {data} --json {order}")["accuracy"] == 1
    assert [row["prediction"] for row in run(f"predict named.ms data.csv --json {order}")] == ["ant", "bee", "cow"]
    run(f"fit named.ms numbers.npz -o more.ms {order}")
    assert mt.TrainModel("more.ms").class_names == ["ant", "bee", "cow"]
    assert "cannot reorder" in command(f"export named.ms out.onnx {order}")[2]

    np.savez("two.npz", x=EYE[1:], y=[1, 0])
    assert run("evaluate named.ms two.npz --json --class-names cow bee")["accuracy"] == 1
    assert "from 0 to 1" in command("evaluate named.ms numbers.npz --class-names cow bee")[2]
    run("fit named.ms numbers.npz -o more.ms --class-names cow ant wasp")
    assert mt.TrainModel("more.ms").class_names == ["ant", "wasp", "cow"]


NAMES = ["ant", "bee", "cow"]
# The labels of each split are right for another share of its samples.
SPLITS = ((0, 1, 2), (0, 2, 1), (1, 2, 0))


@pytest.mark.parametrize(
    "folders",
    [
        "train/{} val/{} test/{}",
        "Training/{} VALID/{} Test/{}",
        "seg_train/{} dev/{} test_set/{}",
        "{}/train {}/val {}/test",
    ],
)
def test_folders_of_splits(run, folders):
    for folder, classes in zip(folders.split(), SPLITS, strict=True):
        write_images(f"data/{folder}", NAMES, classes)
    for flags in ("", "--validation data"):
        history = run(f"fit pixel.ms data {flags} --metrics accuracy -o out.ms --json")
        assert (history["accuracy"], history["val_accuracy"]) == ([1], [pytest.approx(1 / 3)])
    assert mt.TrainModel("out.ms").class_names == NAMES
    assert run("evaluate out.ms data --json")["accuracy"] == 0
    assert [row["prediction"] for row in run("predict out.ms data --json")] == ["bee", "cow", "ant"]
    assert "on 3 samples" in run("export out.ms out.tflite --quantize full --calibration data")


def test_a_class_may_be_called_train(run):
    write_images("data/{}", ["bus", "car", "train"])
    run("fit pixel.ms data -o out.ms")
    assert mt.TrainModel("out.ms").class_names == ["bus", "car", "train"]


@pytest.mark.parametrize(
    ("folders", "line", "cause"),
    [
        ("train/{}", "fit pixel.ms data --validation data", "no val or test"),
        ("train/{}", "evaluate pixel.ms data", "no val or test"),
        ("test/{} val/{}", "fit pixel.ms data", "no train"),
        ("train test", "fit pixel.ms data", "has no class"),
        ("train/{} val/{} valid/{}", "fit pixel.ms data", "twice"),
        ("train/{} rest/{}", "fit pixel.ms data", "may be a split or a class"),
        ("{} val/{}", "fit pixel.ms data", "may be a split or a class"),
        ("{}", "fit pixel.ms data --validation ./data/", "both trained and validated"),
        ("train/{} val/{}", "fit pixel.ms data --validation data/train", "both trained and validated"),
    ],
)
def test_folders_that_would_be_misread_are_refused(run, command, folders, line, cause):
    for folder in folders.split():
        write_images(f"data/{folder}", NAMES)
    assert cause in command(line)[2]


@pytest.mark.parametrize(
    "keys",
    [
        "x y x_validation y_validation x_test y_test",
        "X_Train Y_Train X_Val Y_Val X_Test Y_Test",
        "trainX trainY validX validY testX testY",
        "training-images training-labels dev-images dev-labels testing-images testing-labels",
    ],
)
def test_arrays_of_splits(run, keys):
    arrays = [array for labels in SPLITS for array in (EYE, labels)]
    np.savez("data.npz", **dict(zip(keys.split(), arrays, strict=True)))
    history = run("fit net.ms data.npz --validation data.npz --metrics accuracy -o out.ms --json")
    assert (history["accuracy"], history["val_accuracy"]) == ([1], [pytest.approx(1 / 3)])
    assert run("evaluate out.ms data.npz --json")["accuracy"] == 0


def test_a_split_of_an_unknown_name_is_not_replaced_by_the_training_arrays(run, command):
    np.savez("data.npz", x=EYE, y=SPLITS[0], x_other=EYE, y_other=SPLITS[1])
    assert "both trained and validated" in command("fit net.ms data.npz --validation data.npz")[2]
