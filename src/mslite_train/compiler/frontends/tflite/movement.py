"""Rules for the operators that move numbers, or compute with sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.tflite.file import Operator
from mslite_train.compiler.frontends.tflite.layers import Rule, numbers
from mslite_train.compiler.ir import INT, Value, literal, require
from mslite_train.limits import MAX_NODES, MAX_TENSOR_BYTES


def _reshape(op: Operator, x: Value, shape: Value | None = None) -> Value:
    return ops.view(x, *(numbers(shape) if shape and shape.rank == 1 else op.options["shape"] or ()))


def reshape_of_one_row(op: Operator, x: Value, shape: Value | None = None, *, in_loop: bool) -> Value:
    """For one row, the converter writes a loop's transposes and stacks as reshapes, which hide where the row goes."""
    y = _reshape(op, x, shape)
    if in_loop and y.shape == (1, *x.shape):
        return ops.unsqueeze(x, 0)
    if x.rank > 2 and 1 in x.shape[:2] and x.shape != y.shape == (x.shape[1], x.shape[0], *x.shape[2:]):
        return ops.move_axis(x, 0, 1)
    if y.rank > 2 and x.rank and x.shape[0] == y.shape[1] == 1 < y.shape[0]:
        return ops.move_axis(ops.view(x, 1, y.shape[0], *y.shape[2:]), 0, 1)
    if x.rank > 2 and y.shape[:1] == x.shape[1:2] == (1,) and x.shape[0] > 1:
        return ops.view(ops.move_axis(x, 0, 1), *y.shape)
    return y


def _squeeze(op: Operator, x: Value) -> Value:
    return ops.squeeze(x, *(op.options["axes"] or [axis for axis, size in enumerate(x.shape) if size == 1]))


def _part(x: Value, axis: int, start: int, size: int) -> Value:
    """A loop writes a step by joining it to parts of a list. Cutting at the joins keeps that linear in its length."""
    if x.op is not ops.concat or x.attrs["axes"] != (axis,) or not 0 < size < x.shape[axis] - max(start, 0) + 1:
        return ops.narrow(x, axis, start, size)
    parts = []
    for part in x.inputs:
        if (count := min(start + size, part.shape[axis]) - max(start, 0)) > 0:
            parts.append(part if count == part.shape[axis] else _part(part, axis, max(start, 0), count))
        start -= part.shape[axis]
    return _joined(parts, axis)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    is_list = [axis == 0 and x.op is ops.concat and x.attrs["axes"] == (0,) for x in parts]
    require(sum(len(x.inputs) for x in parts) < MAX_NODES, f"it joins more than {MAX_NODES} parts")
    return ops.join([y for x, nested in zip(parts, is_list, strict=True) for y in (x.inputs if nested else [x])], axis)


def _slice(op: Operator, x: Value, starts: Value, sizes: Value) -> Value:
    for axis, (start, size) in enumerate(zip(numbers(starts), numbers(sizes), strict=True)):
        x = _part(x, axis, start, x.shape[axis] - start if size == -1 else size)
    return x


def _updated(op: Operator, x: Value, update: Value, starts: Value) -> Value:
    require(update.shape[1:] == x.shape[1:], "it updates a part along another axis than the first")
    start = min(max(numbers(starts)[0], 0), (rest := x.shape[0] - update.shape[0]))
    return _joined([_part(x, 0, 0, start), update, _part(x, 0, start + update.shape[0], rest - start)], 0)


def _strided_slice(op: Operator, x: Value, *ends: Value) -> Value:
    key: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(*map(numbers, ends), strict=True)):
        has = {name for name, bits in op.options.items() if name != "offset" and bits >> at & 1}
        stop += start * op.options["offset"]
        part = slice(None if "no_start" in has else start, None if "no_stop" in has else stop, step)
        key.append(
            ... if "ellipsis" in has else None if "new_axis" in has else part.start or 0 if "single" in has else part
        )
    return ops.subscripted(x, key)


