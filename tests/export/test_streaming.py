"""Streaming exports, call by call in each format's runtime, against ONNX Runtime on the source's whole sequences."""

import ctypes
import re
import subprocess

import numpy as np
import onnx
import onnx.parser
import pytest
from ai_edge_litert.interpreter import Interpreter
from compiler.tflite_parts import Net
from export.runners import RUNNERS, STRICT, Compiled, in_onnx_runtime

import mslite_train as mt

TIME, CHANNELS = 12, 3
WEIGHTS = {"w": (3, 3, 3), "v": (3, 3, 3), "b": (3,), "dense": (3, 3), "gru_w": (1, 9, 3), "gru_r": (1, 9, 3)}
WEIGHTS |= {"lstm_w": (1, 12, 3), "lstm_r": (1, 12, 3), "h": (1, 1, 3), "positions": (3, TIME), "flat": (3 * TIME, 2)}
INTEGERS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus_two = {-2},
    int64[1] end = {99}, int64 last = {-1}, int64 axis = {2}, int64[6] left = {0, 0, 2, 0, 0, 0}, float half = {0.5},
    int64[2] rows = {-1, 3}, int64[3] sequences = {-1, 12, 3}, int64[3] pairs = {0, 6, 6}"""
GRU = "s = Transpose<perm=[2, 0, 1]>({}) g, state = GRU<hidden_size=3, linear_before_reset=1>(s, gru_w, gru_r)"
SEQUENCE = "q = Squeeze(g, one) y = Transpose<perm=[1, 2, 0]>(q)"
# The input is (batch, channels, time), and so is the output if it has three axes.
NETS = {
    "tcn": """p = Pad(x, left) c = Conv(p, w, b) r = Relu(c) d = Conv<dilations=[2], pads=[4, 0]>(r, v, b)
        y = Add(d, x)""",
    "gru": f"{GRU.format('x')} {SEQUENCE}",
    "chomped": "c = Conv<pads=[2, 2]>(x, w, b) y = Slice(c, zero, minus_two, two)",
    "unpadded residual": "c = Conv(x, w, b) e = Slice(x, zero, minus_two, two) a = Add(c, e) y = Conv(a, v, b)",
    "padding after a warm-up": "c = Conv(x, w, b) y = Conv<pads=[2, 0]>(c, v, b)",
    "shifted": "p = Pad(x, left, half) e = Slice(p, zero, minus_two, two) t = Tanh(e) y = Conv<pads=[2, 0]>(t, w, b)",
    "max pool": "y = MaxPool<kernel_shape=[3], pads=[2, 0]>(x)",
    "strided": "c = Conv<pads=[2, 0], strides=[2]>(x, w, b) y = AveragePool<kernel_shape=[2], strides=[2]>(c)",
    "every other": "e = Slice(x, one, end, two, two) y = Conv<pads=[2, 0]>(e, w, b)",
    "gru after a warm-up": f"c = Conv(x, w, b) {GRU.format('c')} {SEQUENCE}",
    "last state": f"{GRU.format('x')} q = Squeeze(state, zero) y = MatMul(q, dense)",
    "last frame": "c = Conv<pads=[2, 0]>(x, w, b) y = Gather<axis=2>(c, last)",
    "lstm with an initial state": f"""s = Transpose<perm=[2, 0, 1]>(x) shape = Shape<start=1, end=2>(s)
        target = Concat<axis=0>(one, shape, one) first = Expand(h, target)
        g = LSTM<hidden_size=3>(s, lstm_w, lstm_r, "", "", first, first) {SEQUENCE}""",
    "flattened frames": """t = Transpose<perm=[0, 2, 1]>(x) f = Reshape(t, rows) m = MatMul(f, dense)
        u = Reshape(m, sequences) back = Transpose<perm=[0, 2, 1]>(u) y = CumSum(back, axis)""",
    "stacked frames": """t = Transpose<perm=[0, 2, 1]>(x) f = Reshape(t, pairs) y = Transpose<perm=[0, 2, 1]>(f)""",
}
NOT_CAUSAL = {
    "pads the end": "[culprit] y = Conv<pads=[1, 1]>(x, w, b)",
    "backwards": f"""s = Transpose<perm=[2, 0, 1]>(x)
        [culprit] g = GRU<hidden_size=3, direction="reverse">(s, gru_w, gru_r) {SEQUENCE}""",
    "combines frames": "c = Conv<pads=[2, 0]>(x, w, b) [culprit] y = GlobalAveragePool(c)",
    "result of the whole": """c = Conv<pads=[2, 0]>(x, w, b) l = Gather<axis=2>(c, last) u = Unsqueeze(l, two)
        [culprit] y = Add(c, u)""",
    "for each frame": "c = Conv<pads=[2, 0]>(x, w, b) [culprit] y = Add(c, positions)",
    "fixed frame": "c = Conv<pads=[2, 0]>(x, w, b) [culprit] y = Gather<axis=2>(c, axis)",
}
SAMPLES = np.random.default_rng(1).normal(size=(2, CHANNELS, TIME)).astype(np.float32)


def source_of(body, time=TIME):
    """The net ends with a scale, so that it has a parameter."""
    text = f"""<ir_version: 8, opset_import: ["" : 17]> net (float[batch, {CHANNELS}, {time}] x) => (out)
        <{INTEGERS}> {{ {body} out = Mul(y, scale) }}"""
    model = onnx.parser.parse_model(text)
    random = np.random.default_rng(0)
    for name, shape in (WEIGHTS | {"scale": (1, 1)}).items():
        if re.search(rf"\b{name}\b", f"{body} scale"):
            weights = random.uniform(0.3, 0.8, shape) * random.choice([-1, 1], shape)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
    rank = 2 if re.search("y = (MatMul|Gather)", body) else 3
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, [None] * rank))
    return model.SerializeToString()


def model_of(source, batch_size=2):
    shapes = {"x": (batch_size, CHANNELS, TIME)}
    return mt.TrainModel(mt.make_trainable(source, loss="mse", batch_size=batch_size, input_shapes=shapes), threads=1)


def input_shapes(data, format):
    """They have -1 or 0 for a dynamic size."""
    if format == "onnx":
        return [[d.dim_value for d in x.type.tensor_type.shape.dim] for x in onnx.load_from_string(data).graph.input]
    if format == "tflite":
        return [list(x["shape_signature"]) for x in Interpreter(model_content=data).get_input_details()]
    with mt.capi.Model(data) as model:
        return [list(x.shape) for x in model.inputs]


def streamed(data, format, samples, frames=1):
    """Return the output of each call."""
    if format == "c":
        return streamed_in_c(data, samples)
    shape, *state_shapes = input_shapes(data, format)
    assert shape[1] == CHANNELS
    assert shape[2] < TIME
    frames = max(shape[2], frames)
    state = [np.zeros((len(samples), *shape[1:]), np.float32) for shape in state_shapes]
    outputs = []
    for start in range(0, TIME, frames):
        output, *state = RUNNERS[format](data, np.ascontiguousarray(samples[..., start : start + frames]), *state)
        outputs.append(output)
    return outputs


def streamed_in_c(data, samples):
    compiled = Compiled(data, "-O0")
    shapes = dict(re.findall(r"/\* (input|output): .*shape \[(.*)\]", compiled.text))
    frames, output_shape = int(shapes["input"].split(",")[2]), [*map(int, shapes["output"].split(","))]
    outputs = np.zeros((TIME // frames, len(samples), *output_shape[1:]), np.float32)
    state = ctypes.create_string_buffer(b"\x7f" * 4096)
    for index, sample in enumerate(samples):
        compiled.library.net_reset(state)
        for call, output in enumerate(outputs):
            piece = np.ascontiguousarray(sample[:, call * frames : (call + 1) * frames])
            compiled.library.net_step(state, *(ctypes.c_void_p(a.ctypes.data) for a in (piece, output[index])))
    return list(outputs)


def assert_gives_whole_sequence(outputs, source, tolerance=1e-5):
    (expected,) = in_onnx_runtime(source, SAMPLES)
    got = np.concatenate(outputs, 2)[..., -expected.shape[2] :] if expected.ndim == 3 else outputs[-1]
    np.testing.assert_allclose(got, expected, atol=tolerance)


@pytest.mark.parametrize("net", NETS)
def test_calls_give_the_outputs_of_the_whole_sequence(net):
    source = source_of(NETS[net])
    with model_of(source) as model:
        for format in ("ms", "onnx", "tflite", "c") if "gru" in net or net in ("tcn", "max pool") else ("onnx",):
            data = model.export_bytes(format=format, streaming=True)
            assert_gives_whole_sequence(streamed(data, format, SAMPLES), source)
            if format in ("onnx", "tflite") and input_shapes(data, format)[0][2] < 1:
                assert_gives_whole_sequence(streamed(data, format, SAMPLES, frames=5), source)


@pytest.mark.parametrize("net", ["tcn", "gru"])
def test_a_dynamic_length_streams_at_a_static_batch_size_without_a_loop(net):
    source = source_of(NETS[net], time="time")
    with model_of(source, batch_size=1) as model:
        data = model.export_bytes(format="tflite", streaming=True, batch_size=2)
    assert input_shapes(data, "tflite")[0] == [2, CHANNELS, 1]
    assert b"subgraph_" not in data
    assert_gives_whole_sequence(streamed(data, "tflite", SAMPLES), source)


@pytest.mark.parametrize("format", ["ms", "onnx", "tflite", "c"])
def test_int8_is_calibrated_on_sequences_and_has_a_float_state(format):
    source = source_of(f"p = Pad(x, left) c = Conv(p, w, b) {GRU.format('c')} {SEQUENCE}")
    calibration = np.concatenate([SAMPLES, -SAMPLES])
    with model_of(source) as model:
        data = model.export_bytes(format=format, streaming=True, quantize="full", calibration=calibration)
    # The outputs lie within ±0.8, and pass through a dozen tensors of 8 bits at each step.
    assert_gives_whole_sequence(streamed(data, format, SAMPLES), source, tolerance=0.05)


def test_a_dilation_that_tensorflow_wrote_as_a_batch_streams_frame_by_frame():
    filters = np.random.default_rng(0).normal(size=(2, 1, 3, CHANNELS)).astype(np.float32)
    net = Net().tensor("x", (1, TIME, CHANNELS)).tensor("y", (1, TIME, 2)).tensor("dealt", (2, 8, CHANNELS))
    net.tensor("images", (2, 1, 8, CHANNELS)).tensor("filtered", (2, 1, 6, 2)).tensor("results", (2, 6, 2))
    net.constant("block", np.int32([2])).constant("pads", np.int32([[4, 0]])).constant("crops", np.int32([[0, 0]]))
    net.constant("axis", np.int32([1])).constant("shape", np.int32([-1, 6, 2]))
    net.constant("filters", filters).constant("bias", np.float32([1, 2]))
    net.operator("SPACE_TO_BATCH_ND", "x block pads", "dealt").operator("EXPAND_DIMS", "dealt axis", "images")
    net.operator("CONV_2D", "images filters bias", "filtered", "Conv2D", padding=1, strideW=1, strideH=1)
    net.operator("RESHAPE", "filtered shape", "results").operator("BATCH_TO_SPACE_ND", "results block crops", "y")
    sequence = np.ascontiguousarray(SAMPLES[:1].swapaxes(1, 2))
    data = mt.Model(net.file()).export_bytes(format="onnx", streaming=True, batch_size=1)
    state = np.zeros((1, 1, 4, CHANNELS), np.float32)
    outputs = []
    for frame in np.split(sequence, TIME, 1):
        output, state = in_onnx_runtime(data, frame, state)
        outputs.append(output)
    np.testing.assert_allclose(np.concatenate(outputs, 1), RUNNERS["tflite"](net.file(), sequence)[0], atol=1e-5)


def test_a_program_in_c_streams_with_the_header(tmp_path):
    source = source_of(NETS["tcn"])
    mt.Model(source).export(tmp_path / "net.c", streaming=True)
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "net.h"
        int main(void) {
          net_state state;
          float frame[NET_INPUT_SIZE] = {1, 1, 1}, output[NET_OUTPUT_SIZE];
          net_reset(&state);
          for (int t = 0; t < 12; t++) if (!net_step(&state, frame, output)) printf("%f\\n", output[0]);
          return 0;
        }""")
    subprocess.run(["cc", *STRICT, "main.c", "net.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout.split()
    (expected,) = in_onnx_runtime(source, np.ones_like(SAMPLES))
    np.testing.assert_allclose(list(map(float, printed)), expected[0, 0], atol=1e-5)


@pytest.mark.parametrize("reason", NOT_CAUSAL)
def test_a_net_that_is_not_causal_is_refused_with_its_layer(reason):
    with model_of(source_of(NOT_CAUSAL[reason])) as model, pytest.raises(mt.UnsupportedError) as error:
        model.export_bytes(format="onnx", streaming=True)
    assert "'culprit'" in str(error.value)
    assert reason in str(error.value)
