import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import source
from support import OFFICIAL, assert_same_weights, batch, model_path, open_model

import mslite_train as mt
from mslite_train.cli import benchmark_nets

X, Y = batch(open_model("mlp_sgd").inputs, 0, 40)


@pytest.fixture
def run(tmp_path, command):
    shutil.copy(model_path("mlp_sgd"), "net.ms")
    np.savez("data.npz", x=X, y=Y)
    np.savez("objects.npz", x=np.array([{}]), y=Y)
    np.savez("names.npz", a=X, b=Y)
    np.save("objects.npy", np.array([{}]))
    np.save("x.npy", X)
    np.save("y.npy", Y)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:999])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:999])
    return command


def report(run, line):
    status, out, err = run(f"{line} --json")
    assert (status, err) == (0, "")
    return json.loads(out)


def test_info(run):
    assert report(run, "info")["runtime"] == ("official" if OFFICIAL else "bundled")
    assert "MSLITE_HOME" in run("info")[1]


def test_inspect_and_profile(run):
    found = report(run, "inspect net.ms")
    assert (found["optimizer"], found["learning_rate"], found["inputs"][0]["shape"]) == ("SGD", 0.05, [32, 784])
    assert found["parameters"]["trainable"] == sum(a.size for a in open_model("mlp_sgd").get_weights().values())
    assert "cross-entropy" in run("inspect net.ms")[1]
    nodes = report(run, "profile net.ms --steps 2")["nodes"]
    assert sum(node["type"] == "SGD" for node in nodes) == found["operators"]["SGD"]


def test_benchmark(run, monkeypatch):
    found = report(run, "benchmark net.ms --seconds 0 --batch-size 2 --threads 1")
    assert found["threads"] == 1
    assert [net["name"] for net in found["nets"]] == [*benchmark_nets.NETS, "net.ms"]
    assert [net["batch_size"] for net in found["nets"]] == [2, 2, 2, 2, 32]
    assert all(net[key] > 0 for net in found["nets"] for key in ("step_ms", "sample_ms", "peak_mib"))

    monkeypatch.setattr(benchmark_nets, "NETS", {})
    Path("fixed.onnx").write_bytes(source("float[N, 4] x", "y = Relu (x)", {}))
    status, out, err = run("benchmark fixed.onnx --seconds 0")
    assert (status, out.splitlines()[-1].split()[:3]) == (0, ["-"] * 3)
    assert "No step was timed" in err


@pytest.mark.parametrize("data", ["data.npz", "x.npy y.npy"])
def test_fit_resume_export_and_evaluate(run, data):
    model = open_model("mlp_sgd")
    history = model.fit(X, Y, epochs=3, seed=1, schedule=0.1)
    fit = f"fit net.ms {data} --seed 1 --lr 0.1 --checkpoint run.ckpt"
    assert run(fit)[1].startswith("epoch 1: loss")
    assert report(run, f"{fit} --epochs 3 -o trained.ms") == history
    assert "Nothing was trained" in run(fit)[1]
    assert_same_weights(mt.TrainModel("trained.ms").get_weights(), model.get_weights())
    assert run("export net.ms out.ms --weights run.ckpt")[0] == run("export trained.ms -o w.safetensors")[0] == 0
    assert report(run, f"evaluate net.ms {data} --weights w.safetensors") == model.evaluate(X, Y)
    assert report(run, f"evaluate out.ms {data}") == {"accuracy": np.mean(model.predict(X).argmax(1) == Y)}
    assert report(run, "inspect out.ms")["kind"] == "inference"


