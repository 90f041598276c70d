"""Fused steps on wide tensors, against the nodes that they replace and against the operators' NumPy definitions."""

import random
from functools import partial

import numpy as np
import pytest
from support import OFFICIAL

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, constant, evaluate
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.ops.recurrent import unrolled_for_one_length
from mslite_train.compiler.pipeline import training_graph
from mslite_train.formats import msfile
from mslite_train.runtime.open_model import native_of

pytestmark = pytest.mark.skipif(OFFICIAL, reason="The official library has no tuned plan.")
SMOOTH = ops.sigmoid, ops.tanh, ops.gelu, ops.swish, ops.tanh_gelu, ops.erf, ops.negative, lambda x: ops.exp(x * 0.1)
KINKED = ops.relu, ops.relu6, ops.hard_swish, ops.hard_sigmoid, ops.absolute, partial(ops.leaky_relu, alpha=0.2)


@pytest.fixture(autouse=True)
def _tuned(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)


class Net:
    """Builds a random net. Each method in MOVES takes a tensor of four axes, and returns another."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice
        self.rng = np.random.default_rng(seed)
        self.parameters = []

    def parameter(self, *shape, scale=1.0):
        data = np.asarray(self.rng.normal(0, scale, shape), FLOAT)
        self.parameters.append(constant(f"p{len(self.parameters)}", data, Role.PARAMETER))
        return self.parameters[-1]

    def broadcast_parameter(self, x):
        return self.parameter(*(self.pick([1, size]) for size in x.shape[self.pick(range(4)) :]))

    def activation(self, x):
        return self.pick(SMOOTH + KINKED)(x)

    def arithmetic(self, x):
        other = self.broadcast_parameter(x)
        return self.pick([x + other, other - x, x * other, x / (ops.square(other) + 1), ops.maximum(x, other)])

    def mask(self, x):
        return ops.where(self.broadcast_parameter(x) > 0, x, ops.clip(x, -0.5, 0.7) * 2)

    def norm(self, x):
        axes, width = self.pick([[3], [3], [2, 3], [1, 2], [2]]), x.shape[3]
        return ops.normalize(x, axes, 0.1, centre=self.pick([True, False])) * self.parameter(
            width
        ) + self.broadcast_parameter(x)

    def batch_norm(self, x):
        moments = (constant(f"s{x.serial}{n}", np.full(x.shape[3], n, FLOAT), Role.STATISTIC) for n in (0, 1))
        affine = self.parameter(x.shape[3]), self.parameter(x.shape[3])
        return ops.swish(ops.batch_norm(x, *affine, *moments, epsilon=0.1, momentum=0.1, training=False, fixed=True))

    def excite(self, x):
        return x * ops.sigmoid(ops.reduce_mean(x, axes=self.pick([(1, 2), (0, 1, 2), (1,)])))

    def halves(self, x):
        axis = self.pick([axis for axis in range(4) if x.shape[axis] > 1])
        half = x.shape[axis] // 2
        a, b = ops.split(x, axis, [half, x.shape[axis] - half])
        return ops.join([ops.tanh(b), a * 2], axis) + x

    def attention(self, x):
        joined = ops.view(ops.numpy_matmul(x, self.parameter(x.shape[3], 48, scale=0.1)), *x.shape[:3], 3, 16)
        q, k, v = (ops.permute(ops.select(joined, 3, at), (0, 2, 1, 3)) for at in range(3))
        weights = ops.softmax(ops.numpy_matmul(q, k, flip_b=True) * 0.25, axes=(3,))
        return ops.permute(ops.numpy_matmul(weights, v), (0, 2, 1, 3))

    def softmax(self, x):
        return ops.softmax(x, axes=(3,)) * x.shape[3] ** 0.5

    def transpose(self, x):
        return ops.permute(x, self.pick([(0, 2, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2)]))

    def recurrent(self, x):
        """The layer is unrolled here, so that chains run it, as they do one that the bridge has no kernel for."""
        kind, gates, functions = self.pick([("lstm", 4, 3), ("gru", 3, 2)])
        steps, width = ops.permute(ops.view(x, -1, x.shape[2], x.shape[3]), (1, 0, 2)), self.pick([5, 16, 20])
        weights = self.parameter(gates * width, x.shape[3], scale=0.1), self.parameter(gates * width, width, scale=0.2)
        inputs = ops.RecurrentInputs(steps, *weights, recurrent_bias=self.parameter(gates * width))
        activations = (("sigmoid",), ("tanh",), ("tanh",))[:functions]
        cell = ops.Cell(kind, activations, reverse=self.pick([True, False]), reset_after=True)
        hidden = unrolled_for_one_length(cell, inputs, "in a test")[0]
        return ops.view(ops.permute(hidden, (1, 0, 2)), *x.shape[:3], width)


MOVES = [
    move for name, move in vars(Net).items() if name not in ("parameter", "broadcast_parameter") and name[0] != "_"
]
SHAPES = (2, 3, 5, 8), (1, 9, 12, 19), (3, 17, 4, 40), (4, 20, 10, 100), (1, 2, 3, 2500), (2, 33, 11, 64)


def assert_close(got, wanted, relative_error):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=relative_error * max(np.abs(wanted).max(), 1e-3))


@pytest.mark.parametrize("seed", range(72))
def test_random_chains(seed):
    net = Net(seed)
    x = Value(SHAPES[seed // len(MOVES) % len(SHAPES)], FLOAT, Role.INPUT, "x")
    y = x * net.broadcast_parameter(x)
    for move in (MOVES[seed % len(MOVES)], *(net.pick(MOVES[:7]) for _ in range(net.pick(range(4))))):
        y = move(net, y)
    graph, data = Graph((x,), {"y": y}), np.float32(net.rng.normal(size=x.shape))
    (wanted,) = evaluate([y], {value: np.float64(value.data) for value in net.parameters} | {x: np.float64(data)})
    assert_close(mt.Model(msfile.write(lower(graph))).predict(data), wanted, 2e-5)

    file = msfile.write(lower(training_graph(graph, [LossSpec("mse", None)], [(mt.SGD(0), set(net.parameters))])))
    labels = np.float32(net.rng.normal(size=y.shape))
    direction = {p: net.rng.normal(size=p.shape) for p in net.parameters}

    def loss(length):
        given = {p: p.data + length * d for p, d in direction.items()} | {x: np.float64(data)}
        return np.square(evaluate([y], given)[0] - labels).mean()

    ways = {"tune": False}, {"threads": 1}, {"threads": 3}
    plain, tuned, shared = (mt.TrainModel(file, **way).gradients(data, labels) for way in ways)
    terms = np.concatenate([(tuned[p.name] * d).ravel() for p, d in direction.items() if p.name in tuned])
    assert abs(terms.sum() - (loss(1e-7) - loss(-1e-7)) / 2e-7) < 1e-3 * np.abs(terms).sum() + 1e-7
    for name, gradient in plain.items():
        assert_close(tuned[name], gradient, 3e-3)
        np.testing.assert_array_equal(shared[name], tuned[name])


@pytest.mark.parametrize("function", [ops.exp, ops.sigmoid, ops.tanh, ops.erf, ops.gelu], ids=lambda op: op.name)
def test_functions_are_accurate_everywhere(function):
    sizes = np.concatenate([np.geomspace(1e-20, 1e30, 500), np.linspace(0, 88.7, 5000)])
    data, x = np.float32([sizes, -sizes]), Value((2, len(sizes)), FLOAT, Role.INPUT, "x")
    with np.errstate(over="ignore"):
        wanted = np.float32(evaluate([function(x)], {x: np.float64(data)})[0])
    found = mt.Model(msfile.write(lower(Graph((x,), {"y": function(x)})))).predict(data)
    np.testing.assert_allclose(found, wanted, rtol=2e-6, atol=5e-7 if function is ops.gelu else 1e-37)


def test_a_layer_norm_and_a_cell_are_each_one_step():
    net, x = Net(0), Value((2, 3, 6, 32), FLOAT, Role.INPUT, "x")
    y = ops.gelu(ops.normalize(x, [3], 1e-5) * net.parameter(32) + net.parameter(32))
    for result, most in (y, 1), (net.recurrent(x), 3 * 6 + 6):
        model = mt.Model(msfile.write(lower(Graph((x,), {"y": result}))))
        run = partial(model.predict, np.ones(x.shape, FLOAT))
        run()
        assert 0 < len(native_of(model).profile(run)) <= most
