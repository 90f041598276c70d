"""For each of the compiler's operators, an emitter that adds the ONNX nodes for it, in opset 18.

`builder.py` says how an emitter is called. `DIALECT` has the nodes with which an export computes dynamic sizes.
"""

from __future__ import annotations

from collections.abc import Container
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
)
from mslite_train.compiler.backends.onnx import composites, forms, recurrent
from mslite_train.compiler.backends.onnx.records import data_type
from mslite_train.compiler.backends.program import ABSENT, Node, Program, Tensor, constant_tensor
from mslite_train.compiler.backends.runtime_sizes import Dialect, single_node
from mslite_train.compiler.frontends.quantized_ranges import WEIGHT_SCALES_SUFFIX
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, DType, Graph, Op, QuantParams, Value, literal
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes.folding import unfolded_constant_of
from mslite_train.compiler.passes.patterns import skip_layout_changes
from mslite_train.system import lazy

INT64 = np.dtype(np.int64)
_NO_END = 2**63 - 1  # A Slice with this end goes to the end of its axis.
_TAKE_BOOLEANS = (
    ops.reshape, ops.transpose, ops.concat, ops.crop, ops.take, ops.take_along, ops.broadcast, ops.cast,
    ops.maximum, ops.minimum, ops.equal, ops.not_equal,
)  # fmt: skip


def _int64(values: Any) -> Tensor:
    return constant_tensor(values, INT64)


def _unsigned(quantized: Array) -> Array:
    """Shift int8 to uint8. On x86 without VNNI, ONNX Runtime's sums overflow with int8 weights, but not with uint8."""
    if quantized.dtype != np.int8:
        return quantized
    return lazy.elementwise(lambda block: block.view(np.uint8) ^ 128, quantized, dtype=np.uint8)


def _scale_and_zero_point(quant_params: QuantParams) -> tuple[Tensor, Tensor]:
    shape = () if quant_params.axis is None else (len(quant_params.scales),)
    zero = _unsigned(np.full(shape, quant_params.zero_point, quant_params.dtype))
    return constant_tensor(np.reshape(quant_params.scales, shape), FLOAT), constant_tensor(zero, zero.dtype)


def _equals_user_weight(data: Array, weight: Value) -> bool:
    """Whether `data` is the whole of `weight`, in the layout in which users see it: filters have channels first."""
    array = weight.data
    assert array is not None
    filter_rank = weight.attrs.get("filter_rank", 0)
    if filter_rank == 1:
        array = array[:, 0]
    if filter_rank:
        array = np.moveaxis(array, -1, 1)
    return lazy.array_equal(array, data)


