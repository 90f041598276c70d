"""Tables and folders of images train as the arrays that they stand for."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import MLP, source, weights
from PIL import Image
from support import assert_same_weights

import mslite_train as mt

RANDOM = np.random.default_rng(0)
X, Y, NAMES = RANDOM.normal(size=(12, 4)).round(3), np.arange(12) % 3, ["=1+1", "grün", "red, dark"]
W = RANDOM.uniform(0, 2, 12).round(2)


def table(columns="a b kind c d", delimiter=",", **replaced):
    cells = dict(zip("abcd", X.T.tolist(), strict=True)) | {"kind": [NAMES[y] for y in Y], "w": W, "id": range(12)}
    text, cells = io.StringIO(), cells | replaced
    rows = zip(*(cells[name] for name in columns.split()), strict=True)
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([columns.split(), *rows])
    return text.getvalue()


@pytest.fixture
def run(command):
    Path("net.onnx").write_bytes(MLP)
    Path("data.csv").write_text(table())
    assert command("prepare net.onnx net.ms --batch-size 4 --lr 0.05")[0] == 0

    def succeed(line):
        status, out, err = command(line)
        assert status == 0, err
        return out

    return succeed


def trained(*arrays, **options):
    model = mt.TrainModel("net.ms")
    model.fit(*arrays or (X, Y), seed=0, **options)
    return model


FORMS = {
    "plain": (table().encode(), ""),
    "from Excel": (table().replace("\n", ",,\r\n").encode("utf-8-sig") + b",,,,,,\r\n", ""),
    "spaced": (table().replace("a,b,", " a, b ,").replace("ü", "u\u0308", 1).replace("\n", "\n\n").encode(), ""),
    "typographic": (table().replace("-", "\N{MINUS SIGN}").encode(), ""),
    "german": (
        table(delimiter=";").replace(".", ",").encode("cp1252"),
        "--delimiter ';' --decimal , --encoding cp1252",
    ),
    "tabs": (table(delimiter="\t").encode("utf-16"), "--delimiter tab --encoding utf-16"),
    "titled": (f"Measurements\n\n{table()}".encode(), "--skip-rows 2"),
    "bare": (table().partition("\n")[2].encode(), "--no-header"),
    "with an id": (table("id a b c d kind").encode(), "--ignore id"),
    "with a weight": (table("w a b c d kind").encode(), "--ignore w"),
}
NEEDED_FLAGS = {"german": "--encoding", "bare": "--no-header", "with a weight": "--ignore"}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_trains_as_its_arrays(run, command, name):
    content, flags = FORMS[name]
    Path("form.csv").write_bytes(content)
    run(f"fit net.ms form.csv --seed 0 -o out.ms {flags}")
    model = mt.TrainModel("out.ms")
    assert_same_weights(model.get_weights(), trained().get_weights())
    assert model.class_names == NAMES
    if name in NEEDED_FLAGS:
        status, _, err = command("fit net.ms form.csv")
        assert (status, NEEDED_FLAGS[name] in err) == (1, True), err


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"c": [1, 2, "", *range(9)]}, "row 4, column 4 ('c'), is empty"),
        ({"b": [*range(11), "n/a"]}, "row 13, column 2 ('b'), has 'n/a', which is not a number"),
        ({"a": [1, "nan", *range(10)]}, "row 3, column 1 ('a'), has 'nan'"),
        ({"a": [1, "1_0", *range(10)]}, "has '1_0'"),
        ({"a": [1, "1,234", *range(10)]}, "--decimal"),
        ({"a": [1, 1e39, *range(10)]}, "too large"),
        ({"kind": ["x", "y", "z", " ", *"xy" * 4]}, "row 5, column 3 ('kind'), is empty"),
        ({"kind": ["x", "y", "NA"] * 4}, "row 4, column 3 ('kind'), has 'NA', which stands for a missing label"),
        ({"kind": ["x", "y"] * 6}, "--num-classes 2"),
        ({"kind": [0, 1, 2, 3] * 3}, "row 5, column 3 ('kind'), has '3', and the model's classes are 0 to 2"),
    ],
)
def test_a_bad_cell_is_named_by_its_row_and_column(run, command, cells, cause):
    Path("bad.csv").write_text(table(**cells))
    status, _, err = command("fit net.ms bad.csv --label kind")
    assert (status, cause in err, err.count("\n")) == (1, True, 1), err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("a,b,c,d,label\n", "no rows"),
        ("a,b,c,d,e\n1,2,3,4,0\n", "Say with --label"),
        ("a,a,c,d,label\n1,2,3,4,0\n", "2 columns called 'a'"),
        ("a,b,c,d,label\n1,2,3,4,0\n1,2,3,0\n", "row 3, has 4 cell(s)"),
        ("a,b,c,d,label\n1,2,3,4,0\n1,2,3,4,5,0\n", "row 3, has 6 cell(s)"),
        ('a,b,c,d,label\n1,2,3,4,"0\n1,2,3,4,1\n', "quotes"),
        ("a,,b,c,label\n0,2.5,3,4,0\n", "has no name"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(run, command, text, cause):
    Path("bad.csv").write_text(text)
    assert cause in command("fit net.ms bad.csv")[2]


def test_numbers_that_are_no_class_numbers_are_names_in_their_order(run):
    Path("odd.csv").write_text(table(kind=[["-1", "2.0", "10"][y] for y in Y]))
    run("fit net.ms odd.csv --label kind --seed 0 --class-weight 2=3 -o out.ms")
    assert mt.TrainModel("out.ms").class_names == ["-1", "2.0", "10"]
    assert_same_weights(mt.TrainModel("out.ms").get_weights(), trained(class_weight={1: 3}).get_weights())


def test_predict_finds_columns_by_name_and_gives_class_names(run):
    run("fit net.ms data.csv --seed 0 --export out.ms")
    Path("new.tsv").write_text(table("id d c b a", "\t"))
    outputs = trained().predict(X)
    probabilities = np.exp(outputs)
    probabilities /= probabilities.sum(1, keepdims=True)
    rows = json.loads(run("predict out.ms new.tsv --json --probabilities"))
    assert [(row["id"], row["prediction"]) for row in rows] == [
        (str(i), NAMES[y]) for i, y in enumerate(probabilities.argmax(1))
    ]
    np.testing.assert_allclose(
        [[row[f"probability_{name}"] for name in NAMES] for row in rows], probabilities, atol=1e-6
    )
    run("predict out.ms new.tsv -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), outputs, atol=1e-6)
    written = list(csv.DictReader(io.StringIO(run("predict out.ms data.csv"))))
    assert [row["kind"] for row in written[:3]] == ["'=1+1", *NAMES[1:]]
    np.testing.assert_allclose([float(row["probability"]) for row in written], probabilities.max(1), atol=1e-6)


def test_later_data_keeps_the_numbers_of_the_classes(run, command):
    run(f"fit net.ms data.csv --seed 0 -o out.ms --export net_out.ms --class-names '{NAMES[2]}' {NAMES[0]} {NAMES[1]}")
    Path("few.csv").write_text(table("kind d a b c", kind=[NAMES[0]] * 12))
    wanted = trained(X, (Y + 1) % 3).evaluate(X, np.ones(12), metrics="f1")
    assert json.loads(run("evaluate out.ms few.csv --json --metrics f1")) == pytest.approx(wanted)
    assert json.loads(run("evaluate net_out.ms few.csv --json"))["accuracy"] == wanted["accuracy"]
    Path("new.csv").write_text(table(kind=["grun"] * 12))
    assert "closest names are 'grün'" in command("evaluate out.ms new.csv")[2]
    assert "taken to be '=1+1', 'grün'" in command("evaluate net.ms data.csv")[2]


@pytest.mark.parametrize("data", ["w.csv --sample-weight w", "w.npz --sample-weight w", "x.npz --sample-weight w.npy"])
def test_sample_weights_come_from_a_column_or_an_array(run, data):
    Path("w.csv").write_text(table("a b w c d kind"))
    np.savez("w.npz", x_train=X, y_train=Y, w_train=W, x=X, y=Y, w=1 - W)
    np.savez("x.npz", x=X, y=np.array(NAMES)[Y])
    np.save("w.npy", W)
    run(f"fit net.ms {data} --seed 0 --class-weight balanced -o out.ms")
    assert_same_weights(mt.TrainModel("out.ms").get_weights(), trained(sample_weight=W).get_weights())


TWO = source(
    "float[N, 1] x",
    "box = MatMul (x, a) kind = MatMul (x, b)",
    weights(a=(1, 3), b=(1, 3)),
    "float[] box, float[] kind",
)
RECIPES = {
    "--ignore-index 2 --label-smoothing 0.1 --class-weight 1 2 3": {
        "loss": mt.losses.CrossEntropy(ignore_index=2, label_smoothing=0.1, weight=[1, 2, 3])
    },
    "--loss binary_cross_entropy --pos-weight 4": {"loss": mt.losses.BinaryCrossEntropy(pos_weight=[4])},
    "--loss huber --delta 2 --clip-norm 3": {"loss": mt.losses.Huber(delta=2), "clip_norm": 3},
    "--loss focal --gamma 1 --alpha 0.5": {"loss": mt.losses.Focal(gamma=1, alpha=0.5)},
    "--num-classes 5 --keep-head --freeze-statistics": {"num_classes": 5, "keep_head": True, "freeze_statistics": True},
    "--group fc*=adam:0.1 --optimizer sgd --momentum 0.5 --betas 0.8 0.9": {
        "optimizer": {"fc*": mt.Adam(0.1, betas=(0.8, 0.9)), "*": mt.SGD(momentum=0.5)}
    },
}


@pytest.mark.parametrize("flags", RECIPES)
def test_prepare_writes_what_make_trainable_would(run, flags):
    run(f"prepare net.onnx out.ms {flags}")
    assert Path("out.ms").read_bytes() == mt.make_trainable(MLP, **RECIPES[flags])


def test_each_output_takes_its_columns(run):
    Path("two.onnx").write_bytes(TWO)
    run("prepare two.onnx net.ms --loss kind=cross_entropy --loss box=l1 --loss-weight box=5 --batch-size 4")
    losses = {"loss": {"kind": "cross_entropy", "box": "l1"}, "loss_weights": {"box": 5}}
    assert Path("net.ms").read_bytes() == mt.make_trainable(TWO, batch_size=4, **losses)
    run("fit net.ms data.csv --label kind --label d --label c --label b --seed 0 -o out.ms")
    assert_same_weights(mt.TrainModel("out.ms").get_weights(), trained(X[:, :1], Y, X[:, :0:-1]).get_weights())
    assert run("predict out.ms data.csv").startswith("b,kind,c,d,box_0,box_1,box_2,kind_prediction,kind_probability\n")


@pytest.mark.parametrize("shape", ["3, 4, 6", "4, 6, 3"])
def test_a_folder_of_images_is_read_in_the_models_layout(run, command, shape):
    Path("net.onnx").write_bytes(
        source(f"float[N, {shape}] x", "f = Flatten (x) y = MatMul (f, w)", weights(w=(72, 2)))
    )
    run("prepare net.onnx net.ms --batch-size 4")
    pixels = RANDOM.integers(256, size=(4, 4, 6, 3), dtype=np.uint8)
    pixels[2:] = pixels[2:, ..., :1]
    for folder in ("cat", "dog/more", ".cache"):
        Path("pets", folder).mkdir(parents=True)
    Path("pets/.DS_Store").touch()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels[0]).convert("RGBA").save("pets/cat/a.PNG")
    Image.fromarray(np.rot90(pixels[1])).save("pets/cat/b.png", exif=turned)
    Image.fromarray(pixels[2, ..., 0]).save("pets/dog/c.bmp")
    Image.fromarray(pixels[3, ..., 0].astype(np.uint16) * 257).save("pets/dog/more/d.png")
    x = (pixels / 255 - [0.1, 0.2, 0.3]) / 0.5
    x = x.transpose(0, 3, 1, 2) if shape.startswith("3") else x
    run("fit net.ms pets --mean 0.1 0.2 0.3 --std 0.5 --export out.ms")
    run("predict out.ms pets -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), trained(x, [0, 0, 1, 1]).predict(x), atol=1e-4)
    (row,) = json.loads(run("predict out.ms pets/dog/c.bmp --json"))
    assert (row["file"], row["prediction"]) == ("pets/dog/c.bmp", ["cat", "dog"][np.load("out.npy")[2].argmax()])
    Path("pets/cat/e.jpg").write_bytes(b"no image")
    assert "pets/cat/e.jpg cannot be read" in command("fit net.ms pets")[2]


def test_new_data_is_read_as_the_checkpoints_was(run, command):
    Path("later.csv").write_text(table("d c b a kind"))
    order = " ".join(f"'{name}'" for name in NAMES[::-1])
    run(f"fit net.ms data.csv --seed 0 --checkpoint run.ckpt --class-names {order}")
    run("fit net.ms later.csv --seed 0 --checkpoint run.ckpt --resume weights -o out.ms")
    wanted = mt.TrainModel("net.ms")
    wanted.set_weights(trained(X, 2 - Y).get_weights())
    wanted.fit(X, 2 - Y, seed=0)
    assert_same_weights(mt.TrainModel("out.ms").get_weights(), wanted.get_weights())
    status, _, err = command("fit net.ms later.csv --checkpoint run.ckpt --resume weights --class-names a b c")
    assert (status != 0, "differs from the checkpoint's" in err) == (True, True)
    assert mt.TrainModel("out.ms").class_names == NAMES[::-1]


def test_added_classes_come_after_the_old_ones(run):
    run("fit net.ms data.csv --export old.ms")
    run("prepare old.ms wider.ms --num-classes 4 --keep-head --batch-size 4")
    assert mt.TrainModel("wider.ms").class_names == [*NAMES, "(class 3)"]
    Path("more.csv").write_text(table("d c b a kind", kind=[[*NAMES, "0 new"][n % 4] for n in range(12)]))
    run("fit wider.ms more.csv --seed 0 -o out.ms")
    wanted = mt.TrainModel("wider.ms")
    wanted.fit(X, np.arange(12) % 4, seed=0)
    model = mt.TrainModel("out.ms")
    assert_same_weights(model.get_weights(), wanted.get_weights())
    assert model.class_names == [*NAMES, "0 new"]
