"""The small classifiers that `mslite-train benchmark` times. They have random weights, and need no files."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import FLOAT, Graph, Role, Shape, Value, constant
from mslite_train.compiler.objective import parse_losses
from mslite_train.compiler.optimizers import Adam
from mslite_train.compiler.pipeline import training_graph
from mslite_train.formats import msfile

_CLASSES = 10
_EPSILON = 1e-5


class _Layers:
    """Builds layers, and gives each its own parameters. Images have their channels last."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._constant_count = 0

    def _constant(self, values: np.typing.ArrayLike, role: Role = Role.PARAMETER) -> Value:
        self._constant_count += 1
        return constant(f"weight_{self._constant_count}", np.asarray(values, FLOAT), role)

    def weights(self, outputs: int, *inputs: int) -> Value:
        return self._constant(self._random.normal(0, math.prod(inputs) ** -0.5, (outputs, *inputs)))

    def vector(self, length: int, fill: float, role: Role = Role.PARAMETER) -> Value:
        return self._constant(np.full(length, fill), role)

    def dense(self, x: Value, units: int) -> Value:
        return ops.numpy_matmul(x, self.weights(units, x.shape[-1]), flip_b=True) + self.vector(units, 0)

    def layer_norm(self, x: Value) -> Value:
        return ops.normalize(x, [-1], _EPSILON, self.vector(x.shape[-1], 1), self.vector(x.shape[-1], 0))

    def conv_and_norm(self, x: Value, channels: int, size: int, *, stride: int = 1, groups: int = 1) -> Value:
        window = ops.Window((size, size), (stride, stride), (1, 1), ((size // 2, size // 2),) * 2)
        y = ops.convolution(x, self.weights(channels, size, size, x.shape[-1] // groups), window, groups)
        scale, shift = self.vector(channels, 1), self.vector(channels, 0)
        mean, variance = self.vector(channels, 0, Role.STATISTIC), self.vector(channels, 1, Role.STATISTIC)
        return ops.batch_normalization(y, scale, shift, mean, variance, epsilon=_EPSILON, momentum=0.1)


def _average(x: Value, *axes: int) -> Value:
    return ops.squeeze(ops.reduce_mean(x, axes=axes), *axes)


def _resnet(layers: _Layers, images: Value) -> Value:
    x = ops.relu(layers.conv_and_norm(images, 16, 3))
    for channels, stride in (16, 1), (32, 2), (64, 2):
        shortcut = x if stride == 1 else layers.conv_and_norm(x, channels, 1, stride=stride)
        hidden = ops.relu(layers.conv_and_norm(x, channels, 3, stride=stride))
        x = ops.relu(layers.conv_and_norm(hidden, channels, 3) + shortcut)
    return _average(x, 1, 2)


def _mobilenet(layers: _Layers, images: Value) -> Value:
    x = ops.relu6(layers.conv_and_norm(images, 16, 3, stride=2))
    for channels, stride in (24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1):
        width = 4 * x.shape[-1]
        hidden = ops.relu6(layers.conv_and_norm(x, width, 1))
        hidden = ops.relu6(layers.conv_and_norm(hidden, width, 3, stride=stride, groups=width))
        y = layers.conv_and_norm(hidden, channels, 1)
        x = x + y if stride == 1 else y
    return _average(x, 1, 2)


def _self_attention(layers: _Layers, x: Value, heads: int) -> Value:
    samples, tokens, width = x.shape
    swap = 0, 2, 1, 3
    queries, keys, values = (
        ops.permute(ops.view(layers.dense(x, width), samples, tokens, heads, -1), swap) for _ in range(3)
    )
    attended = ops.attend(ops.AttentionInputs(queries, keys, values), scale=(width // heads) ** -0.5)
    return layers.dense(ops.view(ops.permute(attended, swap), *x.shape), width)


def _transformer(layers: _Layers, tokens: Value, width: int = 128) -> Value:
    x = layers.dense(tokens, width)
    for _ in range(2):
        x = layers.layer_norm(x + _self_attention(layers, x, heads=4))
        x = layers.layer_norm(x + layers.dense(ops.relu(layers.dense(x, 4 * width)), width))
    return _average(x, 1)


def _lstm(layers: _Layers, sequences: Value, units: int = 96) -> Value:
    width = ops.GATE_COUNTS["lstm"] * units
    inputs = ops.RecurrentInputs(
        ops.move_axis(sequences, 1, 0),
        input_weights=layers.weights(width, sequences.shape[-1]),
        recurrent_weights=layers.weights(width, units),
        bias=layers.vector(width, 0),
    )
    _, last_hidden, _ = ops.recurrent_layer(ops.Cell("lstm", (("sigmoid",), ("tanh",), ("tanh",))), inputs)
    return last_hidden


# By title, the shape of a sample, and the function that computes the features for the last layer.
NETS: dict[str, tuple[Shape, Callable[[_Layers, Value], Value]]] = {
    "ResNet-8": ((32, 32, 3), _resnet),
    "Small MobileNet": ((96, 96, 3), _mobilenet),
    "Transformer": ((32, 64), _transformer),
    "LSTM": ((128, 9), _lstm),
}


def _network(title: str, batch_size: int) -> Graph:
    shape, features_of = NETS[title]
    layers = _Layers()
    x = Value((batch_size, *shape), FLOAT, Role.INPUT, "x")
    return Graph((x,), {"scores": layers.dense(features_of(layers, x), _CLASSES)}, batch_axes={"x": 0, "scores": 0})


def training_file(title: str, batch_size: int) -> bytes:
    """Return that net as a .ms file that trains all its parameters, with cross-entropy and Adam."""
    network = _network(title, batch_size)
    groups = [(Adam(), set(network.constants(Role.PARAMETER).values()))]
    return msfile.write(lower(training_graph(network, parse_losses("cross_entropy", None, None), groups)))


def inference_file(title: str) -> bytes:
    """Return that net as a .ms file that predicts one sample."""
    return msfile.write(lower(_network(title, 1)))
