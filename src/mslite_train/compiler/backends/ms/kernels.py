"""For each operator, the node that stands for it in a .ms file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import int8
from mslite_train.compiler.backends.ms.writer import Kernel, Writer, stored_dtype
from mslite_train.compiler.backends.program import compact
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Phase, Shape, Value
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES, INT32, Activation, Format, PadMode, ReduceMode

_LARGEST = float(np.finfo(np.float32).max)
# After these orders the runtime takes a tensor for NCHW, whatever it is, and its kernels for images then refuse it.
_RETAGGING_ORDERS = ((0, 2, 1), (0, 3, 1, 2))


def _plain(op: str, **fixed: Any) -> Kernel:
    return lambda w, y, *inputs: w.node(op, *(w[x] for x in inputs), result=y.shape, **y.attrs, **fixed)


def _tile(w: Writer, x: int, shape: Shape) -> int:
    x = w.reshape(x, (1,) * (len(shape) - len(w.shape(x))) + w.shape(x))
    repeats = [whole // own for whole, own in zip(shape, w.shape(x), strict=True)]
    if w.shape(x) == shape or len(shape) < 8:
        return x if w.shape(x) == shape else w.node("TileFusion", x, w.integers(repeats), result=shape)
    own = w.shape(x)  # The kernel takes seven axes at most.
    for axis in (axis for axis, count in enumerate(repeats) if count > 1):
        before, after = math.prod(shape[:axis]), math.prod(own[axis + 1 :])
        x = _tile(w, w.reshape(x, (before, 1, after)), (before, shape[axis], after))
    return w.reshape(x, shape)


def _binary(w: Writer, op: str, a: int, b: int, shape: Shape, **attrs: Any) -> int:
    if len(shape) < 8:
        return w.node(op, a, b, result=shape, **attrs)
    flat = (math.prod(shape),)  # The kernels take seven axes at most.
    a, b = (
        w.reshape(x, ()) if w.tensors[x].size == 1 < flat[0] else w.reshape(_tile(w, x, shape), flat) for x in (a, b)
    )
    return w.reshape(w.node(op, a, b, result=flat, **attrs), shape)


def _arithmetic(op: str) -> Kernel:
    return lambda w, y, a, b: _binary(w, op, w[compact(a, y)], w[compact(b, y)], y.shape)


def _add(w: Writer, y: Value, *pair: Value) -> int:
    x, bias = sorted(pair, key=lambda x: x.data is not None)
    if bias.data is not None and 1 < x.rank < 8 and bias.shape == x.shape[-1:] and y.dtype.kind == "f":
        return w.node("BiasAdd", w[x], w[bias], result=y.shape)
    return _arithmetic("AddFusion")(w, y, *pair)


def _compare(w: Writer, op: str, y: Value, a: Value, b: Value) -> int:
    w.truths[y] = _binary(w, op, w[compact(a, y)], w[compact(b, y)], y.shape, dtype=BOOL)
    return w.cast(w.truths[y], FLOAT)


def _equality(w: Writer, y: Value, a: Value, b: Value) -> int:
    """Only Greater and GreaterEqual are false for NaN in every build."""
    if a.dtype.kind != "f":
        return _compare(w, "Equal" if y.op is ops.equal else "NotEqual", y, a, b)
    both = [_compare(w, "GreaterEqual", y, *pair) for pair in dict.fromkeys([(a, b), (b, a)])]
    del w.truths[y]
    same = _binary(w, "MulFusion", both[0], both[1], y.shape) if len(both) > 1 else both[0]
    return same if y.op is ops.equal else _binary(w, "SubFusion", w.literal(np.ones((), FLOAT)), same, y.shape)


def _where(w: Writer, y: Value, condition: Value, *pair: Value) -> int:
    """The kernel broadcasts scalars only, and the official library's takes seven axes."""
    shape = y.shape or (1,)
    result = shape if y.rank < 8 else (y.size,)

    def whole(x: int) -> int:
        return w.reshape(_tile(w, x, shape), result)

    a, b = (whole(w[x]) if x.fill_value is None else w.stored(np.asarray(x.data).ravel()[0]) for x in pair)
    return w.reshape(w.node("Where", whole(w.truth(condition)), a, b, result=result, dtype=w.dtype(a)), y.shape)


