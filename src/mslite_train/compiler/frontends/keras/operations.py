"""The functions that a functional model calls between its layers: `keras.ops`, and in Keras 2 TensorFlow's.

Each entry of `OPERATIONS` gets the call's arguments, as values and plain numbers, and its keyword arguments. So its
parameters have the names that Keras and TensorFlow use, and sometimes both libraries' names for one argument.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import ACTIVATIONS
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Op, Value, literal, require
from mslite_train.compiler.ir.sizes import examples_of


def _promote(items: Sequence[Any]) -> list[Value]:
    """Return values and plain numbers as values of one type: the widest of boolean, integer and float among them."""
    kinds = {item.dtype.kind if isinstance(item, Value) else np.asarray(item).dtype.kind for item in items}
    dtype: DType = BOOL if kinds == {"b"} else INT
    if "f" in kinds:
        dtype = FLOAT
    return [ops.cast(item, dtype=dtype) if isinstance(item, Value) else literal(item, dtype) for item in items]


def _as_boolean(item: Any) -> Value:
    return ops.cast(_promote([item])[0], dtype=BOOL)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """Return an operation that takes its two operands by position, or under any of the libraries' names for them."""

    def operation(x1: Any = None, x2: Any = None, *, x: Any = None, y: Any = None, b: Any = None) -> Value:
        return function(*_promote([item for item in (x1, x2, x, y, b) if item is not None]))

    return operation


def _on_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(ops.as_float(x))


def _reduction(op: Op, combine: Op | None = None) -> Callable[..., Value]:
    """`combine` applies the argument `initial`, which only a maximum and a minimum have."""

    def operation(x: Value, axis: Any = None, keepdims: bool = False, initial: float | None = None) -> Value:
        y = ops.reduce(op, ops.as_float(x), range(x.rank) if axis is None else np.ravel(axis).tolist(), keep=keepdims)
        return combine(y, float(initial)) if combine and initial is not None else y

    return operation


