"""The bridge's kernel for a whole recurrent layer, against the layer's NumPy definition and against its nodes."""

import random

import numpy as np
import pytest
from support import OFFICIAL

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, constant, evaluate, literal
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.ops.recurrent import GATE_COUNTS
from mslite_train.compiler.pipeline import training_graph
from mslite_train.formats import msfile
from mslite_train.runtime.open_model import native_of

pytestmark = pytest.mark.skipif(OFFICIAL, reason="The official library has no tuned plan.")
SIGMOID, TANH, RELU, HARD = ("sigmoid",), ("tanh",), ("relu",), ("hard_sigmoid", 0.2, 0.5)
CELLS = [
    ops.Cell("rnn", (TANH,)),
    ops.Cell("rnn", (RELU,), reverse=True),
    ops.Cell("gru", (SIGMOID, TANH)),
    ops.Cell("gru", (HARD, TANH), reverse=True, reset_after=True),
    ops.Cell("gru", (SIGMOID, RELU), reverse=True),
    ops.Cell("gru", (SIGMOID, TANH), reset_after=True),
    ops.Cell("lstm", (SIGMOID, TANH, TANH)),
    ops.Cell("lstm", (HARD, TANH, ("affine", 0.5, 0.1)), reverse=True, gate_order="ifco"),
]
OPTIONAL = "bias", "recurrent_bias", "hidden", "cell_state", "mask", "dropout_mask"


@pytest.fixture(autouse=True)
def _tuned(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)


class Layer:
    """A net of one recurrent layer, with the `optional` inputs. Its output joins the `results` at those positions."""

    def __init__(self, cell, sizes, optional, results=(0, 1, 2), *, has_literals=False):
        steps, batch, features, units = sizes
        self.rng = np.random.default_rng(0)
        self.parameters = []
        self.x = Value((batch, steps, features), FLOAT, Role.INPUT, "x")
        self.data = np.float32(np.random.default_rng(1).normal(size=self.x.shape))
        width = GATE_COUNTS[cell.kind] * units
        sequence = ops.permute(self.x, (1, 0, 2))
        state = (lambda *shape: literal(self.rng.normal(size=shape), FLOAT)) if has_literals else self.parameter
        is_running = (
            literal(self.rng.random((steps, batch)) < 0.7) if has_literals else ops.select(sequence, 2, 0) < 0.5
        )
        makers = {
            "bias": lambda: state(width),
            "recurrent_bias": lambda: state(width),
            "hidden": lambda: state(batch, units),
            "cell_state": lambda: state(batch, units) if cell.kind == "lstm" else None,
            "mask": lambda: is_running,
            "dropout_mask": lambda: literal(self.rng.integers(2, size=(batch, units)) * 1.25, FLOAT),
            "peepholes": lambda: self.parameter(3 * units),
        }
        weights = self.parameter(width, features, scale=features**-0.5), self.parameter(width, units, scale=units**-0.5)
        gained = sequence * self.parameter(features, scale=1)
        inputs = ops.RecurrentInputs(gained, *weights, **{name: makers[name]() for name in optional})
        outputs = ops.recurrent_layer(cell, inputs)
        outputs = [ops.permute(outputs[0], (1, 0, 2)), *(ops.unsqueeze(last, 1) for last in outputs[1:])]
        self.y = ops.join([outputs[min(position, cell.state_count)] for position in results], 1)
        self.graph = Graph((self.x,), {"y": self.y})
        self.labels = np.float32(self.rng.normal(size=self.y.shape))

    def parameter(self, *shape, scale=0.5):
        data = np.asarray(self.rng.normal(0, scale, shape), FLOAT)
        self.parameters.append(constant(f"p{len(self.parameters)}", data, Role.PARAMETER))
        return self.parameters[-1]

    def training_file(self):
        groups = [(mt.SGD(0), set(self.parameters))]
        return msfile.write(lower(training_graph(self.graph, [LossSpec("mse", None)], groups)))

    def defined_output(self, direction=None, length=0):
        given = {p: np.float64(p.data) + (length * direction[p] if direction else 0) for p in self.parameters}
        return evaluate([self.y], given | {self.x: np.float64(self.data)})[0]

    def steps_of(self, model):
        return [label for _, label, _ in native_of(model).profile(lambda: model.step(self.data, self.labels))]


def assert_close(got, wanted, relative_error):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=relative_error * max(np.abs(wanted).max(), 1e-3))


