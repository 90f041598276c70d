"""The C export's int8 kernels give TensorFlow Lite Micro's bytes, with Arm's DSP instructions and without.

The graphs here are quantized by hand, so that they reach the weights and multipliers that calibration seldom gives.
"""

import math
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from compiler.ops.random_graphs import Builder
from export.runners import STRICT, Compiled, Micro

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.backends import c, tflite
from mslite_train.compiler.backends.c.arena import Block, place_blocks
from mslite_train.compiler.backends.c.overlap import window_lead
from mslite_train.compiler.backends.c.text import array_rows
from mslite_train.compiler.ir import FLOAT, Graph, QuantParams, Role, Value
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.pieces import joined

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", 1))
SCALE = 1 / 16  # Of every activation. As a power of two, it passes through the entry point for floats unchanged.
FOR_ARM = "arm-none-eabi-gcc -O2 -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -nostartfiles -Wl,-Ttext=0x10000"
SANITIZED = "cc -fsanitize=address,undefined -fno-sanitize-recover=all"
MAIN = """#include "net.h"
static float x[NET_INPUT_SIZE], y[NET_OUTPUT_SIZE];
#ifdef __arm__
__attribute__((naked)) static int call_linux(int file, void *data, int size, int number) {
  __asm__("push {r7, lr}; mov r7, r3; svc 0; pop {r7, pc}");
}
void _start(void) {
  while (call_linux(0, x, sizeof x, 3)) { net_predict(x, y); call_linux(1, y, sizeof y, 4); }
  call_linux(0, 0, 0, 1);
}
#else
#include <stdio.h>
int main(void) {
  while (fread(x, sizeof x, 1, stdin)) { net_predict(x, y); fwrite(y, sizeof y, 1, stdout); }
  return 0;
}
#endif
"""


def quantized_constant(integers, scales, bits):
    params = QuantParams(tuple(np.float32(scales).tolist()), axis=0, bits=bits)
    return Value(integers.shape, FLOAT, Role.PARAMETER, "k", params.dequantize(integers), quant_params=params)


