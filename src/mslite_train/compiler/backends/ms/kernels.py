"""For each of the compiler's operators, an *emitter* that writes the .ms nodes for it.

An emitter is called as `emitter(writer, y, *y.inputs)`, where `y` is the value to compute, and returns the index of the
tensor that holds it. `writer[x]` is the tensor of the value `x`. `workarounds.py` has already replaced what the kernels
would compute wrongly. What is left to handle here is mostly their limits on rank and broadcasting.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.builder import compact_operand, slice_sizes
from mslite_train.compiler.backends.ms import int8, layers
from mslite_train.compiler.backends.ms.writer import Emitter, Writer, stored_dtype
from mslite_train.compiler.ir import BOOL, FLOAT, Op, Phase, Shape, Value
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES, INT32, Activation, ReduceMode

_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST_NORMAL = 1.2e-38  # Rounded up.
_MAX_LAYER_RANK = 4  # Softmax, MatMulFusion and the like get no more axes.
_MAX_RANK = 7  # The most axes that the element-wise kernels and TileFusion take.
# After these orders the runtime takes a tensor for NCHW, whatever it is, and its kernels for images then refuse it.
_RETAGGING_ORDERS = ((0, 2, 1), (0, 3, 1, 2))


def _single_node(op: str, **fixed: Any) -> Emitter:
    return lambda writer, y, *inputs: writer.node(op, *(writer[x] for x in inputs), result=y.shape, **y.attrs, **fixed)


def _tile(writer: Writer, x: int, shape: Shape) -> int:
    """Broadcast the tensor `x` to `shape`."""
    input_shape = (1,) * (len(shape) - len(writer.shape(x))) + writer.shape(x)
    x = writer.reshape(x, input_shape)
    if input_shape == shape:
        return x
    repeats = [size // input_size for size, input_size in zip(shape, input_shape, strict=True)]
    if len(shape) <= _MAX_RANK:
        return writer.node("TileFusion", x, writer.integers(repeats), result=shape)
    for axis, count in enumerate(repeats):
        if count != 1:
            before = math.prod(shape[:axis])
            after = math.prod(input_shape[axis + 1 :])
            x = _tile(writer, writer.reshape(x, (before, 1, after)), (before, shape[axis], after))
    return writer.reshape(x, shape)


def _binary(writer: Writer, op: str, a: int, b: int, shape: Shape, **attrs: Any) -> int:
    """Add an element-wise node on two tensors. With too many axes, it works on them as vectors."""
    if len(shape) <= _MAX_RANK:
        return writer.node(op, a, b, result=shape, **attrs)
    flat = (math.prod(shape),)

    def flatten(x: int) -> int:
        if writer.tensors[x].size == 1 and flat != (1,):
            return writer.reshape(x, ())
        return writer.reshape(_tile(writer, x, shape), flat)

    a, b = flatten(a), flatten(b)
    return writer.reshape(writer.node(op, a, b, result=flat, **attrs), shape)


def _arithmetic(op: str) -> Emitter:
    return lambda writer, y, a, b: _binary(
        writer, op, writer[compact_operand(a, y)], writer[compact_operand(b, y)], y.shape
    )


def _is_stored(x: Value) -> bool:
    """Whether `x` is a constant of the file. The shift of a norm is one, although a boundary stands in front of it."""
    is_operand_of_norm = x.op is ops.boundary and x.attrs["listed"].kind == ops.norm.name
    return (x.inputs[0] if is_operand_of_norm else x).data is not None


def _add(writer: Writer, y: Value, *pair: Value) -> int:
    x, bias = sorted(pair, key=_is_stored)  # A constant comes last.
    if _is_stored(bias) and 1 < x.rank <= _MAX_RANK and bias.shape == x.shape[-1:] and y.dtype.kind == "f":
        return writer.node("BiasAdd", writer[x], writer[bias], result=y.shape)
    return _arithmetic("AddFusion")(writer, y, *pair)


def _compare(writer: Writer, op: str, y: Value, a: Value, b: Value) -> int:
    """Return a comparison's result as floats. The writer keeps the tensor of bool, for a `Where` that reads it."""
    writer.bool_tensors[y] = _binary(
        writer, op, writer[compact_operand(a, y)], writer[compact_operand(b, y)], y.shape, dtype=BOOL
    )
    return writer.cast(writer.bool_tensors[y], FLOAT)