class _Builder(Builder):
    """Its tensors have no quantization parameters: a DequantizeLinear node makes floats of each int8 tensor."""

    format_name = "ONNX"
    float_layer_weights: Container[str] = ()  # The names of the int8 weights that only float kernels read.

    def stored_dtype(self, x: Value) -> DType:
        return {"f": FLOAT, "b": BOOL}.get(x.dtype.kind, INT64 if x.dtype.itemsize == 8 else INT)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.data is not None:
            return constant_tensor(x.data, dtype)
        return self.node("Cast", x, like=Tensor(x.shape, dtype), to=data_type(dtype))

    def input(self, x: Value) -> Tensor:
        tensor = Tensor(x.shape, FLOAT if x.dtype.kind == "f" else x.dtype, x.name)
        self.tensors[x] = self.cast(tensor, self.stored_dtype(x))
        return tensor

    def output(self, y: Value) -> Tensor:
        return self.cast(self[y], FLOAT if y.dtype.kind == "f" else y.dtype)

    def copy(self, x: Tensor) -> Tensor:
        return self.node("Identity", x, like=x)

    def constant(self, x: Value, data: Array) -> Tensor:
        """Return a weight under the name that users know. An int8 kernel's is uint8, behind a DequantizeLinear."""
        source = skip_layout_changes(x)
        quant_params = x.quant_params
        if not quant_params and source.quant_params and source.quant_params.axis is None:
            quant_params = source.quant_params  # A single scale holds for any rearrangement.
        origin = unfolded_constant_of(source)
        name = origin.name if origin is not source and _equals_user_weight(data, origin) else source.name
        stored = super().constant(
            replace(x, quant_params=quant_params, name=name, role=source.role, attrs=source.attrs), data
        )
        if not quant_params:
            return stored
        quantized = quant_params.quantize(data)
        if source.name in self.float_layer_weights and _is_symmetric_int8(quant_params):
            return self._cast_and_scale(replace(stored, dtype=quantized.dtype, data=quantized), quant_params)
        quantized = _unsigned(quantized)
        stored = replace(stored, dtype=quantized.dtype, data=quantized, quant_params=None)
        axis = {} if quant_params.axis is None else {"axis": quant_params.axis}
        return self.node(
            "DequantizeLinear", stored, *_scale_and_zero_point(quant_params), like=Tensor(x.shape, FLOAT), **axis
        )

    def _cast_and_scale(self, stored: Tensor, quant_params: QuantParams) -> Tensor:
        """ONNX Runtime would fuse a DequantizeLinear with its matmul, into a kernel that rounds the inputs to int8."""
        floats = Tensor(stored.shape, FLOAT)
        shape = [-1 if axis == quant_params.axis else 1 for axis in range(len(stored.shape))]
        scales = constant_tensor(np.reshape(quant_params.scales, shape), FLOAT)
        scales.name = stored.name + WEIGHT_SCALES_SUFFIX
        integers = self.node("Cast", replace(stored, quant_params=None), like=floats, to=data_type(FLOAT))
        return self.node("Mul", integers, scales, like=floats)

    def decompose(self, y: Value) -> Value | None:
        if decompositions.has_boolean_operand(y) and y.op not in _TAKE_BOOLEANS:
            return decompositions.through_integers(y)
        return super().decompose(y)


def _clip(builder: _Builder, y: Value, x: Value) -> Tensor:
    """Emit a clamp, or a ReLU6, which has no attributes."""
    return builder.node("Clip", x, literal(y.attrs.get("low", 0), FLOAT), literal(y.attrs.get("high", 6), FLOAT))


def _fake_quantize(builder: _Builder, y: Value, x: Value) -> Tensor:
    scale, zero_point = _scale_and_zero_point(y.attrs["quant_params"])
    quantized = builder.node("QuantizeLinear", x, scale, zero_point, like=Tensor(y.shape, zero_point.dtype))
    return builder.node("DequantizeLinear", quantized, scale, zero_point)


def _layer(builder: _Builder, y: Value, x: Value, *weights: Value) -> Tensor:
    settings = y.attrs["settings"]
    if weights and "kernel_shape" in settings:
        filters = builder.transposed(weights[0], (0, 3, 1, 2))
        if x.rank == 3:  # A 1D convolution's filters lose their height of 1.
            shape = (*filters.shape[:2], filters.shape[3])
            if filters.data is None:
                filters = ops.view(filters, *shape)
            else:
                filters = builder.shared(
                    (filters, 1), replace(filters, shape=shape, data=lazy.reshape(filters.data, shape))
                )
        weights = (filters, *weights[1:])
    optional = (ABSENT if weight.shape == (0,) else weight for weight in weights)
    return builder.node(y.attrs["kind"], x, *optional, **settings)


def _matmul(builder: _Builder, y: Value, *factors: Value) -> Tensor:
    def transposed(x: Value) -> Value:
        order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return builder.transposed(x, order)

    return builder.node(
        "MatMul", *(transposed(x) if flip else x for x, flip in zip(factors, y.attrs["flips"], strict=True))
    )


def _reduce(op: str) -> Emitter:
    return lambda builder, y, x: builder.node(op, x, _int64(y.attrs["axes"]))


