"""Operators that rearrange data."""

from __future__ import annotations

import math

from mslite_train.formats.msfile.enums import INT32
from mslite_train.formats.msfile.shape_rules.rule import MANY, Rule, Value, axis_of, require
from mslite_train.formats.msfile.structure import Node


def _reshape(node: Node, x: Value, target: Value) -> Value:
    sizes = target.integers()
    if x.size:  # A zero then copies the input's size.
        sizes = [x.dims[axis] if size == 0 and axis < len(x.dims) else size for axis, size in enumerate(sizes)]
    known = math.prod(size for size in sizes if size != -1)
    require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, f"cannot reshape to {sizes}")
    shape = [x.size // max(known, 1) if size == -1 else size for size in sizes]
    require(math.prod(shape) == x.size, f"cannot reshape to {sizes}")
    return x.shaped(shape)


def _flatten(node: Node, x: Value) -> Value:
    axis = axis_of(node.attrs["axis"], max(len(x.dims), 2))
    return x.shaped((math.prod(x.dims[:axis]), math.prod(x.dims[axis:])))


def _transpose(node: Node, x: Value, order: Value) -> Value:
    axes = order.integers()
    require(sorted(axes) == list(range(len(axes))), f"has {axes} for an order of axes")
    # The converter leaves layout changes for images on tensors of another rank, and the runtime skips them.
    if len(axes) != len(x.dims):
        require(len(axes) == 4 or not axes, f"has {axes} for an order of axes")
        return Value(None, x.type)
    return x.shaped([x.dims[axis] for axis in axes])


def _with_new_axes(x: Value, axes: list[int]) -> Value:
    rank = len(x.dims) + len(axes)
    new = {axis_of(axis, rank) for axis in axes}
    require(len(new) == len(axes), "names an axis twice")
    sizes = iter(x.dims)
    return x.shaped([1 if axis in new else next(sizes) for axis in range(rank)])


def _expand_dims(node: Node, x: Value, axis: Value) -> Value:
    require(axis.size == 1, "needs one axis")
    return _with_new_axes(x, axis.integers())


def _unsqueeze(node: Node, x: Value, listed: Value | None = None) -> Value:
    return _with_new_axes(x, listed.integers() if listed else list(node.attrs["axis"] or ()))


def _squeeze(node: Node, x: Value, listed: Value | None = None) -> Value:
    axes = {axis_of(axis, len(x.dims)) for axis in (listed.integers() if listed else node.attrs["axis"] or ())}
    require(all(x.dims[axis] == 1 for axis in axes), "cannot squeeze an axis that is longer than 1")
    return x.shaped([size for axis, size in enumerate(x.dims) if (axis not in axes if axes else size != 1)])


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = repeats.integers()
    require(min(counts, default=1) >= 0, f"cannot repeat {counts} times")
    if len(counts) != len(x.dims) or node.attrs["dims"] not in (None, (), tuple(range(len(counts)))):
        require(len(counts) <= len(x.dims) or not x.dims, "has more repeats than axes")
        return Value(None, x.type)
    return x.shaped([size * count for size, count in zip(x.dims, counts, strict=True)])


def _concat(node: Node, *parts: Value) -> Value:
    shapes = [part.dims for part in parts if part.size] or [parts[0].dims]
    axis = axis_of(node.attrs["axis"], max(len(shapes[0]), 1))
    require(len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1, "cannot join them")
    length = sum(shape[axis] if shape else 1 for shape in shapes)
    return parts[0].shaped((*shapes[0][:axis], length, *shapes[0][axis + 1 :]))


def _split(node: Node, x: Value, *_: Value) -> list[Value]:
    axis, count = axis_of(node.attrs["axis"], len(x.dims)), len(node.outputs)
    length = x.dims[axis]
    sizes = list(node.attrs["size_splits"] or ())
    require(node.attrs["output_num"] == count, "has another number of outputs than it states")
    if not any(sizes):
        sizes = [length // count] * count
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    require(len(sizes) == count and min(sizes) >= 0 and sum(sizes) == length, f"cannot split into {sizes}")
    return [x.shaped((*x.dims[:axis], size, *x.dims[axis + 1 :])) for size in sizes]


def _gather(node: Node, table: Value, indices: Value, along: Value) -> Value:
    require(along.size == 1, "needs one axis")
    axis = axis_of(along.integers()[0], len(table.dims))
    return table.shaped(table.dims[:axis] + indices.dims + table.dims[axis + 1 :])


def _slice(node: Node, x: Value, begin: Value, size: Value) -> Value:
    starts, sizes, rank = begin.integers(), size.integers(), len(x.dims)
    if node.attrs["axes"] != tuple(range(rank)) or len(starts) != rank or len(sizes) != rank:
        return Value(None, x.type)
    sizes = [whole - start if n == -1 else n for start, n, whole in zip(starts, sizes, x.dims, strict=True)]
    fits = (0 <= start <= start + n <= whole for start, n, whole in zip(starts, sizes, x.dims, strict=True))
    require(all(fits), f"cannot take {sizes} from {starts} on")
    return x.shaped(sizes)


def _pad(node: Node, x: Value, listed: Value | None = None, *_: Value) -> Value:
    pads = listed.integers() if listed else []
    if len(pads) != 2 * len(x.dims) or min(pads, default=0) < 0:
        return Value(None, x.type)
    return x.shaped([size + pads[2 * axis] + pads[2 * axis + 1] for axis, size in enumerate(x.dims)])


def _segment_sum(node: Node, x: Value, segments: Value, count: Value) -> Value:
    require(
        count.size == 1 and x.dims[: len(segments.dims)] == segments.dims, "needs a count, and a segment for each row"
    )
    return x.shaped((*count.integers(), *x.dims[len(segments.dims) :]))


def _cast(node: Node, x: Value, code: Value) -> Value:
    require(code.size == 1, "needs one type")
    return Value(x.shape, code.integers()[0])


def _shape(node: Node, x: Value) -> Value:
    return Value((len(x.dims),), INT32)


def _suppression(node: Node, boxes: Value, scores: Value, *_: Value) -> Value:
    fits = len(boxes.dims) <= 3 and len(scores.dims) <= 3 and boxes.dims[-1:] == (4,)
    require(fits, "needs boxes of four numbers, and at most three axes")
    return Value(None, INT32)


RULES = {
    "Reshape": Rule(_reshape, (2, 2)),
    "Flatten": Rule(_flatten),
    "Transpose": Rule(_transpose, (2, 2)),
    "ExpandDims": Rule(_expand_dims, (2, 2)),
    "Unsqueeze": Rule(_unsqueeze, (1, 2)),
    "Squeeze": Rule(_squeeze, (1, 2)),
    "TileFusion": Rule(_tile, (2, 2)),
    "Concat": Rule(_concat, (1, MANY)),
    "Split": Rule(_split, (1, 2), (1, MANY)),
    "Gather": Rule(_gather, (3, 3)),
    "SliceFusion": Rule(_slice, (3, 3)),
    "PadFusion": Rule(_pad, (1, 3)),
    "UnsortedSegmentSum": Rule(_segment_sum, (3, 3)),
    "Cast": Rule(_cast, (2, 2)),
    "QuantDTypeCast": Rule(lambda node, x: Value(x.shape, node.attrs["dst_t"]), (1, 1)),
    "Shape": Rule(_shape),
    "NonMaxSuppression": Rule(_suppression, (2, 5)),
}