def _equality(writer: Writer, y: Value, a: Value, b: Value) -> int:
    """Floats are equal if a >= b and b >= a, since only Greater and GreaterEqual are false for NaN in every build."""
    if a.dtype.kind != "f":
        return _compare(writer, "Equal" if y.op is ops.equal else "NotEqual", y, a, b)
    comparisons = [_compare(writer, "GreaterEqual", y, *pair) for pair in dict.fromkeys([(a, b), (b, a)])]
    del writer.bool_tensors[y]
    is_equal = (
        _binary(writer, "MulFusion", comparisons[0], comparisons[1], y.shape)
        if len(comparisons) > 1
        else comparisons[0]
    )
    if y.op is ops.equal:
        return is_equal
    return _binary(writer, "SubFusion", writer.literal(np.ones((), FLOAT)), is_equal, y.shape)


def _where(writer: Writer, y: Value, condition: Value, *pair: Value) -> int:
    """The kernel broadcasts scalars only, and the official library's takes seven axes."""
    shape = y.shape or (1,)
    result = shape if y.rank <= _MAX_RANK else (y.size,)

    def broadcast(x: int) -> int:
        return writer.reshape(_tile(writer, x, shape), result)

    def operand(x: Value) -> int:
        if x.fill_value is None:
            return broadcast(writer[x])
        return writer.stored_literal(np.array(x.fill_value).astype(x.dtype) if x.data is None else x.data.ravel()[0])

    a, b = (operand(x) for x in pair)
    mask = broadcast(writer.bool_tensor(condition))
    return writer.reshape(writer.node("Where", mask, a, b, result=result, dtype=writer.dtype(a)), y.shape)


def _activation(kind: Activation) -> Emitter:
    return lambda writer, y, x: writer.node("Activation", writer[x], result=y.shape, activation_type=kind, **y.attrs)


def _activation_gradient(kind: Activation) -> Emitter:
    def emitter(writer: Writer, y: Value, *pair: Value) -> int:
        inputs = [_tile(writer, writer[x], y.shape) for x in pair]
        if kind in (Activation.SIGMOID, Activation.TANH):  # These two kernels take their inputs in the other order.
            inputs.reverse()
        return writer.node("ActivationGrad", *inputs, result=y.shape, activation_type=kind, **y.attrs)

    return emitter


def _clamp(writer: Writer, y: Value, x: Value) -> int:
    """HardTanh needs finite bounds, and takes the least positive float32 for infinity. Else two nodes do the work."""
    low, high = y.attrs["low"], y.attrs["high"]
    if -_LARGEST < low < high < _LARGEST and not 0 < low < _SMALLEST_NORMAL and np.float32(low) < np.float32(high):
        return writer.node(
            "Activation", writer[x], result=y.shape, activation_type=Activation.HARD_TANH, min_val=low, max_val=high
        )
    result = writer[x]
    for op, bound in (("Maximum", low), ("Minimum", high)):
        if math.isfinite(bound):
            result = _binary(writer, op, writer.stored_literal(np.array(bound)), result, y.shape)
    return result


def _reduce(mode: ReduceMode) -> Emitter:
    def emitter(writer: Writer, y: Value, x: Value) -> int:
        # A gradient also lists the axes of size one in between, so that the bridge recognizes a sum over leading axes.
        axes = [
            axis
            for axis in range(max(y.attrs["axes"]) + 1)
            if axis in y.attrs["axes"] or (y.phase is Phase.BACKWARD and x.shape[axis] == 1)
        ]
        return writer.node(
            "ReduceFusion", writer[x], writer.integers(axes), result=y.shape, mode=mode, keep_dims=True, coeff=1.0
        )

    return emitter


