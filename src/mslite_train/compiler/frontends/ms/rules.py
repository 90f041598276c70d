"""For each operator of the format, what it is in the graph. A rule takes the node and its inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Value, literal
from mslite_train.formats.msfile import Node
from mslite_train.formats.msfile.enums import DTYPES, Activation, PadMode, ReduceMode
from mslite_train.formats.msfile.shape_rules import windows

Rule: TypeAlias = Callable[..., Value | Sequence[Value]]


class Unusual(Exception):
    """The rule does not cover this node, which so stays as it is."""


def _usual(condition: object) -> None:
    if not condition:
        raise Unusual


def _numbers(x: Value | None) -> list[Any]:
    _usual(x is None or x.literal_data is not None)
    return [] if x is None or x.literal_data is None else x.literal_data.ravel().tolist()


def _plain(function: Callable[..., Value]) -> Rule:
    return lambda node, *inputs: function(*inputs)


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
    """The least positive float32 stands for no lower bound."""
    return ops.clip(x, -math.inf if low == np.finfo(np.float32).tiny else low, high)


def activated(node: Node, x: Value) -> Value:
    """With the activation that the node is, or has taken in."""
    _usual((kind := node.attrs.get("activation_type", Activation.NONE)) in _ACTIVATIONS)
    return _ACTIVATIONS[kind](node, x)


def _exp(node: Node, x: Value) -> Value:
    """The base -1 stands for e."""
    base = node.attrs["base"]
    _usual(base == -1 or base > 0)
    return ops.exp((x * node.attrs["scale"] + node.attrs["shift"]) * (1.0 if base == -1 else math.log(base)))


def _clip(node: Node, x: Value, *bounds: Value) -> Value:
    return ops.clip(x, *([_numbers(bound)[0] for bound in bounds] or (node.attrs["min"], node.attrs["max"])))


def _cast(node: Node, x: Value, code: Value) -> Value:
    dtype = DTYPES.get(_numbers(code)[0])
    _usual(dtype in (FLOAT, INT, BOOL) or x.literal_data is not None)
    return x.inputs[0] if x.op is ops.cast and x.inputs[0].dtype == dtype == BOOL else ops.cast(x, dtype=dtype)


def _biased(x: Value, bias: Sequence[Value]) -> Value:
    return x + bias[0] if bias else x


def _matmul(node: Node, a: Value, b: Value, *bias: Value) -> Value:
    _usual(min(a.rank, b.rank) >= 2)
    return _biased(ops.matmul(a, b, flips=(bool(node.attrs["transpose_a"]), bool(node.attrs["transpose_b"]))), bias)


def _dense(node: Node, x: Value, weight: Value, *bias: Value) -> Value:
    rows = x.shape[: node.attrs["axis"]] if node.attrs["use_axis"] else (-1,)
    return _biased(ops.numpy_matmul(ops.view(x, *rows, weight.shape[1]), weight, flip_b=True), bias)


def _scale(node: Node, x: Value, *terms: Value) -> Value:
    own = terms[0].rank
    trailing = range(own, x.rank - node.attrs["axis"] % x.rank) if own else ()
    scale, *shift = (ops.unsqueeze(term, *trailing) for term in terms)
    return _biased(x * scale, shift)


def _layer_norm(node: Node, x: Value, *affine: Value) -> Value:
    y = ops.normalized(x, range(x.rank)[node.attrs["begin_norm_axis"] :], node.attrs["epsilon"])
    shape = x.shape[node.attrs["begin_params_axis"] :]
    return y * ops.view(affine[0], *shape) + ops.view(affine[1], *shape) if affine else y


def _window(node: Node, found: windows.Window, image: Sequence[int]) -> ops.Window:
    """Rounding up adds a window, which is padded for."""
    pads = []
    for axis, length in enumerate(image):
        reach = (found.output[axis] - 1) * found.stride[axis] + (found.size[axis] - 1) * found.dilation[axis] + 1
        before, after = found.pads[2 * axis : 2 * axis + 2]
        pads.append((before, max(after, reach - before - length)))
    same = node.attrs["pad_mode"] == PadMode.SAME and max(found.stride) > 1
    return ops.Window(found.size, found.stride, found.dilation, tuple(pads), same)


def _convolution(node: Node, x: Value, filters: Value, *bias: Value) -> Value:
    window = _window(node, windows.convolution_window(node, x.shape, filters.shape), x.shape[1:3])
    return _biased(ops.convolution(x, filters, window, node.attrs["group"]), bias)


def _deconvolution(node: Node, x: Value, filters: Value, *bias: Value) -> Value:
    attrs = node.attrs
    _usual(attrs["group"] == 1 and attrs["pad_mode"] != PadMode.SAME and tuple(attrs["dilation"]) == (1, 1))
    pads = attrs["pad_list"] if attrs["pad_mode"] == PadMode.PAD and attrs["pad_list"] else (0,) * 4
    extra = attrs["output_paddings"] or (0, 0)
    _usual(len(pads) == 4 and len(extra) == 2)
    cuts = (pads[0], pads[1] - extra[0]), (pads[2], pads[3] - extra[1])
    window = ops.Window(filters.shape[1:3], tuple(attrs["stride"][-2:]), (1, 1), cuts)
    return _biased(ops.transposed_convolution(x, filters, window), bias)


def _pool(op: Op, whole: Op) -> Rule:
    def rule(node: Node, x: Value) -> Value:
        _usual(x.rank == 4)
        if node.attrs["global"]:
            return whole(x, axes=(1, 2))
        return ops.pool(op, x, _window(node, windows.pooling_window(node, x.shape), x.shape[1:3]))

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


def _reduce(node: Node, x: Value, listed: Value | None = None) -> Value:
    axes = [axis % x.rank for axis in _numbers(listed) if x.rank] or list(range(x.rank))
    axes = list(range(axes[0], x.rank)) if node.attrs["reduce_to_end"] and axes else axes
    y = _REDUCTIONS[node.attrs["mode"]](x, axes)
    y = y * node.attrs["coeff"] if node.attrs["coeff"] not in (0, 1) and y.dtype.kind == "f" else y
    return y if node.attrs["keep_dims"] else ops.squeeze(y, *axes)


def _softmax(op: Op) -> Rule:
    return lambda node, x: op(x, axes=(ops.axis_of(int(np.ravel(node.attrs["axis"])[0]), x.rank),))


def _cumsum(node: Node, x: Value, along: Value) -> Value:
    _usual(not node.attrs["exclusive"])
    return ops.cumsum(x, axes=(ops.axis_of(_numbers(along)[0], x.rank),), reverse=bool(node.attrs["reverse"]))


def _reshape(node: Node, x: Value, target: Value) -> Value:
    return ops.view(x, *(size or x.shape[axis] for axis, size in enumerate(_numbers(target))))


def _squeeze(node: Node, x: Value, listed: Value | None = None) -> Value:
    axes = _numbers(listed) or node.attrs["axis"] or [axis for axis, size in enumerate(x.shape) if size == 1]
    return ops.squeeze(x, *axes)


def _transpose(node: Node, x: Value, order: Value) -> Value:
    _usual(order.size == x.rank)
    return ops.permute(x, _numbers(order))


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    _usual(repeats.size == x.rank and node.attrs["dims"] in (None, (), tuple(range(x.rank))))
    return ops.tile(x, _numbers(repeats))


def _broadcast(node: Node, x: Value, target: Value | None = None) -> Value:
    shape = _numbers(target) or node.attrs["shape"] or ()
    return ops.expand(x, ops.broadcast_shape(x.shape, tuple(abs(size) for size in shape)))


def _split(node: Node, x: Value, *_: Value) -> list[Value]:
    length, sizes = x.shape[node.attrs["axis"]], list(node.attrs["size_splits"] or ())
    sizes = sizes if any(sizes) else [length // len(node.outputs)] * len(node.outputs)
    return ops.split(x, node.attrs["axis"], [length - sum(sizes) - 1 if size == -1 else size for size in sizes])


def _slice(node: Node, x: Value, starts: Value, sizes: Value) -> Value:
    for axis, start, size in zip(node.attrs["axes"] or range(x.rank), _numbers(starts), _numbers(sizes), strict=False):
        x = ops.narrow(x, axis, start, x.shape[axis] - start if size == -1 else size)
    return x


def _strided_slice(node: Node, x: Value, *ends: Value) -> Value:
    _usual(len(ends) == 3 and not node.attrs["ellipsis_mask"] and not node.attrs["new_axis_mask"])
    singles = []
    for axis, (start, stop, step) in enumerate(zip(*map(_numbers, ends), strict=True)):
        no_start, no_stop, single = (node.attrs[f"{name}_mask"] >> axis & 1 for name in ("begin", "end", "shrink_axis"))
        part = (
            slice(start, start + 1 or None)
            if single
            else slice(None if no_start else start, None if no_stop else stop, step)
        )
        x = ops.sliced(x, axis, part)
        singles += [axis] * single
    return ops.squeeze(x, *singles)


def _pad(node: Node, x: Value, listed: Value | None = None, fill: Value | None = None) -> Value:
    pads = _numbers(listed)
    _usual(len(pads) == 2 * x.rank)
    widths = dict(enumerate(zip(pads[::2], pads[1::2], strict=True)))
    if not (mode := node.attrs["padding_mode"]):
        return ops.padded(x, widths, (_numbers(fill) or [node.attrs["constant_value"]])[0])
    for axis, width in widths.items():
        x = ops.gather_at(x, axis, np.pad(np.arange(x.shape[axis]), width, "reflect" if mode == 1 else "symmetric"))
    return x


def _one_hot(node: Node, indices: Value, depth: Value, *values: Value) -> Value:
    _usual(len(values) == 2)
    on, off = (ops.view(x) for x in values)
    return ops.one_hot(indices, _numbers(depth)[0], node.attrs["axis"], off, on)


def _top_k(node: Node, x: Value, count: Value | None = None) -> Sequence[Value]:
    _usual(count is not None and node.attrs["largest"] and node.attrs["sorted"])
    return ops.top_k(x, _numbers(count)[0], node.attrs["axis"])


def _where(node: Node, *inputs: Value) -> Value:
    _usual(len(inputs) == 3)
    return ops.where(*inputs)


def _sparse_cross_entropy(node: Node, logits: Value, labels: Value) -> Value:
    _usual(not node.attrs["is_grad"])
    return ops.reduce_mean(ops.cross_entropy(logits, ops.view(labels, -1)), axes=(0,))


def _dense_cross_entropy(node: Node, logits: Value, labels: Value) -> Value:
    terms = ops.where(ops.equal(labels, 0), 0, labels * ops.log_softmax(logits, axes=(1,)))
    return -ops.reduce_sum(terms, axes=(1,))


def _smooth_l1(node: Node, x: Value, y: Value) -> Value:
    gap, beta = ops.absolute(x - y), node.attrs["beta"]
    return ops.where(gap < beta, gap * gap / (2 * beta), gap - beta / 2)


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
    **{name: _plain(function) for name, function in _FUNCTIONS.items()},
    "AddN": lambda node, *terms: functools.reduce(ops.add, terms),
    "SquaredDifference": lambda node, a, b: ops.square(a - b),
    "Rsqrt": lambda node, x: 1 / ops.sqrt(x),
    "Reciprocal": lambda node, x: 1 / x,
    "PowFusion": lambda node, x, exponent: ops.exponentiate(x * node.attrs["scale"] + node.attrs["shift"], exponent),
    "ExpFusion": _exp,
    "Activation": lambda node, x: x,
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
    "Conv2dTransposeFusion": _deconvolution,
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
    "Unsqueeze": lambda node, x, listed=None: ops.unsqueeze(x, *(_numbers(listed) or node.attrs["axis"] or ())),
    "ExpandDims": lambda node, x, axis: ops.unsqueeze(x, *_numbers(axis)),
    "Transpose": _transpose,
    "TileFusion": _tile,
    "BroadcastTo": _broadcast,
    "Concat": lambda node, *parts: ops.join(parts, node.attrs["axis"]),
    "Stack": lambda node, *parts: ops.stack(parts, node.attrs["axis"]),
    "Split": _split,
    "Unstack": lambda node, x: [ops.select(x, node.attrs["axis"], at) for at in range(len(node.outputs))],
    "SliceFusion": _slice,
    "StridedSlice": _strided_slice,
    "PadFusion": _pad,
    "Gather": lambda node, x, indices, along, frozen=None: ops.gather(x, indices, _numbers(along)[0], frozen),
    "OneHot": _one_hot,
    "TopKFusion": _top_k,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "SoftmaxCrossEntropyWithLogits": _dense_cross_entropy,
    "SmoothL1Loss": _smooth_l1,
}