def check_training(layer, *, is_fused=True):
    file = layer.training_file()
    models = [mt.TrainModel(file, **way) for way in ({"tune": False}, {"threads": 1}, {"threads": 3})]
    plain, tuned, shared = (model.gradients(layer.data, layer.labels) for model in models)
    for name, gradient in plain.items():
        assert_close(tuned[name], gradient, 1e-4)
        np.testing.assert_array_equal(shared[name], tuned[name])
    assert_close(models[1].predict(layer.data), models[0].predict(layer.data), 2e-5)
    steps = layer.steps_of(models[1])
    assert any(f"{kind}Grad" in steps for kind in ("RNN", "GRU", "LSTM")) == is_fused
    assert ("MatMulFusion" not in "+".join(steps)) == is_fused
    return tuned


def check_against_the_definition(layer):
    assert_close(mt.Model(msfile.write(lower(layer.graph))).predict(layer.data), layer.defined_output(), 2e-5)

    gradients = check_training(layer)
    direction = {p: layer.rng.normal(size=p.shape) for p in layer.parameters}
    after, before = (np.square(layer.defined_output(direction, d) - layer.labels).mean() for d in (1e-7, -1e-7))
    terms = np.concatenate([(gradients[p.name] * d).ravel() for p, d in direction.items()])
    assert abs(terms.sum() - (after - before) / 2e-7) < 1e-4 * np.abs(terms).sum() + 1e-7


@pytest.mark.parametrize("cell", CELLS)
def test_a_layer_with_every_input(cell):
    check_against_the_definition(Layer(cell, (3, 14, 3, 37), OPTIONAL))


@pytest.mark.parametrize("seed", range(2 * len(CELLS)))
def test_random_layers(seed):
    pick = random.Random(seed).choice
    sizes = pick([1, 2, 5, 11]), pick([1, 2, 7, 13, 26]), pick([1, 3, 16]), pick([1, 5, 16, 70])
    optional = [name for name in OPTIONAL if pick([True, False])]
    results = pick([(0,), (1,), (2,), (0, 2)])
    check_against_the_definition(Layer(CELLS[seed % len(CELLS)], sizes, optional, results, has_literals=seed % 3 == 0))


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_a_layer_gives_only_the_gradients_that_are_wanted(trained):
    layer = Layer(CELLS[5], (3, 4, 3, 5), ["bias"])
    layer.parameters = [layer.parameters[trained]]
    check_training(layer)


@pytest.mark.parametrize("cell", [CELLS[2], CELLS[6]], ids=lambda cell: cell.kind)
def test_a_sample_has_the_same_bits_in_any_batch(cell):
    def predict(batch, data):
        layer = Layer(cell, (3, batch, 5, 24), ["bias"], results=(0,))
        return mt.Model(msfile.write(lower(layer.graph))).predict(data[:batch])

    data = np.float32(np.random.default_rng(1).normal(size=(17, 3, 5)))
    full = predict(17, data)
    for batch in 1, 3, 8, 14:
        np.testing.assert_array_equal(predict(batch, data), full[:batch])


def test_a_layer_that_outgrows_the_tape_computes_its_first_steps_again():
    check_training(Layer(CELLS[7], (19, 3000, 2, 48), OPTIONAL))


@pytest.mark.parametrize(
    ("cell", "optional"),
    [
        (CELLS[6], ["peepholes"]),
        (ops.Cell("lstm", (SIGMOID, TANH, TANH), cell_clip=0.3), []),
        (ops.Cell("gru", (SIGMOID, ("softsign",))), []),
    ],
)
def test_an_unusual_cell_runs_as_its_nodes(cell, optional):
    check_training(Layer(cell, (3, 2, 3, 4), optional), is_fused=False)


def test_callbacks_see_the_nodes_inside():
    layer = Layer(CELLS[6], (4, 3, 2, 5), OPTIONAL)
    file = layer.training_file()
    model, plain = mt.TrainModel(file), mt.TrainModel(file, tune=False)
    loss = model.step(layer.data, layer.labels)
    seen, wanted = [], []
    assert model.step(layer.data, layer.labels, after=lambda node: seen.append(node.name)) == pytest.approx(loss)
    plain.step(layer.data, layer.labels, after=lambda node: wanted.append(node.name))
    assert seen == wanted
    assert model.step(layer.data, layer.labels) == loss
