"""Sources that keep state between calls: what trains, and what is exported, against their own runtimes call by call."""

import flatbuffers
import numpy as np
import onnx.parser
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from compiler.tflite_parts import Net, scaled, table
from export.runners import RUNNERS, Micro, in_onnx_runtime, off_grid, on_grid

import mslite_train as mt

CALLS = 5
FIRST_CALL = "each sample is a first call"


def weights(seed, *shape):
    return np.random.default_rng(seed).uniform(-0.8, 0.8, shape).astype(np.float32)


SEQUENCES = weights(0, 2, CALLS, 1, 3) * 2


def with_variable():
    """A dense layer over the last three frames. A variable, which does not start as zeros, has the two older ones."""
    net = Net().tensor("x", (1, 1, 3)).tensor("y", (1, 2)).tensor("handle", (), "RESOURCE")
    net.tensor("old", (1, 2, 3)).tensor("window", (1, 3, 3)).tensor("new", (1, 2, 3)).tensor("scores", (1, 2))
    net.constant("start", np.int32([0, 1, 0])).constant("size", np.int32([1, 2, 3]))
    net.constant("w", weights(1, 2, 9)).constant("b", weights(2, 2)).constant("first", weights(3, 1, 2, 3))
    net.operator("CALL_ONCE", "", "y", "CallOnce", initSubgraphIndex=1)
    net.operator("VAR_HANDLE", "", "handle", "VarHandle", container="", sharedName="frames")
    net.operator("READ_VARIABLE", "handle", "old").operator("CONCATENATION", "old x", "window", "Concatenation", axis=1)
    net.operator("SLICE", "window start size", "new").operator("ASSIGN_VARIABLE", "handle new", "y")
    net.dense("window w b", "scores").operator("LOGISTIC", "scores", "y")
    model = schema.ModelT.InitFromPackedBuf(net.file())
    call_once, handle, *_, assign, _, _ = model.subgraphs[0].operators
    call_once.outputs = assign.outputs = []
    operators = [
        table("Operator", **vars(handle) | {"outputs": [0]}),
        table("Operator", **vars(assign) | {"inputs": [0, 1]}),
    ]
    tensors = [net.tensors["handle"], net.tensors["first"]]
    model.subgraphs.append(table("SubGraph", tensors=tensors, operators=operators, inputs=[], outputs=[]))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def with_fused_lstm():
    net = Net().tensor("x", (1, 1, 3)).tensor("y", (1, 1, 2))
    net.tensor("h", (1, 2), isVariable=True).tensor("c", (1, 2), isVariable=True)
    for gate in range(4):
        net.constant(f"w{gate}", weights(gate, 2, 3)).constant(f"r{gate}", weights(gate + 4, 2, 2))
        net.constant(f"b{gate}", weights(gate + 8, 2))
    inputs = "x w0 w1 w2 w3 r0 r1 r2 r3 - - - b0 b1 b2 b3 - - h c - - - -"
    options = {"options": "UnidirectionalSequenceLSTM", "fusedActivationFunction": schema.ActivationFunctionType.TANH}
    return net.operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "y", cellClip=10.0, **options).file()


def with_svdf():
    net = Net().tensor("x", (1, 1, 3)).tensor("flat", (1, 3)).tensor("y", (1, 2))
    net.tensor("memory", (1, 12), isVariable=True).constant("shape", np.int32([1, 3]))
    net.constant("features", weights(1, 4, 3)).constant("times", weights(2, 4, 3)).constant("b", np.float32([1, 2]))
    net.operator("RESHAPE", "x shape", "flat", "Reshape", newShape=[1, 3])
    options = {"rank": 2, "fusedActivationFunction": schema.ActivationFunctionType.RELU}
    return net.operator("SVDF", "flat features times b memory", "y", "SVDF", **options).file()


