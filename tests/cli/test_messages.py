"""The library's messages name the command's flags when the command calls it, and Python's options otherwise."""

from pathlib import Path

import numpy as np
import pytest
from compatibility.stored_runs import onnx_source
from onnx import parser

import mslite_train as mt
from mslite_train.cli import OPTION_FLAGS
from mslite_train.errors import Option
from mslite_train.formats import tensor_files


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
        ("prepare net.onnx out.ms --quantize-frozen", "--lora or --trainable says what is frozen"),
        ("prepare net.onnx out.ms --loss-weight q=2", "--loss-weight needs a loss for each output, as in --loss box="),
        ("prepare net.onnx out.ms --loss y=mse --loss-weight q=2", "--loss-weight names 'q'"),
        ("prepare net.onnx out.ms --num-classes 1", "use --loss binary_cross_entropy"),
        ("prepare net.onnx out.ms --lora nope", "'nope' in --lora matches no dense layer"),
        ("prepare net.onnx out.ms --input-shape z=1,2", "--input-shape names 'z'"),
        ("prepare net.onnx out.ms --optimizer sgd --nesterov", "--nesterov needs a momentum"),
        ("prepare net.onnx out.ms --class-axis 5", "given as 5, and its output has only the axes 0 to 1"),
        ("evaluate net.ms data.npz --metrics foo", "'rmse'.\n"),
        ("evaluate net.ms data.npz --metrics mae", "has none. Choose from 'accuracy'"),
        ("fit net.ms data.npz --patience 1 --monitor foo", "--monitor takes a loss or a metric"),
        ("fit net.ms data.npz --patience 1 --monitor val_f1", "Pass --validation and --metrics f1"),
        ("fit net.ms data.npz --patience 1 --monitor val_f1 --validation other.npz", "Pass --metrics f1, or"),
        ("fit net.ms data.npz --validation-split 2", "--validation-split is the share"),
        ("fit net.ms data.npz --validation other.npz --validation-split 0.5", "together with --validation"),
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


def test_advice_on_an_inference_model_names_commands(run):
    assert run("convert net.onnx plain.ms")[0] == 0
    advice = "the predict command, or make a training model of it with the prepare command"
    assert advice in run("evaluate plain.ms data.npz --weights absent.safetensors")[2]


def test_advice_on_dynamic_dimensions_names_the_flag(run):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    graph = "net (float[N, 1, H, W] x) => (float[N, 1, H, W] y) <float[1, 1, 1, 1] w = {2}> { y = Conv (x, w) }"
    Path("dynamic.onnx").write_bytes(parser.parse_model(f"{header} {graph}").SerializeToString())
    assert "Pass --input-shape x=... with every size" in run("prepare dynamic.onnx out.ms --loss mse")[2]


def test_weights_of_another_model_get_no_advice_for_python(run):
    tensor_files.write("other.safetensors", {"other": np.zeros(3, np.float32)}, {})
    _, _, err = run("evaluate net.ms data.npz --weights other.safetensors")
    assert "it has 'other'" in err
    assert "set_weights" not in err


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


def test_a_learning_rate_of_zero_is_refused_if_nothing_would_learn(run):
    assert run("prepare net.onnx frozen.ms --freeze-statistics --batch-size 4")[0] == 0
    status, _, err = run("fit frozen.ms data.npz --lr 0")
    assert status == 1
    assert err.endswith("Set --learning-rate.\n")


@pytest.mark.parametrize(("flags", "status"), [("--threads 0", 1), ("--lr -1", 1), ("--threads two", 2), ("--nope", 2)])
def test_only_a_line_that_cannot_be_parsed_exits_with_2(run, flags, status):
    assert run(f"fit net.ms data.npz {flags}")[0] == status


def test_a_wrong_delimiter_is_named_as_the_cause(run):
    Path("table.csv").write_text("a;b;label\n1;2;cat\n3;4;dog\n")
    assert (
        "has no column for them. If it has other columns, check --delimiter"
        in run("fit net.ms table.csv --delimiter ,")[2]
    )


def test_calibration_data_must_be_finite(run):
    np.save("nan.npy", np.full((4, 2, 5, 5), np.nan, np.float32))
    _, _, err = run("export net.ms out.tflite --quantize full --calibration nan.npy")
    assert "has nan in sample 0, and must have only finite numbers" in err


def test_python_gets_its_own_spelling_after_the_command_has_failed(run):
    assert run("prepare net.onnx out.ms --keep-head")[0] == 1
    with pytest.raises(mt.InputError, match="keep_head needs num_classes"):
        mt.make_trainable("net.onnx", keep_head=True)


def test_a_file_that_is_named_like_an_option_keeps_its_name(run):
    assert "num_classes.ms: No such file" in run("inspect num_classes.ms")[2]
