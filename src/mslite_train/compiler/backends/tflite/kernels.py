"""For each of the compiler's operators, an emitter that adds the built-in TFLite operators for it.

`builder.py` says how an emitter is called. `DIALECT` has the nodes with which an export computes dynamic sizes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import decompositions
from mslite_train.compiler.backends.builder import (
    Builder,
    Emitter,
    decomposing_emitter,
    elementwise_emitter,
    extremum_emitter,
    slice_sizes,
)
from mslite_train.compiler.backends.program import Node, Program, Tensor, constant_tensor
from mslite_train.compiler.backends.runtime_sizes import Dialect, single_node
from mslite_train.compiler.backends.tflite import composites, layers, recurrent, state
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Graph, Op, QuantParams, Value, literal
from mslite_train.formats.tflite_schema import TYPES

_TAKE_BOOLEANS = (ops.maximum, ops.minimum, ops.reshape, ops.cast)
_ANY_RANK = (ops.reshape, ops.cast, ops.convert, ops.segment_sum, ops.take_along, ops.spectrogram)
_MAX_CONCAT_INPUTS = 10  # TFLite Micro's limit.


def _int32(numbers: Any) -> Tensor:
    return constant_tensor(numbers, INT)


class _Builder(Builder):
    format_name = "LiteRT"

    def input(self, x: Value) -> Tensor:
        """Bytes, such as a camera's pixels, stay uint8 in the file. Nodes compute with them in int32."""
        if x.dtype != np.uint8:
            return super().input(x)
        # With a scale of 1 they can be dequantized, which TFLite Micro does, though it casts no uint8.
        tensor = Tensor(x.shape, x.dtype, x.name, quant_params=QuantParams((1.0,)))
        floats = self.cache[x, "floats"] = self.node("DEQUANTIZE", tensor, like=Tensor(x.shape, FLOAT))
        self.tensors[x] = self.node("CAST", floats, like=x)
        return tensor

    def copy(self, x: Tensor) -> Tensor:
        return self.node("RESHAPE", x, _int32(x.shape), like=x)

    def decompose(self, y: Value) -> Value | None:
        if y.op in (ops.reduce_max, ops.reduce_min) and y.dtype == BOOL:  # TFLite Micro reduces no integers.
            return decompositions.through_floats(y)
        if decompositions.has_boolean_operand(y) and y.op not in _TAKE_BOOLEANS:
            return decompositions.through_integers(y)
        if decomposed := super().decompose(y):
            return decomposed
        max_rank = 5 if y.op is ops.transpose else 4
        return decompositions.with_few_axes(y) if y.rank > max_rank and y.op not in _ANY_RANK else None


def _remainder(builder: _Builder, y: Value, x: Value, divisor: Value) -> Tensor | Value:
    """The result has the sign of `x`, where that of FLOOR_MOD has the divisor's."""
    if y.dtype.kind != "f":
        return x - x / divisor * divisor
    magnitude = builder.node("FLOOR_MOD", ops.absolute(x), ops.absolute(divisor))
    return builder.node("SELECT_V2", x < 0, builder.node("NEG", magnitude), magnitude)


def _elu(builder: _Builder, y: Value, x: Value) -> Tensor | Value:
    alpha = y.attrs["alpha"]
    return builder.node("ELU", x) if alpha == 1 else ops.where(x > 0, x, ops.elu(x, alpha=1.0) * alpha)


def _cast(builder: _Builder, y: Value, x: Value) -> Tensor:
    if builder.stored_dtype(y) == FLOAT and (x, "floats") in builder.cache:
        floats: Tensor = builder.cache[x, "floats"]
        return floats
    return builder[x] if builder[x].dtype == builder.stored_dtype(y) else builder.node("CAST", x)


def _convert(builder: _Builder, y: Value, x: Value) -> Tensor:
    return builder.node("QUANTIZE" if y.quant_params else "DEQUANTIZE", x)


def _reduce(op: str) -> Emitter:
    return lambda builder, y, x: builder.node(op, x, _int32(y.attrs["axes"]), keep_axes=True)


def _along_the_last_axis(emitter: Emitter) -> Emitter:
    return lambda builder, y, x: (
        emitter(builder, y, x) if y.attrs["axes"] == (y.rank - 1,) else decompositions.along_axis(y, -1)
    )


