"""The rules that say what each operator of the .ms format computes, in terms of the compiler's operators.

A rule takes the node and its inputs, and returns its output or outputs. It leaves a fused activation to its caller, and
raises `UnsupportedVariant` for a variant that it does not cover. Images have their channels last.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import add_bias, as_rule, is_checked_shape, mirror_pad, resolve_split_sizes
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Shape, Value, evaluate, literal
from mslite_train.compiler.ir.sizes import ceil_divide, examples_of, is_dynamic, larger
from mslite_train.formats.msfile import Node
from mslite_train.formats.msfile.enums import DTYPES, Activation, PadMode, ReduceMode, RoundMode
from mslite_train.formats.msfile.shape_rules import windows

Rule: TypeAlias = Callable[..., Value | Sequence[Value]]


_REFLECT_PADDING = 1  # Of `padding_mode`, where 0 is constant and 2 is symmetric.


class UnsupportedVariant(Exception):
    """The rule does not cover this variant of the operator, so the node is kept as the file has it."""


def _only_if(condition: object) -> None:
    """State what a rule covers."""
    if not condition:
        raise UnsupportedVariant


def _literal_list(x: Value | None) -> list[Any]:
    """Return the numbers of an input that has to be a literal, such as a list of axes. An absent input has none.

    Integers may be dynamic sizes.
    """
    if x is None:
        return []
    if x.is_size_constant:
        numbers = evaluate([x], {})[0] if x.dtype.kind == "f" else ops.sizes_in(x)
        return list(numbers.ravel().tolist())
    if x.literal_data is None:
        raise UnsupportedVariant
    return list(x.literal_data.ravel().tolist())


_ACTIVATIONS: dict[int, Callable[[Node, Value], Value]] = {
    Activation.NONE: lambda node, x: x,
    Activation.RELU: lambda node, x: ops.clip(x, 0),
    Activation.RELU6: lambda node, x: ops.clip(x, 0, 6),
    Activation.SIGMOID: lambda node, x: ops.sigmoid(x),
    Activation.TANH: lambda node, x: ops.tanh(x),
    Activation.HSIGMOID: lambda node, x: ops.hard_sigmoid(x),
    Activation.HSWISH: lambda node, x: ops.hard_swish(x),
    Activation.SWISH: lambda node, x: ops.swish(x),
    Activation.SOFTPLUS: lambda node, x: ops.softplus(x),
    Activation.GELU: lambda node, x: ops.tanh_gelu(x) if node.attrs["approximate"] else ops.gelu(x),
    Activation.ELU: lambda node, x: ops.elu(x, alpha=node.attrs["alpha"]),
    Activation.LEAKY_RELU: lambda node, x: ops.leaky_relu(x, alpha=node.attrs["alpha"]),
    Activation.HARD_TANH: lambda node, x: _hard_tanh(x, node.attrs["min_val"], node.attrs["max_val"]),
}


def _hard_tanh(x: Value, low: float, high: float) -> Value:
    has_no_lower_bound = low == np.finfo(np.float32).tiny  # The least positive float32 stands for that.
    return ops.clip(x, -math.inf if has_no_lower_bound else low, high)


def apply_activation(node: Node, x: Value) -> Value:
    """Apply the activation that is fused into the node, or that an Activation node stands for."""
    activation = node.attrs.get("activation_type", Activation.NONE)
    _only_if(activation in _ACTIVATIONS)
    return _ACTIVATIONS[activation](node, x)


def _exp(node: Node, x: Value) -> Value:
    base = node.attrs["base"]
    is_natural = base == -1
    _only_if(is_natural or base > 0)
    exponent = x * node.attrs["scale"] + node.attrs["shift"]
    return ops.exp(exponent * (1.0 if is_natural else math.log(base)))


def _clip(node: Node, x: Value, *bounds: Value) -> Value:
    if bounds:
        return ops.clip(x, *(_literal_list(bound)[0] for bound in bounds))
    return ops.clip(x, node.attrs["min"], node.attrs["max"])


def _cast(node: Node, x: Value, type_code: Value) -> Value:
    dtype = DTYPES.get(_literal_list(type_code)[0])
    _only_if(dtype in (FLOAT, INT, BOOL) or x.literal_data is not None)
    if x.op is ops.cast and x.inputs[0].dtype == dtype == BOOL:  # A boolean survives the round trip.
        return x.inputs[0]
    return ops.cast(x, dtype=dtype)


def _matmul(node: Node, a: Value, b: Value, bias: Value | None = None, *_: Value) -> Value:
    _only_if(min(a.rank, b.rank) >= 2)
    flips = (bool(node.attrs["transpose_a"]), bool(node.attrs["transpose_b"]))
    return add_bias(ops.matmul(a, b, flips=flips), bias)


def _dense(node: Node, x: Value, weight: Value, bias: Value | None = None, *_: Value) -> Value:
    leading_shape = x.shape[: node.attrs["axis"]] if node.attrs["use_axis"] else (-1,)
    x = ops.view(x, *leading_shape, weight.shape[1])
    return add_bias(ops.numpy_matmul(x, weight, flip_b=True), bias)


def _scale(node: Node, x: Value, *scale_and_shift: Value) -> Value:
    """The scale and the optional shift line up with the axes of `x` that start at `axis`."""
    rank = scale_and_shift[0].rank
    trailing_axes = range(rank, x.rank - node.attrs["axis"] % x.rank) if rank else ()
    scale, *shift = (ops.unsqueeze(term, *trailing_axes) for term in scale_and_shift)
    return x * scale + shift[0] if shift else x * scale


def _layer_norm(node: Node, x: Value, *affine: Value) -> Value:
    weights = [ops.view(weight, *x.shape[node.attrs["begin_params_axis"] :]) for weight in affine[:2]]
    return ops.normalize(x, range(x.rank)[node.attrs["begin_norm_axis"] :], node.attrs["epsilon"], *weights)


def _convert_window(node: Node, window: windows.Window, image_size: Sequence[int]) -> ops.Window:
    """Return the format's window as the compiler's. If its output size is rounded up, that becomes more padding.

    `window` has been worked out for the examples of any dynamic sizes.
    """
    if is_dynamic(image_size):
        return _convert_dynamic_window(node, window, tuple(image_size))
    pads = []
    for axis, length in enumerate(image_size):
        span = (window.size[axis] - 1) * window.dilation[axis] + 1
        padded_length = (window.output[axis] - 1) * window.stride[axis] + span
        before, after = window.pads[2 * axis : 2 * axis + 2]
        pads.append((before, max(after, padded_length - before - length)))
    pads_depend_on_size = node.attrs["pad_mode"] == PadMode.SAME and max(window.stride) > 1
    return ops.Window(window.size, window.stride, window.dilation, tuple(pads), pads_depend_on_size)


def _convert_dynamic_window(node: Node, window: windows.Window, image_size: Shape) -> ops.Window:
    top, bottom, left, right = window.pads
    listed = ops.Window(window.size, window.stride, window.dilation, ((top, bottom), (left, right)))
    if node.attrs["pad_mode"] == PadMode.SAME:
        return listed.with_same_pads(image_size)
    if node.attrs.get("round_mode") != RoundMode.CEIL:
        return listed
    pads = []
    for length, span, stride, (before, after) in zip(
        image_size, listed.spans, listed.strides, listed.pads, strict=True
    ):
        travel = length + before + after - span
        pads.append((before, after + larger(ceil_divide(travel, stride), 0) * stride - travel))
    return replace(listed, pads=tuple(pads))


def _convolution(node: Node, x: Value, filters: Value, bias: Value | None = None, *_: Value) -> Value:
    window = _convert_window(node, windows.convolution_window(node, examples_of(x.shape), filters.shape), x.shape[1:3])
    return add_bias(ops.convolution(x, filters, window, node.attrs["group"]), bias)


def _transposed_convolution(node: Node, x: Value, filters: Value, bias: Value | None = None, *_: Value) -> Value:
    attrs = node.attrs
    _only_if(attrs["group"] == 1 and attrs["pad_mode"] != PadMode.SAME and tuple(attrs["dilation"]) == (1, 1))
    pads = attrs["pad_list"] if attrs["pad_mode"] == PadMode.PAD and attrs["pad_list"] else (0, 0, 0, 0)
    output_padding = attrs["output_paddings"] or (0, 0)
    _only_if(len(pads) == 4 and len(output_padding) == 2)
    top, bottom, left, right = pads
    crops = (top, bottom - output_padding[0]), (left, right - output_padding[1])
    window = ops.Window(filters.shape[1:3], tuple(attrs["stride"][-2:]), (1, 1), crops)
    return add_bias(ops.transposed_convolution(x, filters, window), bias)


def _pool(pool_op: Op, global_op: Op) -> Rule:
    def rule(node: Node, x: Value) -> Value:
        _only_if(x.rank == 4)
        if node.attrs["global"]:
            return global_op(x, axes=(1, 2))
        return ops.pool(
            pool_op, x, _convert_window(node, windows.pooling_window(node, examples_of(x.shape)), x.shape[1:3])
        )

    return rule


_REDUCTIONS: dict[int, Callable[[Value, list[int]], Value]] = {
    ReduceMode.MEAN: functools.partial(ops.reduce, ops.reduce_mean),
    ReduceMode.MAX: functools.partial(ops.reduce, ops.reduce_max),
    ReduceMode.MIN: functools.partial(ops.reduce, ops.reduce_min),
    ReduceMode.PRODUCT: functools.partial(ops.reduce, ops.reduce_prod),
    ReduceMode.SUM: functools.partial(ops.reduce, ops.reduce_sum),
    ReduceMode.SUM_OF_SQUARES: lambda x, axes: ops.reduce(ops.reduce_sum, x * x, axes),
    ReduceMode.ABSOLUTE_SUM: lambda x, axes: ops.reduce(ops.reduce_sum, ops.absolute(x), axes),
    ReduceMode.ALL: functools.partial(ops.reduce, ops.reduce_min),
    ReduceMode.L2: ops.l2_norm,
}


def _reduce(node: Node, x: Value, axes_input: Value | None = None) -> Value:
    listed_axes = _literal_list(axes_input)
    axes = [axis % x.rank for axis in listed_axes] if listed_axes and x.rank else list(range(x.rank))
    if node.attrs["reduce_to_end"] and axes:
        axes = list(range(axes[0], x.rank))
    y = _REDUCTIONS[node.attrs["mode"]](x, axes)
    if node.attrs["coeff"] not in (0, 1) and y.dtype.kind == "f":
        y = y * node.attrs["coeff"]
    return y if node.attrs["keep_dims"] else ops.squeeze(y, *axes)


def _softmax(op: Op) -> Rule:
    def rule(node: Node, x: Value) -> Value:
        axis = int(np.ravel(node.attrs["axis"])[0])  # Softmax has a list here, and LogSoftmax a number.
        return op(x, axes=(ops.normalize_axis(axis, x.rank),))

    return rule


def _cumsum(node: Node, x: Value, axis_input: Value) -> Value:
    _only_if(not node.attrs["exclusive"])
    axis = ops.normalize_axis(_literal_list(axis_input)[0], x.rank)
    return ops.cumsum(x, axes=(axis,), reverse=bool(node.attrs["reverse"]))


def _reshape(node: Node, x: Value, target: Value) -> Value:
    """A size of 0 copies the input's."""
    shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(_literal_list(target))]
    return x if is_checked_shape(x.shape, shape) else ops.view(x, *shape)


