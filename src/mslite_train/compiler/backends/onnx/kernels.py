"""For each operator, the nodes that stand for it in opset 18."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import compositions
from mslite_train.compiler.backends.dynamic_sizes import Dialect
from mslite_train.compiler.backends.onnx import forms
from mslite_train.compiler.backends.onnx.records import data_type
from mslite_train.compiler.backends.program import Builder, Kernel, Node, Program, Sizes, Tensor, compact, holding
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, DType, Graph, Op, QuantParams, Value, literal
from mslite_train.compiler.passes.folding import origin_of

LONG = np.dtype(np.int64)
_MOVES = (ops.reshape, ops.transpose, ops.concat, ops.crop, ops.take, ops.take_along, ops.broadcast, ops.cast)
_LOGIC = {ops.maximum: "Or", ops.minimum: "And"}


def _longs(numbers: Any) -> Tensor:
    return holding(numbers, LONG)


def _unsigned(whole: Array) -> Array:
    """On x86 without VNNI, ONNX Runtime's sums of products overflow if the weights are int8, but not if uint8."""
    return np.asarray(whole.view(np.uint8) ^ 128) if whole.dtype == np.int8 else whole


def _numbers_of(quant_params: QuantParams) -> tuple[Tensor, Tensor]:
    shape = () if quant_params.axis is None else (len(quant_params.scales),)
    zero = _unsigned(np.full(shape, quant_params.zero_point, quant_params.dtype))
    return holding(np.reshape(quant_params.scales, shape), FLOAT), holding(zero, zero.dtype)


def _source(x: Value) -> Value:
    while x.op in (ops.reshape, ops.transpose):
        x = x.inputs[0]
    return x


def _is_whole(data: Array, origin: Value) -> bool:
    """Whether it is that constant, as users have it."""
    own, rank = np.asarray(origin.data), origin.attrs.get("filter_rank", 0)
    own = np.moveaxis(own[:, 0] if rank == 1 else own, -1, 1) if rank else own
    return own.shape == data.shape and np.array_equal(own, data)


class _Builder(Builder):
    """Its tensors have no grids: a node turns int8 into real numbers before each use."""

    format_name = "ONNX"

    def stored_dtype(self, x: Value) -> DType:
        return {"f": FLOAT, "b": BOOL}.get(x.dtype.kind, LONG if x.dtype.itemsize == 8 else INT)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype or x.data is not None:
            return x if x.dtype == dtype else holding(x.data, dtype)
        return self.node("Cast", x, like=Tensor(x.shape, dtype), to=data_type(dtype))

    def input(self, x: Value) -> Tensor:
        given = Tensor(x.shape, FLOAT if x.dtype.kind == "f" else x.dtype, x.name)
        self.tensors[x] = self.cast(given, self.stored_dtype(x))
        return given

    def output(self, y: Value) -> Tensor:
        return self.cast(self[y], FLOAT if y.dtype.kind == "f" else y.dtype)

    def copy(self, x: Tensor) -> Tensor:
        return self.node("Identity", x, like=x)

    def constant(self, x: Value, data: Array) -> Tensor:
        source = _source(x)
        quant_params = x.quant_params or (
            source.quant_params if source.quant_params and source.quant_params.axis is None else None
        )
        origin = origin_of(source)
        name = origin.name if origin is not source and _is_whole(data, origin) else source.name
        stored = super().constant(
            replace(x, quant_params=quant_params, name=name, role=source.role, attrs=source.attrs), data
        )
        if not quant_params:
            return stored
        whole = _unsigned(quant_params.quantize(data))
        stored = replace(stored, dtype=whole.dtype, data=whole, quant_params=None)
        axis = {} if quant_params.axis is None else {"axis": quant_params.axis}
        return self.node("DequantizeLinear", stored, *_numbers_of(quant_params), like=Tensor(x.shape, FLOAT), **axis)

    def composed(self, y: Value) -> Value | None:
        truths = any(x.dtype == BOOL for x in y.inputs[y.op is ops.where :])
        if truths and y.op not in (*_MOVES, *_LOGIC, ops.equal, ops.not_equal):
            return compositions.through_integers(y)
        return compositions.through_reals(y) if y.op is ops.matmul and y.dtype.kind != "f" else None


