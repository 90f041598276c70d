"""A linear regression as a training graph of any batch size and optimizer, and the same in float64 NumPy."""

import numpy as np

from mslite_train.formats.msfile import Graph, Node, Tensor, write

RATE = 0.05
START = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
OPTIMIZERS = {
    "sgd": {"op": "SGD", "momentum": 0.0},
    "sgd_momentum": {"op": "SGD", "momentum": 0.9, "weight_decay": 0.1},
    "sgd_dampening": {"op": "SGD", "momentum": 0.9, "dampening": 0.3},
    "sgd_nesterov": {"op": "SGD", "momentum": 0.9, "nesterov": True},
    "momentum": {"op": "ApplyMomentum", "momentum": 0.9},
    "adam": {"op": "Adam"},
}
EPSILON = 1e-2  # Large, so that a gradient of the wrong scale shows in Adam's steps.


class Builder:
    def __init__(self):
        self.tensors, self.nodes = [], []

    def tensor(self, name, shape=(), **fields):
        self.tensors.append(Tensor(name, shape, **fields))
        return len(self.tensors) - 1

    def constant(self, name, value, dtype=np.float32):
        self.tensors.append(Tensor(name).with_value(np.array(value, dtype)))
        return len(self.tensors) - 1

    def node(self, name, op, *inputs, **attrs):
        self.nodes.append(Node(name, op, inputs, (self.tensor(name),), attrs))
        return len(self.tensors) - 1

    def graph(self, inputs, outputs):
        return Graph(tuple(self.tensors), tuple(self.nodes), tuple(inputs), tuple(outputs))


def add_update(net, weight, gradient, op, momentum=0.0, **attrs):
    rate, zeros = net.constant("learning_rate", RATE), np.zeros_like(START)
    first = net.constant("moment1", zeros)
    if op in ("SGD", "ApplyMomentum"):
        momentum = net.constant("momentum", momentum)
        sgd = weight, gradient, rate, first, momentum, net.constant("stat", zeros + 1)
        return net.node(
            "optimizer/update", op, *(sgd if op == "SGD" else (weight, first, rate, gradient, momentum)), **attrs
        )
    moments = first, net.constant("moment2", zeros)
    betas, epsilon = [net.constant("beta1", 0.9), net.constant("beta2", 0.99)], net.constant("epsilon", EPSILON)
    if op == "AdamWeightDecay":
        return net.node(
            "optimizer/update", op, weight, *moments, rate, *betas, epsilon, net.constant("decay", 0), gradient
        )
    powers = []
    for number, beta in enumerate(betas):
        power = net.constant(f"power{number}", [1])
        powers.append(net.node(f"optimizer/mul{number}", "MulFusion", power, beta))
        net.node(f"optimizer/assign{number}", "Assign", power, powers[-1])
    return net.node("optimizer/update", op, weight, *moments, *powers, rate, *betas, epsilon, gradient)


def linear_graph(rows, loss_scope="_loss_fn", **optimizer):
    net = Builder()
    x, y, weight = net.tensor("x", (rows, 5)), net.tensor("y", (rows, 3)), net.constant("weight", START)
    output = net.node("dense", "MatMulFusion", x, weight, transpose_b=True)
    error = net.node(f"{loss_scope}/error", "SubFusion", output, y)
    square = net.node(f"{loss_scope}/square", "Square", error)
    loss = net.node(f"{loss_scope}/mean", "ReduceFusion", square, net.constant("axes", [0, 1], np.int32), coeff=1.0)
    dy = net.node("Gradients/dy", "MulFusion", error, net.constant("data-0", [2 / (3 * rows)]))
    gradient = net.node("Gradients/dense", "MatMulFusion", dy, x, transpose_a=True)
    add_update(net, weight, gradient, **(optimizer or OPTIMIZERS["sgd"]))
    return net.graph([x, y], [loss])


def linear_model(rows, **options):
    return write(linear_graph(rows, **options))


def data(seed, rows=32):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 5)).astype(np.float32), rng.normal(size=(rows, 3)).astype(np.float32)


class Reference:
    """PyTorch's formulas, but for Adam's epsilon, which MindSpore adds before the bias correction."""

    def __init__(self, op, momentum=0.0, weight_decay=0.0, dampening=0.0, nesterov=False):
        self.op, self.momentum, self.decay, self.dampening, self.nesterov = (
            op,
            momentum,
            weight_decay,
            dampening,
            nesterov,
        )
        self.weight, self.first, self.second, self.steps, self.rate = START.astype(np.float64), 0, 0, 0, RATE

    def step(self, x, y):
        gradient = 2 * (x @ self.weight.T - y).T @ x / y.size + self.decay * self.weight
        self.steps += 1
        if self.op.startswith("Adam"):
            self.first = 0.9 * self.first + 0.1 * gradient
            self.second = 0.99 * self.second + 0.01 * gradient**2
            correction = np.sqrt(1 - 0.99**self.steps) / (1 - 0.9**self.steps) if self.op == "Adam" else 1
            change = correction * self.first / (np.sqrt(self.second) + EPSILON)
        else:
            self.first = gradient if self.steps == 1 else self.momentum * self.first + (1 - self.dampening) * gradient
            change = gradient + self.momentum * self.first if self.nesterov else self.first
        self.weight = self.weight - self.rate * change