def _split(op: Operator, along: Value, x: Value) -> list[Value]:
    (axis,) = numbers(along)
    return ops.split(x, axis, [x.shape[axis] // len(op.outputs)] * len(op.outputs))


def _split_into(op: Operator, x: Value, given: Value, along: Value) -> list[Value]:
    (axis,), sizes = numbers(along), numbers(given)
    return ops.split(x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


def _pairs(given: Value, first: int = 0) -> dict[int, tuple[int, int]]:
    listed = numbers(given)
    return dict(enumerate(zip(listed[::2], listed[1::2], strict=True), first))


def _mirrored(op: Operator, x: Value, widths: Value) -> Value:
    for axis, pair in _pairs(widths).items():
        require(max(pair) <= x.shape[axis], f"it mirrors {max(pair)} of {x.shape[axis]} entries")
        x = ops.gather_at(
            x, axis, np.pad(np.arange(x.shape[axis]), pair, "symmetric" if op.options["symmetric"] else "reflect")
        )
    return x


def _gather(op: Operator, x: Value, indices: Value) -> Value:
    axis, batch = ops.axis_of(op.options["axis"], x.rank), op.options["batch_axes"]
    if not batch:
        is_one = indices.literal_data is not None and not indices.rank
        return ops.select(x, axis, numbers(indices)[0]) if is_one else ops.gather(x, indices, axis, op.padding_row)
    require(axis == batch % indices.rank, "it has axes between those of the batch and the one that it indexes")
    return ops.gather_nd(x, ops.unsqueeze(indices, -1), axis)


def _gather_nd(op: Operator, x: Value, indices: Value) -> Value:
    if op.padding_row is not None and indices.shape[-1] == 1:  # Converters from PyTorch write an embedding so.
        return ops.gather(x, ops.squeeze(indices, -1), 0, op.padding_row)
    return ops.gather_nd(x, indices)


def _scatter(op: Operator, indices: Value, updates: Value, shape: Value) -> Value:
    return ops.scatter_nd(ops.full(tuple(numbers(shape)), 0, updates.dtype), indices, updates, "add")


def _reverse(op: Operator, x: Value, axes: Value) -> Value:
    for axis in numbers(axes):
        x = ops.sliced(x, axis, slice(None, None, -1))
    return x


def _reverse_sequence(op: Operator, x: Value, lengths: Value) -> Value:
    axis, batch = (ops.axis_of(op.options[key], x.rank) for key in ("axis", "batch_axis"))
    ends = ops.view(lengths, *(-1 if at == batch else 1 for at in range(x.rank)))
    places = literal(np.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - axis - 1)), ends.dtype)
    return ops.gather_elements(x, ops.expand(ops.where(places < ends, ends - 1 - places, places), x.shape), axis)


def _space_to_batch(op: Operator, x: Value, block: Value, widths: Value) -> Value:
    x, sides = ops.padded(x, _pairs(widths, 1)), numbers(block)
    count, rest = len(sides), x.shape[1 + len(sides) :]
    image = [size // side for size, side in zip(x.shape[1:], sides, strict=False)]
    x = ops.view(x, x.shape[0], *(n for pair in zip(image, sides, strict=True) for n in pair), *rest)
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank))
    return ops.view(ops.permute(x, order), -1, *image, *rest)


def _batch_to_space(op: Operator, x: Value, block: Value, cuts: Value) -> Value:
    sides = numbers(block)
    count, image = len(sides), [size * side for size, side in zip(x.shape[1:], sides, strict=False)]
    y = ops.view(x, *sides, -1, *x.shape[1:])
    order = (count, *(n for at in range(count) for n in (count + 1 + at, at)), *range(2 * count + 1, y.rank))
    y = ops.view(ops.permute(y, order), -1, *image, *x.shape[1 + count :])
    return ops.padded(y, {axis: (-before, -after) for axis, (before, after) in _pairs(cuts, 1).items()})


