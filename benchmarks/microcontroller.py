"""Compare the int8 C export of MLPerf Tiny's image models with their published int8 files in TensorFlow Lite Micro.

Needs the `test` extra and arm-none-eabi-gcc. The folder has the .tflite files of mlcommons/tiny.
"""

import argparse
import ctypes
import re
import subprocess
import tempfile
import timeit
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_sample_images
from tflite_micro.python.tflite_micro.runtime import Interpreter

import mslite_train as mt


class TinyModel(NamedTuple):
    float_file: str
    int8_file: str
    white: int  # The float model's input for a white pixel.


MODELS = {
    "ResNet-8": TinyModel("pretrainedResnet.tflite", "pretrainedResnet_quant.tflite", white=255),
    "Person detector": TinyModel("vww_96_float.tflite", "vww_96_int8.tflite", white=1),
}
CALIBRATION_SAMPLES = 128
CHECKED_SAMPLES = 16
MICRO_ARENA_BYTES = 1 << 20
CORTEX_M4 = "arm-none-eabi-gcc -std=c99 -O2 -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -fstack-usage -c net.c"


def photo_patches(side, count):
    """Return random square crops of scikit-learn's two sample photos, at half resolution and with values up to 1."""
    photos = load_sample_images().images
    photo_height = photos[0].shape[0]
    corners = np.random.default_rng(0).integers(0, photo_height - 2 * side, (count, 2))
    patches = []
    for index, (top, left) in enumerate(corners):
        photo = photos[index % len(photos)]
        patches.append(photo[top::2, left::2][:side, :side])
    return np.stack(patches) / np.float32(255)


def cortex_m4_sizes(folder):
    """Compile net.c for a Cortex-M4, and return its sizes in bytes. The stack is the sum over all functions."""
    subprocess.run(CORTEX_M4.split(), cwd=folder, check=True)
    listing = subprocess.check_output(["arm-none-eabi-size", "net.o"], cwd=folder, text=True)
    text, data, bss = map(int, listing.splitlines()[1].split()[:3])
    stack = sum(map(int, re.findall(r"\t(\d+)\t", (folder / "net.su").read_text())))
    return {"flash": text + data, "ram": data + bss, "stack": stack}


def best_milliseconds(function):
    return round(1000 * min(timeit.repeat(function, number=1, repeat=20)), 2)


def measure(models_folder, name, folder):
    """Export the model `name` as C into `folder`, and return its sizes, its error and its time on the host."""
    tiny = MODELS[name]
    with mt.TrainModel(mt.make_trainable(models_folder / tiny.float_file)) as model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Quantizing moved")
        calibration = photo_patches(model.inputs[0].shape[1], CALIBRATION_SAMPLES) * tiny.white
        model.export(folder / "net.c", quantize="full", calibration=calibration)
        our_tflite = model.export_bytes(
            format="tflite", batch_size=1, quantize="full", calibration=calibration, io="int8"
        )
    published_tflite = (models_folder / tiny.int8_file).read_bytes()
    subprocess.run(["cc", "-std=c99", "-O2", "-shared", "-fPIC", "net.c", "-lm"], cwd=folder, check=True)
    predict_in_c = ctypes.CDLL(folder / "a.out").net_predict_int8

    # Our TFLite export has the same quantization as the C code, so Micro's results for it are the reference.
    reference = Interpreter.from_bytes(our_tflite, arena_size=MICRO_ARENA_BYTES)
    largest_difference = 0
    for patch in calibration[:CHECKED_SAMPLES, None]:
        x = (patch / tiny.white * 255 - 128).astype(np.int8)
        reference.set_input(x, 0)
        reference.invoke()
        expected = reference.get_output(0)
        y = np.zeros_like(expected)
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, y)]
        predict_in_c(*pointers)
        largest_difference = max(largest_difference, int(abs(y - expected.astype(int)).max()))

    published = Interpreter.from_bytes(published_tflite, arena_size=MICRO_ARENA_BYTES)
    published.set_input(x, 0)
    return cortex_m4_sizes(folder) | {
        "published file": len(published_tflite),
        "int8 difference from Micro": largest_difference,
        "C ms": best_milliseconds(lambda: predict_in_c(*pointers)),
        "Micro ms": best_milliseconds(published.invoke),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print(name, measure(options.models, name, Path(folder)))