def _top_indices(builder: _Builder, y: Value, x: Value) -> Tensor:
    values, indices = Tensor(y.shape, FLOAT), Tensor(y.shape, INT)
    builder.nodes.append(Node("TOPK_V2", [builder[x], _int32(y.attrs["count"])], [values, indices], name=y.layer))
    return indices


def _concat(builder: _Builder, y: Value, *inputs: Value) -> Tensor:
    """Concatenate in groups, and then the groups' results, until one tensor is left."""
    (axis,) = y.attrs["axes"]
    parts = [builder[x] for x in inputs]
    while len(parts) > 1:
        groups = [parts[start : start + _MAX_CONCAT_INPUTS] for start in range(0, len(parts), _MAX_CONCAT_INPUTS)]
        parts = []
        for group in groups:
            like = replace(group[0], shape=ops.with_sizes(y.shape, [axis], [sum(x.shape[axis] for x in group)]))
            parts += [builder.node("CONCATENATION", *group, like=like, axis=axis)] if len(group) > 1 else group
    return parts[0]


def _crop(builder: _Builder, y: Value, x: Value) -> Tensor:
    axes, starts = y.attrs["axes"], y.attrs["starts"]
    return builder.node(
        "SLICE",
        x,
        _int32(ops.with_sizes((0,) * x.rank, axes, starts)),
        _int32(ops.with_sizes((-1,) * x.rank, axes, slice_sizes(y))),
    )


def _pad(builder: _Builder, y: Value, x: Value) -> Tensor:
    sides = (ops.with_sizes((0,) * x.rank, y.attrs["axes"], y.attrs[side]) for side in ("before", "after"))
    return layers.padded(builder, x, list(zip(*sides, strict=True)), y.attrs["fill"])


