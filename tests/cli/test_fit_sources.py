"""`fit` on a source or `auto`: which head it gives the model, what trains, and what it reports."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from compiler.onnx_text import DENSE, DENSE_WEIGHTS, MLP, source
from export.runners import in_litert
from PIL import Image
from sklearn import metrics

import mslite_train as mt
from mslite_train.cli import confusions

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 4)).astype(np.float32)
NAMES = np.array(["ant", "bee", "cat", "dog"])
Y = X.argmax(1)


@pytest.fixture
def run(command):
    Path("net.onnx").write_bytes(MLP)
    np.savez("four.npz", x=X, y=NAMES[Y])
    np.savez("three.npz", x=X[Y < 3], y=NAMES[Y[Y < 3]])

    def call(line):
        status, out, err = command(line)
        assert status == 0, err
        return out

    return call


def changed_weights(path, before=DENSE_WEIGHTS):
    weights = mt.TrainModel(path).get_weights()
    return {name for name in ("body_weight", "fc_weight") if not np.array_equal(weights[name], before[name])}


def class_names(path):
    return mt.Model(path).class_names


@pytest.mark.parametrize(
    ("line", "count", "changed"),
    [
        ("four.npz", 4, {"fc_weight"}),
        ("four.npz --trainable 'body*'", 4, {"body_weight", "fc_weight"}),
        ("three.npz", 3, {"body_weight", "fc_weight"}),
        ("four.npz --keep-head --class-names ant bee cat dog", 4, {"body_weight", "fc_weight"}),
    ],
)
def test_the_classes_come_from_the_data(run, line, count, changed):
    run(f"fit net.onnx {line} --epochs 2 -o out.ms")
    assert (class_names("out.ms"), changed_weights("out.ms")) == (list(NAMES[:count]), changed)


def test_an_untrained_source_trains_whole(run):
    fresh = DENSE_WEIGHTS | {"body_bias": np.zeros(6), "fc_bias": np.zeros(3)}
    Path("net.onnx").write_bytes(source("float[N, 4] x", DENSE, fresh))
    run("fit net.onnx four.npz --epochs 2 -o out.ms")
    assert changed_weights("out.ms") == {"body_weight", "fc_weight"}


@pytest.mark.parametrize("saved", ["old.ms", "export.ms", "export.tflite"])
def test_a_model_with_named_classes_gains_one(run, command, saved):
    run(f"fit net.onnx three.npz --epochs 1 -o old.ms --export {saved.replace('old', 'unused')}")
    np.savez("new.npz", x=X[Y > 1], y=np.where(Y[Y > 1] == 2, "cat", "ape"))
    run(f"fit {saved} new.npz --keep-head --epochs 0 -o kept.ms")
    assert class_names("kept.ms") == ["ant", "bee", "cat", "ape"]
    np.testing.assert_allclose(mt.Model("kept.ms").predict(X)[:, :3], mt.Model("old.ms").predict(X), atol=1e-5)
    line = f"fit {saved} new.npz --epochs 1 -o fresh.ms"
    if saved == "old.ms":
        status, _, error = command(line)
        assert status
        assert "1 of the model's 3 classes, and also 'ape'" in error
        run(f"{line} --num-classes 2")
    else:
        assert "old classes are dropped" in command(line)[2]
    assert class_names("fresh.ms") == ["ape", "cat"]


def test_a_kept_head_is_not_trained_on_new_classes_alone(run, command):
    run("fit net.onnx three.npz --epochs 1 -o old.ms")
    np.savez("new.npz", x=X[Y == 3], y=NAMES[Y[Y == 3]])
    status, _, error = command("fit old.ms new.npz --keep-head -o new.ms")
    assert status
    assert "would forget those classes" in error
    assert not Path("new.ms").exists()


def test_a_source_loses_the_classes_that_the_data_lacks_unless_its_head_is_kept(run):
    run("fit net.onnx four.npz --epochs 1 --export four.onnx")
    for flags, count in ("", 3), ("--keep-head", 4):
        run(f"fit four.onnx three.npz --epochs 1 -o out.ms {flags}")
        assert class_names("out.ms") == list(NAMES[:count])


def test_a_training_model_with_the_datas_classes_gets_no_defaults(run, command):
    run("fit net.onnx three.npz --epochs 1 -o old.ms")
    for flags in ("", "--batch-size 8"):
        assert json.loads(run(f"fit old.ms three.npz -o new.ms --json {flags}")).keys() == {"loss", "learning_rate"}
    np.savez("slip.npz", x=X[:3], y=["ant", "Bee", "cat"])
    assert "closest names are 'bee'" in command("fit old.ms slip.npz")[2]
    assert "-o would replace old.ms" in command("fit old.ms four.npz -o old.ms")[2]


def test_the_report_is_of_the_held_out_samples_and_the_written_file(run):
    np.savez("train.npz", x=X[:80], y=NAMES[Y[:80]])
    np.savez("val.npz", x=X[80:], y=NAMES[Y[80:]])
    line = "fit net.onnx train.npz --epochs 20 --lr 0.05 -o out.ms --export out.tflite --quantize full"
    report = json.loads(run(f"{line} --validation val.npz --json"))["report"]
    tflite = Path("out.tflite").read_bytes()
    for scores, outputs in (report, mt.Model("out.ms").predict(X[80:])), (report["export"], *in_litert(tflite, X[80:])):
        predicted = outputs.argmax(1)
        assert scores["confusion_matrix"] == metrics.confusion_matrix(Y[80:], predicted).tolist()
        assert scores["class_accuracy"] == pytest.approx(metrics.recall_score(Y[80:], predicted, average=None))
        assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(Y[80:], predicted))
    assert (report["held_out"]["samples"], report["class_names"]) == (40, list(NAMES))
    assert (report["export"]["size_bytes"], report["export"]["ram_bytes"]) == (len(tflite), 6 + 6)  # At the tanh.

    # It is calibrated on the training samples alone.
    np.savez("wide.npz", x=3 * X[80:], y=NAMES[Y[80:]])
    run(f"{line} --validation wide.npz")
    (port,) = Interpreter("out.tflite").get_input_details()
    assert 255 * port["quantization"][0] == pytest.approx(np.ptp(X[:80]), rel=0.1)
    assert "On 16 samples held out of train.npz" in run(line)
    unmeasured = run(f"{line} --validation-split 0")
    assert ("was not measured" in unmeasured, "%" in unmeasured.split("The export")[1]) == (True, False)


def test_it_stops_early_and_resumes(run):
    np.savez("noise.npz", x=X, y=RANDOM.permutation(Y))
    line = "fit net.onnx noise.npz --trainable '*' --lr 0.1 --checkpoint run.ckpt --json"
    result = json.loads(run(line))
    assert len(result["loss"]) == np.argmin(result["val_loss"]) + 1 + 25 < 100
    assert json.loads(run(line)) == result


def test_a_model_that_only_a_lossy_export_would_hold_is_saved(run):
    run("fit net.onnx four.npz --epochs 1 --export out.onnx")
    assert not os.path.exists("net.trained.ms")
    run("fit net.onnx four.npz --epochs 1 --export out.c")
    assert class_names("net.trained.ms") == list(NAMES)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("net.onnx four.npz --quantize full", "--quantize is for an exported model"),
        ("net.onnx four.npz --export out.ms --quantize int16", "no int16 kernels"),
        ("net.onnx four.npz --export out.tflite --quantize full --keep-float nope", "'nope'"),
        ("net.onnx four.npz --export out.onnx --io int8", "Int8 inputs and outputs need"),
        ("net.onnx four.npz --export out.tflite --channels-last", "shows none"),
        ("net.onnx four.npz --export out.c --export-batch-size 2", "leave out --export-batch-size 2"),
        ("net.onnx four.npz --keep-head", "--class-names"),
        ("net.onnx four.npz --metrics confusion_matrix", "Ask evaluate"),
        ("net.onnx one.npz", "only the class 'ant'"),
        ("auto four.npz", "Arrays do not tell"),
        ("auto four.npz --keep-head", "--keep-head is for a source"),
        ("auto absent", "absent: No such file"),
        ("absent.onnx four.npz", "No such file"),
    ],
)
def test_what_would_fail_later_is_refused_first(run, command, line, cause):
    np.savez("one.npz", x=X, y=["ant"] * len(X))
    before = set(os.listdir())
    status, out, err = command(f"fit {line}")
    assert (status, out, err.count("\n"), set(os.listdir())) == (1, "", 1, before)
    assert cause in err


def test_auto_has_the_right_statistics_after_a_few_steps(run):
    images = RANDOM.integers(0, 60, (12, 10, 10), dtype=np.uint8)
    for index, image in enumerate(images):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{index % 2}/{index}.png")
    run("fit auto photos --epochs 2 --validation-split 0 --no-augment")
    weights = mt.TrainModel("photos.trained.ms").get_weights()
    kernel, mean, variance = (
        next(array for name, array in weights.items() if name.endswith(end))
        for end in ("kernel", "moving_mean", "moving_variance")
    )
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(images / 255, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    features = windows.reshape(-1, 9) @ kernel.reshape(9, 16)
    np.testing.assert_allclose(mean, features.mean(0), atol=1e-3)
    np.testing.assert_allclose(variance, features.var(0), rtol=0.02)


def test_many_classes_and_long_names_stay_readable(capsys):
    names = [f"{'a very long name ' * 5}{number}\n{'and its end ' * 5}" for number in range(300)]
    matrix = 5 * np.eye(300, dtype=int)
    matrix[250, 7] = 9
    confusions.print_classes(names, matrix)
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines) < 40, max(map(len, lines)) < 90) == (True, True)
    assert (lines[3].split()[0], lines[3].split()[-1], lines[-1].split()[:2]) == ("250", "35.7%", ["9", "250"])
    assert lines[3].split()[1] == "...250..."