def _activation(kind: Activation) -> Kernel:
    return lambda w, y, x: w.node("Activation", w[x], result=y.shape, activation_type=kind, **y.attrs)


def _activation_gradient(kind: Activation) -> Kernel:
    def kernel(w: Writer, y: Value, *pair: Value) -> int:
        inputs = [_tile(w, w[x], y.shape) for x in pair][:: -1 if kind in (Activation.SIGMOID, Activation.TANH) else 1]
        return w.node("ActivationGrad", *inputs, result=y.shape, activation_type=kind, **y.attrs)

    return kernel


def _clamp(w: Writer, y: Value, x: Value) -> int:
    """The kernel has no word for infinity, and takes the least positive float32 for it."""
    low, high = y.attrs["low"], y.attrs["high"]
    if -_LARGEST < low < high < _LARGEST and not 0 < low < 1.2e-38 and np.float32(low) < np.float32(high):
        return w.node(
            "Activation", w[x], result=y.shape, activation_type=Activation.HARD_TANH, min_val=low, max_val=high
        )
    result = w[x]
    for op, bound in (("Maximum", low), ("Minimum", high)):
        result = _binary(w, op, w.stored(np.array(bound)), result, y.shape) if math.isfinite(bound) else result
    return result


def _reduce(mode: ReduceMode) -> Kernel:
    def kernel(w: Writer, y: Value, x: Value) -> int:
        # With the axes of size one in between, the tuned plan can tell a sum over all rows.
        axes = [
            at
            for at in range(max(y.attrs["axes"]) + 1)
            if at in y.attrs["axes"] or (y.phase is Phase.BACKWARD and x.shape[at] == 1)
        ]
        return w.node("ReduceFusion", w[x], w.integers(axes), result=y.shape, mode=mode, keep_dims=True, coeff=1.0)

    return kernel


def _along_one_axis(emit: Callable[..., int]) -> Kernel:
    """For kernels that take few axes. `emit(writer, value, tensor, axis, shape of the result)` gets three at most."""

    def kernel(w: Writer, y: Value, x: Value) -> int:
        (axis,) = y.attrs["axes"]
        if x.rank <= 4:
            return emit(w, y, w[x], axis, y.shape)
        before, after = math.prod(x.shape[:axis]), (math.prod(x.shape[axis + 1 :]),) * (axis < x.rank - 1)
        folded = w.reshape(w[x], (before, x.shape[axis], *after))
        return w.reshape(emit(w, y, folded, 1, (before, y.shape[axis], *after)), y.shape)

    return kernel


def _cumsum(w: Writer, y: Value, x: int, axis: int, shape: Shape) -> int:
    return w.node("CumSum", x, w.integers([axis]), result=shape, reverse=y.attrs["reverse"])


def _ranking(w: Writer, y: Value, x: int, axis: int, shape: Shape) -> int:
    outputs = msfile.Tensor("", shape), msfile.Tensor("", shape, INT32)
    return w.several("TopKFusion", (x, w.integers([y.attrs["count"]])), outputs, axis=axis, largest=1)[1]


def _reshape(w: Writer, y: Value, x: Value) -> int:
    """Squeeze, Unsqueeze and a Gather with indices of several axes hold for any sizes, so a model can be resized."""
    if x.op is ops.take and x.inputs[1].op is ops.reshape and x.attrs.get("frozen") is None:
        table, (indices,), (axis,) = x.inputs[0], x.inputs[1].inputs, x.attrs["axes"]
        if indices.rank and y.shape == table.shape[:axis] + indices.shape + table.shape[axis + 1 :] and y.rank <= 4:
            return w.node("Gather", w[table], w[indices], w.integers([axis]), result=y.shape)
    for op, hint in (("Unsqueeze", "added"), ("Squeeze", "removed")):
        if y.attrs.get(hint):
            return w.node(op, w[x], result=y.shape, axis=y.attrs[hint])
    return w.reshape(w[x], y.shape, y.attrs.get("inferred"))


