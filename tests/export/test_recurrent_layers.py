"""Recurrent layers in each format's own runtime, at other sizes than in training, against their NumPy definition."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from export.runners import RUNNERS, Micro

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, constant, evaluate
from mslite_train.compiler.ir.sizes import Dimensions
from mslite_train.export import Options, build_program
from mslite_train.export.options import target_of
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.pieces import joined

BATCH, TIME, FEATURES, UNITS = 4, 6, 3, 8
SIGMOID, TANH = ("sigmoid",), ("tanh",)
LSTM, GRU = ops.Cell("lstm", (SIGMOID, TANH, TANH)), ops.Cell("gru", (SIGMOID, TANH), reset_after=True)


def layer(random, cell, x, **optional):
    def parameter(*shape):
        return constant(f"w{random.integers(1e9)}", random.uniform(-0.6, 0.6, shape), Role.PARAMETER)

    width = ops.GATE_COUNTS[cell.kind] * UNITS
    weights = parameter(width, x.shape[2]), parameter(width, UNITS), parameter(width), parameter(width)
    return ops.recurrent_layer(cell, ops.RecurrentInputs(x, *weights, **optional))


def stacked(random, x):
    backwards = ops.Cell("lstm", LSTM.activations, reverse=True, gate_order="ifco")
    both = ops.join([layer(random, cell, x)[0] for cell in (LSTM, backwards)], 2)
    return layer(random, GRU, both)[1]


def masked(random, x):
    cell = ops.Cell("gru", GRU.activations, reverse=True)
    mask = ops.squeeze(ops.reduce_max(x > 0.3, axes=(2,)), 2)
    return ops.move_axis(layer(random, cell, x, mask=mask)[0], 0, 1)


def with_lengths_and_states(random, x):
    first = ops.select(x, 0, 0)
    lengths = ops.minimum(ops.cast(ops.clip(ops.select(first, 1, 0) * 3 + 3, 0, 9), dtype=np.dtype("i8")), x.shape[0])
    state = ops.join([first, first, ops.narrow(first, 1, 0, 2)], 1) * 0.2
    sequence, hidden, cell_state = layer(random, LSTM, x, hidden=state, cell_state=-state, lengths=lengths)
    return ops.move_axis(sequence + hidden + cell_state, 0, 1)


def clipped(random, x):
    return layer(random, ops.Cell("lstm", (("hard_sigmoid", 0.2, 0.5), TANH, TANH), cell_clip=0.4), x)[2]


def simple(random, x):
    return layer(random, ops.Cell("rnn", (TANH,)), x)[1]


# Each net with the recurrent nodes of its ONNX export.
NETS = {
    stacked: {"LSTM": 2, "GRU": 1},
    masked: {"Scan": 1},
    with_lengths_and_states: {"LSTM": 1},
    clipped: {"Scan": 1},
    simple: {"RNN": 1},
}
each_net = pytest.mark.parametrize("net", NETS, ids=lambda net: net.__name__)


def graph_of(net, time_steps=TIME):
    dimensions = Dimensions()
    x = Value((dimensions.add("batch", BATCH), dimensions.add("time", time_steps), FEATURES), FLOAT, Role.INPUT, "x")
    y = net(np.random.default_rng(0), ops.move_axis(x, 1, 0))
    return Graph((x,), {"y": y}, batch_axes={"x": 0, "y": 0}, dimensions=dimensions)


def exported(net, format, time_steps=TIME, **settings):
    if settings.get("quantize") == "full":
        settings.setdefault("calibration", samples(64, time_steps))
    options = Options(format, **settings)
    target = target_of(options)
    program, report = build_program(
        Network(graph_of(net, time_steps), {"x": ("batch", "time", None)}, "batch"), target, options
    )
    assert not [text for text in report.warnings if not text.startswith("Quantizing moved")]
    return joined(target.write(program, Manifest({}, {}), "net")[0])


def samples(batch_size, time_steps):
    return np.random.default_rng(1).uniform(-1, 1, (batch_size, time_steps, FEATURES)).astype(np.float32)


def expected(net, x):
    graph = graph_of(net)
    return evaluate([graph.outputs["y"]], {graph.inputs[0]: x}, {"batch": len(x), "time": x.shape[1]})[0]


@each_net
@pytest.mark.parametrize("kind", ["onnx", "tflite", "tflite without XNNPACK", "ms"])
def test_any_batch_size_and_length(net, kind):
    data = exported(net, kind.split()[0])
    for sizes in (BATCH, TIME), (1, 1), (2, 3), (9, TIME if kind == "ms" else 40):
        x = samples(*sizes)
        np.testing.assert_allclose(RUNNERS[kind](data, x)[0], expected(net, x), atol=1e-5)


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_a_layer_that_reads_only_a_learned_constant_takes_any_length(kind):
    def net(random, x):
        start = constant("start", random.uniform(-1, 1, FEATURES), Role.PARAMETER)
        return layer(random, GRU, ops.expand(start, x.shape))[1] + ops.narrow(ops.select(x, 0, 0), 1, 0, 1)

    x = samples(3, 40)
    np.testing.assert_allclose(RUNNERS[kind](exported(net, kind), x)[0], expected(net, x), atol=1e-5)


def test_ms_refuses_a_longer_sequence():
    with mt.Model(exported(simple, "ms")) as model, pytest.raises(mt.Error, match="time <= 6"):
        model.predict(samples(2, TIME + 1))


@each_net
def test_onnx_has_its_own_operators_where_it_can(net):
    kinds = Counter(node.op_type for node in onnx.load_from_string(exported(net, "onnx")).graph.node)
    assert {kind: kinds[kind] for kind in ("LSTM", "GRU", "RNN", "Scan") if kinds[kind]} == NETS[net]


def test_litert_keeps_no_state_between_calls():
    run = Interpreter(model_content=exported(stacked, "tflite")).get_signature_runner()
    for sizes in (2, 5), (2, 5), (3, 9), (1, 2):
        x = samples(*sizes)
        np.testing.assert_allclose(run(x=x)["y"], expected(stacked, x), atol=1e-5)


# Outputs are within 1, where an int8 has steps of 0.008. With "full", some ten roundings in each step add to the error.
ERRORS = {False: 1e-5, True: 0.01, "full": 0.05}


@pytest.mark.parametrize(
    ("net", "quantize"),
    [(stacked, False), (stacked, "full"), (masked, False), (masked, "full"), (clipped, True), (simple, "full")],
)
def test_microcontrollers(net, quantize):
    error = ERRORS[quantize]
    x = samples(2, TIME)
    micro = Micro(exported(net, "tflite", quantize=quantize, batch_size=1))
    for sample, y in zip(x[:, None], expected(net, x)[:, None], strict=True):
        np.testing.assert_allclose(micro(sample)[0], y, atol=error)
    np.testing.assert_allclose(RUNNERS["c"](exported(net, "c", quantize=quantize), sample)[0], y, atol=error)


@pytest.mark.parametrize(("net", "quantize"), [(stacked, True), (stacked, "full"), (clipped, "full")])
@pytest.mark.parametrize("kind", ["onnx", "tflite", "ms"])
def test_int8_at_another_length(net, kind, quantize):
    error = ERRORS[quantize]
    x = samples(3, 4 if kind == "ms" else 20)
    np.testing.assert_allclose(
        RUNNERS[kind](exported(net, kind, quantize=quantize), x)[0], expected(net, x), atol=error
    )


def test_an_int8_ms_export_has_one_set_of_scales_for_all_steps():
    """The calibration's sequences start with padding, where a shorter one has data."""
    calibration = samples(64, TIME)
    calibration[:, :3] = 0
    x = samples(3, 2)
    data = exported(simple, "ms", quantize="full", calibration=calibration)
    np.testing.assert_allclose(RUNNERS["ms"](data, x)[0], expected(simple, x), atol=ERRORS["full"])


def test_c_does_not_grow_with_the_length():
    short, long = (exported(simple, "c", time_steps).decode() for time_steps in (5, 500))
    assert len(short.splitlines()) == len(long.splitlines())
    assert re.search(r"ARENA_BYTES \d+", short)[0] == re.search(r"ARENA_BYTES \d+", long)[0]


@each_net
@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_an_export_goes_on_training(net, format):
    x = samples(3, 5)
    data = mt.make_trainable(exported(net, format), loss="mse", batch_size=3, input_shapes={"x": x.shape})
    with mt.TrainModel(data) as model:
        y = expected(net, x)
        np.testing.assert_allclose(model.predict(x), y, atol=1e-5)
        assert all(gradient.any() for gradient in model.gradients(x, y + 1).values())
