"""Shape rules for element-wise operators, reductions, matmuls and norms.

Each function checks one kind of node against its inputs, and returns what is known of its outputs: see `rule.py`.
"""

from __future__ import annotations

import math

import numpy as np

from mslite_train.formats.msfile.enums import INT32, TYPE_CODES, ReduceMode
from mslite_train.formats.msfile.shape_rules.rule import MANY, Rule, Value, normalize_axis, require, require_same_size
from mslite_train.formats.msfile.structure import Node, Shape

_BOOL = TYPE_CODES[np.dtype(bool)]


def _broadcast(a: Shape, b: Shape) -> Shape:
    rank = max(len(a), len(b))
    a = (1,) * (rank - len(a)) + a
    b = (1,) * (rank - len(b)) + b
    require(all(m == n or 1 in (m, n) for m, n in zip(a, b, strict=True)), "cannot broadcast them")
    return tuple(m if n == 1 else n for m, n in zip(a, b, strict=True))


def _like_input(node: Node, x: Value, *_: Value) -> Value:
    return Value(x.shape, x.type)


def _binary(node: Node, a: Value, b: Value) -> Value:
    return a.with_shape(_broadcast(a.dims, b.dims))


def _comparison(node: Node, a: Value, b: Value) -> Value:
    return Value(_broadcast(a.dims, b.dims), _BOOL)


def _add_n(node: Node, *terms: Value) -> Value:
    shape: Shape = ()
    for term in terms:
        shape = _broadcast(shape, term.dims)
    return terms[0].with_shape(shape)


def _bias_add(node: Node, x: Value, bias: Value) -> Value:
    require(bias.dims and bias.dims == x.dims[-len(bias.dims) :], "needs one bias for each channel")
    return x.with_shape(x.dims)


def _softmax(node: Node, x: Value) -> Value:
    axes = node.attrs["axis"]  # Softmax stores a list, and LogSoftmax a number.
    require(axes is not None and np.size(axes) == 1, "needs one axis")
    normalize_axis(int(np.ravel(axes)[0]), len(x.dims))  # This checks its range.
    return x.with_shape(x.dims)


def _reduce(node: Node, x: Value, axes_input: Value | None = None) -> Value:
    require(node.attrs["mode"] in tuple(ReduceMode), "has an unknown mode")
    rank = len(x.dims)
    axes = [normalize_axis(axis, max(rank, 1)) for axis in axes_input.integers()] if axes_input else []
    require(len(set(axes)) == len(axes), "names an axis twice")
    if node.attrs["reduce_to_end"] and axes:
        axes = list(range(axes[0], rank))
    if not axes:
        axes = list(range(rank))
    if node.attrs["keep_dims"]:
        return x.with_shape([1 if axis in axes else size for axis, size in enumerate(x.dims)])
    return x.with_shape([size for axis, size in enumerate(x.dims) if axis not in axes])


def _matmul(node: Node, a: Value, b: Value, bias: Value | None = None) -> Value:
    if min(len(a.dims), len(b.dims)) < 2:
        require(a.dims and b.dims, "cannot multiply a scalar")
        return Value(None, a.type)
    rows, a_depth = a.dims[-2:]
    if node.attrs["transpose_a"]:
        rows, a_depth = a_depth, rows
    b_depth, columns = b.dims[-2:]
    if node.attrs["transpose_b"]:
        b_depth, columns = columns, b_depth
    require(a_depth == b_depth, "cannot multiply them")
    require(bias is None or bias.size in (1, columns), "needs one bias for each column")
    return a.with_shape((*_broadcast(a.dims[:-2], b.dims[:-2]), rows, columns))