def _transpose(w: Writer, y: Value, x: Value) -> int:
    order = y.attrs["order"]
    if order not in _RETAGGING_ORDERS:
        return w.node("Transpose", w[x], w.integers(order), result=y.shape)
    wider = w.node("Unsqueeze", w[x], result=(1, *x.shape), axis=(0,))
    moved = w.node("Transpose", wider, w.integers([0, *(axis + 1 for axis in order)]), result=(1, *y.shape))
    return w.node("Squeeze", moved, result=y.shape, axis=(0,))


def _crop(w: Writer, y: Value, x: Value) -> int:
    axes = y.attrs["axes"]
    starts, sizes = (
        ops.with_sizes((0,) * x.rank, axes, y.attrs["starts"]),
        ops.with_sizes((-1,) * x.rank, axes, y.attrs["sizes"]),
    )
    return w.node("SliceFusion", w[x], w.integers(starts), w.integers(sizes), result=y.shape, axes=tuple(range(x.rank)))


def _pad(w: Writer, y: Value, x: Value) -> int:
    sides = (ops.with_sizes((0,) * x.rank, y.attrs["axes"], y.attrs[side]) for side in ("before", "after"))
    widths = w.integers(zip(*sides, strict=True))
    return w.node("PadFusion", w[x], widths, result=y.shape, constant_value=float(y.attrs["fill"]))


def _segment_sum(w: Writer, y: Value, x: Value, indices: Value) -> int:
    (axis,), size = y.attrs["axes"], y.attrs["size"]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    rows = w.reshape(w[x], (before, indices.size, after))
    if before > 1:
        rows = w.node("Transpose", rows, w.integers([1, 0, 2]), result=(indices.size, before, after))
    rows, shape = w.reshape(rows, (indices.size, before * after)), (size, before * after)
    total = w.node("UnsortedSegmentSum", rows, w[indices], w.integers([size]), result=shape)
    if before > 1:
        total = w.node(
            "Transpose", w.reshape(total, (size, before, after)), w.integers([1, 0, 2]), result=(before, size, after)
        )
    return w.reshape(total, y.shape)


def _last_places(w: Writer, y: Value, indices: Value) -> int:
    """ScatterNd would leave the other places as it finds them in memory."""
    blank, places = _tile(w, w.integers([-1]), y.shape), w.reshape(w[indices], (indices.size, 1))
    return w.node("ScatterNdUpdate", blank, places, w.literal(np.arange(indices.size, dtype=INT)), result=y.shape)


def _matmul(w: Writer, y: Value, *factors: Value) -> int:
    flips = dict(zip(("transpose_a", "transpose_b"), y.attrs["flips"], strict=True))
    if y.rank <= 4:
        return w.node("MatMulFusion", *(w[x] for x in factors), result=y.shape, **flips)
    count = math.prod(y.shape[:-2])  # The kernel broadcasts few axes.
    a, b = (
        w.reshape(w[x], x.shape[-2:])
        if position and math.prod(x.shape[:-2]) == 1
        else w.reshape(_tile(w, w[x], y.shape[:-2] + x.shape[-2:]), (count, *x.shape[-2:]))
        for position, x in enumerate(factors)
    )
    return w.reshape(w.node("MatMulFusion", a, b, result=(count, *y.shape[-2:]), **flips), y.shape)


def _pad_mode(w: Writer, y: Value, x: Value) -> PadMode:
    """A model that only predicts keeps the rule for its pads, so that it can be resized."""
    same = y.attrs["window"].same and y.phase is Phase.FORWARD
    keeps = same and not w.graph.loss and x.op is not ops.pad
    w.sized |= same and not keeps
    return PadMode.SAME if keeps else PadMode.PAD


