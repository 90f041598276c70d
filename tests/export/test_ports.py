"""`io=` and `channels_last=`: each runtime gets raw pixels, and ONNX Runtime on the source is the reference."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from api.test_model_sources import source
from export.runners import RUNNERS, Micro, in_litert, in_onnx_runtime
from PIL import Image

import mslite_train as mt
from mslite_train.cli import main
from mslite_train.formats.flatbuffer import Schema, Writer
from mslite_train.formats.tflite_file import read_editable

pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized")
FORMATS = ("ms", "onnx", "tflite", "c")
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
PIXELS = np.random.default_rng(0).integers(256, size=(32, 6, 8, 3), dtype="u1")
CLASSIFIER = source(
    "(float[n,3,6,8] x) => (float[n,5] y)",
    "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) f = Flatten(r) y = MatMul(f, d)",
    w=(4, 3, 3, 3), d=(192, 5),
)  # fmt: skip
DENSE = source("(float[n,4] x) => (float[n,3] y)", "y = MatMul(x, d)", d=(4, 3))


def normalized(mean=0, std=1):
    return np.asarray((PIXELS / 255 - mean) / std, "f4").transpose(0, 3, 1, 2).copy()


def port_types(data):
    interpreter = Interpreter(model_content=data)
    return [x["dtype"].__name__ for x in (*interpreter.get_input_details(), *interpreter.get_output_details())]


def assert_close(found, wanted, share):
    assert np.abs(found - wanted).max() <= share * np.abs(wanted).max()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("quantize", [False, "full"])
@pytest.mark.parametrize(("mean", "std"), [(MEAN, STD), (0, 1)], ids=["normalized", "plain"])
def test_raw_pixels_give_the_models_outputs(format, quantize, mean, std):
    x = normalized(mean, std)
    (wanted,) = in_onnx_runtime(CLASSIFIER, x)
    data = mt.Model(CLASSIFIER).export_bytes(
        format=format, quantize=quantize, calibration=x if quantize else None,
        io="uint8", channels_last=True, mean=mean, std=std,
    )  # fmt: skip
    count = 1 if format == "c" else 7
    assert_close(RUNNERS[format](data, PIXELS[:count])[0], wanted[:count], 0.04 if quantize else 1e-5)
    if format == "tflite":
        assert port_types(data) == ["uint8", "uint8" if quantize else "float32"]
    if format != "c":
        assert_close(mt.Model(data).predict(PIXELS), wanted, 0.04 if quantize else 1e-5)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.5, 0.5), (0, 1 / 255)], ids=["0 to 1", "-1 to 1", "0 to 255"])
def test_calibration_data_shows_a_usual_scaling(mean, std):
    x = normalized(mean, std)
    options = {"format": "tflite", "quantize": "full", "calibration": x, "io": "uint8", "channels_last": True}
    (found,) = in_litert(mt.Model(CLASSIFIER).export_bytes(**options), PIXELS)
    assert_close(found, in_onnx_runtime(CLASSIFIER, x)[0], 0.04)


def test_a_model_that_the_command_has_trained_on_images_knows_their_scaling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.ms").write_bytes(mt.make_trainable(CLASSIFIER, batch_size=5))
    for name, pixels in zip("abcde", PIXELS, strict=False):
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(pixels).save(f"photos/{name}/photo.png")
    assert not main(["fit", "model.ms", "photos", "-o", "trained.ms"])
    assert not main(["export", "trained.ms", "app.onnx", "--io", "uint8", "--channels-last"])
    (found,) = in_onnx_runtime(Path("app.onnx").read_bytes(), PIXELS)
    assert_close(found, mt.TrainModel("trained.ms").predict(normalized()), 1e-5)


@pytest.mark.parametrize("quantize", [False, "full"])
def test_tflite_micro_takes_raw_pixels(quantize):
    options = {"quantize": quantize, "calibration": PIXELS.transpose(0, 3, 1, 2) if quantize else None}
    data = mt.Model(CLASSIFIER).export_bytes(
        format="tflite", batch_size=1, io="uint8", channels_last=True, mean=0.5, std=0.25, **options
    )
    (wanted,) = in_onnx_runtime(CLASSIFIER, normalized(0.5, 0.25)[:1])
    assert_close(Micro(data)(PIXELS[:1])[0], wanted, 0.04 if quantize else 1e-5)


@pytest.mark.parametrize("format", FORMATS[:3])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_output_has_its_channels_last_too(format, channels):
    data = source(
        f"(float[n,{channels},h,w] x) => (float[n,2,h,w] y)",
        "c = Conv<pads=[1,1,1,1]>(x, k) y = Softmax<axis=1>(c)",
        k=(2, channels, 3, 3),
    )
    exported = mt.Model(data, input_shapes={"x": (1, channels, 4, 5)}).export_bytes(format=format, channels_last=True)
    x = normalized()[:2, :channels].copy()
    (found,) = RUNNERS[format](exported, x.transpose(0, 2, 3, 1).copy())
    assert_close(found, in_onnx_runtime(data, x)[0].transpose(0, 2, 3, 1), 1e-5)


@pytest.mark.parametrize("io", ["float32", "int8", "uint8"])
def test_a_quantized_tflite_file_has_the_types_that_io_names(io):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")
    data = mt.Model(DENSE).export_bytes(format="tflite", quantize="full", calibration=x, io=io)
    assert port_types(data) == [io, io]
    assert_close(in_litert(data, x)[0], in_onnx_runtime(DENSE, x)[0], 0.03)
    # A file that the compiler writes anew keeps them.
    again = mt.Model(data).export_bytes(format="tflite", quantize="full", calibration=x, outputs="y")
    assert port_types(again) == [io, io]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DENSE, {"io": "uint8"}, "no input whose shape"),
        (DENSE, {"io": "int8", "format": "tflite"}, "need quantize='full'"),
        (DENSE, {"io": "int32"}, "io must be one of"),
        (DENSE, {"channels_last": True}, "shows none"),
        (CLASSIFIER, {"io": "uint8", "mean": [0.5, 0.5]}, "each of the 3 channel"),
        (CLASSIFIER, {"io": "uint8", "std": 0}, "above 0"),
        (CLASSIFIER, {"io": "uint8", "quantize": "full", "calibration": normalized(MEAN, STD)}, "Pass mean= and std="),
        (CLASSIFIER, {"io": "uint8"}, "Nothing says how they are scaled"),
        (CLASSIFIER, {"io": "uint8", "quantize": "full", "calibration": PIXELS.transpose(0, 3, 1, 2)}, "Nothing says"),
        (
            CLASSIFIER,
            {"io": "uint8", "quantize": "full", "calibration": normalized(0.5, 0.5), "std": 1},
            "from -1 to 1",
        ),
    ],
    ids=range(10),
)
def test_what_cannot_be_right_is_refused(data, options, message):
    with pytest.raises(mt.InputError, match=message):
        mt.Model(data).export_bytes(**options)


@pytest.mark.parametrize("format", FORMATS[:3])
def test_the_command_exports_for_pixels_and_reads_images_for_that_export(format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.onnx").write_bytes(CLASSIFIER)
    Image.fromarray(PIXELS[0]).save("photo.png")
    options = ["--io", "uint8", "--channels-last", "--mean", "0.45", "--std", "0.225", "--class-names", *"abcde"]
    assert not main(["export", "net.onnx", f"app.{format}", *options])
    assert not main(["predict", f"app.{format}", "photo.png", "-o", "y.npy"])
    assert_close(np.load("y.npy"), in_onnx_runtime(CLASSIFIER, normalized(0.45, 0.225)[:1])[0], 1e-5)


def test_a_tflite_files_own_normalization_is_folded_in():
    schema = Schema(
        {
            "Model": "name:str description:str version:str subgraphs:Subgraph[]",
            "Subgraph": "name:str description:str inputs:Tensor[]",
            "Tensor": "name:str description:str axes:u32 content:u32 steps:Step[]",
            "Step": "kind:u8 options:Options",
            "Options": "mean:f32[] std:f32[]",
        },
        [],
    )
    step = {"kind": 1, "options": {"mean": [127.5], "std": [127.5]}}
    file = read_editable(mt.Model(CLASSIFIER).export_bytes(format="tflite", channels_last=True))
    entry = Writer(schema).root("Model", {"subgraphs": [{"inputs": [{"steps": [step]}]}]}, b"M001")
    file.set_metadata("TFLITE_METADATA", b"".join(entry))
    data = mt.Model(file.to_bytes()).export_bytes(format="tflite", io="uint8")
    assert_close(in_litert(data, PIXELS)[0], in_onnx_runtime(CLASSIFIER, normalized(0.5, 0.5))[0], 1e-5)
