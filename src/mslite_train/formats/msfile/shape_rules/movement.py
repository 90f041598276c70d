"""Shape rules for the operators that rearrange, select or convert data.

Each function checks one kind of node against its inputs, and returns what is known of its outputs: see `rule.py`.
"""

from __future__ import annotations

import math

from mslite_train.formats.msfile.enums import INT32
from mslite_train.formats.msfile.shape_rules.rule import MANY, Rule, Value, normalize_axis, require
from mslite_train.formats.msfile.structure import Node


def _reshape(node: Node, x: Value, target: Value) -> Value:
    sizes = target.integers()
    if x.size:  # Unless the input is empty, a 0 stands for its size along the same axis.
        sizes = [x.dims[axis] if size == 0 and axis < len(x.dims) else size for axis, size in enumerate(sizes)]
    known_size = math.prod(size for size in sizes if size != -1)
    require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, f"cannot reshape to {sizes}")
    shape = [x.size // max(known_size, 1) if size == -1 else size for size in sizes]
    require(math.prod(shape) == x.size, f"cannot reshape to {sizes}")
    return x.with_shape(shape)


def _flatten(node: Node, x: Value) -> Value:
    axis = normalize_axis(node.attrs["axis"], max(len(x.dims), 2))
    return x.with_shape((math.prod(x.dims[:axis]), math.prod(x.dims[axis:])))


def _transpose(node: Node, x: Value, order: Value) -> Value:
    axes = order.integers()
    require(sorted(axes) == list(range(len(axes))), f"has {axes} for an order of axes")
    # The converter leaves layout changes for images on tensors of another rank, and the runtime skips them.
    if len(axes) != len(x.dims):
        require(len(axes) == 4 or not axes, f"has {axes} for an order of axes")
        return Value(None, x.type)
    return x.with_shape([x.dims[axis] for axis in axes])


def _with_new_axes(x: Value, axes: list[int]) -> Value:
    rank = len(x.dims) + len(axes)
    new_axes = {normalize_axis(axis, rank) for axis in axes}
    require(len(new_axes) == len(axes), "names an axis twice")
    sizes = iter(x.dims)
    return x.with_shape([1 if axis in new_axes else next(sizes) for axis in range(rank)])


def _expand_dims(node: Node, x: Value, axis: Value) -> Value:
    require(axis.size == 1, "needs one axis")
    return _with_new_axes(x, axis.integers())


def _listed_axes(node: Node, axes_input: Value | None) -> list[int]:
    """Squeeze and Unsqueeze take their axes from a second input if they have one, and otherwise from an attribute."""
    if axes_input:
        return axes_input.integers()
    return list(node.attrs["axis"] or ())


def _unsqueeze(node: Node, x: Value, axes_input: Value | None = None) -> Value:
    return _with_new_axes(x, _listed_axes(node, axes_input))


def _squeeze(node: Node, x: Value, axes_input: Value | None = None) -> Value:
    axes = {normalize_axis(axis, len(x.dims)) for axis in _listed_axes(node, axes_input)}
    if not axes:
        return x.with_shape([size for size in x.dims if size != 1])
    require(all(x.dims[axis] == 1 for axis in axes), "cannot squeeze an axis that is longer than 1")
    return x.with_shape([size for axis, size in enumerate(x.dims) if axis not in axes])


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = repeats.integers()
    require(min(counts, default=1) >= 0, f"cannot repeat {counts} times")
    if len(counts) != len(x.dims) or node.attrs["dims"] not in (None, (), tuple(range(len(counts)))):
        require(len(counts) <= len(x.dims) or not x.dims, "has more repeats than axes")
        return Value(None, x.type)
    return x.with_shape([size * count for size, count in zip(x.dims, counts, strict=True)])


def _concat(node: Node, *parts: Value) -> Value:
    shapes = [part.dims for part in parts if part.size]  # An empty part may have any shape.
    if not shapes:
        shapes = [parts[0].dims]
    axis = normalize_axis(node.attrs["axis"], max(len(shapes[0]), 1))
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    for shape in shapes:
        require(
            len(shape) == len(shapes[0]) and shape[:axis] == before and shape[axis + 1 :] == after, "cannot join them"
        )
    length = sum(shape[axis] if shape else 1 for shape in shapes)  # Scalars are joined into a vector.
    return parts[0].with_shape((*before, length, *after))


def _split(node: Node, x: Value, *_: Value) -> list[Value]:
    axis = normalize_axis(node.attrs["axis"], len(x.dims))
    count = len(node.outputs)
    length = x.dims[axis]
    sizes = list(node.attrs["size_splits"] or ())
    require(node.attrs["output_num"] == count, "has another number of outputs than it states")
    if not any(sizes):
        sizes = [length // count] * count
    remainder = length - (sum(sizes) + 1)  # A size of -1 takes what the others leave, and is itself in the sum.
    sizes = [remainder if size == -1 else size for size in sizes]
    require(len(sizes) == count and min(sizes) >= 0 and sum(sizes) == length, f"cannot split into {sizes}")
    return [x.with_shape((*x.dims[:axis], size, *x.dims[axis + 1 :])) for size in sizes]


def _gather(node: Node, table: Value, indices: Value, axis_input: Value) -> Value:
    require(axis_input.size == 1, "needs one axis")
    axis = normalize_axis(axis_input.integers()[0], len(table.dims))
    return table.with_shape(table.dims[:axis] + indices.dims + table.dims[axis + 1 :])


def _slice(node: Node, x: Value, starts_input: Value, sizes_input: Value) -> Value:
    starts = starts_input.integers()
    sizes = sizes_input.integers()
    rank = len(x.dims)
    if node.attrs["axes"] != tuple(range(rank)) or len(starts) != rank or len(sizes) != rank:
        return Value(None, x.type)
    # A size of -1 goes to the end of the axis.
    sizes = [length - start if size == -1 else size for start, size, length in zip(starts, sizes, x.dims, strict=True)]
    fits = (0 <= start <= start + size <= length for start, size, length in zip(starts, sizes, x.dims, strict=True))
    require(all(fits), f"cannot take {sizes} from {starts} on")
    return x.with_shape(sizes)


def _pad(node: Node, x: Value, pads_input: Value | None = None, *_: Value) -> Value:
    pads = pads_input.integers() if pads_input else []  # For each axis, the padding before it and after it.
    if len(pads) != 2 * len(x.dims) or min(pads, default=0) < 0:
        return Value(None, x.type)
    return x.with_shape([size + pads[2 * axis] + pads[2 * axis + 1] for axis, size in enumerate(x.dims)])


def _segment_sum(node: Node, x: Value, segments: Value, count: Value) -> Value:
    fits = count.size == 1 and x.dims[: len(segments.dims)] == segments.dims
    require(fits, "needs a count, and a segment for each row")
    return x.with_shape((*count.integers(), *x.dims[len(segments.dims) :]))


def _cast(node: Node, x: Value, type_code: Value) -> Value:
    require(type_code.size == 1, "needs one type")
    return Value(x.shape, type_code.integers()[0])


def _shape(node: Node, x: Value) -> Value:
    return Value((len(x.dims),), INT32)


def _non_max_suppression(node: Node, boxes: Value, scores: Value, *_: Value) -> Value:
    fits = len(boxes.dims) <= 3 and len(scores.dims) <= 3 and boxes.dims[-1:] == (4,)
    require(fits, "needs boxes of four numbers, and at most three axes")
    return Value(None, INT32)


RULES = {
    "Reshape": Rule(_reshape, inputs=(2, 2)),
    "Flatten": Rule(_flatten),
    "Transpose": Rule(_transpose, inputs=(2, 2)),
    "ExpandDims": Rule(_expand_dims, inputs=(2, 2)),
    "Unsqueeze": Rule(_unsqueeze, inputs=(1, 2)),
    "Squeeze": Rule(_squeeze, inputs=(1, 2)),
    "TileFusion": Rule(_tile, inputs=(2, 2)),
    "Concat": Rule(_concat, inputs=(1, MANY)),
    "Split": Rule(_split, inputs=(1, 2), outputs=(1, MANY)),
    "Gather": Rule(_gather, inputs=(3, 3)),
    "SliceFusion": Rule(_slice, inputs=(3, 3)),
    "PadFusion": Rule(_pad, inputs=(1, 3)),
    "UnsortedSegmentSum": Rule(_segment_sum, inputs=(3, 3)),
    "Cast": Rule(_cast, inputs=(2, 2)),
    "QuantDTypeCast": Rule(lambda node, x: Value(x.shape, node.attrs["dst_t"])),
    "Shape": Rule(_shape),
    "NonMaxSuppression": Rule(_non_max_suppression, inputs=(2, 5)),
}
