"""The operators that losses are made of, in NumPy. A rule takes the node's attributes and its inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mslite_train.msfile.enums import DTYPES, Activation, ReduceMode
from mslite_train.msfile.flatbuffer import Table
from mslite_train.runtime.arrays import Array

Rule: TypeAlias = Callable[..., Any]

SPARSE, DENSE = "SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"
BINARY = "SigmoidCrossEntropyWithLogits"

REDUCTIONS: dict[int, Rule] = {ReduceMode.MEAN: np.mean, ReduceMode.SUM: np.sum}
ACTIVATIONS: dict[int, Rule] = {
    Activation.RELU: lambda _, x: np.maximum(x, 0),
    Activation.SIGMOID: lambda _, x: np.exp(-np.logaddexp(0, -x)),
    Activation.HARD_TANH: lambda attrs, x: np.clip(x, attrs["min_val"], attrs["max_val"]),
}


def _log_softmax(x: Array, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _sparse(_: Table, logits: Array, labels: Array) -> Any:
    return -np.take_along_axis(_log_softmax(logits), labels.reshape(-1, 1).astype(int), axis=-1).mean()


def _dense(_: Table, logits: Array, labels: Array) -> Any:
    return -np.where(labels != 0, labels * _log_softmax(logits), 0).sum(-1, keepdims=True)


def reduced_axes(x: Array, axes: Array | None = None) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axes is None or not axes.size else tuple(int(axis) % x.ndim for axis in axes.flat)


def _reduce(attrs: Table, x: Array, axes: Array | None = None) -> Any:
    return REDUCTIONS[attrs["mode"]](x, reduced_axes(x, axes), keepdims=bool(attrs["keep_dims"]))


def _one_hot(attrs: Table, indices: Array, depth: Array, *values: Array) -> Any:
    on, off = (values[0], values[1]) if len(values) == 2 else values[0].reshape(-1)[::-1]
    return np.moveaxis(np.where(indices[..., None] == np.arange(depth.item()), on, off), -1, attrs["axis"])


def _cast(_: Table, x: Array, code: Array) -> Array:
    return x.astype(np.float64 if DTYPES[code.item()].kind == "f" else DTYPES[code.item()])


def _plain(function: Rule) -> Rule:
    return lambda _, *inputs: function(*inputs)


RULES: dict[str, Rule] = {
    SPARSE: _sparse,
    DENSE: _dense,
    BINARY: lambda _, logits, labels: np.logaddexp(0, logits) - logits * labels,
    "SmoothL1Loss": lambda attrs, x, y: np.where(
        (gap := abs(x - y)) < attrs["beta"], gap * gap / (2 * attrs["beta"]), gap - attrs["beta"] / 2
    ),
    "Abs": _plain(np.abs),
    "Activation": lambda attrs, x: ACTIVATIONS[attrs["activation_type"]](attrs, x),
    "AddFusion": _plain(np.add),
    "Cast": _cast,
    "Clip": lambda attrs, x, *bounds: np.clip(x, *(bounds or (attrs["min"], attrs["max"]))),
    "DivFusion": _plain(np.divide),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, axis.item()),
    "Log": _plain(np.log),
    "LogSoftmax": lambda attrs, x: _log_softmax(x, attrs["axis"]),
    "Maximum": _plain(np.maximum),
    "Minimum": _plain(np.minimum),
    "MulFusion": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "OneHot": _one_hot,
    "RealDiv": _plain(np.divide),
    "ReduceFusion": _reduce,
    "Reshape": lambda _, x, shape: x.reshape([int(size) or x.shape[axis] for axis, size in enumerate(shape.flat)]),
    "Softmax": lambda attrs, x: np.exp(_log_softmax(x, attrs["axis"][0])),
    "Square": _plain(np.square),
    "SquaredDifference": lambda _, x, y: np.square(x - y),
    "SubFusion": _plain(np.subtract),
    "Transpose": _plain(np.transpose),
}

# For each classification loss, whether each prediction is right.
HITS: dict[str, Rule] = {
    SPARSE: lambda logits, labels: logits.argmax(-1) == labels.reshape(-1),
    DENSE: lambda logits, labels: logits.argmax(-1) == labels.argmax(-1),
    BINARY: lambda logits, labels: (logits > 0) == (labels > 0.5),
}
