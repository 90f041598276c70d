"""The library's messages name the command's flags when the command calls it, and Python's options otherwise."""

from pathlib import Path

import numpy as np
import pytest
from compatibility.stored_runs import onnx_source

import mslite_train as mt
from mslite_train.cli import OPTION_FLAGS
from mslite_train.errors import Option


@pytest.fixture
def run(command):
    Path("net.onnx").write_bytes(onnx_source())
    Path("net.ms").write_bytes(mt.make_trainable("net.onnx", batch_size=4))
    for seed, name in enumerate(["data.npz", "other.npz"]):
        np.savez(name, x=np.random.default_rng(seed).random((8, 2, 5, 5), np.float32), y=np.arange(8) % 3)
    return command


def test_every_option_has_a_flag():
    assert set(OPTION_FLAGS) == set(Option)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("prepare net.onnx out.ms --keep-head", "--keep-head needs --num-classes"),
        ("prepare net.onnx out.ms --num-classes 0", "--num-classes must be from 1"),
        ("prepare net.onnx out.ms --num-classes 2 --keep-head", "--keep-head keeps its 3 classes"),
        ("prepare net.onnx out.safetensors", "use export, to a .safetensors file"),
        ("export net.ms out.pb", "export --format"),
        ("export net.ms out.c --batch-size 2", "leave out --batch-size 2"),
        ("export net.ms out.ms --calibration data.npz", "--quantize full"),
        ("export net.ms out.onnx --no-optimize", "--no-optimize"),
        ("fit net.ms data.npz --patience 1 --monitor val_loss", "--monitor"),
    ],
)
def test_advice_names_a_flag(run, line, advice):
    status, _, err = run(line)
    assert status == 1
    assert advice in err


def test_advice_on_a_checkpoint_of_another_run_names_flags(run):
    assert run("fit net.ms data.npz --checkpoint run.ckpt")[0] == 0
    _, _, err = run("fit net.ms other.npz --checkpoint run.ckpt --epochs 2")
    assert "--resume weights" in err
    assert "--resume never" in err


def test_python_gets_its_own_spelling_after_the_command_has_failed(run):
    assert run("prepare net.onnx out.ms --keep-head")[0] == 1
    with pytest.raises(mt.InputError, match="keep_head needs num_classes"):
        mt.make_trainable("net.onnx", keep_head=True)


def test_a_file_that_is_named_like_an_option_keeps_its_name(run):
    assert "num_classes.ms: No such file" in run("inspect num_classes.ms")[2]


def test_a_finished_run_is_refused_under_another_schedule(run):
    line = "fit net.ms data.npz --epochs 2 --checkpoint"
    assert run(f"{line} constant.ckpt")[0] == 0
    status, _, err = run(f"{line} constant.ckpt --cosine")
    assert status == 1
    assert "is finished, with another schedule" in err

    assert run(f"{line} cosine.ckpt --cosine --warmup 1")[0] == 0
    status, out, _ = run(f"{line} cosine.ckpt --cosine --warmup 1")
    assert status == 0
    assert "Nothing was trained" in out
