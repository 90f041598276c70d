"""Shape rules for the operators that slide a window over an image: convolution, pooling and their gradients.

Each function checks one kind of node against its inputs, and returns what is known of its outputs: see `rule.py`.
Images are NHWC and filters OHWI. `dy` is the gradient with respect to the output of the forward operator.
"""

from __future__ import annotations

from dataclasses import dataclass

from mslite_train.formats.msfile.enums import Format, PadMode, RoundMode
from mslite_train.formats.msfile.shape_rules.rule import Rule, Value, require
from mslite_train.formats.msfile.structure import Node, Shape

_MAX_ATTRIBUTE = 1 << 20  # The largest window size, stride, dilation or padding that is accepted.


@dataclass(frozen=True)
class Window:
    """How a window moves over an image. Each field but `pads` has the value for the height, then for the width."""

    size: Shape
    stride: Shape
    dilation: Shape
    pads: Shape  # Top, bottom, left and right, as the node's pad mode makes them.
    output: Shape  # The number of positions that the window takes.


def _height_and_width(node: Node, name: str) -> Shape:
    """Return the two numbers of an attribute such as a stride."""
    numbers = node.attrs[name] or ()
    # Gradient nodes may give all four axes, NCHW.
    require(len(numbers) == 2 or (len(numbers) == 4 and numbers[:2] == (1, 1)), f"has {name} {numbers}")
    require(all(1 <= number <= _MAX_ATTRIBUTE for number in numbers), f"has {name} {numbers}")
    return tuple(numbers[-2:])


def _resolve_window(
    node: Node, image: Shape, size: Shape, stride: Shape, dilation: Shape, pads: Shape | None
) -> Window:
    """Work out the padding and the output size of a window, from the node's pad mode and round mode."""
    mode = node.attrs["pad_mode"]
    pads = pads or (0, 0, 0, 0)
    require(mode in tuple(PadMode), "has an unknown pad mode")
    require(len(pads) == 4 and all(0 <= pad <= _MAX_ATTRIBUTE for pad in pads), f"has the pads {pads}")
    is_convolution = node.op.startswith("Conv")
    if mode == PadMode.VALID and is_convolution:  # A pooling applies its listed pads even in this mode.
        pads = (0, 0, 0, 0)
    rounds_up = node.attrs.get("round_mode") == RoundMode.CEIL
    actual_pads = []
    output = []
    for axis, length in enumerate(image[1:3]):
        span = (size[axis] - 1) * dilation[axis] + 1
        if mode == PadMode.SAME:
            positions = _divide_rounding_up(length, stride[axis])
            total_padding = max((positions - 1) * stride[axis] + span - length, 0)
            before = total_padding // 2
            after = total_padding - before
        else:
            before, after = pads[2 * axis : 2 * axis + 2]
            travel = length + before + after - span
            moves = _divide_rounding_up(travel, stride[axis]) if rounds_up else travel // stride[axis]
            positions = moves + 1
        # The runtime gives a pooling window that is larger than its input one position.
        require(positions >= 1 or not is_convolution, "has a window that is larger than its input")
        actual_pads += [before, after]
        output.append(max(positions, 1))
    return Window(size, stride, dilation, tuple(actual_pads), tuple(output))


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def convolution_window(node: Node, image: Shape, filters: Shape) -> Window:
    """Return how the filters of a convolution, or of its gradient, move over the forward input. Raises InvalidNode."""
    require(len(image) == len(filters) == 4 and min(*image, *filters) > 0, "needs images and filters of four axes")
    group = node.attrs["group"]
    require(group >= 1 and filters[0] % group == 0 and filters[3] * group == image[3], f"has group {group}")
    require(
        node.attrs["kernel_size"] in (None, (), (-1, -1), filters[1:3]),
        "states another kernel size than its filters have",
    )
    stride = _height_and_width(node, "stride")
    dilation = _height_and_width(node, "dilation")
    return _resolve_window(node, image, filters[1:3], stride, dilation, node.attrs["pad_list"])