def with_state_ports():
    """The weight `keep` feeds only the next state."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[1, n, 2] memory, float[n, 1, 3] x) => (float[1, n, 2] next_memory, float[n, 1, 2] y) {
            a = MatMul(x, w) m = Transpose<perm=[1, 0, 2]>(memory) s = Add(a, m) y = Tanh(s)
            k = MatMul(y, keep) next_memory = Transpose<perm=[1, 0, 2]>(k) }""")
    model.graph.input.reverse()
    for name, array in {"w": weights(1, 3, 2), "keep": weights(2, 2, 2)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


def in_litert(data, **options):
    """Return the outputs of each call for each sequence. An interpreter keeps the state."""
    outputs = []
    for sequence in SEQUENCES:
        interpreter = Interpreter(model_content=data, **options)
        interpreter.allocate_tensors()
        (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
        for frame in sequence:
            interpreter.set_tensor(x["index"], on_grid(frame[None], x))
            interpreter.invoke()
            outputs.append(off_grid(interpreter.get_tensor(y["index"]), y)[0])
    return np.reshape(outputs, (len(SEQUENCES), CALLS, *outputs[0].shape))


def with_state_passed(run, data, *state_shapes):
    """Return the same for a file that gives its output and then the next state."""
    state = [np.zeros(shape, np.float32) for shape in state_shapes]
    outputs = []
    for frames in SEQUENCES.swapaxes(0, 1):
        output, *state = run(data, np.ascontiguousarray(frames), *state)
        outputs.append(output)
    return np.stack(outputs, 1)


def ports_in_onnx_runtime(data):
    return with_state_passed(lambda *arguments: in_onnx_runtime(*arguments)[::-1], data, (1, 2, 2))


# Each source with what runs it, the shapes of its state, and its options.
SOURCES = {
    "variable": (with_variable, in_litert, [(2, 2, 3)], {}),
    "fused LSTM": (with_fused_lstm, in_litert, [(2, 2), (2, 2)], {}),
    "SVDF": (with_svdf, in_litert, [(2, 12)], {}),
    "ports": (with_state_ports, ports_in_onnx_runtime, [(1, 2, 2)], {"state": {"memory": "next_memory"}}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_it_trains_over_calls_and_exports_one_call(kind):
    make, run, state_shapes, options = SOURCES[kind]
    source = make()
    data = mt.make_trainable(source, loss="mse", optimizer=mt.SGD(0.5), batch_size=2, calls=CALLS, **options)
    with mt.TrainModel(data, threads=1) as model:
        expected = run(source)
        np.testing.assert_allclose(model.predict(SEQUENCES), expected, atol=1e-5)
        np.testing.assert_allclose(mt.Model(data).predict(SEQUENCES), expected, atol=1e-5)
        before = model.get_weights(trainable=True)
        model.step(SEQUENCES, np.ones_like(expected))
        assert all((model.get_weights()[name] != before[name]).any() for name in before)
        tuned = model.predict(SEQUENCES)
        for format in ("onnx", "tflite", "ms"):
            if (kind, format) != ("ports", "onnx"):
                streaming = model.export_bytes(format=format, streaming=True)
                got = with_state_passed(RUNNERS[format], streaming, *state_shapes)
                np.testing.assert_allclose(got, tuned, atol=1e-5)
        in_place = model.export_bytes(format="onnx" if kind == "ports" else "tflite")
        np.testing.assert_allclose(run(in_place), tuned, atol=1e-5)


@pytest.mark.parametrize("kind", SOURCES)
def test_without_calls_a_sample_is_a_first_call_and_the_export_still_has_the_state(kind):
    make, run, state_shapes, options = SOURCES[kind]
    source = make()
    with pytest.warns(UserWarning, match=FIRST_CALL):
        data = mt.make_trainable(source, loss="mse", batch_size=2, **options)
    with mt.TrainModel(data, threads=1) as model:
        np.testing.assert_allclose(model.predict(SEQUENCES[:, 0]), run(source)[:, 0], atol=1e-5)
        got = with_state_passed(RUNNERS["ms"], model.export_bytes(), *state_shapes)
    np.testing.assert_allclose(got, run(source), atol=1e-5)


@pytest.mark.parametrize("make", [with_variable, with_fused_lstm])
def test_a_longer_time_axis_is_a_sequence_of_calls(make):
    source = make()
    with mt.Model(mt.convert(source, input_shapes={"x": (1, CALLS, 3)})) as model:
        np.testing.assert_allclose(model.predict(SEQUENCES[:, :, 0]), in_litert(source).reshape(2, CALLS, 2), atol=1e-5)


@pytest.mark.parametrize("quantize", [True, "full"])
@pytest.mark.parametrize("make", [with_variable, with_fused_lstm])
def test_a_tflite_file_that_is_compiled_anew_keeps_its_state_inside(make, quantize):
    source = make()
    model = mt.TrainModel(mt.make_trainable(source, loss="mse", batch_size=2, calls=CALLS), threads=1)
    data = model.export_bytes(format="tflite", quantize=quantize, calibration=SEQUENCES)
    # Inputs, weights and outputs have 8 bits. A call that started from zeros would be off by 0.1 or more.
    np.testing.assert_allclose(in_litert(data), in_litert(source), atol=0.02)
    micro = Micro(data)
    np.testing.assert_allclose([micro(frame[None])[0][0] for frame in SEQUENCES[0]], in_litert(source)[0], atol=0.02)
    if make is with_fused_lstm and quantize == "full":
        (graph,) = schema.ModelT.InitFromPackedBuf(data).subgraphs
        assert len(graph.operators) == 3  # The input and the output stay floats, as in the source.
        assert [x.type for x in graph.tensors if x.isVariable] == [schema.TensorType.INT8, schema.TensorType.INT16]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (with_state_ports, {"calls": 2, "output": "y"}, "name them in state="),
        (with_state_ports, {"state": {"memory": "next"}}, "'next', which is no output"),
        (with_state_ports, {"state": {"memory": "y"}}, "its next value float32"),
        (with_variable, {"calls": 2, "input_shapes": {"x": (2, 4, 3)}}, "either a multiple of its frames"),
    ],
)
def test_wrong_options_are_refused(make, options, message):
    with pytest.raises(mt.Error, match=message):
        mt.make_trainable(make(), loss="mse", batch_size=2, **options)


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_an_int8_source_with_state_trains_with_its_rounding():
    options = {"loss": "mse", "batch_size": 2, "calls": CALLS}
    with pytest.raises(mt.ModelError, match="state only in an int8 source"):
        mt.make_trainable(with_variable(), quantize_aware=True, calibration=SEQUENCES, **options)
    model = mt.TrainModel(mt.make_trainable(with_variable(), **options))
    source = model.export_bytes(format="tflite", quantize="full", calibration=SEQUENCES, keep_float=[])
    model = mt.TrainModel(mt.make_trainable(source, quantize_aware=True, optimizer=mt.Adam(0.02), **options))
    losses = model.fit(SEQUENCES, np.full((2, CALLS, 2), 0.5), epochs=10, verbose=0)["loss"]
    assert losses[-1] < losses[0] / 2
    # XNNPACK converts between two int8 scales with a multiplier of only 8 fractional bits, which can be a step off.
    exact_kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    got = in_litert(model.export_bytes(format="tflite"), experimental_op_resolver_type=exact_kernels)
    # Only the file rounds its probabilities, to multiples of 1/256.
    np.testing.assert_allclose(got, model.predict(SEQUENCES), atol=1 / 256)


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_an_int8_lstm_trains_with_its_rounding():
    options = {"loss": "mse", "batch_size": 2, "calls": CALLS}
    model = mt.TrainModel(mt.make_trainable(with_fused_lstm(), **options))
    source = model.export_bytes(format="tflite", quantize="full", calibration=SEQUENCES, io="int8")
    model = mt.TrainModel(mt.make_trainable(source, optimizer=mt.Adam(0.02), **options))
    losses = model.fit(SEQUENCES, np.full((2, CALLS, 1, 2), 0.3), epochs=10, verbose=0)["loss"]
    assert losses[-1] < losses[0] / 2
    tuned = model.predict(SEQUENCES)
    np.testing.assert_allclose(128 * tuned, np.rint(128 * tuned), atol=1e-4)
    # The kernel's gates have 16 bits, so a number near the middle of two steps may go the other way.
    errors = np.abs(in_litert(model.export_bytes(format="tflite", quantize="full", calibration=SEQUENCES)) - tuned)
    assert errors.max() < 1.01 / 128
    assert np.median(errors) < 1e-6
    for format in ("onnx", "tflite", "ms"):
        streaming = model.export_bytes(format=format, streaming=True, io="float32")
        np.testing.assert_allclose(with_state_passed(RUNNERS[format], streaming, (2, 2), (2, 2)), tuned, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_an_int8_svdf_trains_with_its_rounding():
    net = Net().tensor("x", (1, 1, 3), "INT8", quantization=scaled(1 / 64))
    net.tensor("flat", (1, 3), "INT8", quantization=scaled(1 / 64)).constant("shape", np.int32([1, 3]))
    net.tensor("y", (1, 2), "INT8", quantization=scaled(1 / 32))
    net.tensor("memory", (1, 12), "INT16", quantization=scaled(2**-12), isVariable=True)
    net.constant("features", np.int8(weights(1, 4, 3) * 128), quantization=scaled(1 / 128))
    net.constant("times", np.int16(weights(2, 4, 3) * 2**12), quantization=scaled(2**-12))
    net.constant("b", np.int32([2**22, -(2**23)]), quantization=scaled(2**-24))
    net.operator("RESHAPE", "x shape", "flat", "Reshape", newShape=[1, 3])
    options = {"rank": 2, "fusedActivationFunction": schema.ActivationFunctionType.RELU}
    source = net.operator("SVDF", "flat features times b memory", "y", "SVDF", **options).file()
    model = mt.TrainModel(mt.make_trainable(source, optimizer=mt.Adam(0.02), batch_size=2, calls=CALLS))
    step = 1.01 / 32  # A sum near the middle of two steps may go either way.
    np.testing.assert_allclose(model.predict(SEQUENCES), in_litert(source), atol=step)
    model.fit(SEQUENCES, np.ones((2, CALLS), int), epochs=5, verbose=0)
    assert np.abs(model.predict(SEQUENCES) - in_litert(source)).max() > 0.2
    np.testing.assert_allclose(model.predict(SEQUENCES), in_litert(model.export_bytes(format="tflite")), atol=step)


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_the_initial_state_of_an_export_is_no_weight():
    options = {"loss": "mse", "batch_size": 2, "calls": CALLS}
    model = mt.TrainModel(mt.make_trainable(with_variable(), **options))
    source = model.export_bytes(format="tflite", quantize="full", calibration=SEQUENCES)
    model = mt.TrainModel(mt.make_trainable(source, optimizer=mt.SGD(0.5), **options))
    assert list(model.get_weights()) == ["w", "b"]
    model.step(SEQUENCES, np.ones((2, CALLS, 2)))
    np.testing.assert_allclose(in_litert(model.export_bytes(format="tflite")), model.predict(SEQUENCES), atol=0.02)
