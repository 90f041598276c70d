"""The rules for the TFLite operators that compute: layers, element-wise operators and reductions.

A rule takes the operator and its inputs, with None for one that is left out, and returns its output or outputs. The
importer applies the operator's fused activation. Images have their channels last, as in the compiler.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import add_bias, as_rule
from mslite_train.compiler.frontends.quantized_ranges import as_quantized, float_range, rounding_of
from mslite_train.compiler.frontends.tflite.file import Operator
from mslite_train.compiler.frontends.tflite.parameters import filters_in_kernel_layout
from mslite_train.compiler.frontends.tflite.variables import SVDF_MEMORY_POSITION
from mslite_train.compiler.ir import FLOAT, Op, Shape, Value, literal, require
from mslite_train.compiler.ir.sizes import example_of
from mslite_train.formats.tflite_schema import SAME

Rule: TypeAlias = Callable[..., Any]

_MAX_SETTING_SIZE = 2**16
_CELL_STATE_POSITION = 19  # Among the inputs of a fused LSTM.
# The format's codes for fused activations.
NO_ACTIVATION, _RELU, _RELU_N1_TO_1, _RELU6, _TANH = range(5)
ACTIVATIONS: dict[int, Callable[[Value], Value]] = {
    NO_ACTIVATION: lambda x: x,
    _RELU: lambda x: ops.clip(x, 0),
    _RELU_N1_TO_1: lambda x: ops.clip(x, -1, 1),
    _RELU6: lambda x: ops.clip(x, 0, 6),
    _TANH: ops.tanh,
}
_LSTM_ACTIVATIONS: dict[int, ops.NamedActivation] = {
    NO_ACTIVATION: ("affine", 1.0, 0.0),
    _RELU: ("relu",),
    _RELU_N1_TO_1: ("clip", -1.0, 1.0),
    _RELU6: ("clip", 0.0, 6.0),
    _TANH: ("tanh",),
}


def constant_list(x: Value) -> list[Any]:
    """Return the numbers of an input that has to be known before a run, such as a shape or a list of axes.

    They may be dynamic sizes.
    """
    require(not x.depends_on_inputs, "a size or a setting depends on the data, and it has to be a constant")
    require(example_of(x.size) <= _MAX_SETTING_SIZE, f"a setting has {x.size} numbers")
    return list(ops.sizes_in(x).ravel().tolist())


def _dense(op: Operator, x: Value, weights: Value, bias: Value | None = None) -> Value:
    require(not op.options["weights_format"], "its weights are shuffled")
    require(not op.options["spec"], "it has a quantization spec, which is not supported. Use the float32 or int8 file")
    if not op.options["keep_axes"]:
        x = ops.view(x, -1, weights.shape[1])
    return add_bias(ops.numpy_matmul(x, weights, flip_b=True), bias)


def _window(op: Operator, size: Shape, image_size: Shape) -> ops.Window:
    axis_letters = "dhw"[-len(size) :]  # The options are named after depth, height and width.
    strides = tuple(op.options.get(f"stride_{letter}", 1) for letter in axis_letters)
    dilations = tuple(op.options.get(f"gap_{letter}", 1) for letter in axis_letters)
    window = ops.Window(size, strides, dilations, ((0, 0),) * len(size))
    return window.with_same_pads(image_size) if op.options["padding"] == SAME else window


def _convolution(op: Operator, x: Value, filters: Value, bias: Value | None = None) -> Value:
    filters = filters_in_kernel_layout(op, filters)
    window = _window(op, filters.shape[1:-1], x.shape[1:-1])
    groups = x.shape[-1] // filters.shape[-1]
    return add_bias(ops.convolution(x, filters, window, groups), bias)


def _transposed_convolution(
    op: Operator, output_shape: Value, filters: Value, x: Value, bias: Value | None = None
) -> Value:
    filters = filters_in_kernel_layout(op, filters)
    output_size = tuple(constant_list(output_shape)[1:3])
    # This is the window of the convolution that leads from the output back to `x`. Its pads are cropped off.
    window = _window(op, filters.shape[1:3], output_size)
    crops = []
    for length, stride, size, output_length, (before, _) in zip(
        x.shape[1:3], window.strides, window.size, output_size, window.pads, strict=True
    ):
        full_length = (length - 1) * stride + size
        crops.append((before, full_length - before - output_length))
    window = ops.Window(window.size, window.strides, (1, 1), tuple(crops))
    return add_bias(ops.transposed_convolution(x, filters, window), bias)


def _pool(pool_op: Op) -> Rule:
    def rule(op: Operator, x: Value) -> Value:
        return ops.pool(pool_op, x, _window(op, (op.options["height"], op.options["width"]), x.shape[1:3]))

    return rule


def _reduce(reduction: Op) -> Rule:
    def rule(op: Operator, x: Value, axes_input: Value) -> Value:
        axes = {ops.normalize_axis(axis, x.rank) for axis in constant_list(axes_input)}
        return ops.reduce(reduction, x, axes, keep=op.options["keep_axes"])

    return rule


def _arg_extreme(*, largest: bool) -> Rule:
    def rule(op: Operator, x: Value, axis_input: Value) -> Value:
        (axis,) = constant_list(axis_input)
        indices = ops.squeeze(ops.arg_extreme(x, axis, largest=largest), axis)
        return ops.cast(indices, dtype=op.outputs[0].dtype)

    return rule


def _cumsum(op: Operator, x: Value, axis_input: Value) -> Value:
    axis = ops.normalize_axis(constant_list(axis_input)[0], x.rank)
    reverse = op.options["reverse"]
    if op.options["exclusive"]:  # Shifting by one leaves each entry's own value out of its sum.
        x = ops.pad_or_crop(x, {axis: (-1, 1) if reverse else (1, -1)})
    return ops.cumsum(x, axes=(axis,), reverse=reverse)


def _local_response_norm(op: Operator, x: Value) -> Value:
    channels = np.arange(x.shape[-1])
    is_neighbour = literal(abs(channels - channels[:, None]) <= op.options["radius"], FLOAT)
    base = ops.numpy_matmul(ops.square(x), is_neighbour) * op.options["alpha"] + op.options["bias"]
    return x * ops.constant_power(base, -op.options["beta"])


def _resize(*, linear: bool) -> Rule:
    def rule(op: Operator, x: Value, size_input: Value) -> Value:
        size = tuple(constant_list(size_input))
        return ops.resize_images(
            x, size, linear=linear, half_pixels=op.options["half_pixels"], corners=op.options["corners"]
        )

    return rule


def _lstm(op: Operator, x: Value, *others: Value | None) -> Value:
    """The layer starts from zeros here. `stateful.py` gives it the state that its two variable tensors keep."""
    input_weights = others[0:4]
    recurrent_weights = others[4:8]
    peepholes = others[8:11]
    biases = others[11:15]
    projection = others[15:17]
    layer_norms = others[19:]
    require(all((*input_weights, *recurrent_weights, *biases)), "it lacks a gate")
    require(not any((*peepholes, *projection, *layer_norms)), "it has peepholes, a projection or layer norms")
    activation = _LSTM_ACTIVATIONS[op.options["squash"]]
    hidden_params = op.outputs[0].quantized
    cell = ops.Cell(
        "lstm",
        (("sigmoid",), activation, activation),
        gate_order="ifco",
        cell_clip=_cell_limit(op),
        hidden_rounding=rounding_of(*astuple(hidden_params)) if hidden_params else (),
    )
    time_first = op.options["time_first"]
    if not time_first:
        x = ops.move_axis(x, 0, 1)
    weights = (ops.join([gate for gate in gates if gate], 0) for gates in (input_weights, recurrent_weights, biases))
    y, *_ = ops.recurrent_layer(cell, ops.RecurrentInputs(x, *weights))
    return y if time_first else ops.move_axis(y, 0, 1)


def _cell_limit(lstm: Operator) -> float:
    """Return the largest magnitude of the cell state, or 0 for any. One in int16 saturates at the end of its range."""
    limits = [lstm.options["clip"]]
    cell_state = lstm.inputs[_CELL_STATE_POSITION]
    if cell_state and cell_state.quantized:
        limits.append(float_range(*astuple(cell_state.quantized))[1])
    return min((limit for limit in limits if limit > 0), default=0.0)


def next_svdf_memory(op: Operator, x: Value, feature_weights: Value, memory: Value) -> Value:
    """Return an SVDF's memory after this call. It has each filter's last results, from the oldest to the newest."""
    newest = ops.numpy_matmul(x, feature_weights, flip_b=True)
    stored = op.inputs[SVDF_MEMORY_POSITION]
    if stored and stored.quantized:
        require(not stored.quantized.zero, "its memory has a zero point")
        newest = as_quantized(newest, *astuple(stored.quantized))
    history = ops.view(memory, *newest.shape, -1)
    kept = ops.narrow(history, 2, 1, history.shape[2] - 1)
    return ops.view(ops.join([kept, ops.unsqueeze(newest, 2)], 2), *memory.shape)


def _svdf(
    op: Operator, x: Value, feature_weights: Value, time_weights: Value, bias: Value | None, memory: Value
) -> Value | list[Value]:
    """`memory` has this call's input already. Each unit sums `rank` filters over their memory."""
    weighted = ops.view(memory, x.shape[0], *time_weights.shape) * time_weights
    by_unit = ops.view(weighted, x.shape[0], -1, op.options["rank"] * time_weights.shape[1])
    y = add_bias(ops.reduce(ops.reduce_sum, by_unit, [2], keep=False), bias)
    # The integer kernel ignores its fused activation, which the importer does not apply to a list.
    return [y] if op.outputs[0].quantized else y