def _along_one_axis(emit: Callable[..., int]) -> Emitter:
    """Wrap `emit(writer, y, tensor, axis, result shape)`, whose kernel takes few axes, to merge the others."""

    def emitter(writer: Writer, y: Value, x: Value) -> int:
        (axis,) = y.attrs["axes"]
        if x.rank <= _MAX_LAYER_RANK:
            return emit(writer, y, writer[x], axis, y.shape)
        before = math.prod(x.shape[:axis])
        after = (math.prod(x.shape[axis + 1 :]),) if axis < x.rank - 1 else ()
        folded = writer.reshape(writer[x], (before, x.shape[axis], *after))
        return writer.reshape(emit(writer, y, folded, 1, (before, y.shape[axis], *after)), y.shape)

    return emitter


def _cumsum(writer: Writer, y: Value, x: int, axis: int, shape: Shape) -> int:
    return writer.node("CumSum", x, writer.integers([axis]), result=shape, reverse=y.attrs["reverse"])


def _top_indices(writer: Writer, y: Value, x: int, axis: int, shape: Shape) -> int:
    outputs = msfile.Tensor("", shape), msfile.Tensor("", shape, INT32)
    count = writer.integers([y.attrs["count"]])
    _, indices = writer.multi_output_node("TopKFusion", (x, count), outputs, axis=axis, largest=1)
    return indices


def _reshape(writer: Writer, y: Value, x: Value) -> int:
    """Prefer Squeeze, Unsqueeze, or a Gather whose indices have several axes: with those a model can be resized."""
    if x.op is ops.take and x.inputs[1].op is ops.reshape and x.attrs.get("frozen") is None:
        table, flat_indices = x.inputs
        (indices,) = flat_indices.inputs
        (axis,) = x.attrs["axes"]
        if (
            indices.rank
            and y.shape == table.shape[:axis] + indices.shape + table.shape[axis + 1 :]
            and y.rank <= _MAX_LAYER_RANK
        ):
            return writer.node("Gather", writer[table], writer[indices], writer.integers([axis]), result=y.shape)
    for op, hint in (("Unsqueeze", "added"), ("Squeeze", "removed")):
        if y.attrs.get(hint):
            return writer.node(op, writer[x], result=y.shape, axis=y.attrs[hint])
    return writer.reshape(writer[x], y.shape, y.attrs.get("inferred"))


def _transpose(writer: Writer, y: Value, x: Value) -> int:
    order = y.attrs["order"]
    if order not in _RETAGGING_ORDERS:
        return writer.node("Transpose", writer[x], writer.integers(order), result=y.shape)
    # With one more axis, the order is none that the runtime misreads.
    wider = writer.node("Unsqueeze", writer[x], result=(1, *x.shape), axis=(0,))
    moved = writer.node("Transpose", wider, writer.integers([0, *(axis + 1 for axis in order)]), result=(1, *y.shape))
    return writer.node("Squeeze", moved, result=y.shape, axis=(0,))


def _crop(writer: Writer, y: Value, x: Value) -> int:
    axes = y.attrs["axes"]
    starts = ops.with_sizes((0,) * x.rank, axes, y.attrs["starts"])
    sizes = ops.with_sizes((-1,) * x.rank, axes, slice_sizes(y))
    return writer.node(
        "SliceFusion",
        writer[x],
        writer.integers(starts),
        writer.integers(sizes),
        result=y.shape,
        axes=tuple(range(x.rank)),
    )


def _pad(writer: Writer, y: Value, x: Value) -> int:
    sides = (ops.with_sizes((0,) * x.rank, y.attrs["axes"], y.attrs[side]) for side in ("before", "after"))
    widths = writer.integers(zip(*sides, strict=True))
    return writer.node("PadFusion", writer[x], widths, result=y.shape, constant_value=float(y.attrs["fill"]))


def _segment_sum(writer: Writer, y: Value, x: Value, indices: Value) -> int:
    """The kernel sums the rows of a matrix, so the axis is moved to the front and the others are merged."""
    (axis,) = y.attrs["axes"]
    size = y.attrs["size"]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows = writer.reshape(writer[x], (before, indices.size, after))
    if before != 1:
        rows = writer.node("Transpose", rows, writer.integers([1, 0, 2]), result=(indices.size, before, after))
    rows = writer.reshape(rows, (indices.size, before * after))
    total = writer.node(
        "UnsortedSegmentSum", rows, writer[indices], writer.integers([size]), result=(size, before * after)
    )
    if before != 1:
        total = writer.node(
            "Transpose",
            writer.reshape(total, (size, before, after)),
            writer.integers([1, 0, 2]),
            result=(before, size, after),
        )
    return writer.reshape(total, y.shape)


