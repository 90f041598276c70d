"""Convolution and pooling."""

from __future__ import annotations

import numpy as np

from mslite_train.authoring.gradients.layers import spread_back
from mslite_train.authoring.gradients.rule import NoRule, Rule
from mslite_train.msfile import Node
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import Format, PadMode, ReduceMode
from mslite_train.msfile.shape_rules.windows import convolution_window, pooling_window

_LOWEST = float(np.finfo(np.float32).min)


def _convolution(b: Builder, node: Node, dy: int, position: int) -> int:
    x, filters = node.inputs
    window = convolution_window(node, b.shape(x), b.shape(filters))
    # These kernels read their pads from the list, whatever the mode.
    attrs = node.attrs | {"kernel_size": window.size, "stride": window.stride, "dilation": window.dilation}
    attrs |= {"pad_mode": PadMode.PAD, "pad_list": window.pads, "format": Format.NHWC}
    if position:
        return b.emit("Conv2DBackpropFilterFusion", dy, x, b.integers(b.shape(filters)), **attrs)
    return b.emit("Conv2DBackpropInputFusion", dy, filters, b.integers(b.shape(x)), **attrs, pad=window.pads)


def _transposed_convolution(b: Builder, node: Node, dy: int, position: int) -> int:
    """It is a convolution's input gradient, so `dy` takes the place of that convolution's input."""
    x, filters = node.inputs
    count, *size, depth = b.shape(filters)
    attrs = {name: node.attrs[name] for name in ("stride", "dilation", "pad_mode", "pad_list")}
    if node.attrs["group"] != 1 or attrs["pad_mode"] == PadMode.SAME or tuple(attrs["dilation"]) != (1, 1):
        raise NoRule("with groups, dilation or automatic padding")
    pads = attrs["pad_list"] if attrs["pad_mode"] == PadMode.PAD and attrs["pad_list"] else (0, 0, 0, 0)
    dy = b.pad(dy, [(0, 0), pads[:2], pads[2:], (0, 0)])
    attrs |= {"pad_mode": PadMode.PAD, "pad_list": (0, 0, 0, 0), "kernel_size": tuple(size), "format": Format.NHWC}
    attrs |= {"mode": 1, "group": 1, "in_channel": depth, "out_channel": count}
    if position:
        return b.emit("Conv2DBackpropFilterFusion", x, dy, b.integers(b.shape(filters)), **attrs)
    return b.emit("Conv2DFusion", dy, filters, **attrs)


def _pool(b: Builder, node: Node, dy: int, position: int) -> int:
    """The kernels take no pads, so the input is padded for them, and their result is cropped."""
    x, largest = node.inputs[0], node.op == "MaxPoolFusion"
    if len(shape := b.shape(x)) != 4:
        raise NoRule("on three axes")
    if node.attrs["global"]:
        return spread_back(b, node, dy, [1, 2], ReduceMode.MAX if largest else ReduceMode.MEAN)
    window, pads, coverage = pooling_window(node, shape), [], []
    for axis, length in enumerate(shape[1:3]):
        starts = np.arange(window.output[axis]) * window.stride[axis] - window.pads[2 * axis]
        ends = starts + window.size[axis]
        pads.append((-int(starts[0]), max(int(ends[-1]) - length, 0)))
        coverage.append(np.maximum(np.minimum(ends, length) - np.maximum(starts, 0), 1) / window.size[axis])
    if not largest and np.any(pads):
        # The forward pass leaves the pads out of its averages, and the kernel counts them.
        dy = b.div(dy, b.literal(np.outer(*coverage).astype(np.float32)[None, :, :, None]))
    padded = b.pad(x, [(0, 0), *pads, (0, 0)], _LOWEST if largest else 0.0)
    attrs = {"kernel_size": window.size, "strides": window.stride, "pad_mode": PadMode.VALID, "format": Format.NHWC}
    dx = b.emit("MaxPoolGrad" if largest else "AvgPoolGrad", padded, node.outputs[0], dy, **attrs)
    return b.slice(dx, (0, pads[0][0], pads[1][0], 0), shape)


RULES: dict[str, Rule] = {
    "Conv2DFusion": _convolution,
    "Conv2dTransposeFusion": _transposed_convolution,
    **dict.fromkeys(("MaxPoolFusion", "AvgPoolFusion"), _pool),
}