def _select(op: Operator, condition: Value, a: Value, b: Value) -> Value:
    """Unlike that of SELECT_V2, its condition lines up with the first axes."""
    return ops.where(ops.unsqueeze(condition, *range(condition.rank, a.rank)), a, b)


def _on_sizes(function: Callable[[Any, Any], Any], otherwise: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """Return a division that folds to dynamic sizes if its operands are such. Its general form would need guards."""

    def divide(a: Value, b: Value) -> Value:
        is_list = a.size_entries is not None and b.size_entries is not None
        if is_list and (a.is_size_constant or b.is_size_constant):
            return literal(np.asarray(function(a.size_entries, b.size_entries), object), a.dtype)
        return otherwise(a, b)

    return divide


def _floor_divide(a: Value, b: Value) -> Value:
    return ops.floor(a / b) if a.dtype.kind == "f" else (a - ops.modulo(a, b)) / b


# The operators that have no options besides a fused activation.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "ADD": ops.add, "SUB": ops.subtract, "MUL": ops.multiply, "DIV": ops.divide, "POW": ops.exponentiate,
    "MAXIMUM": ops.maximum, "MINIMUM": ops.minimum,
    "FLOOR_MOD": _on_sizes(operator.mod, ops.modulo), "FLOOR_DIV": _on_sizes(operator.floordiv, _floor_divide),
    "NEG": ops.negative, "ABS": ops.absolute, "SIGN": ops.sign, "SQRT": ops.sqrt, "EXP": ops.exp, "LOG": ops.log,
    "SIN": ops.sin, "COS": ops.cos, "FLOOR": ops.floor, "CEIL": ops.ceil, "ROUND": ops.rint,
    "EQUAL": ops.equal, "NOT_EQUAL": ops.not_equal, "LESS": ops.less, "LESS_EQUAL": ops.less_equal,
    "GREATER": operator.gt, "GREATER_EQUAL": operator.ge,
    "LOGICAL_AND": ops.minimum, "LOGICAL_OR": ops.maximum, "LOGICAL_NOT": ops.logical_not, "SELECT_V2": ops.where,
    "RELU": ACTIVATIONS[_RELU], "RELU_N1_TO_1": ACTIVATIONS[_RELU_N1_TO_1], "RELU6": ACTIVATIONS[_RELU6],
    "TANH": ops.tanh, "LOGISTIC": ops.sigmoid, "HARD_SWISH": ops.hard_swish, "PRELU": ops.prelu,
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "ELU": lambda x: ops.elu(x, alpha=1.0),
    "SQUARE": lambda x: ops.square(x) if x.dtype.kind == "f" else x * x,
    "RSQRT": lambda x: 1 / ops.sqrt(x),
    "SQUARED_DIFFERENCE": lambda a, b: ops.square(a - b),
    "ADD_N": lambda *terms: functools.reduce(ops.add, terms),
    "LOG_SOFTMAX": lambda x: ops.log_softmax(x, axes=(x.rank - 1,)),
    "L2_NORMALIZATION": lambda x: x / ops.maximum(ops.l2_norm(x, [-1]), 1e-6),
    # Quantized tensors are floats here, which the importer clips to their range.
    "QUANTIZE": lambda x: x,
    "DEQUANTIZE": lambda x: x,
}  # fmt: skip


