"""--replay and --include-start."""

import json
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import MLP

import mslite_train as mt


def write_table(path, classes, count, labels=None):
    x = 3 * np.eye(4)[classes].repeat(count, 0) + np.random.default_rng(count).normal(0, 0.3, (len(classes) * count, 4))
    names = np.array(["ant", "bee", "cat", "dog"])[labels or classes].repeat(count)
    lines = [",".join([*map(str, row), name]) for row, name in zip(x, names, strict=True)]
    Path(path).write_text("\n".join(["a,b,c,d,kind", *lines]))


@pytest.fixture
def run(command):
    def call(line):
        status, out, err = command(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    Path("net.onnx").write_bytes(MLP)
    write_table("first.csv", [0, 1, 2], 30)
    call("fit net.onnx first.csv --batch-size 8 --lr 0.05 --epochs 5 --replay m.npz --replay-per-class 8 -o net.ms")
    return call


def test_a_new_class_joins_the_old_ones(run):
    write_table("today.csv", [3], 4)
    write_table("all.csv", [0, 1, 2, 3], 9)
    history = run("fit net.ms today.csv --replay m.npz --epochs 6 --cosine --seed 0 -o net.ms")
    assert history["learning_rate"][2] == pytest.approx(mt.schedules.cosine(0.05, steps=6 * 4)(3 * 4 - 1))
    assert mt.TrainModel("net.ms").class_names == ["ant", "bee", "cat", "dog"]
    assert run("evaluate net.ms all.csv")["accuracy"] == 1


def test_a_class_that_is_not_learned_yet_is_named(run, command):
    write_table("today.csv", [3], 4)
    _, out, _ = command("fit net.ms today.csv --replay m.npz --lr 1e-6 -o new.ms")
    assert "Most samples of 'dog' are still taken for another class" in out
    trained = run("fit net.ms today.csv --replay m.npz --epochs 6 --seed 0 -o new.ms")["report"]["trained"]
    assert trained["class_accuracy"] == [1, 1, 1, 1]


def test_a_new_class_with_some_of_the_old_ones_is_warned_of(run, command):
    write_table("today.csv", [0, 3], 5)
    status, _, err = command("fit net.ms today.csv --keep-head --epochs 1 -o new.ms")
    assert status == 0
    assert "no samples of 'bee', 'cat', so the model would forget" in err


def test_a_mistyped_memory_does_not_leave_a_new_class_to_train_alone(run, command):
    write_table("today.csv", [3], 5)
    before = Path("net.ms").read_bytes()
    status, _, err = command("fit net.ms today.csv --replay typo.npz -o net.ms")
    assert status
    assert "Neither the data nor the replay memory typo.npz" in err
    assert Path("net.ms").read_bytes() == before
    assert not Path("typo.npz").exists()


def test_a_bad_day_changes_no_file(run):
    write_table("today.csv", [0, 1], 20, labels=[1, 0])
    before = Path("net.ms").read_bytes(), Path("m.npz").read_bytes()
    result = run("fit net.ms today.csv --replay m.npz --include-start --validation first.csv -o net.ms")
    assert result["report"]["kept_start"]
    assert (Path("net.ms").read_bytes(), Path("m.npz").read_bytes()) == before
