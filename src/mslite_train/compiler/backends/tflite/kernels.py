"""For each operator, the built-in ones that stand for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import compositions
from mslite_train.compiler.backends.dynamic_sizes import Dialect
from mslite_train.compiler.backends.program import Builder, Kernel, Node, Program, Sizes, Tensor, compact, holding
from mslite_train.compiler.backends.tflite import layers
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Graph, Op, QuantParams, Value, literal
from mslite_train.formats.tflite_schema import TYPES

_LOGIC = {ops.maximum: "LOGICAL_OR", ops.minimum: "LOGICAL_AND"}
_ANY_RANK = (ops.reshape, ops.cast, ops.convert, ops.segment_sum, ops.take_along)
_MOST_PARTS = 10  # Of a concatenation, in Micro.


def _ints(numbers: Any) -> Tensor:
    return holding(numbers, INT)


class _Builder(Builder):
    format_name = "LiteRT"

    def stored_dtype(self, x: Value) -> DType:
        return x.quant_params.dtype if x.quant_params else {"f": FLOAT, "b": BOOL}.get(x.dtype.kind, INT)

    def copy(self, x: Tensor) -> Tensor:
        return self.node("RESHAPE", x, _ints(x.shape), like=x)

    def composed(self, y: Value) -> Value | None:
        truths = any(x.dtype == BOOL for x in y.inputs[y.op is ops.where :])
        if truths and y.op not in (*_LOGIC, ops.reshape, ops.cast):
            return compositions.through_integers(y)
        if y.op is ops.matmul and y.dtype.kind != "f":
            return compositions.through_reals(y)
        if y.op in _ANY_RANK:
            return None
        return compositions.with_few_axes(y) if y.rank > (5 if y.op is ops.transpose else 4) else None


def _plain(op: str, **attrs: Any) -> Kernel:
    return lambda b, y, *inputs: b.node(op, *(compact(x, y) for x in inputs), **y.attrs, **attrs)


def _extreme(op: str) -> Kernel:
    return lambda b, y, *pair: _plain(_LOGIC[y.op] if y.dtype == BOOL else op)(b, y, *pair)


def _remainder(b: _Builder, y: Value, x: Value, divisor: Value) -> Tensor | Value:
    if y.dtype.kind != "f":
        return x - x / divisor * divisor
    size = b.node("FLOOR_MOD", ops.absolute(x), ops.absolute(divisor))
    return b.node("SELECT_V2", x < 0, b.node("NEG", size), size)


def _elu(b: _Builder, y: Value, x: Value) -> Tensor | Value:
    alpha = y.attrs["alpha"]
    return b.node("ELU", x) if alpha == 1 else ops.where(x > 0, x, ops.elu(x, alpha=1.0) * alpha)


def _convert(b: _Builder, y: Value, x: Value) -> Tensor:
    return b.node("QUANTIZE" if y.quant_params else "DEQUANTIZE", x)


def _reduce(op: str) -> Kernel:
    return lambda b, y, x: b.node(op, x, _ints(y.attrs["axes"]), keep_axes=True)


def _along_the_last_axis(kernel: Kernel) -> Kernel:
    return lambda b, y, x: kernel(b, y, x) if y.attrs["axes"] == (y.rank - 1,) else compositions.along_axis(y, -1)


def _ranking(b: _Builder, y: Value, x: Value) -> Tensor:
    values, places = Tensor(y.shape, FLOAT), Tensor(y.shape, INT)
    b.nodes.append(Node("TOPK_V2", [b[x], _ints(y.attrs["count"])], [values, places], name=y.layer))
    return places


def _concat(b: _Builder, y: Value, *inputs: Value) -> Tensor:
    (axis,), parts = y.attrs["axes"], [b[x] for x in inputs]
    while len(parts) > 1:
        groups, parts = [parts[at : at + _MOST_PARTS] for at in range(0, len(parts), _MOST_PARTS)], []
        for group in groups:
            like = replace(group[0], shape=ops.with_sizes(y.shape, [axis], [sum(x.shape[axis] for x in group)]))
            parts += [b.node("CONCATENATION", *group, like=like, axis=axis)] if len(group) > 1 else group
    return parts[0]


def _crop(b: _Builder, y: Value, x: Value) -> Tensor:
    axes, starts, sizes = (y.attrs[name] for name in ("axes", "starts", "sizes"))
    return b.node(
        "SLICE",
        x,
        _ints(ops.with_sizes((0,) * x.rank, axes, starts)),
        _ints(ops.with_sizes((-1,) * x.rank, axes, sizes)),
    )


def _pad(b: _Builder, y: Value, x: Value) -> Tensor:
    sides = (ops.with_sizes((0,) * x.rank, y.attrs["axes"], y.attrs[side]) for side in ("before", "after"))
    return layers.padded(b, x, list(zip(*sides, strict=True)), y.attrs["fill"])


def _take(b: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    """The rows of an int8 table stay small until they are looked up."""
    if y.quant_params or not x.quant_params:
        return b.node("GATHER", x, indices, axis=y.attrs["axes"][0])
    table = b.once((x, "table"), replace(b[x], quant_params=QuantParams((1.0,))))
    scales = b.once((x, "scales"), holding(np.reshape(x.quant_params.scales, (-1, 1)), FLOAT))
    rows = b.node("DEQUANTIZE", b.node("GATHER", table, indices, like=replace(table, shape=y.shape)))
    return b.node("MUL", rows, b.node("GATHER", scales, indices, like=Tensor((indices.size, 1), FLOAT)))


def _broadcast(b: _Builder, y: Value, x: Value) -> Tensor:
    return b.node("BROADCAST_TO", x, _ints(y.shape))


def _segment_sum(b: _Builder, y: Value, x: Value, indices: Value) -> Tensor | Value:
    if y.attrs["axes"] != (0,):
        return compositions.along_axis(y, 0)
    return b.node("UNSORTED_SEGMENT_SUM", x, indices, _ints([y.shape[0]]))


def _last_places(b: _Builder, y: Value, indices: Value) -> Tensor:
    last = b.node("UNSORTED_SEGMENT_MAX", _ints(np.arange(indices.size)), indices, _ints(y.shape))
    return b.node("MAXIMUM", last, _ints(-1))


def _clamp(b: _Builder, y: Value, x: Value) -> Value:
    return ops.minimum(ops.maximum(x, literal(y.attrs["low"], FLOAT)), literal(y.attrs["high"], FLOAT))


def _composition(function: Callable[..., Value]) -> Kernel:
    return lambda b, y, *inputs: function(y, *inputs)


_NAMES = {
    ops.subtract: "SUB", ops.multiply: "MUL", ops.divide: "DIV", ops.power: "POW", ops.negative: "NEG",
    ops.absolute: "ABS", ops.square: "SQUARE", ops.sqrt: "SQRT", ops.exp: "EXP", ops.log: "LOG", ops.sin: "SIN",
    ops.cos: "COS", ops.floor: "FLOOR", ops.rint: "ROUND", ops.equal: "EQUAL", ops.not_equal: "NOT_EQUAL",
    ops.less: "LESS", ops.less_equal: "LESS_EQUAL", ops.where: "SELECT_V2", ops.relu: "RELU", ops.relu6: "RELU6",
    ops.sigmoid: "LOGISTIC", ops.tanh: "TANH", ops.hard_swish: "HARD_SWISH", ops.leaky_relu: "LEAKY_RELU",
}  # fmt: skip
_COMPOSED = (ops.arctan, ops.erf, ops.log1p, ops.softplus, ops.hard_sigmoid, ops.take_along)
_KERNELS: dict[Op, Kernel] = {
    **{op: _plain(name) for op, name in _NAMES.items()},
    **{op: _composition(getattr(compositions, op.name)) for op in _COMPOSED},
    ops.add: lambda b, y, *pair: _plain("ADD", activation=layers.activation_of(b))(b, y, *pair),
    ops.remainder: _remainder,
    ops.maximum: _extreme("MAXIMUM"),
    ops.minimum: _extreme("MINIMUM"),
    ops.cast: lambda b, y, x: b[x] if b[x].dtype == b.stored_dtype(y) else b.node("CAST", x),
    ops.convert: _convert,
    ops.gelu: lambda b, y, x: compositions.gelu(y, x) if b.sizes is Sizes.FIXED else b.node("GELU", x),  # For Micro.
    ops.elu: _elu,
    ops.clamp: _clamp,
    ops.reduce_sum: _reduce("SUM"),
    ops.reduce_mean: _reduce("MEAN"),
    ops.reduce_max: _reduce("REDUCE_MAX"),
    ops.reduce_min: _reduce("REDUCE_MIN"),
    ops.reduce_prod: _reduce("REDUCE_PROD"),
    ops.softmax: _along_the_last_axis(lambda b, y, x: b.node("SOFTMAX", x, beta=1.0)),
    ops.log_softmax: _along_the_last_axis(lambda b, y, x: b.node("LOG_SOFTMAX", x)),
    ops.cumsum: lambda b, y, x: b.node("CUMSUM", x, _ints(y.attrs["axes"][0]), reverse=y.attrs["reverse"]),
    ops.top_indices: _along_the_last_axis(_ranking),
    ops.broadcast: _broadcast,
    ops.reshape: lambda b, y, x: b.node("RESHAPE", x, _ints(y.shape)),
    ops.transpose: lambda b, y, x: b.node("TRANSPOSE", x, _ints(y.attrs["order"])),
    ops.concat: _concat,
    ops.crop: _crop,
    ops.pad: _pad,
    ops.take: _take,
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_places,
    ops.matmul: layers.matmul,
    ops.conv: layers.conv,
    ops.conv_transpose: layers.conv_transpose,
    ops.max_pool: layers.pool,
    ops.average_pool: layers.pool,
}
_Builder.kernels = _KERNELS


def emit(graph: Graph, sizes: Sizes) -> Program:
    return _Builder(graph, sizes).build()


def _sizing(op: str, *more: Tensor, **attrs: Any) -> Callable[..., list[Node]]:
    return lambda y, *inputs: [Node(op, [*inputs, *more], [y], attrs)]


def _prefix(y: Tensor, table: Tensor, sizes: Tensor) -> list[Node]:
    return [Node("SLICE", [table, _ints([0] * len(y.shape)), sizes], [y])]


DIALECT = Dialect(
    INT,
    "RESHAPE",
    copies=False,
    nodes={
        "shape": _sizing("SHAPE", type=TYPES[INT]),
        "gather": _sizing("GATHER"),
        "add": _sizing("ADD"),
        "multiply": _sizing("MUL"),
        "concat": _sizing("CONCATENATION"),
        "tile": _sizing("TILE"),
        "cumsum": _sizing("CUMSUM", _ints(0)),
        "reshape": _sizing("RESHAPE"),
        "cast": _sizing("CAST"),
        "prefix": _prefix,
    },
)
