"""Convolution, pooling and their gradients. Images are NHWC and filters OHWI."""

from __future__ import annotations

from dataclasses import dataclass

from mslite_train.formats.msfile.enums import Format, PadMode, RoundMode
from mslite_train.formats.msfile.shape_rules.rule import Rule, Value, require
from mslite_train.formats.msfile.structure import Node, Shape

_LARGEST = 1 << 20


@dataclass(frozen=True)
class Window:
    """Each field has the height's value, then the width's. `pads` is top, bottom, left, right."""

    size: Shape
    stride: Shape
    dilation: Shape
    pads: Shape
    output: Shape


def _pair(node: Node, name: str) -> Shape:
    numbers = node.attrs[name] or ()
    # Gradient nodes may give all four axes, NCHW.
    require(len(numbers) == 2 or (len(numbers) == 4 and numbers[:2] == (1, 1)), f"has {name} {numbers}")
    require(all(1 <= number <= _LARGEST for number in numbers), f"has {name} {numbers}")
    return tuple(numbers[-2:])


def _slide(node: Node, image: Shape, size: Shape, stride: Shape, dilation: Shape, pads: Shape | None) -> Window:
    mode, pads = node.attrs["pad_mode"], pads or (0, 0, 0, 0)
    require(mode in tuple(PadMode), "has an unknown pad mode")
    require(len(pads) == 4 and all(0 <= pad <= _LARGEST for pad in pads), f"has the pads {pads}")
    used, output = [], []
    for axis, length in enumerate(image[1:3]):
        span = (size[axis] - 1) * dilation[axis] + 1
        before, after = pads[2 * axis : 2 * axis + 2]
        if mode == PadMode.SAME:
            count = -(-length // stride[axis])
            total = max((count - 1) * stride[axis] + span - length, 0)
            before, after = total // 2, total - total // 2
        else:
            if mode == PadMode.VALID and node.op.startswith("Conv"):
                before = after = 0
            room = length + before + after - span
            count = (
                -(-room // stride[axis]) if node.attrs.get("round_mode") == RoundMode.CEIL else room // stride[axis]
            ) + 1
        # The runtime gives a pooling window that is larger than its input one position.
        require(count >= 1 or not node.op.startswith("Conv"), "has a window that is larger than its input")
        used += [before, after]
        output.append(max(count, 1))
    return Window(size, stride, dilation, tuple(used), tuple(output))


def convolution_window(node: Node, image: Shape, filters: Shape) -> Window:
    """How the filters of a convolution, or of one of its gradients, move over the forward pass's input."""
    require(len(image) == len(filters) == 4 and min(*image, *filters) > 0, "needs images and filters of four axes")
    group = node.attrs["group"]
    require(group >= 1 and filters[0] % group == 0 and filters[3] * group == image[3], f"has group {group}")
    require(
        node.attrs["kernel_size"] in (None, (), (-1, -1), filters[1:3]),
        "states another kernel size than its filters have",
    )
    return _slide(node, image, filters[1:3], _pair(node, "stride"), _pair(node, "dilation"), node.attrs["pad_list"])


def pooling_window(node: Node, image: Shape) -> Window:
    require(len(image) == 4, "needs images of four axes")
    if node.attrs.get("global"):
        return Window(image[1:3], (1, 1), (1, 1), (0, 0, 0, 0), (1, 1))
    window = _slide(node, image, _pair(node, "kernel_size"), _pair(node, "strides"), (1, 1), node.attrs.get("pad"))
    require(all(pad < window.size[side // 2] for side, pad in enumerate(window.pads)), "pads by more than its window")
    return window


def _convolution(node: Node, x: Value, filters: Value, bias: Value | None = None) -> Value:
    window = convolution_window(node, x.dims, filters.dims)
    require(bias is None or bias.size == filters.dims[0], "needs one bias for each filter")
    require(node.attrs["in_channel"] in (0, x.dims[3], filters.dims[3]), "states another number of input channels")
    require(node.attrs["out_channel"] in (0, filters.dims[0]), "states another number of filters")
    return x.shaped((x.dims[0], *window.output, filters.dims[0]))


def _check_gradient(node: Node, dy: Value, image: Shape, filters: Shape) -> None:
    window = convolution_window(node, image, filters)
    require(dy.dims == (image[0], *window.output, filters[0]), "has a gradient that is not of its convolution's shape")
    require(node.attrs["kernel_size"] == window.size, "states another kernel size than its filters have")
    require(node.attrs["pad_list"] is not None, "has no pads")
    spans = [(size - 1) * dilation for size, dilation in zip(window.size, window.dilation, strict=True)]
    fits = (pad <= max(spans[side // 2], window.pads[side]) for side, pad in enumerate(node.attrs["pad_list"]))
    require(all(fits), "pads by more than its convolution")


def _channels_last(sizes: Value) -> Shape:
    """The shape that a gradient node is told to produce. The format of the list says in which order it is."""
    require(sizes.dims == (4,), "needs a shape of four axes")
    listed = sizes.integers()
    return tuple(listed if sizes.format in (Format.NHWC, Format.KHWC) else (listed[axis] for axis in (0, 2, 3, 1)))


def _filter_gradient(node: Node, dy: Value, x: Value, sizes: Value) -> Value:
    _check_gradient(node, dy, x.dims, filters := _channels_last(sizes))
    return x.shaped(filters)


def _input_gradient(node: Node, dy: Value, filters: Value, sizes: Value) -> Value:
    _check_gradient(node, dy, image := _channels_last(sizes), filters.dims)
    return dy.shaped(image)


def _deconvolution(node: Node, x: Value, filters: Value, *_: Value) -> Value:
    """The filters are IHWO. Only the plain case has a known shape."""
    stride, dilation, pads = _pair(node, "stride"), _pair(node, "dilation"), list(node.attrs["pad_list"] or ())
    require(node.attrs["group"] >= 1, f"has group {node.attrs['group']}")
    extra = list(node.attrs["output_paddings"] or ())
    form = node.attrs["pad_mode"], node.attrs["group"], dilation, len(x.dims), len(filters.dims), len(pads), len(extra)
    if form != (PadMode.PAD, 1, (1, 1), 4, 4, 4, 2):
        return Value(None, x.type)
    spans = [(x.dims[1 + axis] - 1) * stride[axis] + filters.dims[1 + axis] + extra[axis] for axis in range(2)]
    image = spans[0] - pads[0] - pads[1], spans[1] - pads[2] - pads[3]
    require(min(image) > 0, "pads by more than its output")
    return x.shaped((x.dims[0], *image, filters.dims[3]))


def _pool(node: Node, x: Value) -> Value:
    if len(x.dims) == 3:
        return Value(None, x.type)
    window = pooling_window(node, x.dims)
    return x.shaped((x.dims[0], *window.output, x.dims[3]))


def _pool_gradient(node: Node, x: Value, y: Value, dy: Value) -> Value:
    require(y.dims == dy.dims == _pool(node, x).shape, "has a gradient that is not of its pooling's shape")
    return x.shaped(x.dims)


RULES = {
    "Conv2DFusion": Rule(_convolution, (2, 3), floats=range(3)),
    "Conv2DBackpropFilterFusion": Rule(_filter_gradient, (3, 3), floats=(0, 1)),
    "Conv2DBackpropInputFusion": Rule(_input_gradient, (3, 3), floats=(0, 1)),
    "Conv2dTransposeFusion": Rule(_deconvolution, (2, 3), floats=(0, 1)),
    **dict.fromkeys(("MaxPoolFusion", "AvgPoolFusion"), Rule(_pool, floats=(0,))),
    **dict.fromkeys(("MaxPoolGrad", "AvgPoolGrad"), Rule(_pool_gradient, (3, 3), floats=range(3))),
}
