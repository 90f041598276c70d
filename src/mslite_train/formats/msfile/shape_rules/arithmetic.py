"""Element-wise operators, reductions, matrix products and norms."""

from __future__ import annotations

import math

import numpy as np

from mslite_train.formats.msfile.enums import INT32, TYPE_CODES, ReduceMode
from mslite_train.formats.msfile.shape_rules.rule import MANY, Rule, Value, axis_of, require, same_size
from mslite_train.formats.msfile.structure import Node, Shape

_BOOL = TYPE_CODES[np.dtype(bool)]


def _broadcast(a: Shape, b: Shape) -> Shape:
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    require(all(m == n or 1 in (m, n) for m, n in zip(a, b, strict=True)), "cannot broadcast them")
    return tuple(m if n == 1 else n for m, n in zip(a, b, strict=True))


def _like_input(node: Node, x: Value, *_: Value) -> Value:
    return Value(x.shape, x.type)


def _binary(node: Node, a: Value, b: Value) -> Value:
    return a.shaped(_broadcast(a.dims, b.dims))


def _comparison(node: Node, a: Value, b: Value) -> Value:
    return Value(_broadcast(a.dims, b.dims), _BOOL)


def _add_n(node: Node, *terms: Value) -> Value:
    shape: Shape = ()
    for term in terms:
        shape = _broadcast(shape, term.dims)
    return terms[0].shaped(shape)


def _bias_add(node: Node, x: Value, bias: Value) -> Value:
    require(bias.dims and bias.dims == x.dims[-len(bias.dims) :], "needs one bias for each channel")
    return x.shaped(x.dims)


def _softmax(node: Node, x: Value) -> Value:
    axes = node.attrs["axis"]
    require(axes is not None and np.size(axes) == 1, "needs one axis")
    axis_of(int(np.ravel(axes)[0]), len(x.dims))
    return x.shaped(x.dims)


def _reduce(node: Node, x: Value, listed: Value | None = None) -> Value:
    require(node.attrs["mode"] in tuple(ReduceMode), "has an unknown mode")
    rank = len(x.dims)
    axes = [axis_of(axis, max(rank, 1)) for axis in listed.integers()] if listed else []
    require(len(set(axes)) == len(axes), "names an axis twice")
    if node.attrs["reduce_to_end"] and axes:
        axes = list(range(axes[0], rank))
    kept = [1 if axis in axes or not axes else None for axis in range(rank)]
    if node.attrs["keep_dims"]:
        return x.shaped([one or size for one, size in zip(kept, x.dims, strict=True)])
    return x.shaped([size for one, size in zip(kept, x.dims, strict=True) if not one])


def _matmul(node: Node, a: Value, b: Value, bias: Value | None = None) -> Value:
    if min(len(a.dims), len(b.dims)) < 2:
        require(a.dims and b.dims, "cannot multiply a scalar")
        return Value(None, a.type)
    rows, depth = a.dims[-2:][:: -1 if node.attrs["transpose_a"] else 1]
    other_depth, columns = b.dims[-2:][:: -1 if node.attrs["transpose_b"] else 1]
    require(depth == other_depth, "cannot multiply them")
    require(bias is None or bias.size in (1, columns), "needs one bias for each column")
    return a.shaped((*_broadcast(a.dims[:-2], b.dims[:-2]), rows, columns))