def pooling_window(node: Node, image: Shape) -> Window:
    """Return how the window of a pooling, or of its gradient, moves over the forward input. Raises InvalidNode."""
    require(len(image) == 4, "needs images of four axes")
    if node.attrs.get("global"):
        return Window(size=image[1:3], stride=(1, 1), dilation=(1, 1), pads=(0, 0, 0, 0), output=(1, 1))
    size = _height_and_width(node, "kernel_size")
    stride = _height_and_width(node, "strides")
    window = _resolve_window(node, image, size, stride, dilation=(1, 1), pads=node.attrs.get("pad"))
    require(all(pad < window.size[side // 2] for side, pad in enumerate(window.pads)), "pads by more than its window")
    return window


def _convolution(node: Node, x: Value, filters: Value, bias: Value | None = None) -> Value:
    window = convolution_window(node, x.dims, filters.dims)
    require(bias is None or bias.size == filters.dims[0], "needs one bias for each filter")
    require(node.attrs["in_channel"] in (0, x.dims[3], filters.dims[3]), "states another number of input channels")
    require(node.attrs["out_channel"] in (0, filters.dims[0]), "states another number of filters")
    return x.with_shape((x.dims[0], *window.output, filters.dims[0]))


def _check_convolution_gradient(node: Node, dy: Value, image: Shape, filters: Shape) -> None:
    window = convolution_window(node, image, filters)
    require(dy.dims == (image[0], *window.output, filters[0]), "has a gradient that is not of its convolution's shape")
    require(node.attrs["kernel_size"] == window.size, "states another kernel size than its filters have")
    require(node.attrs["pad_list"] is not None, "has no pads")
    # A pad may reach as far as the window does beyond its first element, or be as large as the forward pass makes it.
    reach = [(size - 1) * dilation for size, dilation in zip(window.size, window.dilation, strict=True)]
    fits = (pad <= max(reach[side // 2], window.pads[side]) for side, pad in enumerate(node.attrs["pad_list"]))
    require(all(fits), "pads by more than its convolution")


def _channels_last_shape(sizes: Value) -> Shape:
    """Return the shape that a gradient node is told to produce. The format of the tensor `sizes` gives its order."""
    require(sizes.dims == (4,), "needs a shape of four axes")
    if sizes.format in (Format.NHWC, Format.KHWC):
        return tuple(sizes.integers())
    count, channels, height, width = sizes.integers()
    return count, height, width, channels


def _filter_gradient(node: Node, dy: Value, x: Value, sizes: Value) -> Value:
    image = x.dims
    filters = _channels_last_shape(sizes)
    _check_convolution_gradient(node, dy, image, filters)
    return x.with_shape(filters)


def _input_gradient(node: Node, dy: Value, filters: Value, sizes: Value) -> Value:
    image = _channels_last_shape(sizes)
    _check_convolution_gradient(node, dy, image, filters.dims)
    return dy.with_shape(image)


def _transposed_convolution(node: Node, x: Value, filters: Value, *_: Value) -> Value:
    """The filters are IHWO. The shape is known only with listed pads, one group and no dilation."""
    stride = _height_and_width(node, "stride")
    dilation = _height_and_width(node, "dilation")
    pads = node.attrs["pad_list"] or ()
    output_pads = node.attrs["output_paddings"] or ()
    group = node.attrs["group"]
    require(group >= 1, f"has group {group}")
    has_four_axes = len(x.dims) == len(filters.dims) == 4
    has_listed_pads = node.attrs["pad_mode"] == PadMode.PAD and len(pads) == 4 and len(output_pads) == 2
    if not (has_four_axes and has_listed_pads and group == 1 and dilation == (1, 1)):
        return Value(None, x.type)
    output = []
    for axis in range(2):
        uncropped = (x.dims[1 + axis] - 1) * stride[axis] + filters.dims[1 + axis] + output_pads[axis]
        output.append(uncropped - pads[2 * axis] - pads[2 * axis + 1])
    require(min(output) > 0, "pads by more than its output")
    return x.with_shape((x.dims[0], *output, filters.dims[3]))


def _pool(node: Node, x: Value) -> Value:
    if len(x.dims) == 3:
        return Value(None, x.type)
    window = pooling_window(node, x.dims)
    return x.with_shape((x.dims[0], *window.output, x.dims[3]))


def _pool_gradient(node: Node, x: Value, y: Value, dy: Value) -> Value:
    require(y.dims == dy.dims == _pool(node, x).shape, "has a gradient that is not of its pooling's shape")
    return x.with_shape(x.dims)


RULES = {
    "Conv2DFusion": Rule(_convolution, inputs=(2, 3), floats=range(3)),
    "Conv2DBackpropFilterFusion": Rule(_filter_gradient, inputs=(3, 3), floats=(0, 1)),
    "Conv2DBackpropInputFusion": Rule(_input_gradient, inputs=(3, 3), floats=(0, 1)),
    "Conv2dTransposeFusion": Rule(_transposed_convolution, inputs=(2, 3), floats=(0, 1)),
    **dict.fromkeys(("MaxPoolFusion", "AvgPoolFusion"), Rule(_pool, floats=(0,))),
    **dict.fromkeys(("MaxPoolGrad", "AvgPoolGrad"), Rule(_pool_gradient, inputs=(3, 3), floats=range(3))),
}