def test_schedule_options(run):
    np.savez("val.npz", x=X[:5], y=Y[:5])
    history = report(run, "fit net.ms data.npz --epochs 3 --lr 0.1 --cosine --warmup 2 --validation val.npz -o out.ms")
    assert history["learning_rate"] == pytest.approx([0.1, 0.0853553, 0.0146447], rel=1e-5)
    assert len(history["val_accuracy"]) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("fit net.ms data.npz --epochs x", "--epochs"),
        ("inspect absent.ms", "absent.ms: No such file"),
        ("inspect data.npz", "not a .ms file"),
        ("fit net.ms net.ms", "not a .npz or .npy"),
        ("fit net.ms objects.npz", "never unpickled"),
        ("fit net.ms objects.npy y.npy", "never unpickled"),
        ("fit net.ms cut.npz", "damaged"),
        ("fit net.ms cut.npy y.npy", "damaged"),
        ("fit net.ms names.npz", "'x' and 'y'"),
        ("fit net.ms x.npy", "for each of"),
        ("fit net.ms y.npy x.npy", "shape"),
        ("fit net.ms data.npz -o absent/net.ms", "No such file"),
        ("fit net.ms data.npz --checkpoint names.npz", "untouched"),
        ("fit net.ms data.npz --patience 1", "--validation"),
        ("fit net.ms data.npz --resume weights", "Pass --checkpoint"),
        ("export net.ms net.ms", "named twice"),
        ("export net.ms w.safetensors --quantize", "does not apply"),
        ("profile net.ms --steps 0", "--steps"),
        ("benchmark missing.onnx", "No such file"),
    ],
)
def test_a_mistake_is_one_line(run, line, message):
    status, out, err = run(line)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert message in err


@pytest.mark.parametrize("keys", ["x y x_val y_val", "inputs0 inputs1 test_images test_labels"])
def test_a_held_out_split_wins_over_the_bare_names(run, keys):
    np.savez("both.npz", **dict(zip(keys.split(), (X, Y, X[:5], Y[:5]), strict=True)))
    history = report(run, "fit net.ms both.npz --validation both.npz -o trained.ms")
    held_out = mt.TrainModel("trained.ms").evaluate(X[:5], Y[:5])
    assert history["val_loss"] == [held_out["loss"]]
    assert report(run, "evaluate trained.ms both.npz") == held_out


def test_an_export_is_evaluated_on_the_file_that_trained_it(run):
    np.savez("own.npz", inputs0=X, inputs1=Y)
    run("fit net.ms own.npz --export out.ms")
    assert report(run, "evaluate out.ms own.npz") == report(run, "evaluate out.ms data.npz")


def test_a_saved_model_does_not_keep_a_cosines_last_rate(run):
    run("fit net.ms data.npz --epochs 3 --cosine -o trained.ms")
    assert mt.TrainModel("trained.ms").learning_rate == 0.05


def test_fit_writes_safetensors_under_that_name(run):
    run("fit net.ms data.npz -o trained.ms --export w.safetensors")
    assert report(run, "evaluate net.ms data.npz --weights w.safetensors") == report(
        run, "evaluate trained.ms data.npz"
    )


def test_epochs_are_printed_as_they_end(run, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(mt.TrainModel, "save", interrupt)
    status, out, _ = run("fit net.ms data.npz -o trained.ms")
    assert (status, out[:8]) == (130, "epoch 1:")


def test_advice_names_the_commands_own_options(run):
    np.savez("new.npz", x=X + 1, y=Y)
    run("fit net.ms data.npz --checkpoint run.ckpt")
    assert "Pass --resume weights" in run("fit net.ms new.npz --checkpoint run.ckpt")[2]
    assert "Pass --learning-rate" in run("fit net.ms data.npz --checkpoint run.ckpt --epochs 4 --lr 1e38")[2]


def test_a_closed_pipe_does_not_lose_the_run(run):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mslite_train", "fit", "net.ms", "data.npz", "--epochs", "2", "-o", "trained.ms"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120, check=False)
    os.close(writer)
    assert (result.stderr, os.path.exists("trained.ms")) == (b"", True)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mslite_train", "inspect", model_path("mlp_sgd")]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_model_past_the_limit_is_refused_unread(run):
    os.truncate("net.ms", 2**40)
    status, _, err = run("inspect net.ms")
    assert status == 1
    assert "the limit is 2147483647" in err