def _dense(node: Node, x: Value, weight: Value, bias: Value | None = None) -> Value:
    require(len(weight.dims) == 2 and weight.size and x.size % weight.dims[1] == 0, "cannot multiply them")
    columns, depth = weight.dims
    require(bias is None or bias.size == columns, "needs one bias for each column")
    if not node.attrs["use_axis"]:
        return x.shaped((x.size // depth, columns))
    axis = node.attrs["axis"]
    require(1 <= axis <= len(x.dims) and math.prod(x.dims[axis:]) == depth, "cannot multiply them")
    return x.shaped((*x.dims[:axis], columns))


def _batch_norm(node: Node, x: Value, *channels: Value) -> list[Value]:
    require(
        x.dims and all(value.dims[-1:] == x.dims[-1:] == (value.size,) for value in channels),
        "needs one value for each channel",
    )
    require(node.attrs["epsilon"] >= 0, "has a negative epsilon")
    return [x.shaped(x.dims), *(value.shaped(value.dims) for value in channels)]


def _layer_norm(node: Node, x: Value, *affine: Value) -> list[Value]:
    first = axis_of(node.attrs["begin_norm_axis"], len(x.dims))
    first_parameter = axis_of(node.attrs["begin_params_axis"], len(x.dims))
    same_size(x.shaped(x.dims[first_parameter:]), *affine)
    require(len(node.outputs) != 2 and len(affine) != 1, "needs a scale with its shift, and a mean with its variance")
    statistic = x.shaped(x.dims[:first] + (1,) * (len(x.dims) - first))
    return [x.shaped(x.dims), statistic, statistic]


def _dropout(node: Node, x: Value) -> list[Value]:
    require(0 <= node.attrs["keep_prob"] <= 1, "has a probability outside 0 to 1")
    return [x.shaped(x.dims)] * 2


def _where(node: Node, condition: Value, *pair: Value) -> list[Value]:
    """Only the plain case has a known shape."""
    plain = len(pair) == 2 and all(x.dims in ((), condition.dims) for x in pair)
    return [pair[0].shaped(condition.dims)] if plain and condition.dims else []


def _top_k(node: Node, x: Value, *count: Value) -> list[Value]:
    if len(count) != 1 or count[0].size != 1:
        return []
    axis, (kept,) = axis_of(node.attrs["axis"], len(x.dims)), count[0].integers()
    require(0 <= kept <= x.dims[axis], f"cannot take {kept} of them")
    shape = (*x.dims[:axis], kept, *x.dims[axis + 1 :])
    return [x.shaped(shape), Value(shape, INT32)]


RULES = {
    "Where": Rule(_where, (1, 3)),
    "TopKFusion": Rule(_top_k, (1, 2), (1, 2)),
    "CumSum": Rule(_like_input, (2, 2)),
    "ScatterNdUpdate": Rule(_like_input, (3, 3)),
    **dict.fromkeys(("Abs", "Neg", "Square", "ZerosLike", "OnesLike"), Rule(_like_input)),
    **dict.fromkeys(
        ("Cos", "Sin", "Erf", "ExpFusion", "Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Floor", "Ceil", "Round"),
        Rule(_like_input),
    ),
    **dict.fromkeys(("Activation", "LeakyRelu", "Elu"), Rule(_like_input)),
    "Clip": Rule(_like_input, (1, 3)),
    **dict.fromkeys(
        ("AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum", "SquaredDifference"),
        Rule(_binary, (2, 2)),
    ),
    **dict.fromkeys(("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"), Rule(_comparison, (2, 2))),
    **dict.fromkeys(("PowFusion", "Mod"), Rule(_binary, (2, 2))),
    "AddN": Rule(_add_n, (2, MANY)),
    "BiasAdd": Rule(_bias_add, (2, 2), floats=(0, 1)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), Rule(_softmax, floats=(0,))),
    "ReduceFusion": Rule(_reduce, (1, 2)),
    "MatMulFusion": Rule(_matmul, (2, 3), floats=range(3)),
    "FullConnection": Rule(_dense, (2, 3), floats=range(3)),
    "BatchNorm": Rule(_batch_norm, (3, 5), (1, 5), range(5)),
    "FusedBatchNorm": Rule(_batch_norm, (5, 5), (1, 6), range(5)),
    "LayerNormFusion": Rule(_layer_norm, (1, 3), (1, 3), range(3)),
    "Dropout": Rule(_dropout, outputs=(2, 2), floats=(0,)),
}