def layer(b, x, filters_shape, apply, one_scale=False):
    """Weights of 1 make large multipliers. The first two filters have the largest sums, and the last is nearly dead."""
    count, depth = filters_shape[0], math.prod(filters_shape[1:])
    low, high = b.choice((-1, 1), (-127, 127), (-127, 127), (-128, 127))
    integers = b.random.integers(low, high + 1, filters_shape)
    scales = b.random.uniform(1, 4, count) / high / math.sqrt(depth)
    biases = b.random.normal(0, 20, count) / scales
    if count > 3:
        integers[:2] = b.choice(low, high)
        scales[:2] /= math.sqrt(depth)
        scales[-1], biases[-1] = 2e-8, b.number(-(2**30), 2**30)
    if high > 1:
        scales[count // 2] = 2.0 ** round(math.log2(scales[count // 2]))  # It has many ties.
    if one_scale:
        scales[:] = scales[count // 2]
        biases[-1] = 0
    y = apply(quantized_constant(integers, scales, 8)) + quantized_constant(np.rint(biases), scales * SCALE, 32)
    activation = b.choice(None, None, ops.relu, ops.relu6)
    zero_point = b.choice(-128, b.number(-100, 0)) if activation else b.number(-60, 60)
    return replace(activation(y) if activation else y, quant_params=QuantParams((SCALE,), zero_point))


def conv(b, x, count, groups=1, window=None):
    window = window or b.window(x.shape[1:3])
    shape = (count, *window.size, x.shape[3] // groups)
    return layer(b, x, shape, lambda filters: ops.convolution(x, filters, window, groups))


def flattened(x, rows=1):
    return replace(ops.view(x, rows, -1), quant_params=x.quant_params)


def dense(b, x, count, one_scale=False):
    return layer(b, x, (count, x.shape[1]), lambda weights: ops.matmul(x, weights, flips=(False, True)), one_scale)


def branches(b, x):
    """Each kernel comes once, at random sizes. Some run in chains, where each result overwrites its input."""
    pointwise = ops.Window((1, 1), (b.number(1, 2), 1), (1, 1), ((0, 0), (0, 0)))
    same = ops.Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    groups = b.number(2, 3)
    narrow = conv(b, x, groups * b.number(2, 5))
    narrow = conv(b, narrow, narrow.shape[3], groups=narrow.shape[3])
    yield conv(b, narrow, groups * b.number(1, 5), groups=groups)
    wide = conv(b, x, b.number(54, 75), window=pointwise)
    wide = conv(b, wide, wide.shape[3], groups=wide.shape[3], window=same)
    yield conv(b, wide, b.number(4, 7), window=same)
    yield dense(b, flattened(wide), b.number(4, 7))
    yield dense(b, flattened(x), b.number(4, 7), one_scale=True)
    yield dense(b, flattened(x, rows=x.shape[1]), b.number(1, 9))


def written(backend, graph, file=0):
    return joined(backend.write(backend.emit(graph), Manifest({}, {}), "net")[file])


def run_program(folder, compiler, emulator, floats):
    flags = [*STRICT, "-Wshadow", "-Wno-unused-parameter"]
    subprocess.run([*compiler.split(), *flags, "main.c", "net.c", "-lm"], cwd=folder, check=True)
    (folder / "inputs").write_bytes(floats.tobytes())
    with open(folder / "inputs", "rb") as inputs:
        return np.frombuffer(subprocess.check_output([*emulator, "./a.out"], cwd=folder, stdin=inputs), np.float32)


@pytest.mark.parametrize("path", ["plain", "DSP"])
@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_random_layers_give_micros_bytes(seed, path, tmp_path):
    if path == "DSP" and not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-arm")):
        pytest.skip("It needs gcc-arm-none-eabi and qemu-user.")
    b = Builder([seed, 14])
    params = QuantParams((SCALE,), b.number(-128, 127))
    x = Value((b.choice(1, 1, 2), b.number(3, 9), b.number(3, 9), b.number(1, 9)), FLOAT, Role.INPUT, "x")
    x = replace(x, quant_params=params)
    results = list(branches(b, x))
    samples = b.random.integers(-128, 128, (6, *x.shape), np.int8)
    samples[0], samples[1] = -128, 127

    expected = []
    for y in results:
        micro = Micro(written(tflite, Graph((x,), {"y": y})))
        expected.append([y.quant_params.dequantize(micro.whole(sample)).ravel() for sample in samples])
    floats = [ops.view(ops.convert(y), -1) for y in results]
    graph = Graph((x,), {"y": ops.concat(*floats, axes=(0,))})
    (tmp_path / "net.c").write_bytes(written(c, graph))
    (tmp_path / "net.h").write_bytes(written(c, graph, file=1))
    (tmp_path / "main.c").write_text(MAIN)
    tools = (FOR_ARM, ["qemu-arm", "-cpu", "max"]) if path == "DSP" else (SANITIZED, [])
    found = run_program(tmp_path, *tools, params.dequantize(samples))
    np.testing.assert_array_equal(found / SCALE, np.hstack(expected).ravel() / SCALE)


def test_no_window_reads_what_its_layer_has_overwritten():
    for seed in range(100):
        b = Builder([seed, 15])
        samples, height, width, channels = shape = (b.number(1, 2), b.number(1, 7), b.number(1, 7), b.number(1, 5))
        window, filters, at_once = b.window((height, width)), b.number(1, 9), b.number(1, 2)
        output_shape = (samples, *window.output_size((height, width)), filters)
        lead = window_lead(window, shape, output_shape, at_once)
        for pixel, (sample, *position) in enumerate(np.ndindex(output_shape[:3])):
            for tap in np.ndindex(window.size):
                row, column = np.multiply(position, window.strides) + np.multiply(tap, window.dilations)
                row, column = row - window.pads[0][0], column - window.pads[1][0]
                if 0 <= row < height and 0 <= column < width:
                    read = lead + ((sample * height + row) * width + column) * channels
                    assert read >= (pixel + at_once) * filters, seed


def test_live_blocks_overlap_only_by_their_leads():
    random = np.random.default_rng(0)
    for _ in range(40):
        blocks = [Block(4 * random.integers(1, 50), FLOAT, t, t + random.choice([1, 1, 1, 4])) for t in range(12)]
        for block in blocks:
            if block.last < len(blocks) and random.random() < 0.7:
                block.successor, block.lead = blocks[block.last], 4 * random.integers(1, 30)
        size = place_blocks(blocks)
        for position, x in enumerate(blocks):
            assert 0 <= x.offset <= size - x.size
            for y in blocks[position + 1 : x.last + 1]:
                are_apart = x.offset + x.size <= y.offset or y.offset + y.size <= x.offset
                assert are_apart or (x.successor is y and y.offset + x.lead <= x.offset)


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_chain_of_convolutions_takes_little_more_than_its_largest_image(is_int8):
    b = Builder(0)
    x = y = Value((1, 32, 31, 4), FLOAT, Role.INPUT, "x", quant_params=QuantParams((SCALE,)) if is_int8 else None)
    for count, size, groups in ((4, 3, 1), (4, 3, 4), (8, 1, 1), (8, 3, 2)):
        window = ops.Window((size, size), (1, 1), (1, 1), ((size // 2,) * 2,) * 2)
        filters = b.parameter(count, size, size, y.shape[3] // groups)
        y = conv(b, y, count, groups, window) if is_int8 else ops.convolution(y, filters, window, groups)
    graph = Graph((x,), {"y": y})
    compiled = Compiled(written(c, graph), "-O0")
    largest_image = 2 * x.size * (1 if is_int8 else 4)
    assert int(compiled.text.split("ARENA_BYTES")[1].split()[0]) < 1.2 * largest_image
    sample = np.float32(b.random.integers(-128, 128, x.shape) * SCALE)
    (expected,) = Micro(written(tflite, graph))(sample)
    assert len(np.unique(expected)) > 30
    np.testing.assert_allclose(compiled(sample)[0], expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_an_int8_source_gets_an_int8_entry_point():
    b = Builder(1)
    x = Value((1, 9), FLOAT, Role.INPUT, "x", quant_params=QuantParams((SCALE,), 5))
    source = written(tflite, Graph((x,), {"y": dense(b, x, 7)}))
    sample = b.random.integers(-128, 128, x.shape, np.int8)
    compiled, micro = Compiled(mt.Model(source).export_bytes(format="c"), "-O0"), Micro(source)
    np.testing.assert_array_equal(compiled(sample, function="net_predict_int8")[0], micro.whole(sample))
    floats = x.quant_params.dequantize(sample)
    np.testing.assert_array_equal(compiled(floats)[0], micro(floats)[0])


def test_floats_are_written_exactly():
    numbers = np.random.default_rng(0).integers(0, 2**32, 20_003, np.uint32).view(np.float32)
    numbers[:5] = np.inf, -np.inf, 0, 1e9, 123456792
    literals = "".join(array_rows(numbers)).replace(",", " ").split()
    assert all("." in text or text.lstrip("-") in ("INFINITY", "NAN") for text in literals)
    np.testing.assert_array_equal(np.float32([float(text.rstrip("f")) for text in literals]), numbers)
