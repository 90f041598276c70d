"""`fit` keeps what it trained, or does not start."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import MLP
from support import assert_same_weights

import mslite_train as mt

X, Y = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32), np.arange(8) % 3


@pytest.fixture
def run(command):
    Path("net.ms").write_bytes(mt.make_trainable(MLP, batch_size=4, optimizer=mt.SGD(0.1)))
    np.savez("data.npz", x=X, y=Y)
    return command


def assert_is_trained(path, epochs=1):
    model = mt.TrainModel("net.ms")
    model.fit(X, Y, epochs=epochs, shuffle=False, verbose=0)
    assert_same_weights(mt.TrainModel(path).get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o out.onnx", "Only an export"),
        ("-o out.pt", "ends in .pt"),
        ("--export out.tfl", "ends in .tfl"),
        ("--export out.keras", "not made from a Keras file"),
        ("--export mine.c", "would replace mine.h"),
        ("--export folder.c", "Is a directory"),
        ("--export absent/out.onnx", "No such file"),
        ("--history run.json", "ends in .json"),
        ("--export net.ms", "named twice"),
        ("-o out.ms --export ./out.ms", "named twice"),
        ("-o out.ms --checkpoint out.ms", "named twice"),
        ("--sample-weight w.npy --checkpoint w.npy --resume never", "named twice"),
        ("--validation-split 0.5 --patience 1 --monitor val_los", "'val_los'"),
        ("--validation data.npz", "both trained and validated"),
    ],
)
def test_what_would_fail_later_is_refused_first(run, flags, cause):
    Path("mine.h").write_text("int mine;")
    Path("folder.h").mkdir()
    before = set(os.listdir())
    status, out, err = run(f"fit net.ms data.npz {flags}")
    assert (status, out, set(os.listdir())) == (1, "", before)
    assert cause in err


@pytest.mark.parametrize("line", ["prepare net.onnx out.tflite", "convert net.onnx out.bin", "export net.ms out.pb"])
def test_other_commands_refuse_a_suffix_too(run, line):
    Path("net.onnx").write_bytes(MLP)
    assert "ends in ." in run(line)[2]
    assert not os.path.exists(line.split()[-1])


@pytest.mark.parametrize(("spare", "flags", "status"), [(-1, "", 1), (0, "", 0), (0, "-o out.ms --export out.onnx", 1)])
def test_it_starts_only_if_all_its_results_fit_on_the_disk(run, monkeypatch, spare, flags, status):
    usage = shutil.disk_usage(".")._replace(free=os.path.getsize("net.ms") + spare)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    found, out, err = run(f"fit net.ms data.npz {flags}")
    assert (found, "No space left" in err, "epoch 1" not in out) == (status, bool(status), bool(status))


def test_without_an_output_it_chooses_a_new_name(run):
    for epochs, name in enumerate(["net.trained.ms", "net.trained-2.ms"], 1):
        status, _, err = run(f"fit net.ms data.npz --no-shuffle --epochs {epochs}")
        assert (status, name in err) == (0, True)
    assert_is_trained("net.trained.ms")
    assert_is_trained("net.trained-2.ms", 2)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--export gone/out.onnx", "net.trained.ms"),
        ("-o gone/out.ms", "out.trained.ms"),
        ("-o out.ms --export gone/out.c --history run.tsv", "out.ms"),
    ],
)
def test_a_folder_that_goes_during_the_run_does_not_lose_it(run, monkeypatch, flags, kept):
    def fit_and_remove(*arguments, fit=mt.TrainModel.fit, **options):
        history = fit(*arguments, **options)
        shutil.rmtree("gone", ignore_errors=True)
        return history

    Path("gone").mkdir()
    monkeypatch.setattr(mt.TrainModel, "fit", fit_and_remove)
    status, _, err = run(f"fit net.ms data.npz --no-shuffle {flags}")
    assert (status, f"model is in {kept}" in err, "No such file" in err) == (1, True, True)
    assert_is_trained(kept)
    if "--history" in flags:
        assert Path("run.tsv").read_text().startswith("epoch\tloss")


def test_a_model_that_a_device_did_not_take_is_kept_in_the_working_folder(run):
    Path("devices").mkdir()
    Path("devices/full").symlink_to("/dev/full")
    status, _, err = run("fit net.ms data.npz --no-shuffle --export devices/full")
    assert (status, "model is in net.trained.ms" in err) == (1, True)
    assert_is_trained("net.trained.ms")


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_keeps_the_unfinished_model_beside_the_old_result(number):
    Path("out.ms").write_text("old")
    line = [sys.executable, "-m", "mslite_train", "fit", "net.ms", "data.npz", "--epochs", "9999999", "-o", "out.ms"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run under nohup, or in the background, would hand down a signal that is ignored.
    with subprocess.Popen(line, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL), **options) as process:
        assert process.stdout.readline().startswith("epoch 1:")
        process.send_signal(number)
        _, err = process.communicate(timeout=120)
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert ("out.unfinished.ms" in err, Path("out.ms").read_text()) == (True, "old")
    assert mt.TrainModel("out.unfinished.ms").evaluate(X, Y)["loss"] < mt.TrainModel("net.ms").evaluate(X, Y)["loss"]


def test_a_run_that_diverges_keeps_its_last_good_weights(run):
    Path("net.ms").write_bytes(mt.make_trainable(MLP, loss="mse", batch_size=8, optimizer=mt.SGD(30)))
    np.savez("data.npz", x=X, y=X[:, :3])
    status, out, err = run("fit net.ms data.npz --epochs 200 -o out.ms")
    assert (status, out.startswith("epoch 1:"), "out.unfinished.ms" in err) == (1, True, True)
    assert not os.path.exists("out.ms")
    assert all(np.isfinite(array).all() for array in mt.TrainModel("out.unfinished.ms").get_weights().values())