def _convolution(w: Writer, y: Value, first: Value, second: Value) -> int:
    window, groups = y.attrs["window"], y.attrs["groups"]
    filters, pads = y if y.op is ops.filter_gradient else second, tuple(itertools.chain(*window.pads))
    count, depth = filters.shape[0], filters.shape[3] * groups
    attrs = {"kernel_size": window.size, "stride": window.strides, "dilation": window.dilations, "group": groups}
    attrs |= {"format": Format.NHWC, "pad_mode": _pad_mode(w, y, first), "pad_list": pads, "mode": 1, "result": y.shape}
    attrs |= {"in_channel": depth, "out_channel": count}
    if y.op is ops.conv:
        return w.node("Conv2DFusion", w[first], w[second], **attrs)
    if y.op is ops.filter_gradient:
        return w.node("Conv2DBackpropFilterFusion", w[first], w[second], w.integers(y.shape), **attrs)
    if y.phase is Phase.BACKWARD:
        return w.node("Conv2DBackpropInputFusion", w[first], w[second], w.integers(y.shape), pad=pads, **attrs)
    attrs |= {"in_channel": count, "out_channel": depth, "mode": 0, "pad": pads, "output_paddings": (0, 0)}
    return w.node("Conv2dTransposeFusion", w[first], w[second], **attrs)


def _pool(w: Writer, y: Value, *inputs: Value) -> int:
    window = y.attrs["window"]
    kind = "MaxPool" if y.op is ops.max_pool or y.attrs.get("largest") else "AvgPool"
    attrs = {"kernel_size": window.size, "strides": window.strides, "format": Format.NHWC, "result": y.shape}
    if y.op is ops.pool_gradient:
        return w.node(f"{kind}Grad", *(w[x] for x in inputs), pad_mode=PadMode.VALID, **attrs)
    return w.node(
        f"{kind}Fusion",
        w[inputs[0]],
        pad=tuple(itertools.chain(*window.pads)),
        pad_mode=_pad_mode(w, y, inputs[0]),
        **attrs,
    )


def _batch_norm(w: Writer, y: Value, *inputs: Value) -> int:
    training = y.attrs["training"]
    outputs = [msfile.Tensor("", x.shape) for x in inputs[: 5 if training else 1]]
    attrs = {"epsilon": y.attrs["epsilon"], "momentum": y.attrs["momentum"], "mode": int(training)}
    w.extras[y] = w.several("FusedBatchNorm", [w[x] for x in inputs], outputs, **attrs)
    return w.extras[y][0]


def _batch_norm_gradient(w: Writer, y: Value, dy: Value, x: Value, scale: Value, norm: Value) -> int:
    if (dy, norm) not in w.extras:
        _, _, shift, mean, variance = w.extras[norm]
        inputs = w[dy], w[x], w[scale], mean, variance, shift
        outputs = [msfile.Tensor("", value.shape) for value in (x, scale, scale)]
        w.extras[dy, norm] = w.several("BatchNormGrad", inputs, outputs, epsilon=y.attrs["epsilon"], is_training=True)
    return w.extras[dy, norm][int(y.attrs["of"])]


def _dropout(w: Writer, y: Value, x: Value) -> int:
    w.extras[y] = w.several("Dropout", [w[x]], [msfile.Tensor("", y.shape)] * 2, keep_prob=y.attrs["keep"])
    return w.extras[y][0]


def _gradient_of(w: Writer, y: Value, weight: Value, gradient: Value) -> int:
    """It gets a tensor of its own, which the manifest names, and to which SGD adds the decay in place."""
    return w[gradient] if gradient.op and w.readers[gradient] == 1 else w.copy(w[gradient])