def _last_positions(writer: Writer, y: Value, indices: Value) -> int:
    """Update a tensor of -1, since ScatterNd would leave the other entries as it finds them in memory."""
    blank = _tile(writer, writer.integers([-1]), y.shape)
    positions = writer.reshape(writer[indices], (indices.size, 1))
    return writer.node("ScatterNdUpdate", blank, positions, writer[ops.arange(indices.size)], result=y.shape)


def _matmul(writer: Writer, y: Value, *factors: Value) -> int:
    flips = dict(zip(("transpose_a", "transpose_b"), y.attrs["flips"], strict=True))
    if y.rank <= _MAX_LAYER_RANK:
        return writer.node("MatMulFusion", *(writer[x] for x in factors), result=y.shape, **flips)
    count = math.prod(y.shape[:-2])  # The kernel broadcasts few axes, so the leading ones are merged.

    def stack(x: Value) -> int:
        return writer.reshape(_tile(writer, writer[x], y.shape[:-2] + x.shape[-2:]), (count, *x.shape[-2:]))

    left, right = factors
    a = stack(left)
    b = writer.reshape(writer[right], right.shape[-2:]) if math.prod(right.shape[:-2]) == 1 else stack(right)
    return writer.reshape(writer.node("MatMulFusion", a, b, result=(count, *y.shape[-2:]), **flips), y.shape)


def _gradient_of(writer: Writer, y: Value, weight: Value, gradient: Value) -> int:
    """Give a weight's gradient a tensor of its own: the manifest names it, and SGD adds the decay to it in place."""
    return writer[gradient] if gradient.op and writer.reader_counts[gradient] == 1 else writer.copy(writer[gradient])


def _native(writer: Writer, y: Value, *inputs: Value) -> int:
    """Write a node of a .ms source that the compiler does not understand as it was. `y` is one of its outputs."""
    node = y.attrs["node"]
    tensors = y.attrs["tensors"]  # The node's inputs and then its outputs, as the source had them.
    if (id(node), inputs) not in writer.outputs_of:
        value_at = dict(zip(y.attrs["positions"], inputs, strict=True))
        input_indices = []
        for position, tensor in enumerate(tensors[: len(node.inputs)]):
            x = value_at.get(position)
            if x is None:
                input_indices.append(writer.tensor(tensor))
            else:
                input_indices.append(writer.bool_tensor(x) if x.dtype == BOOL else writer[x])
        writer.outputs_of[id(node), inputs] = writer.multi_output_node(
            node.op, input_indices, tensors[len(node.inputs) :], **node.attrs
        )
        writer.nodes[-1] = replace(writer.nodes[-1], quantization=node.quantization)
    index = writer.outputs_of[id(node), inputs][int(y.attrs["output"])]
    writer.tensors[index] = replace(writer.tensors[index], shape=y.shape)
    return writer.cast(index, FLOAT) if DTYPES.get(writer.tensors[index].type) == BOOL else index


_ACTIVATIONS = {
    Activation.RELU: (ops.relu, ops.relu_gradient),
    Activation.RELU6: (ops.relu6, ops.relu6_gradient),
    Activation.LEAKY_RELU: (ops.leaky_relu, ops.leaky_relu_gradient),
    Activation.SIGMOID: (ops.sigmoid, ops.sigmoid_gradient),
    Activation.TANH: (ops.tanh, ops.tanh_gradient),
    Activation.HSIGMOID: (ops.hard_sigmoid, ops.hard_sigmoid_gradient),
    Activation.HSWISH: (ops.hard_swish, ops.hard_swish_gradient),
    Activation.GELU: (ops.gelu, ops.gelu_gradient),
}

