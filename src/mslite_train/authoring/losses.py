"""The losses, with PyTorch's definitions and from the operators that MindSpore builds them of."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.msfile import Node, Tensor
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import FLOAT32, INT32, Activation, ReduceMode
from mslite_train.msfile.roles import BACKWARD_NAME, VIEWS
from mslite_train.msfile.structure import Shape

# The least that float32 can tell from 0, and from 1.
_TINY, _EPSILON = 1e-37, 2.0**-24


@dataclass(frozen=True)
class Loss:
    """Tensors. The reverse pass starts at `start`, with `gradient`."""

    labels: int
    value: int
    start: int
    gradient: int


def _begin(b: Builder, name: str, shape: Shape, code: int = FLOAT32) -> int:
    b.scope = f"Default/_loss_fn-{name}"
    return b.tensor(Tensor("labels", shape, code))


def _turn_back(b: Builder) -> None:
    b.scope = f"{BACKWARD_NAME}/{b.scope}"


def _mean(b: Builder, x: int) -> int:
    return b.reduce(x, range(len(b.shape(x))), ReduceMode.MEAN, keep=False)


def _log(b: Builder, probabilities: int, least: float = _TINY) -> int:
    return b.emit("Log", b.emit("Maximum", probabilities, least))


def _ending(b: Builder, output: int) -> list[Node]:
    """The last node that computes something, and those after it, which only move its result."""
    producers = b.graph().producers()
    nodes = [producers[output]]
    while nodes[0].op in VIEWS and nodes[0].inputs[0] in producers:
        nodes.insert(0, producers[nodes[0].inputs[0]])
    return nodes


def _logits(b: Builder, ending: list[Node]) -> int:
    """What the output would be without its softmax or sigmoid.

    A model predicts what its loss reads, so the loss reads the probabilities. The gradient is more exact from here.
    """
    result = ending[0].inputs[0]
    for node in ending[1:]:
        result = b.emit(node.op, result, *node.inputs[1:], **node.attrs)
    return result


def _class_axis(b: Builder, ending: list[Node]) -> int:
    """PyTorch's is 1, but a softmax or a layer that is channels last shows where the classes are."""
    last, rank = ending[-1], len(b.shape(ending[-1].outputs[0]))
    if last.op in ("Softmax", "LogSoftmax"):
        return int(np.ravel(last.attrs["axis"])[0]) % rank
    return rank - 1 if last.op in ("MatMulFusion", "FullConnection", "BiasAdd", "Conv2DFusion") else 1


def _cross_entropy(b: Builder, output: int) -> Loss:
    shape, ending = b.shape(output), _ending(b, output)
    if len(shape) < 2 or shape[axis := _class_axis(b, ending)] < 2:
        raise ModelError(
            f"cross-entropy needs two classes or more for each row, and the output has the shape {shape}. "
            "For a single score, use loss='binary_cross_entropy'"
        )
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    moved, rows = [shape[at] for at in order], math.prod(shape) // shape[axis]
    labels = _begin(b, "SoftmaxCrossEntropyWithLogits", tuple(moved[:-1]), INT32)
    flat_labels = b.reshape(labels, (rows,))

    def entropy(logits: int, *, is_grad: bool) -> int:
        flat = b.reshape(b.transpose(logits, order), (rows, shape[axis]))
        return b.emit("SparseSoftmaxCrossEntropyWithLogits", flat, flat_labels, is_grad=is_grad)

    last = ending[0]
    softmax = last.op == "Softmax" and b.shape(last.inputs[0])[last.attrs["axis"][0]] == shape[axis]
    value = entropy(_log(b, output) if softmax else output, is_grad=False)
    _turn_back(b)
    start = _logits(b, ending) if softmax else output
    gradient = b.reshape(entropy(start, is_grad=True), moved)
    return Loss(labels, value, start, b.transpose(gradient, map(order.index, range(len(order)))))


def _binary_cross_entropy(b: Builder, output: int) -> Loss:
    ending, labels = _ending(b, output), _begin(b, "BCEWithLogitsLoss", b.shape(output))
    sigmoid = ending[0].op == "Activation" and ending[0].attrs["activation_type"] == Activation.SIGMOID
    logits = b.sub(_log(b, output), _log(b, b.sub(1.0, output), _EPSILON)) if sigmoid else output
    value = _mean(b, b.emit("SigmoidCrossEntropyWithLogits", logits, labels))
    _turn_back(b)
    start = _logits(b, ending) if sigmoid else output
    error = b.sub(b.activation(start, Activation.SIGMOID), labels)
    return Loss(labels, value, start, b.mul(error, 1 / b.values[output].size))


def _squared_error(b: Builder, output: int) -> Loss:
    labels = _begin(b, "MSELoss", b.shape(output))
    error = b.sub(output, labels)
    value = _mean(b, b.emit("Square", error))
    _turn_back(b)
    return Loss(labels, value, output, b.mul(error, 2 / b.values[output].size))


def _absolute_error(b: Builder, output: int) -> Loss:
    labels = _begin(b, "L1Loss", b.shape(output))
    error = b.sub(output, labels)
    value = _mean(b, b.emit("Abs", error))
    _turn_back(b)
    above, below = (b.compare(op, error, 0.0) for op in ("Greater", "Less"))
    return Loss(labels, value, output, b.mul(b.sub(above, below), 1 / b.values[output].size))


LOSSES: dict[str, Callable[[Builder, int], Loss]] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": _squared_error,
    "l1": _absolute_error,
}