def _take(builder: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    """Of an int8 embedding table, only the rows that are looked up are dequantized, each with its own scale."""
    if y.quant_params or not x.quant_params:
        return builder.node("GATHER", x, indices, axis=y.attrs["axes"][0])
    table = builder.shared((x, "table"), replace(builder[x], quant_params=QuantParams((1.0,))))
    scales = builder.shared((x, "scales"), constant_tensor(np.reshape(x.quant_params.scales, (-1, 1)), FLOAT))
    rows = builder.node("DEQUANTIZE", builder.node("GATHER", table, indices, like=replace(table, shape=y.shape)))
    return builder.node("MUL", rows, builder.node("GATHER", scales, indices, like=Tensor((indices.size, 1), FLOAT)))


def _broadcast(builder: _Builder, y: Value, x: Value) -> Tensor:
    return builder.node("BROADCAST_TO", x, _int32(y.shape))


def _segment_sum(builder: _Builder, y: Value, x: Value, indices: Value) -> Tensor | Value:
    if y.attrs["axes"] != (0,):
        return decompositions.along_axis(y, 0)
    return builder.node("UNSORTED_SEGMENT_SUM", x, indices, _int32([y.shape[0]]))


def _last_positions(builder: _Builder, y: Value, indices: Value) -> Tensor:
    last = builder.node("UNSORTED_SEGMENT_MAX", ops.arange(indices.size), indices, _int32(y.shape))
    return builder.node("MAXIMUM", last, _int32(-1))


def _gelu(builder: _Builder, y: Value, x: Value) -> Tensor | Value:
    """A file with static shapes may be for TFLite Micro, which has no GELU."""
    return decompositions.gelu(y, x) if builder.has_static_sizes else builder.node("GELU", x)


def _clamp(builder: _Builder, y: Value, x: Value) -> Value:
    return ops.minimum(ops.maximum(x, literal(y.attrs["low"], FLOAT)), literal(y.attrs["high"], FLOAT))


_ELEMENTWISE = {
    ops.subtract: "SUB", ops.multiply: "MUL", ops.divide: "DIV", ops.power: "POW", ops.negative: "NEG",
    ops.absolute: "ABS", ops.square: "SQUARE", ops.sqrt: "SQRT", ops.exp: "EXP", ops.log: "LOG", ops.sin: "SIN",
    ops.cos: "COS", ops.floor: "FLOOR", ops.rint: "ROUND", ops.equal: "EQUAL", ops.not_equal: "NOT_EQUAL",
    ops.less: "LESS", ops.less_equal: "LESS_EQUAL", ops.where: "SELECT_V2", ops.relu: "RELU", ops.relu6: "RELU6",
    ops.sigmoid: "LOGISTIC", ops.tanh: "TANH", ops.hard_swish: "HARD_SWISH", ops.leaky_relu: "LEAKY_RELU",
}  # fmt: skip
_DECOMPOSED = (ops.arctan, ops.erf, ops.log1p, ops.softplus, ops.hard_sigmoid, ops.take_along)
_EMITTERS: dict[Op, Emitter] = {
    **{op: elementwise_emitter(name) for op, name in _ELEMENTWISE.items()},
    **{op: decomposing_emitter(getattr(decompositions, op.name)) for op in _DECOMPOSED},
    ops.add: lambda builder, y, *pair: elementwise_emitter("ADD", activation=layers.activation_of(builder))(
        builder, y, *pair
    ),
    ops.remainder: _remainder,
    ops.maximum: extremum_emitter("MAXIMUM", "LOGICAL_OR"),
    ops.minimum: extremum_emitter("MINIMUM", "LOGICAL_AND"),
    ops.cast: _cast,
    ops.convert: _convert,
    ops.gelu: _gelu,
    ops.elu: _elu,
    ops.clamp: _clamp,
    ops.reduce_sum: _reduce("SUM"),
    ops.reduce_mean: _reduce("MEAN"),
    ops.reduce_max: _reduce("REDUCE_MAX"),
    ops.reduce_min: _reduce("REDUCE_MIN"),
    ops.reduce_prod: _reduce("REDUCE_PROD"),
    ops.softmax: _along_the_last_axis(lambda builder, y, x: builder.node("SOFTMAX", x, beta=1.0)),
    ops.log_softmax: _along_the_last_axis(lambda builder, y, x: builder.node("LOG_SOFTMAX", x)),
    ops.cumsum: lambda builder, y, x: builder.node("CUMSUM", x, _int32(y.attrs["axes"][0]), reverse=y.attrs["reverse"]),
    ops.top_indices: _along_the_last_axis(_top_indices),
    ops.broadcast: _broadcast,
    ops.reshape: lambda builder, y, x: builder.node("RESHAPE", x, _int32(y.shape)),
    ops.transpose: lambda builder, y, x: builder.node("TRANSPOSE", x, _int32(y.attrs["order"])),
    ops.concat: _concat,
    ops.crop: _crop,
    ops.pad: _pad,
    ops.take: _take,
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_positions,
    ops.matmul: layers.matmul,
    ops.conv: layers.conv,
    ops.conv_transpose: layers.conv_transpose,
    ops.max_pool: layers.pool,
    ops.average_pool: layers.pool,
}
_Builder.emitters = _EMITTERS | composites.EMITTERS | recurrent.EMITTERS | state.EMITTERS


def emit(graph: Graph) -> Program:
    return _Builder(graph).build()


def _check(y: Tensor, x: Tensor, target: Tensor) -> list[Node]:
    """A copy follows the reshape that checks, which would otherwise be merged with a reshape that reads it."""
    reshaped = replace(y)
    return [Node("RESHAPE", [x, target], [reshaped]), Node("CONCATENATION", [reshaped], [y])]


DIALECT = Dialect(
    dtype=INT,
    reshape_op="RESHAPE",
    operations={
        "shape": single_node("SHAPE", type=TYPES[INT]),
        "gather": single_node("GATHER"),
        "add": single_node("ADD"),
        "subtract": single_node("SUB"),
        "multiply": single_node("MUL"),
        "divide": single_node("FLOOR_DIV"),
        "remainder": single_node("FLOOR_MOD"),
        "min": single_node("MINIMUM"),
        "max": single_node("MAXIMUM"),
        "concat": single_node("CONCATENATION"),
        "tile": single_node("TILE"),
        "cumsum": single_node("CUMSUM", _int32(0)),
        "reshape": single_node("RESHAPE"),
        "cast": single_node("CAST"),
        "squeeze": single_node("RESHAPE", _int32([])),
        "check": _check,
    },
)
