"""Tune deployed models, and run the exports where their sources run: in TensorFlow Lite Micro and in MediaPipe.

`--micro` takes a clone of tensorflow/tflite-micro, or any folder with its examples' .tflite files. `--face` takes
MediaPipe's face_detection_short_range.tflite and a photo of a face, and needs the `mediapipe` package.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from PIL import Image
from tflite_micro.python.tflite_micro.runtime import Interpreter

import mslite_train as mt


class Firmware(NamedTuple):
    file: str
    arena_bytes: int


# The first two arenas are those of the examples' C++ programs. The LSTM examples have none.
FIRMWARES = (
    Firmware("micro_speech_quantized.tflite", 28584),
    Firmware("person_detect.tflite", 136 * 1024),
    Firmware("trained_lstm_int8.tflite", 16 * 1024),
    Firmware("trained_lstm.tflite", 16 * 1024),
    Firmware("micro_speech_lstm.tflite", 32 * 1024),
)
SAMPLES = 8
STEPS = 20
NEW_CLASSES = 5
FACE_SIDE = 128
FACE_SHIFT = 10  # In pixels of the detector's input.


def operators_of(data):
    model = schema.ModelT.InitFromPackedBuf(data)
    codes = [model.operatorCodes[op.opcodeIndex] for subgraph in model.subgraphs for op in subgraph.operators]
    return {(max(code.builtinCode, code.deprecatedBuiltinCode), code.version) for code in codes}


def real_values(array, details):
    params = details["quantization_parameters"]
    return (array - float(params["zero_points"][0])) * params["scales"][0] if array.dtype.kind == "i" else array


def run_in_micro(data, arena_bytes, x):
    interpreter = Interpreter.from_bytes(data, arena_size=arena_bytes)
    results = []
    for sample in x:
        interpreter.reset()
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        results.append(real_values(interpreter.get_output(0), interpreter.get_output_details(0))[0])
    return np.array(results)


def check_firmware(source, arena_bytes, num_classes):
    """Teach the model arbitrary classes for a few noisy samples, and compare its export in Micro with it."""
    port = Interpreter.from_bytes(source, arena_size=arena_bytes).get_input_details(0)
    random = np.random.default_rng(0)
    levels = random.uniform(0, 1, (SAMPLES, *port["shape"][1:])) * np.linspace(0.2, 1, SAMPLES).reshape(
        -1, *[1] * (len(port["shape"]) - 1)
    )
    x = np.int8(levels * 255 - 128) if port["dtype"] == np.int8 else np.float32(levels)
    labels = np.arange(SAMPLES) * 2 // SAMPLES
    data = mt.make_trainable(source, optimizer=mt.Adam(3e-4), batch_size=SAMPLES, num_classes=num_classes)
    with mt.TrainModel(data, threads=1) as model:
        before = model.predict(x)
        for _ in range(STEPS):
            model.step(x, labels)
        exported = model.export_bytes(format="tflite")
        expected = model.predict(x)
    found = run_in_micro(exported, arena_bytes, x)
    return {
        "same operators": operators_of(exported) == operators_of(source),
        "bytes": (len(source), len(exported)),
        "training moved": round(float(np.abs(expected - before).max()), 3),
        "Micro differs": round(float(np.abs(found - expected).max()), 3),
    }


def detect_face(path, pixels):
    """Return the left edge of the face in pixels, and its score."""
    import mediapipe

    with mediapipe.tasks.vision.FaceDetector.create_from_model_path(str(path)) as detector:
        (face, *_) = detector.detect(mediapipe.Image(mediapipe.ImageFormat.SRGB, pixels)).detections
    return face.bounding_box.origin_x, round(face.categories[0].score, 3)


def check_face_detector(path, photo):
    """Train only the boxes, to lie further right. The export still has the scores, and MediaPipe moves its box."""
    pixels = np.array(Image.open(photo).convert("RGB").resize((FACE_SIDE, FACE_SIDE)))
    x = np.float32(pixels[None] / 127.5 - 1)
    options = {"output": "regressors", "loss": "mse", "trainable": "regressor*", "batch_size": 1}
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.Adam(0.01), **options), threads=1) as model:
        target = model.predict(x)
        target[..., 0] += FACE_SHIFT
        for _ in range(5 * STEPS):
            model.step(x, target)
        with tempfile.TemporaryDirectory() as folder:
            tuned, int8 = Path(folder, "tuned.tflite"), Path(folder, "int8.tflite")
            model.export(tuned)
            model.export(int8, quantize=True)
            return {file.name: detect_face(file, pixels) for file in (path, tuned, int8)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro", type=Path, metavar="FOLDER")
    parser.add_argument("--face", type=Path, nargs=2, metavar=("MODEL", "PHOTO"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The model is quantized")
    for file, arena_bytes in FIRMWARES if arguments.micro else ():
        source = next(arguments.micro.rglob(file)).read_bytes()
        for num_classes in (None, NEW_CLASSES):
            print(file, f"{num_classes=}", check_firmware(source, arena_bytes, num_classes))
    if arguments.face:
        print(check_face_detector(*arguments.face))
