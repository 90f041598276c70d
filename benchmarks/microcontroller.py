"""The int8 C export of MLPerf Tiny's image models, beside their published int8 files in TensorFlow Lite Micro.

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

import numpy as np
from sklearn.datasets import load_sample_images
from tflite_micro.python.tflite_micro.runtime import Interpreter

import mslite_train as mt

# The float file, the int8 file, and the input for a white pixel.
MODELS = {
    "ResNet-8": ("pretrainedResnet", "pretrainedResnet_quant", 255),
    "Person detector": ("vww_96_float", "vww_96_int8", 1),
}
CORTEX_M4 = "arm-none-eabi-gcc -std=c99 -O2 -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -fstack-usage -c net.c"


def patches(side, count):
    photos, random = load_sample_images().images, np.random.default_rng(0)
    corners = random.integers(0, 427 - 2 * side, (count, 2))
    return np.stack([photos[at % 2][y::2, x::2][:side, :side] for at, (y, x) in enumerate(corners)]) / np.float32(255)


def sizes(folder):
    """Bytes on a Cortex-M4. The stack is the sum over all functions."""
    subprocess.run(CORTEX_M4.split(), cwd=folder, check=True)
    listing = subprocess.check_output(["arm-none-eabi-size", "net.o"], cwd=folder, text=True)
    text, data, zeros = map(int, listing.splitlines()[1].split()[:3])
    stack = sum(map(int, re.findall(r"\t(\d+)\t", (folder / "net.su").read_text())))
    return {"flash": text + data, "ram": data + zeros, "stack": stack}


def measure(models, name, folder):
    real, whole, white = MODELS[name]
    with mt.TrainModel(mt.make_trainable(models / f"{real}.tflite")) as model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Quantizing moved")
        options = {"quantize": "full", "calibration": patches(model.inputs[0].shape[1], 128) * white}
        model.export(folder / "net.c", **options)
        files = model.export_bytes(format="tflite", batch_size=1, **options), (models / f"{whole}.tflite").read_bytes()
    subprocess.run(["cc", "-std=c99", "-O2", "-shared", "-fPIC", "net.c", "-lm"], cwd=folder, check=True)
    same, published = (Interpreter.from_bytes(data, arena_size=1 << 20) for data in files)
    predict, steps = ctypes.CDLL(folder / "a.out").net_predict_int8, 0
    for patch in options["calibration"][:16, None]:
        x = (patch / white * 255 - 128).astype(np.int8)
        same.set_input(x, 0)
        same.invoke()
        y = np.zeros_like(wanted := same.get_output(0))
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, y)]
        predict(*pointers)
        steps = max(steps, int(abs(y - wanted.astype(int)).max()))
    published.set_input(x, 0)
    runs = {"C ms": lambda: predict(*pointers), "Micro ms": published.invoke}
    times = {key: round(1000 * min(timeit.repeat(run, number=1, repeat=20)), 2) for key, run in runs.items()}
    return sizes(folder) | {"published file": len(files[1]), "steps from Micro": steps} | times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="FOLDER")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            print(name, measure(parser.parse_args().models, name, Path(folder)))
