"""Operators that make constants, rearrange data or read its shape."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import (
    Call,
    Rule,
    Term,
    array_of,
    as_int64,
    channels_first,
    channels_last,
    dtype_of,
    fixed,
    spread,
)
from mslite_train.compiler.frontends.ranges import in_range
from mslite_train.compiler.ir import FLOAT, Value, literal, require

_INT64 = np.dtype(np.int64)


def _constant(call: Call) -> Value:
    if tensor := call.get("value"):
        return literal(array_of(tensor))
    names = [name for name in ("value_float", "value_floats", "value_int", "value_ints") if name in call.attributes]
    require(names, "its value is sparse, text or missing")
    return literal(call.get(names[0]), FLOAT if "float" in names[0] else _INT64)


def _constant_of_shape(call: Call, shape: Value) -> Value:
    fill = array_of(tensor) if (tensor := call.get("value")) else np.zeros(1, FLOAT)
    return ops.full(tuple(call.numbers(shape)), fill.ravel()[0], fill.dtype)


def _range(call: Call, *ends: Value) -> Value:
    call.ignore("stash_type")
    start, stop, step = (fixed(end).item() for end in ends)
    blank = ops.full((max(math.ceil((stop - start) / step), 0),), 0, ends[0].dtype)  # It checks the size first.
    return literal(start + np.arange(blank.size) * step, blank.dtype)


def _eye_like(call: Call, x: Value) -> Value:
    rows, columns = x.shape
    return literal(np.eye(rows, columns, call.get("k", 0)), dtype_of(code) if (code := call.get("dtype")) else x.dtype)


def _reshape(call: Call, x: Value, target: Value | None = None) -> Value:
    sizes, zero_stays = call.numbers(target, "shape"), call.get("allowzero")
    return ops.view(x, *(size if size or zero_stays else x.shape[axis] for axis, size in enumerate(sizes)))


def _flatten(call: Call, x: Value) -> Value:
    require(abs(axis := call.get("axis", 1)) <= x.rank, f"it has axis {axis} for {x.rank} axes")
    return ops.view(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(call: Call, x: Value, listed: Value | None = None) -> Value:
    return ops.squeeze(x, *call.numbers(listed, "axes", (axis for axis, size in enumerate(x.shape) if size == 1)))


def _sizes(length: int, size: int, count: int) -> list[int]:
    return [max(min(size, length - at * size), 0) for at in range(count)]


def _split(call: Call, x: Value, listed: Value | None = None) -> tuple[Value, ...]:
    axis, count = call.axis(x, 0), len(call.node.output)
    require(call.get("num_outputs", count) == count, "it has another number of outputs than it states")
    return tuple(
        ops.split(x, axis, call.numbers(listed, "split") or _sizes(x.shape[axis], -(-x.shape[axis] // count), count))
    )


def _split_to_sequence(call: Call, x: Value, given: Value | None = None) -> Term:
    axis, keep, sizes = call.axis(x, 0), call.get("keepdims", 1), call.numbers(given, default=[1])
    length = x.shape[axis]
    parts = ops.split(x, axis, sizes if given and given.rank else _sizes(length, sizes[0], -(-length // sizes[0])))
    return parts if given or keep else [ops.squeeze(part, axis) for part in parts]


def _slice(call: Call, x: Value, *given: Value | None) -> Value:
    first, last, along, steps = (*given, None, None, None, None)[:4]
    starts, stops = call.numbers(first, "starts"), call.numbers(last, "ends")
    axes, strides = call.numbers(along, "axes", range(len(starts))), call.numbers(steps, default=[1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, strides, strict=True):
        whole, x = x, ops.sliced(x, axis, slice(max(start, -x.shape[axis]), stop, step))
        call.sized |= x is whole and x.depends_on_inputs and (start, step, stop >= 2**31 - 1) != (0, 1, True)
    return x


def _pad(
    call: Call, x: Value, listed: Value | None = None, fill: Value | None = None, along: Value | None = None
) -> Value:
    pads, mode, axes = (
        call.numbers(listed, "pads"),
        call.get("mode", "constant"),
        call.numbers(along, default=range(x.rank)),
    )
    require(
        len(pads) == 2 * len(axes) and mode in ("constant", "reflect", "edge", "wrap"), f"it has the {mode} pads {pads}"
    )
    widths = {ops.axis_of(axis, x.rank): (a, b) for axis, a, b in zip(axes, pads, pads[len(axes) :], strict=False)}
    if mode == "constant" and fill and fill.literal_data is None:
        return ops.where(ops.padded(ops.full(x.shape, True, np.dtype(bool)), widths), ops.padded(x, widths), fill)
    if mode == "constant":
        return ops.padded(x, widths, (call.numbers(fill, "value") or [0])[0])
    ops.padded(x, widths)  # It checks the size first.
    for axis, (before, after) in widths.items():
        places = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        x = ops.gather_at(x, axis, np.pad(places, (max(before, 0), max(after, 0)), mode))
    return x


def _tile(call: Call, x: Value, repeats: Value) -> Value:
    require(repeats.size == x.rank, "it needs a count for each axis")
    return ops.tile(x, call.numbers(repeats))


def _trilu(call: Call, x: Value, offset: Value | None = None) -> Value:
    (k,), upper = call.numbers(offset, default=[0]), call.get("upper", 1)
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return ops.where(literal(diagonals >= k if upper else diagonals <= k), x, literal(0, x.dtype))


def _one_hot(call: Call, indices: Value, count: Value, values: Value) -> Value:
    depth, places = int(call.numbers(count)[0]), as_int64(indices)
    places = ops.wrap_negative_indices(places, depth) if call.opset >= 11 else places
    return ops.one_hot(places, depth, call.get("axis", -1), ops.select(values, 0, 0), ops.select(values, 0, 1))


def _compress(call: Call, x: Value, condition: Value) -> Value:
    axis = call.get("axis")
    return ops.gather_at(ops.view(x, -1) if axis is None else x, axis or 0, np.flatnonzero(fixed(condition)))


def _reverse_sequence(call: Call, x: Value, lengths: Value) -> Value:
    time, batch = call.get("time_axis", 0), call.get("batch_axis", 1)
    steps = literal(np.arange(x.shape[time]).reshape(-1, *[1] * (x.rank - 1 - time)))
    ends = ops.view(as_int64(lengths), -1, *[1] * (x.rank - 1 - batch))
    return ops.gather_elements(x, ops.expand(ops.where(steps < ends, ends - 1 - steps, steps), x.shape), time)


def _depth_to_space(call: Call, x: Value) -> Value:
    (rows, depth, height, width), n = x.shape, call.get("blocksize")
    x = ops.gather_at(channels_last(x), 3, _block_order(call, depth, n))
    x = ops.permute(ops.view(x, rows, height, width, n, depth // n), (0, 1, 3, 2, 4))
    return channels_first(ops.view(x, rows, height * n, width * n, depth // n**2))


def _space_to_depth(call: Call, x: Value) -> Value:
    (rows, depth, height, width), n = x.shape, call.get("blocksize")
    x = ops.permute(ops.view(channels_last(x), rows, height // n, n, width // n, depth * n), (0, 1, 3, 2, 4))
    x = ops.view(x, rows, height // n, width // n, depth * n * n)
    return channels_first(ops.gather_at(x, 3, np.argsort(_block_order(call, depth * n * n, n))))


def _block_order(call: Call, depth: int, n: int) -> list[int]:
    require((mode := call.get("mode", "DCR")) in ("DCR", "CRD"), f"its mode {mode!r} is unknown")
    return sorted(range(depth), key=lambda at: at % (n * n) if mode == "CRD" else 0)


def _scatter_elements(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    return ops.scatter_elements(x, indices, updates, call.get("axis", 0), call.get("reduction", "none"))


def _sequence_insert(call: Call, parts: list[Value], x: Value, position: Value | None = None) -> Term:
    (at,) = call.numbers(position, default=[len(parts)])
    return [*parts[:at], x, *parts[at:]]


def _concat_from_sequence(call: Call, parts: list[Value]) -> Value:
    combine: Callable[..., Value] = ops.stack if call.get("new_axis") else ops.join
    return combine(parts, call.get("axis"))


def _identity(call: Call, x: Value) -> Value:
    if (ends := call.notes.ends) is None:
        return ops.straight_through(x) if call.notes.detached else x
    low, high = (spread(end, x.shape, ends.axis, ends.block) for end in (ends.low, ends.high))
    if low.size == 1:
        return in_range(x, low.item(), high.item())
    return ops.minimum(ops.maximum(x, literal(low, x.dtype)), literal(high, x.dtype))


RULES: dict[str, Rule] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "EyeLike": _eye_like,
    "NonZero": lambda call, x: literal(np.array(np.nonzero(np.atleast_1d(fixed(x))), _INT64)[: x.rank]),
    "Shape": lambda call, x: literal(x.shape[call.get("start") : call.get("end")], _INT64),
    "Size": lambda call, x: literal(x.size, _INT64),
    "Identity": _identity,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda call, x, listed=None: ops.unsqueeze(x, *call.numbers(listed, "axes")),
    "Transpose": lambda call, x: ops.permute(x, call.get("perm", reversed(range(x.rank)))),
    "Expand": lambda call, x, shape: ops.expand(x, ops.broadcast_shape(x.shape, tuple(call.numbers(shape)))),
    "Tile": _tile,
    "Concat": lambda call, *parts: ops.join(parts, call.get("axis", 1)),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Trilu": _trilu,
    "OneHot": _one_hot,
    "Compress": _compress,
    "ReverseSequence": _reverse_sequence,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Gather": lambda call, x, indices: ops.gather(x, indices, call.get("axis", 0), call.notes.padding_row(0)),
    "GatherElements": lambda call, x, indices: ops.gather_elements(x, indices, call.get("axis", 0)),
    "GatherND": lambda call, x, indices: ops.gather_nd(x, indices, call.get("batch_dims", 0)),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda call, x, at, updates: ops.scatter_nd(x, at, updates, call.get("reduction", "none")),
    "SplitToSequence": _split_to_sequence,
    "SequenceEmpty": lambda call: call.ignore("dtype") or [],
    "SequenceConstruct": lambda call, *parts: list(parts),
    "SequenceInsert": _sequence_insert,
    "SequenceAt": lambda call, parts, position: parts[call.numbers(position)[0]],
    "SequenceLength": lambda call, parts: literal(len(parts), _INT64),
    "ConcatFromSequence": _concat_from_sequence,
}
