"""Rules for the operators that compute. A rule takes the operator and its inputs, with None for one left out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.tflite.file import Operator
from mslite_train.compiler.frontends.tflite.parameters import as_kept
from mslite_train.compiler.ir import FLOAT, Op, Shape, Value, evaluate, literal, require
from mslite_train.formats.tflite_schema import SAME

Rule: TypeAlias = Callable[..., Any]

ACTIVATIONS: dict[int, Callable[[Value], Value]] = {
    0: lambda x: x,
    1: lambda x: ops.clip(x, 0),
    2: lambda x: ops.clip(x, -1, 1),
    3: lambda x: ops.clip(x, 0, 6),
    4: ops.tanh,
}


def numbers(x: Value) -> list[Any]:
    """Those of an input that is a setting."""
    require(not x.depends_on_inputs, "a size or a setting depends on the data, and it has to be a constant")
    require(x.size <= 2**16, f"a setting has {x.size} numbers")
    return list(evaluate([x], {})[0].ravel().tolist())


def _biased(x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


def _dense(op: Operator, x: Value, weights: Value, bias: Value | None = None) -> Value:
    require(not op.options["weights_format"], "its weights are shuffled")
    require(not op.options["spec"], "it has a quantization spec, which is not supported. Use the float32 or int8 file")
    rows = x if op.options["keep_axes"] else ops.view(x, -1, weights.shape[1])
    return _biased(ops.numpy_matmul(rows, weights, flip_b=True), bias)


def _window(op: Operator, size: Shape, image: Shape) -> ops.Window:
    sides = "dhw"[-len(size) :]
    strides, gaps = (tuple(op.options.get(f"{name}_{side}", 1) for side in sides) for name in ("stride", "gap"))
    window = ops.Window(size, strides, gaps, ((0, 0),) * len(size))
    return window.as_same(image) if op.options["padding"] == SAME else window


def _convolution(op: Operator, x: Value, given: Value, bias: Value | None = None) -> Value:
    filters = as_kept(op, given)
    window = _window(op, filters.shape[1:-1], x.shape[1:-1])
    return _biased(ops.convolution(x, filters, window, x.shape[-1] // filters.shape[-1]), bias)


def _transposed(op: Operator, shape: Value, given: Value, x: Value, bias: Value | None = None) -> Value:
    filters, image = as_kept(op, given), tuple(numbers(shape)[1:3])
    window = _window(op, filters.shape[1:3], image)
    sides = zip(x.shape[1:3], window.strides, window.size, image, window.pads, strict=True)
    cuts = tuple((before, (n - 1) * stride + size - before - length) for n, stride, size, length, (before, _) in sides)
    return _biased(ops.transposed_convolution(x, filters, ops.Window(window.size, window.strides, (1, 1), cuts)), bias)


def _pool(kind: Op) -> Rule:
    def rule(op: Operator, x: Value) -> Value:
        return ops.pool(kind, x, _window(op, (op.options["height"], op.options["width"]), x.shape[1:3]))

    return rule


def _reduce(kind: Op) -> Rule:
    def rule(op: Operator, x: Value, axes: Value) -> Value:
        return ops.reduce(kind, x, {ops.axis_of(axis, x.rank) for axis in numbers(axes)}, keep=op.options["keep_axes"])

    return rule


def _extreme(largest: bool) -> Rule:
    def rule(op: Operator, x: Value, along: Value) -> Value:
        (axis,) = numbers(along)
        return ops.cast(ops.squeeze(ops.arg_extreme(x, axis, largest=largest), axis), dtype=op.outputs[0].dtype)

    return rule


def _cumsum(op: Operator, x: Value, along: Value) -> Value:
    axis, reverse = ops.axis_of(numbers(along)[0], x.rank), op.options["reverse"]
    x = ops.padded(x, {axis: (-1, 1) if reverse else (1, -1)}) if op.options["exclusive"] else x
    return ops.cumsum(x, axes=(axis,), reverse=reverse)


def _local_response(op: Operator, x: Value) -> Value:
    channels = np.arange(x.shape[-1])
    near = literal(abs(channels - channels[:, None]) <= op.options["radius"], FLOAT)
    sums = ops.numpy_matmul(ops.square(x), near) * op.options["alpha"] + op.options["bias"]
    return x * ops.constant_power(sums, -op.options["beta"])


def _resize(linear: bool) -> Rule:
    def rule(op: Operator, x: Value, size: Value) -> Value:
        options = {key: op.options[key] for key in ("half_pixels", "corners")}
        return ops.resized(x, tuple(numbers(size)), linear=linear, **options)

    return rule


def _lstm(op: Operator, x: Value, *parts: Value | None) -> Value:
    """Each call starts from a state of zeros. The file has the gates in the order input, forget, cell, output."""
    require(all((*parts[:8], *parts[11:15])), "it lacks a gate")
    require(not any((*parts[8:11], *parts[15:17], *parts[19:])), "it has peepholes, a projection or layer norms")

    def joined(gates: Sequence[Any]) -> Value:
        return ops.join([gates[at] for at in (0, 3, 1, 2)], 0)

    x, clip, squash = (
        x if op.options["time_first"] else ops.move_axis(x, 0, 1),
        op.options["clip"],
        op.options["squash"],
    )

    def step(cell: ops.Cell, fed: Value, hidden: Value, memory: Value) -> list[Value]:
        let_in, let_out, keep, new = ops.split(fed + cell.recurred(hidden), 1, [hidden.shape[1]] * 4)
        memory = ops.sigmoid(keep) * memory + ops.sigmoid(let_in) * ACTIVATIONS[squash](new)
        memory = ops.clip(memory, -clip, clip) if clip > 0 else memory
        return [ops.sigmoid(let_out) * ACTIVATIONS[squash](memory), memory]

    fed, cell = (
        ops.numpy_matmul(x, joined(parts), flip_b=True) + joined(parts[11:]),
        ops.Cell(joined(parts[4:]), None, ()),
    )
    y = ops.unroll(step, cell, fed, [ops.full((x.shape[1], cell.loop.shape[1]), 0, FLOAT)] * 2, None, reverse=False)[0]
    return y if op.options["time_first"] else ops.move_axis(y, 0, 1)


def _floor_divide(a: Value, b: Value) -> Value:
    return ops.floor(a / b) if a.dtype.kind == "f" else (a - ops.modulo(a, b)) / b


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "ADD": ops.add, "SUB": ops.subtract, "MUL": ops.multiply, "DIV": ops.divide, "POW": ops.exponentiate,
    "MAXIMUM": ops.maximum, "MINIMUM": ops.minimum, "FLOOR_MOD": ops.modulo, "FLOOR_DIV": _floor_divide,
    "NEG": ops.negative, "ABS": ops.absolute, "SIGN": ops.sign,
    "SQUARE": lambda x: x * x if x.dtype.kind != "f" else ops.square(x),
    "SQRT": ops.sqrt, "RSQRT": lambda x: 1 / ops.sqrt(x), "EXP": ops.exp, "LOG": ops.log, "SIN": ops.sin,
    "COS": ops.cos, "FLOOR": ops.floor, "CEIL": ops.ceil, "ROUND": ops.rint, "EQUAL": ops.equal,
    "NOT_EQUAL": ops.not_equal, "LESS": ops.less, "LESS_EQUAL": ops.less_equal, "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge, "LOGICAL_AND": ops.minimum, "LOGICAL_OR": ops.maximum,
    "LOGICAL_NOT": ops.logical_not, "SELECT_V2": ops.where, "RELU": ACTIVATIONS[1], "RELU_N1_TO_1": ACTIVATIONS[2],
    "RELU6": ACTIVATIONS[3], "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1), "TANH": ops.tanh, "LOGISTIC": ops.sigmoid,
    "HARD_SWISH": ops.hard_swish, "PRELU": ops.prelu, "ELU": lambda x: ops.elu(x, alpha=1.0),
    "SQUARED_DIFFERENCE": lambda a, b: ops.square(a - b), "ADD_N": lambda *terms: functools.reduce(ops.add, terms),
    "LOG_SOFTMAX": lambda x: ops.log_softmax(x, axes=(x.rank - 1,)), "QUANTIZE": lambda x: x, "DEQUANTIZE": lambda x: x,
    "L2_NORMALIZATION": lambda x: x / ops.maximum(ops.l2_norm(x, [-1]), 1e-6),
}  # fmt: skip


def _plain(function: Callable[..., Value]) -> Rule:
    return lambda op, *inputs: function(*inputs)


RULES: dict[str, Rule] = {
    **{kind: _plain(function) for kind, function in _FUNCTIONS.items()},
    "FULLY_CONNECTED": _dense,
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D"), _convolution),
    "TRANSPOSE_CONV": _transposed,
    "BATCH_MATMUL": lambda op, a, b: ops.matmul(a, b, flips=(op.options["flip_a"], op.options["flip_b"])),
    "MAX_POOL_2D": _pool(ops.max_pool),
    "AVERAGE_POOL_2D": _pool(ops.average_pool),
    "L2_POOL_2D": lambda op, x: ops.sqrt(_pool(ops.average_pool)(op, ops.square(x))),
    "MEAN": _reduce(ops.reduce_mean),
    "SUM": _reduce(ops.reduce_sum),
    "REDUCE_PROD": _reduce(ops.reduce_prod),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_ANY"), _reduce(ops.reduce_max)),
    **dict.fromkeys(("REDUCE_MIN", "REDUCE_ALL"), _reduce(ops.reduce_min)),
    "ARG_MAX": _extreme(True),
    "ARG_MIN": _extreme(False),
    "TOPK_V2": lambda op, x, count: ops.top_k(x, numbers(count)[0], -1),
    "CUMSUM": _cumsum,
    "SOFTMAX": lambda op, x: ops.softmax(x * op.options["beta"], axes=(x.rank - 1,)),
    "LEAKY_RELU": lambda op, x: ops.leaky_relu(x, alpha=op.options["alpha"]),
    "GELU": lambda op, x: ops.tanh_gelu(x) if op.options["approximate"] else ops.gelu(x),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "RESIZE_BILINEAR": _resize(True),
    "RESIZE_NEAREST_NEIGHBOR": _resize(False),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "CAST": lambda op, x: ops.cast(x, dtype=op.outputs[0].dtype),
    "SELECT": lambda op, where, a, b: ops.where(ops.unsqueeze(where, *range(where.rank, a.rank)), a, b),
}
