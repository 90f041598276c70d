"""An export replaces good files only with good ones, whatever its name, its weights or the moment of a kill."""

import collections
import fcntl
import functools
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from compiler.onnx_text import source, weights
from export.runners import STRICT
from support import model_path, run_python

import mslite_train as mt
from mslite_train.errors import ModelError
from mslite_train.system import files

FORMATS = ("ms", "onnx", "tflite", "c")


def dense(classes):
    net = source("float[N, 4] x", "y = MatMul (x, w)", weights(w=(4, classes)))
    return mt.TrainModel(mt.make_trainable(net, batch_size=2))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pair():
    return tuple(Path(name).read_bytes() if os.path.exists(name) else None for name in ("net.c", "net.h"))


def lines_of_a_write(write, fatal=None):
    """Counts the lines of files.py that it runs, and kills the process before the `fatal` one."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if frame.f_code.co_filename != files.__file__:
            return None
        count += event == "line"
        if count == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        write()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_hundred_kills_never_leave_a_mixed_c_export(tmp_path_factory):
    old_model, new_model = dense(3), dense(5)
    old_model.export("net.c")
    new_model.save(stored := tmp_path_factory.mktemp("models") / "new.ms")
    old = pair()
    count = lines_of_a_write(lambda: new_model.export("net.c"))
    new, outcomes = pair(), collections.Counter()
    # The files change in the last lines, so each of those gets a kill.
    for fatal in [*range(count - 69, count + 1), *random.Random(0).sample(range(1, count - 69), 30)]:
        old_model.export("net.c")
        assert (sorted(os.listdir()), pair()) == (["net.c", "net.h"], old)
        if not (child := os.fork()):
            try:
                own = mt.TrainModel(stored, threads=1)  # A model does not outlive a fork.
                lines_of_a_write(functools.partial(own.export, "net.c"), fatal)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        outcomes[pair()] += 1
    assert outcomes.keys() == {old, new, (old[0], None), (new[0], None)}


def builds():
    Path("main.c").write_text('#include "net.h"\nint main(void) { static float x[4], y[9]; net_predict(x, y); }\n')
    return subprocess.run(["cc", *STRICT, "main.c", "net.c", "-lm"], capture_output=True, check=False).returncode == 0


# The interface that releases up to f8f6cd1 wrote, without a check of the pair.
EARLIER_HEADER = b"""/* Written by mslite-train. */
#ifndef NET_MODEL_H
#define NET_MODEL_H
#define NET_OUTPUT_SIZE 1
void net_predict(const float *input, float *output);
#endif
"""
EARLIER = (
    EARLIER_HEADER + b"void net_predict(const float *input, float *output) { *output = *input; }\n",
    EARLIER_HEADER,
)


def test_only_a_source_and_its_own_header_build():
    pairs = [EARLIER]
    for classes in (3, 5):
        dense(classes).export("net.c")
        pairs.append(pair())
    for code, own_header in pairs:
        for _, header in pairs:
            Path("net.c").write_bytes(code)
            Path("net.h").write_bytes(header)
            assert builds() == (header == own_header)


def test_a_set_stays_as_it_was_if_one_file_cannot_be_written():
    Path("first").write_text("old")
    with pytest.raises(FileNotFoundError, match="absent"):
        files.write_together([("first", [b"new"]), ("absent/second", [b"new"])])
    assert (os.listdir(), Path("first").read_text()) == (["first"], "old")


def test_a_write_removes_strays_and_nothing_else():
    stray, live, users = (Path(f".mslite-{end}") for end in ("0" * 16, "1" * 16, "notes"))
    for path in (stray, live, users):
        path.touch()
    with open(live, "wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        files.write_atomically("file", [b"data"])
    assert set(Path().iterdir()) == {live, users, Path("file")}


def test_a_write_leaves_the_staged_file_of_another_alone():
    def chunks():
        files.write_atomically("other", [b"between"])
        yield b"second"

    files.write_together([("first", [b"first"]), ("second", chunks())])
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "first": "first", "second": "second", "other": "between"
    }  # fmt: skip


@pytest.mark.parametrize("name", ["net.pt", "net.TFLTE", "net.h", "net.bin", "net.safetensors", "net.onnx.tmp"])
def test_an_unknown_suffix_is_refused(name):
    model = dense(3)
    for write in (model.export, model.save, mt.History(loss=[1.0]).to_csv):
        with pytest.raises(mt.InputError, match=f"ends in .{name.rpartition('.')[2].lower()}"):
            write(name)
    with pytest.raises(mt.InputError, match="Only an export"):
        model.save("net.onnx")
    assert os.listdir() == []
    model.export(name, format="onnx")
    onnx.checker.check_model(onnx.load_from_string(Path(name).read_bytes()), full_check=True)


def test_weights_that_are_not_finite_replace_nothing():
    net = source("float[N, 4] x", "y = MatMul (x, w)", weights(w=(4, 4)))
    model = mt.TrainModel(mt.make_trainable(net, loss="mse", batch_size=2, optimizer=mt.SGD(1e30)))
    for kind in FORMATS:
        model.export(f"net.{kind}")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    model.step(np.full((2, 4), 1e9), np.zeros((2, 4)))
    for kind in FORMATS:
        with pytest.raises(mt.DivergenceError, match="'w'"):
            model.export(f"net.{kind}")
    with pytest.raises(mt.DivergenceError):
        model.export("net.ms", optimize=False)
    with pytest.raises(mt.DivergenceError):
        model.export_micro_weights("net.ms")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_weight_that_folds_into_nan_is_refused(kind):
    constants = weights(w=(2, 2, 1, 1), scale=(2,), shift=(2,), mean=(2,)) | {"variance": np.float32([1, 1])}
    body = "c = Conv (x, w) n = BatchNormalization (c, scale, shift, mean, variance) y = Flatten (n)"
    model = mt.TrainModel(mt.make_trainable(source("float[N, 2, 2, 2] x", body, constants)))
    model.set_weights({"variance": [1, -1]})
    with pytest.raises(mt.DivergenceError, match="NaN"):
        model.export_bytes(format=kind)


def test_weights_past_float16_are_refused():
    (model := dense(3)).set_weights({"w": np.full((4, 3), -7e4)})
    with pytest.raises(mt.InputError, match="float16"):
        model.export_micro_weights("net.bin", float16=True)


def test_an_export_does_not_become_the_runtimes_own_by_itself(monkeypatch):
    def refuse(*_):
        raise ModelError("it has an unknown operator")

    monkeypatch.setattr("mslite_train.export.models.network_of", refuse)
    with pytest.raises(mt.UnsupportedError, match=r"unknown operator.*optimize=False"):
        mt.TrainModel(model_path("mlp_sgd")).export("net.ms")
    assert os.listdir() == []


def test_an_onnx_export_that_is_short_of_memory_raises():
    done = run_python("""
        import os, resource, mslite_train as mt
        from compiler.onnx_text import source, weights
        net = source("float[N, 2048] x", "y = MatMul (x, w)", weights(w=(2048, 4608)))
        model = mt.TrainModel(mt.make_trainable(net, batch_size=1, optimizer=mt.SGD()), threads=1)
        model.export_bytes(format="onnx")
        for spare in range(4, 140, 16):
            used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
            resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, resource.RLIM_INFINITY))
            try:
                print(len(model.export_bytes(format="onnx")) > 4 * 2048 * 4608)
            except MemoryError:
                print("short")
    """)
    assert (done.returncode, set(done.stdout.split())) == (0, {"short", "True"}), done.stderr