def _plain(op: str, **attrs: Any) -> Kernel:
    return lambda b, y, *inputs: b.node(op, *(compact(x, y) for x in inputs), **y.attrs, **attrs)


def _extreme(op: str) -> Kernel:
    return lambda b, y, *pair: _plain(_LOGIC[y.op] if y.dtype == BOOL else op)(b, y, *pair)


def _clip(b: _Builder, y: Value, x: Value) -> Tensor:
    return b.node("Clip", x, *(literal(y.attrs.get(end, n), FLOAT) for end, n in (("low", 0), ("high", 6))))


def _rounded(b: _Builder, y: Value, x: Value) -> Tensor:
    numbers = _numbers_of(y.attrs["quant_params"])
    return b.node(
        "DequantizeLinear", b.node("QuantizeLinear", x, *numbers, like=Tensor(y.shape, numbers[1].dtype)), *numbers
    )


def _layer(b: _Builder, y: Value, x: Value, *weights: Value) -> Tensor:
    settings = y.attrs["settings"]
    if weights and "kernel_shape" in settings:
        filters = b.transposed(weights[0], (0, 3, 1, 2))
        if x.rank == 3:
            shape = (*filters.shape[:2], filters.shape[3])
            data = None if filters.data is None else filters.data[:, :, 0]
            filters = (
                ops.view(filters, *shape)
                if data is None
                else b.once((filters, 1), replace(filters, shape=shape, data=data))
            )
        weights = (filters, *weights[1:])
    return b.node(y.attrs["kind"], x, *weights, **settings)


def _matmul(b: _Builder, y: Value, *factors: Value) -> Tensor:
    def turned(x: Value) -> Value:
        order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return b.transposed(x, order)

    return b.node("MatMul", *(turned(x) if flip else x for x, flip in zip(factors, y.attrs["flips"], strict=True)))


def _reduce(op: str) -> Kernel:
    return lambda b, y, x: b.node(op, x, _longs(y.attrs["axes"]))


def _ranking(b: _Builder, y: Value, x: Value) -> Tensor:
    values, places = Tensor(y.shape, FLOAT), Tensor(y.shape, LONG)
    b.nodes.append(
        Node("TopK", [b[x], _longs([y.attrs["count"]])], [values, places], {"axis": y.attrs["axes"][0]}, y.layer)
    )
    return b.cast(places, INT)


def _crop(b: _Builder, y: Value, x: Value) -> Tensor:
    axes, starts, sizes = (y.attrs[name] for name in ("axes", "starts", "sizes"))
    return b.node("Slice", x, _longs(starts), _longs(np.add(starts, sizes)), _longs(axes))


def _pad(b: _Builder, y: Value, x: Value) -> Tensor:
    sides = [ops.with_sizes((0,) * x.rank, y.attrs["axes"], y.attrs[side]) for side in ("before", "after")]
    return b.node("Pad", x, _longs(sides[0] + sides[1]), holding(y.attrs["fill"], b.stored_dtype(x)))


def _reshape(b: _Builder, y: Value, x: Value) -> Tensor:
    return b.node("Reshape", x, _longs(y.shape))


def _broadcast(b: _Builder, y: Value, x: Value) -> Tensor:
    return b.node("Expand", x, _longs([n if n != own else 1 for n, own in zip(y.shape, x.shape, strict=True)]))