def _dense(node: Node, x: Value, weight: Value, bias: Value | None = None) -> Value:
    require(len(weight.dims) == 2 and weight.size and x.size % weight.dims[1] == 0, "cannot multiply them")
    columns, depth = weight.dims
    require(bias is None or bias.size == columns, "needs one bias for each column")
    if not node.attrs["use_axis"]:
        return x.with_shape((x.size // depth, columns))
    axis = node.attrs["axis"]
    require(1 <= axis <= len(x.dims) and math.prod(x.dims[axis:]) == depth, "cannot multiply them")
    return x.with_shape((*x.dims[:axis], columns))


def _batch_norm(node: Node, x: Value, *per_channel: Value) -> list[Value]:
    """`per_channel` has the scale, the shift, the mean and the variance, or some of them. Channels come last."""
    fault = "needs one value for each channel"
    require(x.dims, fault)
    for value in per_channel:
        require(value.dims[-1:] == x.dims[-1:] == (value.size,), fault)
    require(node.attrs["epsilon"] >= 0, "has a negative epsilon")
    return [x.with_shape(x.dims), *(value.with_shape(value.dims) for value in per_channel)]


def _layer_norm(node: Node, x: Value, *scale_and_shift: Value) -> list[Value]:
    """The outputs are the result, and optionally the mean and the variance."""
    norm_axis = normalize_axis(node.attrs["begin_norm_axis"], len(x.dims))
    parameter_axis = normalize_axis(node.attrs["begin_params_axis"], len(x.dims))
    require_same_size(x.with_shape(x.dims[parameter_axis:]), *scale_and_shift)
    are_paired = len(node.outputs) != 2 and len(scale_and_shift) != 1
    require(are_paired, "needs a scale with its shift, and a mean with its variance")
    statistic = x.with_shape(x.dims[:norm_axis] + (1,) * (len(x.dims) - norm_axis))
    return [x.with_shape(x.dims), statistic, statistic]


def _dropout(node: Node, x: Value) -> list[Value]:
    require(0 <= node.attrs["keep_prob"] <= 1, "has a probability outside 0 to 1")
    result = mask = x.with_shape(x.dims)
    return [result, mask]


def _where(node: Node, condition: Value, *choices: Value) -> list[Value]:
    """The shape is known only if there are two choices, and each is a scalar or has the condition's shape."""
    if len(choices) == 2 and all(choice.dims in ((), condition.dims) for choice in choices) and condition.dims:
        return [choices[0].with_shape(condition.dims)]
    return []


def _top_k(node: Node, x: Value, k_input: Value | None = None) -> list[Value]:
    """The outputs are the values and their indices."""
    if k_input is None or k_input.size != 1:
        return []
    axis = normalize_axis(node.attrs["axis"], len(x.dims))
    (k,) = k_input.integers()
    require(0 <= k <= x.dims[axis], f"cannot take {k} of them")
    shape = (*x.dims[:axis], k, *x.dims[axis + 1 :])
    return [x.with_shape(shape), Value(shape, INT32)]


RULES = {
    "Where": Rule(_where, inputs=(1, 3)),
    "TopKFusion": Rule(_top_k, inputs=(1, 2), outputs=(1, 2)),
    "CumSum": Rule(_like_input, inputs=(2, 2)),
    "ScatterNdUpdate": Rule(_like_input, inputs=(3, 3)),
    **dict.fromkeys(("Abs", "Neg", "Square", "ZerosLike", "OnesLike"), Rule(_like_input)),
    **dict.fromkeys(
        ("Cos", "Sin", "Erf", "ExpFusion", "Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Floor", "Ceil", "Round"),
        Rule(_like_input),
    ),
    **dict.fromkeys(("Activation", "LeakyRelu", "Elu"), Rule(_like_input)),
    "Clip": Rule(_like_input, inputs=(1, 3)),
    **dict.fromkeys(
        ("AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum", "SquaredDifference"),
        Rule(_binary, inputs=(2, 2)),
    ),
    **dict.fromkeys(
        ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"), Rule(_comparison, inputs=(2, 2))
    ),
    **dict.fromkeys(("PowFusion", "Mod"), Rule(_binary, inputs=(2, 2))),
    "AddN": Rule(_add_n, inputs=(2, MANY)),
    "BiasAdd": Rule(_bias_add, inputs=(2, 2), floats=(0, 1)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), Rule(_softmax, floats=(0,))),
    "ReduceFusion": Rule(_reduce, inputs=(1, 2)),
    "MatMulFusion": Rule(_matmul, inputs=(2, 3), floats=range(3)),
    "FullConnection": Rule(_dense, inputs=(2, 3), floats=range(3)),
    "BatchNorm": Rule(_batch_norm, inputs=(3, 5), outputs=(1, 5), floats=range(5)),
    "FusedBatchNorm": Rule(_batch_norm, inputs=(5, 5), outputs=(1, 6), floats=range(5)),
    "LayerNormFusion": Rule(_layer_norm, inputs=(1, 3), outputs=(1, 3), floats=range(3)),
    "Dropout": Rule(_dropout, outputs=(2, 2), floats=(0,)),
}
