"""The options of `mslite-train export` are those of the method."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from compatibility.stored_runs import onnx_source

import mslite_train as mt

X = np.random.default_rng(0).normal(size=(40, 2, 5, 5)).astype(np.float32)


@pytest.fixture
def model(command):
    with mt.TrainModel(mt.make_trainable(onnx_source(), batch_size=4)) as model:
        model.save("net.ms")
        np.savez("data.npz", x=X, y=np.arange(40) % 3)
        yield model


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--quantize net.ms out", {"quantize": True}),
        ("net.ms out --format onnx", {"format": "onnx"}),
        ("net.ms out --no-optimize", {"optimize": False}),
        (
            "net.ms out --format tflite --quantize full --calibration data.npz --batch-size 1",
            {"format": "tflite", "quantize": "full", "calibration": X, "batch_size": 1},
        ),
    ],
)
def test_options(command, model, line, options):
    status, printed, _ = command(f"export {line}")
    assert (status, printed.startswith("Quantizing moved the output 'y'")) == (0, "calibration" in options)
    assert Path("out").read_bytes() == model.export_bytes(**options)


@pytest.mark.usefixtures("model")
def test_refusals_and_fit(command):
    assert "--quantize full needs --calibration" in command("export net.ms out.c --quantize full")[2]
    assert "--batch-size does not apply" in command("export net.ms w.safetensors --batch-size 1")[2]
    assert "named twice" in command("fit net.ms data.npz --export out.c --history out.h")[2]
    assert command("fit net.ms data.npz --export out.onnx")[0] == 0
    assert onnx.load("out.onnx").graph.output[0].name == "y"


@pytest.mark.usefixtures("model")
def test_a_quantization_aware_model_takes_its_calibration_when_it_is_prepared(command):
    Path("net.onnx").write_bytes(onnx_source())
    assert "--quantize-aware needs --calibration" in command("prepare net.onnx -o aware.ms --quantize-aware")[2]
    assert command("prepare net.onnx -o aware.ms --quantize-aware --calibration data.npz")[0] == 0
    assert command("export aware.ms out.tflite --quantize full")[0] == 0
    model = mt.TrainModel(mt.make_trainable(onnx_source(), quantize_aware=True, calibration=X))
    assert Path("out.tflite").read_bytes() == model.export_bytes(format="tflite", quantize="full")
