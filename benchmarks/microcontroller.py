"""Measure MLPerf Tiny's models as int8 C on an emulated Cortex-M4, and check them against TensorFlow Lite Micro.

It needs the `test` extra, and Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-user. The folder has the
.tflite files of mlcommons/tiny. The exit status is 1 if a figure misses its target, or is 5% above its record.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

import mslite_train as mt


class Cost(NamedTuple):
    instructions: int
    ram: int


class TinyModel(NamedTuple):
    float_file: str
    int8_file: str
    target: Cost  # Its instructions are the best published cycles, of MLPerf Tiny v1.4.
    record: Cost  # What the export of the int8 file took when it was last improved.


MODELS = {
    "ResNet-8": TinyModel(
        "pretrainedResnet.tflite", "pretrainedResnet_quant.tflite", Cost(19_900_000, 36_000), Cost(13_820_000, 34_048)
    ),
    "Keyword spotter": TinyModel(
        "kws_ref_model_float32.tflite", "kws_ref_model.tflite", Cost(5_210_000, 12_000), Cost(3_610_000, 10_304)
    ),
    "Person detector": TinyModel(
        "vww_96_float.tflite", "vww_96_int8.tflite", Cost(10_700_000, 45_000), Cost(10_130_000, 37_024)
    ),
}
ROUTES = ("int8 file", "trainable int8 file", "float file")  # What the export starts from.
MAX_GROWTH = 1.05
SAMPLES = 16
MICRO_ARENA_BYTES = 1 << 20
COMPILE = "arm-none-eabi-gcc -std=c99 -O2 -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
WITHOUT_DSP = "-U__ARM_FEATURE_SIMD32"
LINUX_CALLS = """
#include "net.h"
enum { EXIT = 1, READ = 3, WRITE = 4 };
__attribute__((naked)) static int call_linux(int file, void *data, int size, int number) {
  __asm__("push {r7, lr}; mov r7, r3; svc 0; pop {r7, pc}");
}
"""
# A Linux program for qemu-arm, which turns one sample on its standard input into the output.
MAIN = f"""
{LINUX_CALLS}
void _start(void) {{
  static int8_t input[NET_INPUT_SIZE], output[NET_OUTPUT_SIZE];
  call_linux(0, input, sizeof input, READ);
  net_predict_int8(input, output);
  call_linux(1, output, sizeof output, WRITE);
  call_linux(0, 0, 0, EXIT);
}}
"""


def build(folder, *flags, main=MAIN):
    """Compile net.c into the program `main`, and return the sizes of net.c's part in bytes."""
    (folder / "main.c").write_text(main)
    subprocess.run([*COMPILE.split(), *flags, "-fstack-usage", "-c", "net.c"], cwd=folder, check=True)
    link = "-nostartfiles -Wl,-Ttext=0x10000 main.c net.o -lm -o main"
    subprocess.run([*COMPILE.split(), *link.split()], cwd=folder, check=True)
    listing = subprocess.check_output(["arm-none-eabi-size", "net.o"], cwd=folder, text=True)
    text, data, bss = map(int, listing.splitlines()[1].split()[:3])
    frames = sorted(map(int, re.findall(r"\t(\d+)\t", (folder / "net.su").read_text())))
    return {"ram": data + bss, "stack": sum(frames[-3:]), "flash": text + data}  # Its calls nest three deep.


def run(folder, sample, *options):
    (folder / "input").write_bytes(sample.tobytes())
    with open(folder / "input", "rb") as file:
        output = subprocess.check_output(["qemu-arm", "-cpu", "max", *options, "main"], cwd=folder, stdin=file)
    return np.frombuffer(output, np.int8)


def count_instructions(folder, sample):
    """QEMU's log lists the instructions of each block as it translates that, and then has a line for each run of it."""
    run(folder, sample, "-d", "in_asm,exec,nochain", "-D", "log")
    lengths = {}
    new_instructions = total = 0
    with open(folder / "log") as log:
        for line in log:
            if line.startswith("0x"):
                new_instructions += 1
            elif line.startswith("Trace"):
                block = line.split()[2]
                if new_instructions:
                    lengths[block] = new_instructions
                    new_instructions = 0
                total += lengths[block]
    return total


def smooth_samples(shape):
    """Return int8 inputs that are blocks of one value with some noise, which move a net more than noise alone does."""
    random = np.random.default_rng(0)
    _, height, width, channels = shape
    coarse = random.integers(-100, 100, (SAMPLES, height // 8 + 1, width // 8 + 1, channels))
    blocks = coarse.repeat(8, axis=1).repeat(8, axis=2)[:, :height, :width]
    return (blocks + random.integers(-28, 28, blocks.shape)).astype(np.int8)


def export(models_folder, tiny, route, path):
    """Write the C to `path`. Return int8 samples, and a .tflite file that has the same quantization as the C."""
    published = (models_folder / tiny.int8_file).read_bytes()
    details = Interpreter.from_bytes(published, arena_size=MICRO_ARENA_BYTES).get_input_details(0)
    samples = smooth_samples(details["shape"])
    if route == "int8 file":
        with mt.Model(published) as model:
            model.export(path)
        return samples, published
    params = details["quantization_parameters"]
    options = {"quantize": "full", "calibration": (samples - np.float32(params["zero_points"])) * params["scales"]}
    source = models_folder / tiny.float_file if route == "float file" else published
    with mt.TrainModel(mt.make_trainable(source)) as model:
        model.export(path, **options)
        return samples, model.export_bytes(format="tflite", batch_size=1, io="int8", in_place=False, **options)


def measure(models_folder, name, route, folder, *, with_plain_c=False):
    """Export the model `name` as C into `folder`, and return its figures."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Quantizing moved|The model is quantized")
        samples, tflite = export(models_folder, MODELS[name], route, folder / "net.c")
    results = build(folder)
    results["instructions"] = count_instructions(folder, samples[0])
    results["published file"] = (models_folder / MODELS[name].int8_file).stat().st_size
    micro = Interpreter.from_bytes(tflite, arena_size=MICRO_ARENA_BYTES)
    differences = []
    for sample in samples:
        micro.set_input(sample[None], 0)
        micro.invoke()
        differences.append(np.abs(run(folder, sample) - micro.get_output(0).astype(int)).max())
    results["steps from Micro"] = int(max(differences))
    if with_plain_c:
        build(folder, WITHOUT_DSP)
        results["instructions without DSP"] = count_instructions(folder, samples[0])
    return results


def misses(name, results):
    """Return a sentence for each figure that is above its limit."""
    tiny = MODELS[name]
    limits = {"flash": results["published file"] - 1, "steps from Micro": 1}
    for figure, target, record in zip(Cost._fields, tiny.target, tiny.record, strict=True):
        limits[figure] = min(target, int(record * MAX_GROWTH))
    return [
        f"{name} has {results[figure]:,} for {figure}, and the limit is {limit:,}."
        for figure, limit in limits.items()
        if results[figure] > limit
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, metavar="FOLDER")
    parser.add_argument("--all", action="store_true", help="export in each of three ways, and count the plain C too")
    options = parser.parse_args()
    failures = []
    for name in MODELS:
        for route in ROUTES if options.all else ROUTES[:1]:
            with tempfile.TemporaryDirectory() as folder:
                with_plain_c = options.all and route == ROUTES[0]
                results = measure(options.models, name, route, Path(folder), with_plain_c=with_plain_c)
            print(f"{name}, from the {route}:", ", ".join(f"{key} {value:,}" for key, value in results.items()))
            failures += misses(name, results)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
