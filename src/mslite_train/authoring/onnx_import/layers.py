"""Products, convolutions, pools, norms, softmax and dropout."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import numpy as np

from mslite_train.authoring.canonical import normalized
from mslite_train.authoring.onnx_import.arithmetic import reduced
from mslite_train.authoring.onnx_import.values import REAL, Call, Delegate, Placed, Rule, Term, Weight, place, settle
from mslite_train.errors import ModelError
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import Format, PadMode, ReduceMode
from mslite_train.msfile.roles import CONVOLUTION_1D
from mslite_train.msfile.structure import Shape


def _factor(b: Builder, term: Term, *, flipped: bool) -> tuple[int, bool]:
    """A matrix's tensor, and whether the product has to transpose it."""
    x = settle(b, term)
    *batch, rows, columns = range(len(x.shape))
    return (x.index, not flipped) if x.order == (*batch, columns, rows) else (place(b, x), flipped)


def _product(call: Call) -> Term:
    b, (left, right), attrs = call.b, call.terms[:2], call.attrs
    vectors = [len(term.shape) == 1 for term in (left, right)]
    left = Placed.plain(b, b.unsqueeze(place(b, left), [0])) if vectors[0] else left
    right = Placed.plain(b, b.unsqueeze(place(b, right), [1])) if vectors[1] else right
    first, flip_first = _factor(b, left, flipped=bool(attrs.get("transA")))
    second, flip_second = _factor(b, right, flipped=bool(attrs.get("transB")))
    y = b.emit("MatMulFusion", first, second, transpose_a=flip_first, transpose_b=flip_second)
    y = b.squeeze(y, [len(b.shape(y)) - 2 + at for at, vector in enumerate(vectors) if vector])
    if attrs.get("alpha", 1) != 1:
        y = b.mul(y, attrs["alpha"])
    if (term := call.optional(2)) is not None:
        bias = place(b, term) if attrs.get("beta", 1) == 1 else b.mul(place(b, term), attrs["beta"])
        y = b.emit("BiasAdd", y, bias) if term.shape == b.shape(y)[-1:] else b.add(y, bias)
    return Placed.plain(b, y)