def _top_indices(builder: _Builder, y: Value, x: Value) -> Tensor:
    values, indices = Tensor(y.shape, FLOAT), Tensor(y.shape, INT64)
    builder.nodes.append(
        Node("TopK", [builder[x], _int64([y.attrs["count"]])], [values, indices], {"axis": y.attrs["axes"][0]}, y.layer)
    )
    return builder.cast(indices, INT)


def _crop(builder: _Builder, y: Value, x: Value) -> Tensor:
    axes, starts, sizes = (y.attrs[name] for name in ("axes", "starts", "sizes"))
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    ends = [_NO_END if is_dynamic(end) and end == x.shape[axis] else end for axis, end in zip(axes, ends, strict=True)]
    return builder.node("Slice", x, _int64(starts), _int64(ends), _int64(axes))


def _pad(builder: _Builder, y: Value, x: Value) -> Tensor:
    sides = [ops.with_sizes((0,) * x.rank, y.attrs["axes"], y.attrs[side]) for side in ("before", "after")]
    return builder.node(
        "Pad", x, _int64(sides[0] + sides[1]), constant_tensor(y.attrs["fill"], builder.stored_dtype(x))
    )


def _reshape(builder: _Builder, y: Value, x: Value) -> Tensor:
    return builder.node("Reshape", x, _int64(y.shape))


def _broadcast(builder: _Builder, y: Value, x: Value) -> Tensor:
    return builder.node(
        "Expand",
        x,
        _int64([size if size != input_size else 1 for size, input_size in zip(y.shape, x.shape, strict=True)]),
    )