EMITTERS: dict[Op, Emitter] = {
    ops.add: _add,
    ops.subtract: _arithmetic("SubFusion"),
    ops.multiply: _arithmetic("MulFusion"),
    ops.divide: _arithmetic("DivFusion"),
    ops.remainder: _arithmetic("Mod"),
    ops.maximum: _arithmetic("Maximum"),
    ops.minimum: _arithmetic("Minimum"),
    ops.negative: _single_node("Neg"),
    ops.absolute: _single_node("Abs"),
    ops.square: _single_node("Square"),
    ops.sqrt: _single_node("Sqrt"),
    ops.exp: _single_node("ExpFusion"),
    ops.log: _single_node("Log"),
    ops.log1p: _single_node("Log1p"),
    ops.sin: _single_node("Sin"),
    ops.erf: _single_node("Erf"),
    ops.floor: _single_node("Floor"),
    ops.equal: _equality,
    ops.not_equal: _equality,
    ops.less: lambda writer, y, a, b: _compare(writer, "Greater", y, b, a),
    ops.less_equal: lambda writer, y, a, b: _compare(writer, "GreaterEqual", y, b, a),
    ops.where: _where,
    ops.cast: lambda writer, y, x: writer.cast(writer[x], stored_dtype(y.dtype)),
    # A detached value is a tensor of its own, which the manifest can name.
    ops.straight_through: lambda writer, y, x, *source: writer[x] if source else writer.copy(writer[x]),
    **{forward: _activation(kind) for kind, (forward, _) in _ACTIVATIONS.items()},
    **{backward: _activation_gradient(kind) for kind, (_, backward) in _ACTIVATIONS.items()},
    ops.elu: _activation(Activation.ELU),
    ops.softplus: _activation(Activation.SOFTPLUS),
    ops.clamp: _clamp,
    ops.reduce_sum: _reduce(ReduceMode.SUM),
    ops.reduce_mean: _reduce(ReduceMode.MEAN),
    ops.reduce_max: _reduce(ReduceMode.MAX),
    ops.reduce_min: _reduce(ReduceMode.MIN),
    ops.reduce_prod: _reduce(ReduceMode.PRODUCT),
    ops.softmax: _along_one_axis(
        lambda writer, y, x, axis, shape: writer.node("Softmax", x, result=shape, axis=(axis,))
    ),
    ops.log_softmax: _along_one_axis(
        lambda writer, y, x, axis, shape: writer.node("LogSoftmax", x, result=shape, axis=axis)
    ),
    ops.cumsum: _along_one_axis(_cumsum),
    ops.top_indices: _along_one_axis(_top_indices),
    ops.broadcast: lambda writer, y, x: _tile(writer, writer[x], y.shape),
    ops.reshape: _reshape,
    ops.transpose: _transpose,
    ops.concat: lambda writer, y, *parts: writer.node(
        "Concat", *(writer[x] for x in parts), result=y.shape, axis=y.attrs["axes"][0]
    ),
    ops.crop: _crop,
    ops.pad: _pad,
    ops.take: lambda writer, y, x, indices: writer.node(
        "Gather", writer[x], writer[indices], writer.integers(y.attrs["axes"]), result=y.shape
    ),
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_positions,
    ops.matmul: _matmul,
    **dict.fromkeys((ops.conv, ops.conv_transpose, ops.filter_gradient), layers.convolution),
    **dict.fromkeys((ops.max_pool, ops.average_pool, ops.pool_gradient), layers.pool),
    ops.batch_norm: layers.batch_norm,
    ops.batch_norm_gradient: layers.batch_norm_gradient,
    ops.dropout: layers.dropout,
    ops.dropout_gradient: layers.dropout_gradient,
    ops.cross_entropy_gradient: _single_node("SparseSoftmaxCrossEntropyWithLogits", is_grad=True),
    ops.binary_cross_entropy: _single_node("SigmoidCrossEntropyWithLogits"),
    ops.gradient_of: _gradient_of,
    ops.boundary: Writer.boundary,
    ops.unfolded: lambda writer, y, x: writer[x],
    ops.sgd: _single_node("SGD"),
    ops.adam: _single_node("Adam"),
    ops.assign: _single_node("Assign"),
    ops.convert: int8.emit_fake_quantization,
    ops.native: _native,
}