def _einsum(call: Call) -> Term:
    """Two operands, as a product of batches of matrices."""
    b, found = call.b, re.fullmatch(r"(\w+),(\w+)->(\w+)", call.attrs["equation"].replace(" ", ""))
    if not found or any(len(set(letters)) < len(letters) for letters in found.groups()):
        raise Delegate
    (left, right, result), terms = found.groups(), call.terms
    sizes = dict(zip(left + right, terms[0].shape + terms[1].shape, strict=True))
    if not set(left) ^ set(right) <= set(result):
        raise Delegate
    batch, depth = ([c for c in left if c in right and (c in result) == kept] for kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(term: Term, letters: str, *groups: list[str]) -> int:
        ordered = place(b, term, [letters.index(c) for group in (batch, *groups) for c in group])
        return b.reshape(ordered, [*(sizes[c] for c in batch), *(math.prod(sizes[c] for c in g) for g in groups)])

    y = b.emit("MatMulFusion", matrices(terms[0], left, rows, depth), matrices(terms[1], right, depth, columns))
    letters = batch + rows + columns
    return Placed.of(b, b.reshape(y, [sizes[c] for c in letters]), map(result.index, letters))


def _on_images(call: Call, build: Callable[[int], int]) -> Term:
    """Calls `build` with the first input as NHWC. Sequences and plain rows get axes of size one for that."""
    b, rank = call.b, len(call.terms[0].shape)
    if not 2 <= rank <= 4:
        raise ModelError(f"only 1-D and 2-D layers are supported, and its input has the shape {call.terms[0].shape}")
    order, extra = (0, *range(2, rank), 1), range(1, 5 - rank)
    return Placed.of(b, b.squeeze(build(b.unsqueeze(place(b, call.terms[0], order), extra)), extra), order)


def _pair(call: Call, name: str, default: Shape = ()) -> Shape:
    return (1, 1, *call.attrs.get(name, default))[-2:]


def _pads(call: Call, image: Shape, size: Shape) -> list[tuple[int, int]]:
    """Before and after, for the height and the width."""
    mode, given = call.attrs.get("auto_pad", "NOTSET"), call.attrs.get("pads", [])
    if not mode.startswith("SAME"):
        return [(0, 0), (0, 0), *zip(given[: len(given) // 2], given[len(given) // 2 :], strict=True)][-2:]
    pads = []
    for length, taps, stride, gap in zip(image, size, _pair(call, "strides"), _pair(call, "dilations"), strict=True):
        total = max((length - 1) // stride * stride + (taps - 1) * gap + 1 - length, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        pads.append((before, total - before))
    return pads


def _filters(b: Builder, term: Term) -> int:
    """OHWI."""
    order = (0, *range(2, len(term.shape)), 1)
    if not isinstance(term, Weight) or b in term.stored:
        return b.unsqueeze(place(b, term, order), [1] * (len(order) == 3))
    array = term.array.transpose(order)
    if len(order) == 4:
        term.stored[b] = Placed.of(b, index := b.constant(term.name, array), order)
    else:
        term.stored[b] = Placed.of(b, b.squeeze(index := b.constant(term.name, array[:, None]), [1]), order)
    return index


def _convolution(call: Call) -> Term:
    b = call.b

    def build(x: int) -> int:
        filters, scope = _filters(b, call.terms[1]), b.scope
        count, *size, _ = b.shape(filters)
        pads = _pads(call, b.shape(x)[1:3], tuple(size))
        # One of the kernels goes wrong where a window lies in the padding alone.
        if any(
            max(pad) > (taps - 1) * gap for pad, taps, gap in zip(pads, size, _pair(call, "dilations"), strict=True)
        ):
            x, pads = b.pad(x, [(0, 0), *pads, (0, 0)]), [(0, 0), (0, 0)]
        b.scope += CONVOLUTION_1D.rstrip("/") * (len(call.terms[1].shape) == 3)
        y = b.emit(
            "Conv2DFusion", x, filters, *(place(b, bias) for bias in call.terms[2:]),
            format=Format.NHWC, kernel_size=tuple(size), stride=_pair(call, "strides"),
            dilation=_pair(call, "dilations"), pad_mode=PadMode.PAD, pad_list=(*pads[0], *pads[1]), mode=1,
            group=call.attrs.get("group", 1), in_channel=b.shape(x)[3], out_channel=count,
        )  # fmt: skip
        b.scope = scope
        return y

    return _on_images(call, build)


def _transposed_convolution(call: Call) -> Term:
    b, attrs = call.b, call.attrs
    plain = attrs.get("group", 1) == 1 and _pair(call, "dilations") == (1, 1)
    if not plain or "output_shape" in attrs or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        raise Delegate
    strides, extra = _pair(call, "strides"), (0, 0, *attrs.get("output_padding", ()))[-2:]

    def build(x: int) -> int:
        filters, scope = _filters(b, call.terms[1]), b.scope
        (_, *image, _), (depth, *size, count) = b.shape(x), b.shape(filters)
        pads = _pads(call, tuple(image), tuple(size))
        b.scope += CONVOLUTION_1D.rstrip("/") * (len(call.terms[1].shape) == 3)
        y = b.emit(
            "Conv2dTransposeFusion", x, filters, *(place(b, bias) for bias in call.terms[2:]),
            format=Format.NHWC, kernel_size=tuple(size), stride=strides, dilation=(1, 1), pad_mode=PadMode.PAD,
            pad=(0, 0, 0, 0), pad_list=(*pads[0], *pads[1]), group=1, in_channel=depth, out_channel=count,
            output_paddings=extra,
        )  # fmt: skip
        b.scope = scope
        return y

    return _on_images(call, build)


def _pool(call: Call) -> Term:
    b, size, strides = call.b, _pair(call, "kernel_shape"), _pair(call, "strides")
    if _pair(call, "dilations") != (1, 1):
        raise ModelError("MindSpore Lite has no dilated pooling")

    def build(x: int) -> int:
        pads, overhang = _pads(call, b.shape(x)[1:3], size), []
        for length, taps, stride, (before, after) in zip(b.shape(x)[1:3], size, strides, pads, strict=True):
            room = length + before + after - taps
            # Rounding up adds a window, unless it would start beyond the data.
            last = math.ceil(room / stride) * stride
            overhang.append(last - room if call.attrs.get("ceil_mode") and last < length + before else 0)
        if call.attrs.get("count_include_pad"):
            x, pads = b.pad(x, [(0, 0), *pads, (0, 0)]), [(0, 0), (0, 0)]
        listed = (pads[0][0], pads[0][1] + overhang[0], pads[1][0], pads[1][1] + overhang[1])
        op = "MaxPoolFusion" if call.node.op_type == "MaxPool" else "AvgPoolFusion"
        return b.emit(op, x, kernel_size=size, strides=strides, pad=listed, pad_mode=PadMode.PAD, format=Format.NHWC)

    return _on_images(call, build)


def _global_pool(mode: ReduceMode) -> Rule:
    return lambda call: reduced(call.b, call.x, list(range(2, len(call.x.shape))), mode, keep=True)


def _batch_norm(call: Call) -> Term:
    b = call.b
    # A training run writes to the statistics, so they must not be literals that other nodes share.
    channels = [
        b.constant(call.node.input[position], term.astype(REAL))
        if position > 2 and isinstance(term, np.ndarray)
        else place(b, term)
        for position, term in enumerate(call.terms[1:], 1)
    ]
    attrs = {"epsilon": call.attrs.get("epsilon", 1e-5), "momentum": 1 - call.attrs.get("momentum", 0.9)}
    return _on_images(call, lambda x: b.emit("FusedBatchNorm", x, *channels, **attrs))


def _layer_norm(call: Call) -> Term:
    b, x, centre = call.b, call.x, call.node.op_type != "RMSNormalization"
    axes = [x.order.index(axis) for axis in range(call.axis(-1), len(x.shape))]
    y = normalized(b, x.index, axes, call.attrs.get("epsilon", 1e-5), centre=centre)
    for combine, term in zip((b.mul, b.add), call.terms[1:], strict=False):
        y = combine(y, place(b, term, x.order))
    return call.like(x, y)


def _instance_norm(call: Call) -> Term:
    b, (_, scale, shift), epsilon = call.b, call.terms, call.attrs.get("epsilon", 1e-5)
    return _on_images(call, lambda x: b.add(b.mul(normalized(b, x, [1, 2], epsilon), place(b, scale)), place(b, shift)))


def _softmax(call: Call) -> Term:
    b, x, op = call.b, call.x, call.node.op_type
    axis = call.axis(-1 if call.opset >= 13 else 1)
    if call.opset < 13 and math.prod(x.shape[axis + 1 :]) > 1:  # These opsets take all later axes as one.
        flat = Placed.plain(b, b.emit("Flatten", place(b, x), axis=axis))
        return Placed.plain(b, b.reshape(b.emit(op, flat.index, axis=(1,) if op == "Softmax" else 1), x.shape))
    return Placed.plain(b, b.emit(op, place(b, x), axis=(axis,) if op == "Softmax" else axis))


def _dropout(call: Call) -> Term:
    (ratio,), (training,) = call.numbers(1, "ratio", [0.5]), call.numbers(2, default=[call.opset < 12])
    if not (training and ratio):
        return call.terms[0]
    return call.like(call.x, call.b.emit_several(2, "Dropout", call.x.index, keep_prob=1 - ratio)[0])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("MatMul", "Gemm"), _product),
    "Einsum": _einsum,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    "GlobalAveragePool": _global_pool(ReduceMode.MEAN),
    "GlobalMaxPool": _global_pool(ReduceMode.MAX),
    "BatchNormalization": _batch_norm,
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    "InstanceNormalization": _instance_norm,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Dropout": _dropout,
}