def _take(builder: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    op = "Gather" if y.op is ops.take else "GatherElements"
    return builder.node(op, x, indices, axis=y.attrs["axes"][0])


def _segment_sum(builder: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    (axis,) = y.attrs["axes"]
    positions = ops.expand(ops.view(indices, -1, *[1] * (x.rank - axis - 1)), x.shape)
    return builder.node("ScatterElements", ops.full(y.shape, 0, y.dtype), positions, x, axis=axis, reduction="add")


def _last_positions(builder: _Builder, y: Value, indices: Value) -> Tensor:
    positions = ops.arange(indices.size, y.dtype)
    return builder.node("ScatterElements", ops.full(y.shape, -1, y.dtype), indices, positions, reduction="max")


def _concat(builder: Builder, y: Value, *parts: Value) -> Tensor:
    return builder.node("Concat", *parts, axis=y.attrs["axes"][0])


_ELEMENTWISE = {
    ops.add: "Add", ops.subtract: "Sub", ops.multiply: "Mul", ops.divide: "Div", ops.power: "Pow",
    ops.negative: "Neg", ops.absolute: "Abs", ops.sqrt: "Sqrt", ops.exp: "Exp", ops.log: "Log", ops.sin: "Sin",
    ops.cos: "Cos", ops.arctan: "Atan", ops.erf: "Erf", ops.floor: "Floor", ops.rint: "Round", ops.equal: "Equal",
    ops.less: "Less", ops.less_equal: "LessOrEqual", ops.where: "Where", ops.relu: "Relu", ops.sigmoid: "Sigmoid",
    ops.tanh: "Tanh", ops.hard_swish: "HardSwish", ops.leaky_relu: "LeakyRelu", ops.elu: "Elu",
    ops.softplus: "Softplus",
}  # fmt: skip
_EMITTERS: dict[Op, Emitter] = {
    ops.remainder: elementwise_emitter("Mod", fmod=1),
    ops.maximum: extremum_emitter("Max", "Or"),
    ops.minimum: extremum_emitter("Min", "And"),
    ops.square: lambda builder, y, x: builder.node("Pow", x, literal(2, FLOAT)),
    ops.not_equal: lambda builder, y, x, other: builder.node("Not", elementwise_emitter("Equal")(builder, y, x, other)),
    ops.cast: lambda builder, y, x: builder.cast(builder[x], builder.stored_dtype(y)),
    ops.relu6: _clip,
    ops.clamp: _clip,
    ops.hard_sigmoid: elementwise_emitter("HardSigmoid", alpha=1 / 6, beta=0.5),
    ops.log1p: decomposing_emitter(decompositions.log1p),
    ops.gelu: decomposing_emitter(decompositions.gelu),
    ops.reduce_sum: _reduce("ReduceSum"),
    ops.reduce_mean: _reduce("ReduceMean"),
    ops.reduce_max: _reduce("ReduceMax"),
    ops.reduce_min: _reduce("ReduceMin"),
    ops.reduce_prod: _reduce("ReduceProd"),
    ops.softmax: lambda builder, y, x: builder.node("Softmax", x, axis=y.attrs["axes"][0]),
    ops.log_softmax: lambda builder, y, x: builder.node("LogSoftmax", x, axis=y.attrs["axes"][0]),
    ops.cumsum: lambda builder, y, x: builder.node(
        "CumSum", x, _int64(y.attrs["axes"][0]), reverse=int(y.attrs["reverse"])
    ),
    ops.top_indices: _top_indices,
    ops.broadcast: _broadcast,
    ops.reshape: _reshape,
    ops.transpose: lambda builder, y, x: builder.node("Transpose", x, perm=y.attrs["order"]),
    ops.concat: _concat,
    ops.crop: _crop,
    ops.pad: _pad,
    ops.take: _take,
    ops.take_along: _take,
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_positions,
    ops.matmul: _matmul,
    forms.layer: _layer,
    forms.fake_quantize: _fake_quantize,
}
_EMITTERS |= {op: elementwise_emitter(name) for op, name in _ELEMENTWISE.items()}
_Builder.emitters = _EMITTERS | recurrent.EMITTERS


def emit(graph: Graph) -> Program:
    in_onnx_forms = composites.with_onnx_operators(forms.with_onnx_layers(graph))
    builder = _Builder(in_onnx_forms)
    builder.float_layer_weights = _float_layer_weights(graph)
    return builder.build(forms.unfused_layers(in_onnx_forms))


def _float_layer_weights(graph: Graph) -> set[str]:
    """Return the names of the symmetrically quantized constants that no node with a quantized input reads."""
    names: set[str] = set()
    for_int8_kernels: set[str] = set()
    for y in graph.values():
        constants = [x for x in y.inputs if x.data is not None]
        if any(x.quant_params and x.data is None for x in y.inputs):
            for_int8_kernels.update(x.name for x in constants)
        names.update(x.name for x in constants if x.quant_params and _is_symmetric_int8(x.quant_params))
    return names - for_int8_kernels


def _is_symmetric_int8(quant_params: QuantParams) -> bool:
    return quant_params.dtype == np.int8 and quant_params.axis is not None and not quant_params.zero_point


def _check(y: Tensor, x: Tensor, target: Tensor) -> list[Node]:
    """Use only the shape of the Reshape that checks: ONNX Runtime would merge it with a Reshape that reads it."""
    reshaped, shape = Tensor(y.shape, y.dtype), Tensor(target.shape, INT64)
    return [
        Node("Reshape", [x, target], [reshaped]),
        Node("Shape", [reshaped], [shape]),
        Node("Expand", [x, shape], [y]),
    ]


DIALECT = Dialect(
    dtype=INT64,
    reshape_op="Reshape",
    zero_copies_size=True,
    checks_static_axes=True,
    operations={
        "shape": single_node("Shape"),
        "gather": single_node("Gather"),
        "add": single_node("Add"),
        "subtract": single_node("Sub"),
        "multiply": single_node("Mul"),
        "divide": single_node("Div"),
        "remainder": single_node("Mod"),
        "min": single_node("Min"),
        "max": single_node("Max"),
        "concat": single_node("Concat", axis=0),
        "tile": single_node("Tile"),
        "cumsum": single_node("CumSum", _int64(0)),
        "reshape": single_node("Reshape"),
        "cast": lambda y, x: [Node("Cast", [x], [y], {"to": data_type(y.dtype)})],
        "squeeze": single_node("Squeeze", _int64([0])),
        "check": _check,
    },
)
