"""Operators that rearrange data."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from mslite_train.authoring.gradients.rule import NoRule, Rule, known
from mslite_train.authoring.parameters import PADDING_ROW
from mslite_train.msfile import Node
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import FLOAT32, INT32
from mslite_train.msfile.structure import Shape


def _reshape(b: Builder, node: Node, dy: int, position: int) -> int:
    return b.reshape(dy, b.shape(node.inputs[0]))


def _cast(b: Builder, node: Node, dy: int, position: int) -> int:
    if {b.values[node.inputs[0]].type, b.values[node.outputs[0]].type} != {FLOAT32}:
        raise NoRule("to another type than float32")
    return dy


def _transpose(b: Builder, node: Node, dy: int, position: int) -> int:
    order = known(b, node.inputs[1])
    if len(order) != len(b.shape(dy)):
        raise NoRule("whose order does not fit its input")
    return b.transpose(dy, np.argsort(order).tolist())


def _concat(b: Builder, node: Node, dy: int, position: int) -> int:
    axis = node.attrs["axis"] % len(b.shape(dy))
    sizes = [b.shape(index)[axis] for index in node.inputs]
    return b.narrow(dy, axis, sum(sizes[:position]), sizes[position])


def _embedded(b: Builder, part: int, starts: Sequence[int], whole: Shape) -> int:
    return b.pad(part, [(at, full - at - n) for at, n, full in zip(starts, b.shape(part), whole, strict=True)])


def _slice(b: Builder, node: Node, dy: int, position: int) -> int:
    shape = b.shape(node.inputs[0])
    starts = dict(zip(node.attrs["axes"] or range(len(shape)), known(b, node.inputs[1]), strict=False))
    return _embedded(b, dy, [starts.get(axis, 0) for axis in range(len(shape))], shape)


def _scattered(b: Builder, dy: int, indices: int, axis: int, shape: Shape) -> int:
    """Adds up the slices that `indices` took along an axis of a tensor of that shape."""
    count = b.values[indices].size
    order = [axis, *range(axis), *range(axis + 1, len(shape))]
    rows = b.transpose(b.reshape(dy, (*shape[:axis], count, *shape[axis + 1 :])), order)
    segments = b.reshape(b.cast(indices, INT32), (count,))
    total = b.emit("UnsortedSegmentSum", rows, segments, b.integers([shape[axis]]))
    return b.transpose(total, np.argsort(order).tolist())


def _gather(b: Builder, node: Node, dy: int, position: int) -> int:
    table, indices, along = node.inputs
    shape = b.shape(table)
    axis = known(b, along)[0] % len(shape)
    if (data := b.values[indices].data) is not None:
        indices = b.integers(data.ravel() % shape[axis])
    total = _scattered(b, dy, indices, axis, shape)
    if not (row := re.search(rf"{PADDING_ROW}(\d+)/", node.name)):
        return total
    return b.mul(total, b.literal((np.arange(shape[0]) != int(row[1])).astype(np.float32)[:, None]))


def _strided_slice(b: Builder, node: Node, dy: int, position: int) -> int:
    if len(node.inputs) != 4 or node.attrs["ellipsis_mask"] or node.attrs["new_axis_mask"]:
        raise NoRule("with an ellipsis, new axes or a list of axes")
    shape = b.shape(node.inputs[0])
    taken = [range(size) for size in shape]
    for axis, (start, stop, step) in enumerate(zip(*(known(b, index) for index in node.inputs[1:]), strict=True)):
        no_start, no_stop, single = (node.attrs[f"{name}_mask"] >> axis & 1 for name in ("begin", "end", "shrink_axis"))
        part = taken[axis][None if no_start else start : None if no_stop else stop : step]
        taken[axis] = taken[axis][start:][:1] if single else part
    dy = b.reshape(dy, [len(places) for places in taken])
    for axis, places in enumerate(taken):
        if places.step != 1:
            dy = _scattered(
                b, dy, b.integers(places), axis, (*b.shape(dy)[:axis], shape[axis], *b.shape(dy)[axis + 1 :])
            )
    return _embedded(b, dy, [places.start if places.step == 1 else 0 for places in taken], shape)


def _pad(b: Builder, node: Node, dy: int, position: int) -> int:
    if position or node.attrs["padding_mode"] or len(node.inputs) < 2:
        raise NoRule("that mirrors, or pads with a parameter")
    return b.slice(dy, known(b, node.inputs[1])[::2], b.shape(node.inputs[0]))


def _tile(b: Builder, node: Node, dy: int, position: int) -> int:
    own = b.shape(node.inputs[0])
    for axis, size in enumerate((1,) * (len(b.shape(dy)) - len(own)) + own):
        if (shape := b.shape(dy))[axis] != size:
            copies = b.reshape(dy, (*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :]))
            dy = b.reduce(copies, [axis], keep=False)
    return b.reshape(dy, own)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims"), _reshape),
    **dict.fromkeys(("TileFusion", "BroadcastTo"), _tile),
    "Cast": _cast,
    "Transpose": _transpose,
    "Concat": _concat,
    "SliceFusion": _slice,
    "StridedSlice": _strided_slice,
    "Gather": _gather,
    "PadFusion": _pad,
}