def _space_to_depth(op: Operator, x: Value) -> Value:
    (rows, height, width, _), side = x.shape, op.options["block"]
    y = ops.permute(ops.view(x, rows, height // side, side, width // side, -1), (0, 1, 3, 2, 4))
    return ops.view(y, *y.shape[:3], -1)


def _depth_to_space(op: Operator, x: Value) -> Value:
    (rows, height, width, _), side = x.shape, op.options["block"]
    y = ops.permute(ops.view(x, rows, height, width, side, -1), (0, 1, 3, 2, 4))
    return ops.view(y, rows, height * side, width * side, -1)


def _range(op: Operator, *ends: Value) -> Value:
    (start,), (stop,), (step,) = map(numbers, ends)
    require(math.ceil((stop - start) / step) <= MAX_TENSOR_BYTES // 8, f"its range up to {stop} is too long")
    return literal(np.arange(start, stop, step), ends[0].dtype)


def _one_hot(op: Operator, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return ops.one_hot(indices, numbers(depth)[0], op.options["axis"], ops.view(off), ops.view(on))


def _set_item(op: Operator, items: dict[int, Value], place: Value, item: Value) -> tuple[dict[int, Value]]:
    return (items | {numbers(place)[0]: item},)


# With TensorFlow's own operators, a recurrent loop of an open batch keeps its steps in lists.
_LISTS: dict[str, Rule] = {
    "Reserve": lambda op, *_: ({},),
    "FromTensor": lambda op, x, _: ({at: ops.select(x, 0, at) for at in range(min(x.shape[0], MAX_NODES))},),
    "GetItem": lambda op, items, place, _: items[numbers(place)[0]],
    "SetItem": _set_item,
    "Stack": lambda op, items, _: ops.stack([items[at] for at in range(len(items))], 0),
}

RULES: dict[str, Rule] = {
    **{f"custom FlexTensorList{name}": rule for name, rule in _LISTS.items()},
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda op, x, axis: ops.unsqueeze(x, *numbers(axis)),
    "TRANSPOSE": lambda op, x, order: ops.permute(x, [ops.axis_of(axis, x.rank) for axis in numbers(order)]),
    "CONCATENATION": lambda op, *parts: _joined(parts, op.options["axis"]),
    "PACK": lambda op, *parts: ops.stack(parts, op.options["axis"]),
    "UNPACK": lambda op, x: [ops.select(x, op.options["axis"], at) for at in range(len(op.outputs))],
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "DYNAMIC_UPDATE_SLICE": _updated,
    "SPLIT": _split,
    "SPLIT_V": _split_into,
    "PAD": lambda op, x, widths: ops.padded(x, _pairs(widths)),
    "PADV2": lambda op, x, widths, fill: ops.padded(x, _pairs(widths), numbers(fill)[0]),
    "MIRROR_PAD": _mirrored,
    "TILE": lambda op, x, repeats: ops.tile(x, numbers(repeats)),
    "BROADCAST_TO": lambda op, x, shape: ops.expand(x, tuple(numbers(shape))),
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "EMBEDDING_LOOKUP": lambda op, indices, table: ops.gather(table, indices, 0, op.padding_row),
    "SCATTER_ND": _scatter,
    "ONE_HOT": _one_hot,
    "REVERSE_V2": _reverse,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "SPACE_TO_DEPTH": _space_to_depth,
    "DEPTH_TO_SPACE": _depth_to_space,
    "SHAPE": lambda op, x: literal(x.shape, op.outputs[0].dtype),
    "RANK": lambda op, x: literal(x.rank, INT),
    "BROADCAST_ARGS": lambda op, a, b: literal(ops.broadcast_shape(tuple(numbers(a)), tuple(numbers(b))), a.dtype),
    "FILL": lambda op, shape, fill: ops.expand(fill, tuple(numbers(shape))),
    "ZEROS_LIKE": lambda op, x: ops.full(x.shape, 0, x.dtype),
    "RANGE": _range,
}