def _take(b: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    op = "Gather" if y.op is ops.take else "GatherElements"
    return b.node(op, x, indices, axis=y.attrs["axes"][0])


def _segment_sum(b: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    (axis,) = y.attrs["axes"]
    places = ops.expand(ops.view(indices, -1, *[1] * (x.rank - axis - 1)), x.shape)
    return b.node("ScatterElements", ops.full(y.shape, 0, y.dtype), places, x, axis=axis, reduction="add")


def _last_places(b: _Builder, y: Value, indices: Value) -> Tensor:
    places = literal(np.arange(indices.size), y.dtype)
    return b.node("ScatterElements", ops.full(y.shape, -1, y.dtype), indices, places, reduction="max")


def _concat(b: Builder, y: Value, *parts: Value) -> Tensor:
    return b.node("Concat", *parts, axis=y.attrs["axes"][0])


def _composition(function: Callable[..., Value]) -> Kernel:
    return lambda b, y, *inputs: function(y, *inputs)


_NAMES = {
    ops.add: "Add", ops.subtract: "Sub", ops.multiply: "Mul", ops.divide: "Div", ops.power: "Pow",
    ops.negative: "Neg", ops.absolute: "Abs", ops.sqrt: "Sqrt", ops.exp: "Exp", ops.log: "Log", ops.sin: "Sin",
    ops.cos: "Cos", ops.arctan: "Atan", ops.erf: "Erf", ops.floor: "Floor", ops.rint: "Round", ops.equal: "Equal",
    ops.less: "Less", ops.less_equal: "LessOrEqual", ops.where: "Where", ops.relu: "Relu", ops.sigmoid: "Sigmoid",
    ops.tanh: "Tanh", ops.hard_swish: "HardSwish", ops.leaky_relu: "LeakyRelu", ops.elu: "Elu",
    ops.softplus: "Softplus",
}  # fmt: skip
_KERNELS: dict[Op, Kernel] = {
    ops.remainder: _plain("Mod", fmod=1),
    ops.maximum: _extreme("Max"),
    ops.minimum: _extreme("Min"),
    ops.square: lambda b, y, x: b.node("Pow", x, literal(2, FLOAT)),
    ops.not_equal: lambda b, y, x, other: b.node("Not", _plain("Equal")(b, y, x, other)),
    ops.cast: lambda b, y, x: b.cast(b[x], b.stored_dtype(y)),
    ops.relu6: _clip,
    ops.clamp: _clip,
    ops.hard_sigmoid: _plain("HardSigmoid", alpha=1 / 6, beta=0.5),
    ops.log1p: _composition(compositions.log1p),
    ops.gelu: _composition(compositions.gelu),
    ops.reduce_sum: _reduce("ReduceSum"),
    ops.reduce_mean: _reduce("ReduceMean"),
    ops.reduce_max: _reduce("ReduceMax"),
    ops.reduce_min: _reduce("ReduceMin"),
    ops.reduce_prod: _reduce("ReduceProd"),
    ops.softmax: lambda b, y, x: b.node("Softmax", x, axis=y.attrs["axes"][0]),
    ops.log_softmax: lambda b, y, x: b.node("LogSoftmax", x, axis=y.attrs["axes"][0]),
    ops.cumsum: lambda b, y, x: b.node("CumSum", x, _longs(y.attrs["axes"][0]), reverse=int(y.attrs["reverse"])),
    ops.top_indices: _ranking,
    ops.broadcast: _broadcast,
    ops.reshape: _reshape,
    ops.transpose: lambda b, y, x: b.node("Transpose", x, perm=y.attrs["order"]),
    ops.concat: _concat,
    ops.crop: _crop,
    ops.pad: _pad,
    ops.take: _take,
    ops.take_along: _take,
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_places,
    ops.matmul: _matmul,
    forms.layer: _layer,
    forms.rounded: _rounded,
}
_KERNELS |= {op: _plain(name) for op, name in _NAMES.items()}
_Builder.kernels = _KERNELS


def emit(graph: Graph, sizes: Sizes) -> Program:
    graph = forms.in_onnx_forms(graph)
    return _Builder(graph, sizes).build(forms.each_alone(graph))


def _sizing(op: str, *more: Tensor, **attrs: Any) -> Callable[..., list[Node]]:
    return lambda y, *inputs: [Node(op, [*inputs, *more], [y], attrs)]


def _prefix(y: Tensor, table: Tensor, sizes: Tensor) -> list[Node]:
    """A slice stops at the end of the table without a word. The reshape does not."""
    part = Tensor(y.shape, y.dtype)
    return [Node("Slice", [table, _longs([0] * len(y.shape)), sizes], [part]), Node("Reshape", [part, sizes], [y])]


DIALECT = Dialect(
    LONG,
    "Reshape",
    copies=True,
    wraps=True,
    nodes={
        "shape": _sizing("Shape"),
        "gather": _sizing("Gather"),
        "add": _sizing("Add"),
        "multiply": _sizing("Mul"),
        "concat": _sizing("Concat", axis=0),
        "tile": _sizing("Tile"),
        "cumsum": _sizing("CumSum", _longs(0)),
        "reshape": _sizing("Reshape"),
        "cast": lambda y, x: [Node("Cast", [x], [y], {"to": data_type(y.dtype)})],
        "prefix": _prefix,
    },
)
