"""Arithmetic between the layers of a functional model: `keras.ops`, and in Keras 2 TensorFlow's functions.

Each gets its arguments as values and plain numbers, and its options as keywords.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train import ops
from mslite_train.frontends.keras.activations import ACTIVATIONS
from mslite_train.ir import FLOAT, INT, Op, Value, literal, need


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def operation(x1: Any = None, x2: Any = None, *, x: Any = None, y: Any = None) -> Value:
        pair = [item for item in (x1, x2, x, y) if item is not None]
        dtypes = {item.dtype for item in pair if isinstance(item, Value)}
        dtype = dtypes.pop() if len(dtypes) == 1 and all(isinstance(n, Value | int) for n in pair) else FLOAT
        return function(*(ops.cast(n, dtype=dtype) if isinstance(n, Value) else literal(n, dtype) for n in pair))

    return operation


def _reduction(op: Op) -> Callable[..., Value]:
    def operation(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
        return ops.reduce(op, ops.real(x), range(x.rank) if axis is None else np.ravel(axis).tolist(), keep=keepdims)

    return operation


def _squeeze(x: Value, axis: Any = None) -> Value:
    ones = [at for at, size in enumerate(x.shape) if size == 1 and at]
    return ops.squeeze(x, *(ones if axis is None else np.ravel(axis).tolist()))


def _cast(x: Value, dtype: str) -> Value:
    return ops.cast(x, dtype=FLOAT if "float" in dtype else INT if "int" in dtype else np.dtype(dtype))


def _join(xs: Sequence[Value], axis: int = 0) -> Value:
    return ops.join([ops.real(x) for x in xs], axis)


def _split(x: Value, indices_or_sections: Any = None, axis: int = 0, num_or_size_splits: Any = None) -> list[Value]:
    """Keras lists the places of the cuts, and TensorFlow the sizes of the parts."""
    given, size = num_or_size_splits or indices_or_sections, x.shape[axis]
    if isinstance(given, int):
        need(0 < given <= size, f"it cannot split {size} into {given} parts")
        return ops.split(x, axis, [size // given] * given)
    return ops.split(x, axis, num_or_size_splits or np.diff([0, *given, size]).tolist())


def _item(x: Value, key: Any) -> Value:
    return ops.subscripted(x, key if isinstance(key, list) else [key])


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": ops.add, "subtract": ops.subtract, "multiply": ops.multiply, "power": ops.raised, "pow": ops.raised,
    "maximum": ops.maximum, "minimum": ops.minimum, "matmul": ops.product, "equal": ops.equal,
    "notequal": ops.not_equal, "less": ops.less, "lessequal": ops.less_equal, "greater": operator.gt,
    "greaterequal": operator.ge, "logicaland": ops.minimum, "logicalor": ops.maximum,
    **dict.fromkeys(("divide", "truedivide", "truediv"), lambda a, b: ops.real(a) / ops.real(b)),
}  # fmt: skip
_REDUCTIONS = {"mean": ops.reduce_mean, "sum": ops.reduce_sum, "max": ops.reduce_max, "min": ops.reduce_min}

# By their names in lower case, without underscores.
OPERATIONS: dict[str, Callable[..., Value | list[Value]]] = {
    **{name.replace("_", ""): function for name, function in ACTIVATIONS.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{prefix + name: _reduction(op) for name, op in _REDUCTIONS.items() for prefix in ("", "reduce")},
    **{name: getattr(ops, name) for name in ("negative", "absolute", "square", "sqrt", "exp", "log", "sin", "cos")},
    "abs": ops.absolute,
    "logicalnot": ops.logical_not,
    "any": lambda x, **options: _reduction(ops.reduce_max)(ops.absolute(ops.real(x)), **options) > 0,
    "gelu": lambda x, approximate=False: ops.tanh_gelu(x) if approximate else ops.gelu(x),
    "leakyrelu": lambda x, negative_slope=0.2, alpha=None: ops.leaky_relu(
        x, alpha=negative_slope if alpha is None else alpha
    ),
    "elu": lambda x, alpha=1.0: ops.elu(x, alpha=alpha),
    "softmax": lambda x, axis=-1: ops.softmax(x, axes=(ops.axis_of(axis, x.rank),)),
    "clip": lambda x, x_min, x_max: ops.clip(x, x_min, x_max),
    "clipbyvalue": lambda x, clip_value_min, clip_value_max: ops.clip(x, clip_value_min, clip_value_max),
    "split": _split,
    "where": ops.where,
    "cast": _cast,
    "stopgradient": ops.stand_in,
    "converttotensor": lambda x, dtype=None, **_: _cast(x, dtype) if dtype else x,
    "zeroslike": lambda x, dtype=None: _cast(ops.full(x.shape, 0, x.dtype), dtype or x.dtype.name),
    "oneslike": lambda x, dtype=None: _cast(ops.full(x.shape, 1, x.dtype), dtype or x.dtype.name),
    "concatenate": _join,
    "concat": _join,
    "stack": lambda xs, axis=0: ops.stack(xs, axis),
    "reshape": lambda x, newshape=None, shape=None: ops.view(x, *(newshape or shape)),
    "transpose": lambda x, axes=None, perm=None: ops.permute(x, axes or perm or range(x.rank)[::-1]),
    "expanddims": lambda x, axis: ops.unsqueeze(x, *np.ravel(axis).tolist()),
    "squeeze": _squeeze,
    "getitem": _item,
}