RULES: dict[str, Rule] = {
    **{kind: as_rule(function) for kind, function in _FUNCTIONS.items()},
    "FULLY_CONNECTED": _dense,
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D"), _convolution),
    "TRANSPOSE_CONV": _transposed_convolution,
    "BATCH_MATMUL": lambda op, a, b: ops.matmul(a, b, flips=(op.options["flip_a"], op.options["flip_b"])),
    "MAX_POOL_2D": _pool(ops.max_pool),
    "AVERAGE_POOL_2D": _pool(ops.average_pool),
    "L2_POOL_2D": lambda op, x: ops.sqrt(_pool(ops.average_pool)(op, ops.square(x))),
    "MEAN": _reduce(ops.reduce_mean),
    "SUM": _reduce(ops.reduce_sum),
    "REDUCE_PROD": _reduce(ops.reduce_prod),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_ANY"), _reduce(ops.reduce_max)),
    **dict.fromkeys(("REDUCE_MIN", "REDUCE_ALL"), _reduce(ops.reduce_min)),
    "ARG_MAX": _arg_extreme(largest=True),
    "ARG_MIN": _arg_extreme(largest=False),
    "TOPK_V2": lambda op, x, count: ops.top_k(x, constant_list(count)[0], -1),
    "CUMSUM": _cumsum,
    "SOFTMAX": lambda op, x: ops.softmax(x * op.options["beta"], axes=(x.rank - 1,)),
    "LEAKY_RELU": lambda op, x: ops.leaky_relu(x, alpha=op.options["alpha"]),
    "GELU": lambda op, x: ops.tanh_gelu(x) if op.options["approximate"] else ops.gelu(x),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_norm,
    "RESIZE_BILINEAR": _resize(linear=True),
    "RESIZE_NEAREST_NEIGHBOR": _resize(linear=False),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": _svdf,
    "CAST": lambda op, x: ops.cast(x, dtype=op.outputs[0].dtype),
    "SELECT": _select,
}