def _axes_of(node: Node, axes_input: Value | None) -> Sequence[int]:
    """Return the axes that a Squeeze or an Unsqueeze has as an input, or else as an attribute."""
    if axes := _literal_list(axes_input):
        return axes
    return node.attrs["axis"] or ()


def _squeeze(node: Node, x: Value, axes_input: Value | None = None) -> Value:
    axes = _axes_of(node, axes_input)
    if not axes:
        axes = [axis for axis, size in enumerate(examples_of(x.shape)) if size == 1]
    return ops.squeeze(x, *axes)


def _transpose(node: Node, x: Value, order: Value) -> Value:
    _only_if(order.size == x.rank)
    return ops.permute(x, _literal_list(order))


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    _only_if(repeats.size == x.rank and node.attrs["dims"] in (None, (), tuple(range(x.rank))))
    return ops.tile(x, _literal_list(repeats))


def _broadcast(node: Node, x: Value, target: Value | None = None) -> Value:
    """A size of -1 keeps the input's, as broadcasting to 1 does."""
    shape = _literal_list(target)
    if not shape:
        shape = node.attrs["shape"] or []
    return ops.expand(x, ops.broadcast_shape(x.shape, tuple(abs(size) for size in shape)))


def _split(node: Node, x: Value, *_: Value) -> list[Value]:
    axis = node.attrs["axis"]
    sizes = list(node.attrs["size_splits"] or ())
    if not any(sizes):
        sizes = [x.shape[axis] // len(node.outputs)] * len(node.outputs)
    return ops.split(x, axis, resolve_split_sizes(sizes, x.shape[axis]))


def _slice(node: Node, x: Value, starts: Value, sizes: Value) -> Value:
    axes = node.attrs["axes"] or range(x.rank)
    for axis, start, size in zip(axes, _literal_list(starts), _literal_list(sizes), strict=False):
        x = ops.narrow(x, axis, start, x.shape[axis] - start if size == -1 else size)
    return x


def _strided_slice(node: Node, x: Value, *bounds: Value) -> Value:
    """`bounds` are the starts, the stops and the steps. Each mask has a bit for each axis."""
    _only_if(len(bounds) == 3 and not node.attrs["ellipsis_mask"] and not node.attrs["new_axis_mask"])
    starts, stops, steps = map(_literal_list, bounds)
    dropped_axes = []
    for axis, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << axis
        if node.attrs["shrink_axis_mask"] & bit:
            part = slice(start, None if start == -1 else start + 1)
            dropped_axes.append(axis)
        else:
            part = slice(
                None if node.attrs["begin_mask"] & bit else start, None if node.attrs["end_mask"] & bit else stop, step
            )
        x = ops.slice_axis(x, axis, part)
    return ops.squeeze(x, *dropped_axes)


def _pad(node: Node, x: Value, pads_input: Value | None = None, fill_input: Value | None = None) -> Value:
    pads = _literal_list(pads_input)
    _only_if(len(pads) == 2 * x.rank)
    widths = dict(enumerate(zip(pads[::2], pads[1::2], strict=True)))
    mode = node.attrs["padding_mode"]
    if not mode:
        fill = _literal_list(fill_input)
        return ops.pad_or_crop(x, widths, fill[0] if fill else node.attrs["constant_value"])
    for axis, (before, after) in widths.items():
        x = mirror_pad(x, axis, before, after, "reflect" if mode == _REFLECT_PADDING else "symmetric")
    return x


def _gather(node: Node, x: Value, indices: Value, axis_input: Value, padding_row: int | None = None) -> Value:
    """`padding_row` is no input of the node. It comes from the manifest, and gets no gradient."""
    return ops.gather(x, indices, _literal_list(axis_input)[0], padding_row)


def _one_hot(node: Node, indices: Value, depth: Value, *values: Value) -> Value:
    _only_if(len(values) == 2)
    on, off = (ops.view(x) for x in values)
    return ops.one_hot(indices, _literal_list(depth)[0], node.attrs["axis"], off, on)


def _top_k(node: Node, x: Value, count: Value | None = None) -> Sequence[Value]:
    _only_if(count is not None and node.attrs["largest"] and node.attrs["sorted"])
    return ops.top_k(x, _literal_list(count)[0], node.attrs["axis"])


def _where(node: Node, *inputs: Value) -> Value:
    _only_if(len(inputs) == 3)
    return ops.where(*inputs)


def _sparse_cross_entropy(node: Node, logits: Value, labels: Value) -> Value:
    _only_if(not node.attrs["is_grad"])
    return ops.reduce_mean(ops.cross_entropy(logits, ops.view(labels, -1)), axes=(0,))


def _dense_cross_entropy(node: Node, logits: Value, labels: Value) -> Value:
    terms = ops.where(ops.equal(labels, 0), 0, labels * ops.log_softmax(logits, axes=(1,)))
    return -ops.reduce_sum(terms, axes=(1,))


def _smooth_l1(node: Node, x: Value, y: Value) -> Value:
    distance = ops.absolute(x - y)
    beta = node.attrs["beta"]
    return ops.where(distance < beta, distance * distance / (2 * beta), distance - beta / 2)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "AddFusion": ops.add, "BiasAdd": ops.add, "SubFusion": ops.subtract, "MulFusion": ops.multiply,
    "DivFusion": ops.divide, "RealDiv": ops.divide, "Mod": ops.remainder, "Maximum": ops.maximum,
    "Minimum": ops.minimum, "Neg": ops.negative, "Abs": ops.absolute, "Square": ops.square, "Sqrt": ops.sqrt,
    "Log": ops.log, "Log1p": ops.log1p, "Sin": ops.sin, "Cos": ops.cos, "Erf": ops.erf, "Floor": ops.floor,
    "Ceil": ops.ceil, "Equal": ops.equal, "NotEqual": ops.not_equal, "Less": ops.less, "LessEqual": ops.less_equal,
    "Greater": operator.gt, "GreaterEqual": operator.ge, "PReLUFusion": ops.prelu, "Round": ops.rint,
    "SigmoidCrossEntropyWithLogits": ops.binary_cross_entropy,
}  # fmt: skip

