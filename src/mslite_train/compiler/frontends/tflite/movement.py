"""The rules for the TFLite operators that rearrange data or compute with shapes. `layers.py` says what a rule is.

SHAPE gives a literal or a list of dynamic sizes, and the arithmetic on either is folded away.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import is_checked_shape, mirror_pad, resolve_split_sizes, shape_along
from mslite_train.compiler.frontends.tflite.file import Operator
from mslite_train.compiler.frontends.tflite.layers import Rule, constant_list
from mslite_train.compiler.ir import INT, Value, literal, require
from mslite_train.compiler.ir.sizes import are_equal, ceil_divide, example_of, examples_of, is_dynamic, larger, smaller
from mslite_train.limits import MAX_NODES, MAX_RANK, MAX_TENSOR_BYTES


def _reshape(op: Operator, x: Value, shape_input: Value | None = None) -> Value:
    if shape_input and shape_input.rank == 1:
        shape = constant_list(shape_input)
        return x if is_checked_shape(x.shape, shape) else ops.view(x, *shape)
    return ops.view(x, *(op.options["shape"] or ()))


def reshape_keeping_batch_axis(op: Operator, x: Value, shape_input: Value | None = None, *, in_loop: bool) -> Value:
    """The rule for RESHAPE in a model with loops, which turns a reshape back into the transpose or stack that it was.

    For a batch of one sample, the converter writes those as reshapes. That hides which axis is the batch, and the graph
    could not be given another batch size.
    """
    y = _reshape(op, x, shape_input)
    if in_loop and y.shape == (1, *x.shape):
        return ops.unsqueeze(x, 0)
    if x.rank > 2 and 1 in x.shape[:2] and x.shape != y.shape == (x.shape[1], x.shape[0], *x.shape[2:]):
        return ops.move_axis(x, 0, 1)
    # The transpose may be merged with a true reshape: from (1, ...) to (time, 1, ...), or back.
    if y.rank > 2 and x.rank and x.shape[0] == y.shape[1] == 1 and y.shape[0] != 1:
        return ops.move_axis(ops.view(x, 1, y.shape[0], *y.shape[2:]), 0, 1)
    if x.rank > 2 and y.rank and y.shape[0] == x.shape[1] == 1 and x.shape[0] != 1:
        return ops.view(ops.move_axis(x, 0, 1), *y.shape)
    return y


def _squeeze(op: Operator, x: Value) -> Value:
    unit_axes = [axis for axis, size in enumerate(examples_of(x.shape)) if size == 1]
    return ops.squeeze(x, *(op.options["axes"] or unit_axes))


def _is_concat_along(x: Value, axis: int) -> bool:
    return x.op is ops.concat and x.attrs["axes"] == (axis,)


def _narrow(x: Value, axis: int, start: int, size: int) -> Value:
    """Return `size` entries of an axis from `start` on. Of a concat along that axis, it takes the parts themselves.

    A loop stores each step's result by slicing its list of results and joining the slices again. Without this, every
    step would copy the whole list.
    """
    if (
        not _is_concat_along(x, axis)
        or is_dynamic([x.shape[axis], start, size])
        or not 0 < size <= x.shape[axis] - max(start, 0)
    ):
        return ops.narrow(x, axis, start, size)
    pieces = []
    for part in x.inputs:
        length = part.shape[axis]
        overlap = min(start + size, length) - max(start, 0)
        if overlap > 0:
            pieces.append(part if overlap == length else _narrow(part, axis, max(start, 0), overlap))
        start -= length
    return _concat(pieces, axis)


def _concat(parts: Sequence[Value], axis: int) -> Value:
    """Join the parts. Along the first axis, on which a loop keeps its steps, nested concats become one."""
    require(sum(len(part.inputs) for part in parts) < MAX_NODES, f"it joins more than {MAX_NODES} parts")
    flat_parts: list[Value] = []
    for part in parts:
        flat_parts += part.inputs if axis == 0 and _is_concat_along(part, 0) else [part]
    return ops.join(flat_parts, axis)


def _slice(op: Operator, x: Value, starts: Value, sizes: Value) -> Value:
    for axis, (start, size) in enumerate(zip(constant_list(starts), constant_list(sizes), strict=True)):
        x = _narrow(x, axis, start, x.shape[axis] - start if size == -1 else size)
    return x


def _dynamic_update_slice(op: Operator, x: Value, update: Value, starts: Value) -> Value:
    require(are_equal(update.shape[1:], x.shape[1:]), "it updates a part along another axis than the first")
    last_start = x.shape[0] - update.shape[0]
    start = smaller(larger(constant_list(starts)[0], 0), last_start)
    before = _narrow(x, 0, 0, start)
    after = _narrow(x, 0, start + update.shape[0], last_start - start)
    return _concat([before, update, after], 0)


def _strided_slice(op: Operator, x: Value, starts: Value, stops: Value, steps: Value) -> Value:
    """Rebuild the NumPy subscript that the operator stands for. Each mask has a bit for each of its entries."""
    subscript: list[Any] = []
    for index, (start, stop, step) in enumerate(
        zip(constant_list(starts), constant_list(stops), constant_list(steps), strict=True)
    ):
        flags = {name for name, mask in op.options.items() if name != "offset" and mask & (1 << index)}
        if op.options["offset"]:  # The stop counts from the start.
            stop += start
        if "ellipsis" in flags:
            subscript.append(...)
        elif "new_axis" in flags:
            subscript.append(None)
        elif "single" in flags:
            subscript.append(0 if "no_start" in flags else start)
        else:
            subscript.append(slice(None if "no_start" in flags else start, None if "no_stop" in flags else stop, step))
    return ops.basic_index(x, subscript)


def _split(op: Operator, axis_input: Value, x: Value) -> list[Value]:
    (axis,) = constant_list(axis_input)
    return ops.split(x, axis, [x.shape[axis] // len(op.outputs)] * len(op.outputs))


def _split_by_sizes(op: Operator, x: Value, sizes: Value, axis_input: Value) -> list[Value]:
    (axis,) = constant_list(axis_input)
    return ops.split(x, axis, resolve_split_sizes(constant_list(sizes), x.shape[axis]))


def _pad_widths(pads_input: Value, first_axis: int = 0) -> dict[int, tuple[int, int]]:
    """Return the widths before and after each axis, from a matrix with a row for each axis from `first_axis` on."""
    pads = constant_list(pads_input)
    return dict(enumerate(zip(pads[::2], pads[1::2], strict=True), first_axis))


def _mirror_pad(op: Operator, x: Value, pads: Value) -> Value:
    mode: Literal["symmetric", "reflect"] = "symmetric" if op.options["symmetric"] else "reflect"
    for axis, widths in _pad_widths(pads).items():
        require(max(widths) <= x.shape[axis], f"it mirrors {max(widths)} of {x.shape[axis]} entries")
        x = mirror_pad(x, axis, *widths, mode)
    return x


def _gather(op: Operator, x: Value, indices: Value) -> Value:
    axis = ops.normalize_axis(op.options["axis"], x.rank)
    batch_axis_count = op.options["batch_axes"]
    if batch_axis_count:
        follows_batch = axis == batch_axis_count % indices.rank
        require(follows_batch, "it has axes between those of the batch and the one that it indexes")
        return ops.gather_nd(x, ops.unsqueeze(indices, -1), axis)
    if indices.literal_data is not None and indices.rank == 0:
        return ops.select(x, axis, constant_list(indices)[0])
    return ops.gather(x, indices, axis, op.padding_row)


def _gather_nd(op: Operator, x: Value, indices: Value) -> Value:
    if op.padding_row is not None and indices.shape[-1] == 1:  # Converters from PyTorch write an embedding so.
        return ops.gather(x, ops.squeeze(indices, -1), 0, op.padding_row)
    return ops.gather_nd(x, indices)


def _scatter(op: Operator, indices: Value, updates: Value, shape: Value) -> Value:
    return ops.scatter_nd(ops.full(tuple(constant_list(shape)), 0, updates.dtype), indices, updates, "add")


def _reverse(op: Operator, x: Value, axes: Value) -> Value:
    for axis in constant_list(axes):
        x = ops.slice_axis(x, axis, slice(None, None, -1))
    return x


def _reverse_sequence(op: Operator, x: Value, lengths: Value) -> Value:
    time_axis = ops.normalize_axis(op.options["axis"], x.rank)
    batch_axis = ops.normalize_axis(op.options["batch_axis"], x.rank)
    lengths = ops.view(lengths, *(-1 if axis == batch_axis else 1 for axis in range(x.rank)))
    times = ops.view(ops.arange(x.shape[time_axis], lengths.dtype), *shape_along(time_axis, x.rank))
    indices = ops.where(times < lengths, lengths - 1 - times, times)
    return ops.gather_elements(x, ops.expand(indices, x.shape), time_axis)


def _space_to_batch(op: Operator, x: Value, block_input: Value, pads: Value) -> Value:
    x = ops.pad_or_crop(x, _pad_widths(pads, first_axis=1))
    block = constant_list(block_input)
    spatial_rank = len(block)
    channels = x.shape[1 + spatial_rank :]
    new_image = [length // side for length, side in zip(x.shape[1:], block, strict=False)]
    # In 2-D, (batch, height, block, width, block, channels) becomes (block, block, batch, height, width, channels).
    split_image = [size for pair in zip(new_image, block, strict=True) for size in pair]
    x = ops.view(x, x.shape[0], *split_image, *channels)
    first_channel_axis = 1 + 2 * spatial_rank
    image_axes = range(1, first_channel_axis, 2)
    block_axes = range(2, first_channel_axis, 2)
    x = ops.permute(x, (*block_axes, 0, *image_axes, *range(first_channel_axis, x.rank)))
    return ops.view(x, -1, *new_image, *channels)


def _batch_to_space(op: Operator, x: Value, block_input: Value, crops_input: Value) -> Value:
    block = constant_list(block_input)
    spatial_rank = len(block)
    channels = x.shape[1 + spatial_rank :]
    new_image = [length * side for length, side in zip(x.shape[1:], block, strict=False)]
    # In 2-D, (block, block, batch, height, width, channels) becomes (batch, height, block, width, block, channels).
    x = ops.view(x, *block, -1, *x.shape[1:])
    batch_axis = spatial_rank
    order = [batch_axis]
    for block_axis in range(spatial_rank):
        order += [batch_axis + 1 + block_axis, block_axis]
    order += range(len(order), x.rank)
    x = ops.view(ops.permute(x, order), -1, *new_image, *channels)
    crops = _pad_widths(crops_input, first_axis=1)
    return ops.pad_or_crop(x, {axis: (-before, -after) for axis, (before, after) in crops.items()})


def _space_to_depth(op: Operator, x: Value) -> Value:
    batch_size, height, width, _ = x.shape
    block = op.options["block"]
    y = ops.permute(ops.view(x, batch_size, height // block, block, width // block, -1), (0, 1, 3, 2, 4))
    return ops.view(y, *y.shape[:3], -1)


def _depth_to_space(op: Operator, x: Value) -> Value:
    batch_size, height, width, _ = x.shape
    block = op.options["block"]
    y = ops.permute(ops.view(x, batch_size, height, width, block, -1), (0, 1, 3, 2, 4))
    return ops.view(y, batch_size, height * block, width * block, -1)


def _range(op: Operator, *bounds: Value) -> Value:
    (start,), (stop,), (step,) = map(constant_list, bounds)
    max_count = MAX_TENSOR_BYTES // np.dtype(np.int64).itemsize  # NumPy computes it in 64 bits.
    dtype = bounds[0].dtype
    if is_dynamic([start, stop, step]):
        if all(isinstance(example_of(bound), int) for bound in (start, stop, step)):
            count = ceil_divide(stop - start, step) if step > 0 else ceil_divide(start - stop, -step)
            return ops.cast(ops.arange(larger(count, 0)) * step + start, dtype=dtype)
        start, stop, step = float(start), float(stop), float(step)
    require(math.ceil((stop - start) / step) <= max_count, f"its range up to {stop} is too long")
    return literal(np.arange(start, stop, step), dtype)


def _one_hot(op: Operator, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return ops.one_hot(indices, constant_list(depth)[0], op.options["axis"], ops.view(off), ops.view(on))


def _broadcast_args(op: Operator, a: Value, b: Value) -> Value:
    return literal(ops.broadcast_shape(tuple(constant_list(a)), tuple(constant_list(b))), a.dtype)


def _segment_product(op: Operator, x: Value, segments: Value, count: Value) -> Value:
    """The converter computes the shapes of an einsum with it, so only a vector with constant segments is supported."""
    require(x.rank == segments.rank == 1, "it is supported only for a vector")
    segment_count = constant_list(count)[0]
    require(segment_count <= MAX_RANK, f"it has {segment_count} segments, and only {MAX_RANK} are supported")
    products = [ops.full((1,), 1, x.dtype)] * segment_count
    for position, segment in enumerate(constant_list(segments)):
        if segment >= 0:
            products[segment] = products[segment] * ops.narrow(x, 0, position, 1)
    return ops.join(products, 0)


def _list_from_tensor(op: Operator, x: Value, element_shape: Value) -> tuple[dict[int, Value]]:
    return ({index: ops.select(x, 0, index) for index in range(min(int(x.shape[0]), MAX_NODES))},)


def _set_list_item(op: Operator, items: dict[int, Value], index: Value, item: Value) -> tuple[dict[int, Value]]:
    return (items | {int(constant_list(index)[0]): item},)


# With TensorFlow's own operators, a recurrent loop with a dynamic batch size keeps its steps in tensor lists.
# Here such a list is a dict by index. A rule returns it in a tuple, as its only output.
_TENSOR_LIST_RULES: dict[str, Rule] = {
    "Reserve": lambda op, *_: ({},),
    "FromTensor": _list_from_tensor,
    "GetItem": lambda op, items, index, _: items[int(constant_list(index)[0])],
    "SetItem": _set_list_item,
    "Stack": lambda op, items, _: ops.stack([items[index] for index in range(len(items))], 0),
}

RULES: dict[str, Rule] = {
    **{f"custom FlexTensorList{name}": rule for name, rule in _TENSOR_LIST_RULES.items()},
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda op, x, axis: ops.unsqueeze(x, *constant_list(axis)),
    "TRANSPOSE": lambda op, x, order: ops.permute(
        x, [ops.normalize_axis(axis, x.rank) for axis in constant_list(order)]
    ),
    "CONCATENATION": lambda op, *parts: _concat(parts, op.options["axis"]),
    "PACK": lambda op, *parts: ops.stack(parts, op.options["axis"]),
    "UNPACK": lambda op, x: [ops.select(x, op.options["axis"], index) for index in range(len(op.outputs))],
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "DYNAMIC_UPDATE_SLICE": _dynamic_update_slice,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "PAD": lambda op, x, widths: ops.pad_or_crop(x, _pad_widths(widths)),
    "PADV2": lambda op, x, widths, fill: ops.pad_or_crop(x, _pad_widths(widths), constant_list(fill)[0]),
    "MIRROR_PAD": _mirror_pad,
    "TILE": lambda op, x, repeats: ops.tile(x, constant_list(repeats)),
    "BROADCAST_TO": lambda op, x, shape: ops.expand(x, tuple(constant_list(shape))),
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
    "UNSORTED_SEGMENT_PROD": _segment_product,
    "BROADCAST_ARGS": _broadcast_args,
    "FILL": lambda op, shape, fill: ops.expand(fill, tuple(constant_list(shape))),
    "ZEROS_LIKE": lambda op, x: ops.full(x.shape, 0, x.dtype),
    "RANGE": _range,
}