def _native(w: Writer, y: Value, *inputs: Value) -> int:
    node, tensors = y.attrs["node"], y.attrs["tensors"]
    if (id(node), inputs) not in w.extras:
        given, read = dict(zip(y.attrs["positions"], inputs, strict=True)), []
        for position, tensor in enumerate(tensors[: len(node.inputs)]):
            if (x := given.get(position)) is None:
                read.append(w.tensor(tensor))
            else:
                read.append(w.truth(x) if x.dtype == BOOL else w[x])
        w.extras[id(node), inputs] = w.several(node.op, read, tensors[len(node.inputs) :], **node.attrs)
        w.nodes[-1] = replace(w.nodes[-1], quantization=node.quantization)
    index = w.extras[id(node), inputs][int(y.attrs["output"])]
    w.tensors[index] = replace(w.tensors[index], shape=y.shape)
    return w.cast(index, FLOAT) if DTYPES.get(w.tensors[index].type) == BOOL else index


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

KERNELS: dict[Op, Kernel] = {
    ops.add: _add,
    ops.subtract: _arithmetic("SubFusion"),
    ops.multiply: _arithmetic("MulFusion"),
    ops.divide: _arithmetic("DivFusion"),
    ops.remainder: _arithmetic("Mod"),
    ops.maximum: _arithmetic("Maximum"),
    ops.minimum: _arithmetic("Minimum"),
    ops.negative: _plain("Neg"),
    ops.absolute: _plain("Abs"),
    ops.square: _plain("Square"),
    ops.sqrt: _plain("Sqrt"),
    ops.exp: _plain("ExpFusion"),
    ops.log: _plain("Log"),
    ops.log1p: _plain("Log1p"),
    ops.sin: _plain("Sin"),
    ops.erf: _plain("Erf"),
    ops.floor: _plain("Floor"),
    ops.equal: _equality,
    ops.not_equal: _equality,
    ops.less: lambda w, y, a, b: _compare(w, "Greater", y, b, a),
    ops.less_equal: lambda w, y, a, b: _compare(w, "GreaterEqual", y, b, a),
    ops.where: _where,
    ops.cast: lambda w, y, x: w.cast(w[x], stored_dtype(y.dtype)),
    # A detached value is a tensor of its own, which the manifest can name.
    ops.straight_through: lambda w, y, x, *source: w[x] if source else w.copy(w[x]),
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
    ops.softmax: _along_one_axis(lambda w, y, x, axis, shape: w.node("Softmax", x, result=shape, axis=(axis,))),
    ops.log_softmax: _along_one_axis(lambda w, y, x, axis, shape: w.node("LogSoftmax", x, result=shape, axis=axis)),
    ops.cumsum: _along_one_axis(_cumsum),
    ops.top_indices: _along_one_axis(_ranking),
    ops.broadcast: lambda w, y, x: _tile(w, w[x], y.shape),
    ops.reshape: _reshape,
    ops.transpose: _transpose,
    ops.concat: lambda w, y, *parts: w.node("Concat", *(w[x] for x in parts), result=y.shape, axis=y.attrs["axes"][0]),
    ops.crop: _crop,
    ops.pad: _pad,
    ops.take: lambda w, y, x, indices: w.node("Gather", w[x], w[indices], w.integers(y.attrs["axes"]), result=y.shape),
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_places,
    ops.matmul: _matmul,
    **dict.fromkeys((ops.conv, ops.conv_transpose, ops.filter_gradient), _convolution),
    **dict.fromkeys((ops.max_pool, ops.average_pool, ops.pool_gradient), _pool),
    ops.batch_norm: _batch_norm,
    ops.batch_norm_gradient: _batch_norm_gradient,
    ops.dropout: _dropout,
    ops.dropout_gradient: lambda w, y, dy, layer: w.node(
        "DropoutGrad", w[dy], w.extras[layer][1], result=y.shape, keep_prob=y.attrs["keep"]
    ),
    ops.cross_entropy_gradient: _plain("SparseSoftmaxCrossEntropyWithLogits", is_grad=True),
    ops.binary_cross_entropy: _plain("SigmoidCrossEntropyWithLogits"),
    ops.gradient_of: _gradient_of,
    ops.sgd: _plain("SGD"),
    ops.adam: _plain("Adam"),
    ops.assign: _plain("Assign"),
    ops.convert: int8.rounding,
    ops.native: _native,
}