RULES: dict[str, Rule] = {
    **{name: as_rule(function) for name, function in _FUNCTIONS.items()},
    "AddN": lambda node, *terms: functools.reduce(ops.add, terms),
    "SquaredDifference": lambda node, a, b: ops.square(a - b),
    "Rsqrt": lambda node, x: 1 / ops.sqrt(x),
    "Reciprocal": lambda node, x: 1 / x,
    "PowFusion": lambda node, x, exponent: ops.exponentiate(x * node.attrs["scale"] + node.attrs["shift"], exponent),
    "ExpFusion": _exp,
    "Activation": lambda node, x: x,  # The caller applies it, like a fused one.
    "LeakyRelu": lambda node, x: ops.leaky_relu(x, alpha=node.attrs["negative_slope"]),
    "Clip": _clip,
    "Cast": _cast,
    "Where": _where,
    "MatMulFusion": _matmul,
    "FullConnection": _dense,
    "ScaleFusion": _scale,
    "LayerNormFusion": _layer_norm,
    "FusedBatchNorm": lambda node, *inputs: ops.batch_normalization(
        *inputs, epsilon=node.attrs["epsilon"], momentum=node.attrs["momentum"]
    ),
    "Dropout": lambda node, x: ops.dropout(x, keep=node.attrs["keep_prob"]),
    "Conv2DFusion": _convolution,
    "Conv2dTransposeFusion": _transposed_convolution,
    "MaxPoolFusion": _pool(ops.max_pool, ops.reduce_max),
    "AvgPoolFusion": _pool(ops.average_pool, ops.reduce_mean),
    "ReduceFusion": _reduce,
    "Softmax": _softmax(ops.softmax),
    "LogSoftmax": _softmax(ops.log_softmax),
    "CumSum": _cumsum,
    "Shape": lambda node, x: literal(x.shape, INT),
    "Reshape": _reshape,
    "Flatten": lambda node, x: ops.view(x, -1, math.prod(x.shape[node.attrs["axis"] :])),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda node, x, axes_input=None: ops.unsqueeze(x, *_axes_of(node, axes_input)),
    "ExpandDims": lambda node, x, axis: ops.unsqueeze(x, *_literal_list(axis)),
    "Transpose": _transpose,
    "TileFusion": _tile,
    "BroadcastTo": _broadcast,
    "Concat": lambda node, *parts: ops.join(parts, node.attrs["axis"]),
    "Stack": lambda node, *parts: ops.stack(parts, node.attrs["axis"]),
    "Split": _split,
    "Unstack": lambda node, x: [ops.select(x, node.attrs["axis"], index) for index in range(len(node.outputs))],
    "SliceFusion": _slice,
    "StridedSlice": _strided_slice,
    "PadFusion": _pad,
    "Gather": _gather,
    "OneHot": _one_hot,
    "TopKFusion": _top_k,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "SoftmaxCrossEntropyWithLogits": _dense_cross_entropy,
    "SmoothL1Loss": _smooth_l1,
}