def _any(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    return _reduction(ops.reduce_max)(_as_boolean(x), axis, keepdims) > 0


def _all(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    return _reduction(ops.reduce_min)(_as_boolean(x), axis, keepdims) > 0


def _along_one_axis(op: Op) -> Callable[..., Value]:
    def operation(x: Value, axis: Any = -1) -> Value:
        require(isinstance(axis, int), f"it works along the axes {axis}, and only one is supported")
        return op(ops.as_float(x), axes=(ops.normalize_axis(axis, x.rank),))

    return operation


def _clip(x: Value, x_min: Any, x_max: Any) -> Value:
    if all(isinstance(bound, int | float | None) for bound in (x_min, x_max)):
        x = _promote([x, x_min or 0, x_max or 0])[0]
        return ops.clip(x, -math.inf if x_min is None else x_min, math.inf if x_max is None else x_max)
    x, low, high = _promote([x, x_min, x_max])
    return ops.minimum(ops.maximum(x, low), high)


def _where(condition: Any, x1: Any = None, x2: Any = None, *, x: Any = None, y: Any = None) -> Value:
    choices = [item for item in (x1, x2, x, y) if item is not None]
    require(len(choices) == 2, "it gives the positions of true values, whose number depends on the data")
    return ops.where(_as_boolean(condition), *_promote(choices))


def _squeeze(x: Value, axis: Any = None) -> Value:
    shape = examples_of(x.shape)
    unit_axes = [position for position, size in enumerate(shape) if size == 1 and position > 0]  # Never the batch.
    return ops.squeeze(x, *(unit_axes if axis is None else np.ravel(axis).tolist()))


def _cast(x: Value, dtype: str) -> Value:
    if "float" in dtype:
        return ops.cast(x, dtype=FLOAT)
    return ops.cast(x, dtype=INT if "int" in dtype else np.dtype(dtype))


def _split(x: Value, indices_or_sections: Any = None, axis: int = 0, num_or_size_splits: Any = None) -> list[Value]:
    """Keras lists the positions of the cuts, and TensorFlow the sizes of the parts, of which one may be -1."""
    sections = indices_or_sections if num_or_size_splits is None else num_or_size_splits
    size = x.shape[axis]
    if isinstance(sections, int):
        require(sections > 0 and not size % sections, f"it cannot split {size} into {sections} parts")
        return ops.split(x, axis, [size // sections] * sections)
    sections = np.ravel(sections).tolist()
    if num_or_size_splits is not None:
        return ops.split(x, axis, [size - sum(sections) - 1 if part == -1 else part for part in sections])
    return [ops.slice_axis(x, axis, slice(*bounds)) for bounds in itertools.pairwise([None, *sections, None])]


def _get_item(x: Value, key: Any) -> Value:
    parts = key if isinstance(key, list) else [key]
    is_basic = all(part is ... or isinstance(part, int | slice | None) for part in parts)
    require(is_basic, "it takes a list or a tensor as an index, and only numbers and slices are supported")
    return ops.basic_index(x, parts)


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": ops.add, "subtract": ops.subtract, "multiply": ops.multiply,
    "power": ops.exponentiate, "pow": ops.exponentiate,
    "maximum": ops.maximum, "minimum": ops.minimum, "matmul": ops.numpy_matmul, "equal": ops.equal,
    "notequal": ops.not_equal, "less": ops.less, "lessequal": ops.less_equal, "greater": operator.gt,
    "greaterequal": operator.ge,
    "logicaland": lambda a, b: ops.minimum(_as_boolean(a), _as_boolean(b)),
    "logicalor": lambda a, b: ops.maximum(_as_boolean(a), _as_boolean(b)),
    "logicalxor": lambda a, b: ops.not_equal(_as_boolean(a), _as_boolean(b)),
    **dict.fromkeys(("divide", "truedivide", "truediv"), lambda a, b: ops.as_float(a) / ops.as_float(b)),
}  # fmt: skip
_REDUCTIONS = {
    "mean": _reduction(ops.reduce_mean),
    "sum": _reduction(ops.reduce_sum),
    "max": _reduction(ops.reduce_max, ops.maximum),
    "min": _reduction(ops.reduce_min, ops.minimum),
    "any": _any,
    "all": _all,
}

# The keys are the functions' names in lower case, without underscores.
OPERATIONS: dict[str, Callable[..., Value | list[Value]]] = {
    **{name.replace("_", ""): _on_floats(function) for name, function in ACTIVATIONS.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{prefix + name: function for name, function in _REDUCTIONS.items() for prefix in ("", "reduce")},
    **{name: _on_floats(getattr(ops, name)) for name in ("square", "sqrt", "exp", "log", "sin", "cos")},
    "negative": lambda x: -x,
    **dict.fromkeys(("abs", "absolute"), lambda x: ops.absolute(x)),
    "logicalnot": lambda x: ops.logical_not(_as_boolean(x)),
    "gelu": lambda x, approximate=False: (ops.tanh_gelu if approximate else ops.gelu)(ops.as_float(x)),
    "leakyrelu": lambda x, negative_slope=0.2, alpha=None: ops.leaky_relu(
        ops.as_float(x), alpha=negative_slope if alpha is None else alpha
    ),
    "elu": lambda x, alpha=1.0: ops.elu(ops.as_float(x), alpha=alpha),
    "celu": lambda x, alpha=1.0: ops.elu(ops.as_float(x) / float(alpha), alpha=1.0) * float(alpha),
    "softmax": _along_one_axis(ops.softmax),
    "logsoftmax": _along_one_axis(ops.log_softmax),
    "clip": _clip,
    "clipbyvalue": lambda x, clip_value_min, clip_value_max: _clip(x, clip_value_min, clip_value_max),
    "split": _split,
    "where": _where,
    "cast": _cast,
    "stopgradient": lambda x: ops.straight_through(x),
    "converttotensor": lambda x, dtype=None, dtype_hint=None: _cast(x, dtype) if dtype else x,
    "zeroslike": lambda x, dtype=None: _cast(ops.full(x.shape, 0, x.dtype), dtype or x.dtype.name),
    "oneslike": lambda x, dtype=None: _cast(ops.full(x.shape, 1, x.dtype), dtype or x.dtype.name),
    **dict.fromkeys(
        ("concatenate", "concat"), lambda xs, axis=0: ops.join([ops.as_float(x) for x in _promote(xs)], axis)
    ),
    "stack": lambda xs, axis=0: ops.stack(_promote(xs), axis),
    "reshape": lambda x, newshape=None, shape=None: ops.view(x, *(newshape or shape)),
    "transpose": lambda x, axes=None, perm=None: ops.permute(x, axes or perm or range(x.rank)[::-1]),
    "expanddims": lambda x, axis: ops.unsqueeze(x, *np.ravel(axis).tolist()),
    "squeeze": _squeeze,
    "getitem": _get_item,
}
