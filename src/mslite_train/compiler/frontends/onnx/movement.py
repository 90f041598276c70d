"""The rules for the ONNX operators that make constants, rearrange data or read its shape, and for sequences.

`call.py` says what a rule is. Shape gives a list of sizes, static or dynamic, and the arithmetic on it is
folded away. A sequence is a Python list.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import mirror_pad, optional_inputs, shape_along
from mslite_train.compiler.frontends.onnx.call import (
    Call,
    OnnxValue,
    Rule,
    align_quant_param,
    array_of,
    as_int64,
    channels_first,
    channels_last,
    constant_data,
    dtype_of,
)
from mslite_train.compiler.frontends.quantized_ranges import clip_to_range, round_per_axis
from mslite_train.compiler.ir import BOOL, FLOAT, Value, literal, require
from mslite_train.compiler.ir.sizes import Size, ceil_divide, example_of, is_dynamic, is_equal, larger, smaller

_INT64 = np.dtype(np.int64)
_TO_THE_END = 2**31 - 1  # Exporters give a slice without an end a stop of at least this.
_PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _constant(call: Call) -> Value:
    if tensor := call.get("value"):
        return literal(array_of(tensor))
    names = [name for name in ("value_float", "value_floats", "value_int", "value_ints") if name in call.attributes]
    require(names, "its value is sparse, text or missing")
    return literal(call.get(names[0]), FLOAT if "float" in names[0] else _INT64)


def _constant_of_shape(call: Call, shape: Value) -> Value:
    tensor = call.get("value")
    fill = array_of(tensor) if tensor else np.zeros(1, FLOAT)
    return ops.full(tuple(call.numbers(shape)), fill.ravel()[0], fill.dtype)


def _range(call: Call, *bounds: Value) -> Value:
    call.ignore("stash_type")
    start, stop, step = (constant_data(bound).item() for bound in bounds)
    dtype = bounds[0].dtype
    if is_dynamic([start, stop]) and all(
        isinstance(bound, int | Size) or bound.is_integer() for bound in (start, stop, step)
    ):
        start, stop, step = (bound if isinstance(bound, Size) else int(bound) for bound in (start, stop, step))
        count = ceil_divide(stop - start, step) if step > 0 else ceil_divide(start - stop, -step)
        return ops.cast(ops.arange(count if count > 0 else 0, _INT64) * step + start, dtype=dtype)
    count = max(math.ceil((stop - start) / step), 0)
    ops.full((count,), 0, dtype)  # This refuses a result that is too large, before NumPy allocates it.
    return literal(start + np.arange(count) * step, dtype)


def _diagonal_numbers(rows: int, columns: int) -> Value:
    """Return a matrix that has, for each element, its column minus its row."""
    return ops.arange(columns) - ops.unsqueeze(ops.arange(rows), 1)


def _eye_like(call: Call, x: Value) -> Value:
    rows, columns = x.shape
    type_code = call.get("dtype")
    is_diagonal = ops.equal(_diagonal_numbers(rows, columns), call.get("k", 0))
    return ops.cast(is_diagonal, dtype=dtype_of(type_code) if type_code else x.dtype)


def _non_zero(call: Call, x: Value) -> Value:
    indices = np.array(np.nonzero(np.atleast_1d(constant_data(x))), _INT64)
    return literal(indices[: x.rank])  # A scalar's result has no rows.


def _reshape(call: Call, x: Value, target: Value | None = None) -> Value:
    sizes = call.numbers(target, "shape")
    if not call.get("allowzero"):  # A size of 0 copies the input's.
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return ops.view(x, *sizes)


def _flatten(call: Call, x: Value) -> Value:
    axis = call.get("axis", 1)
    require(abs(axis) <= x.rank, f"its axis {axis} is out of range for a tensor of rank {x.rank}")
    return ops.view(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(call: Call, x: Value, axes_input: Value | None = None) -> Value:
    if axes_input is None and "axes" not in call.attributes:
        return ops.squeeze(x, *(axis for axis, size in enumerate(x.shape) if is_equal(size, 1)))
    return ops.squeeze(x, *call.numbers(axes_input, "axes"))


def _chunk_sizes(length: int, chunk_size: int, count: int) -> list[int]:
    """Return the sizes of `count` chunks of an axis. The last ones are smaller if the axis ends before them."""
    return [larger(smaller(chunk_size, length - index * chunk_size), 0) for index in range(count)]


def _split(call: Call, x: Value, sizes_input: Value | None = None) -> tuple[Value, ...]:
    axis = call.axis(x, default=0)
    count = len(call.node.output)
    require(call.get("num_outputs", count) == count, "it has another number of outputs than it states")
    sizes = call.numbers(sizes_input, "split")
    if not sizes:
        sizes = _chunk_sizes(x.shape[axis], ceil_divide(x.shape[axis], count), count)
    return tuple(ops.split(x, axis, sizes))


def _split_to_sequence(call: Call, x: Value, sizes_input: Value | None = None) -> OnnxValue:
    axis = call.axis(x, default=0)
    keeps_axis = call.get("keepdims", 1)
    sizes = call.numbers(sizes_input, default=[1])
    if not (sizes_input and sizes_input.rank):  # One number is the size of every chunk.
        sizes = _chunk_sizes(x.shape[axis], sizes[0], ceil_divide(x.shape[axis], sizes[0]))
    parts = ops.split(x, axis, sizes)
    return parts if sizes_input or keeps_axis else [ops.squeeze(part, axis) for part in parts]


def _slice(call: Call, x: Value, *others: Value | None) -> Value:
    starts_input, stops_input, axes_input, steps_input = optional_inputs(others, 4)
    starts = call.numbers(starts_input, "starts")
    stops = call.numbers(stops_input, "ends")
    axes = call.numbers(axes_input, "axes", range(len(starts)))
    steps = call.numbers(steps_input, default=[1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        # Going backwards, ONNX begins at the first entry if the start lies before it, where Python takes nothing.
        y = ops.slice_axis(
            x, axis, slice(start if step > 0 or start >= 0 else larger(start, -x.shape[axis]), stop, step)
        )
        # A slice that takes everything leaves no operator, though at another size it might cut something off.
        always_takes_everything = start == 0 and step == 1 and example_of(stop) >= _TO_THE_END
        if y is x and y.depends_on_inputs and not always_takes_everything:
            call.depends_on_sizes = True
        x = y
    return x


def _pad(
    call: Call, x: Value, pads_input: Value | None = None, fill: Value | None = None, axes_input: Value | None = None
) -> Value:
    """The pads are those before all axes, and then those after. A negative one crops."""
    pads = call.numbers(pads_input, "pads")
    mode = call.get("mode", "constant")
    axes = call.numbers(axes_input, default=range(x.rank))
    require(len(pads) == 2 * len(axes) and mode in _PAD_MODES, f"it has the {mode} pads {pads}")
    widths = {
        ops.normalize_axis(axis, x.rank): (pads[index], pads[len(axes) + index]) for index, axis in enumerate(axes)
    }
    if mode == "constant" and fill and fill.literal_data is None:
        is_inside = ops.pad_or_crop(ops.full(x.shape, True, BOOL), widths)
        return ops.where(is_inside, ops.pad_or_crop(x, widths), fill)
    if mode == "constant":
        fill_values = call.numbers(fill, "value")
        return ops.pad_or_crop(x, widths, fill_values[0] if fill_values else 0)
    ops.pad_or_crop(x, widths)  # This refuses a result that is too large, before NumPy allocates its indices.
    for axis, (before, after) in widths.items():
        if is_dynamic([x.shape[axis], before, after]):
            x = _pad_dynamic_axis(x, axis, before, after, mode)
            continue
        if mode == "reflect" and min(before, after) >= 0:
            x = mirror_pad(x, axis, before, after, "reflect")
            continue
        kept_indices = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
        x = ops.gather_at(x, axis, np.pad(kept_indices, (max(before, 0), max(after, 0)), mode))
    return x


def _pad_dynamic_axis(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Pad with the axis's own entries. A reflection or a wrap may go around once, which adds a guard."""
    if before == 0 and after == 0:
        return x
    x = ops.pad_or_crop(x, {axis: (smaller(before, 0), smaller(after, 0))})
    before, after, length = larger(before, 0), larger(after, 0), x.shape[axis]
    widest = larger(before, after)
    require(mode == "edge" or widest < length + (mode == "wrap"), f"its pads are wider than its input of {length}")
    positions = ops.arange(before + length + after) - before
    if mode == "edge":
        indices = ops.minimum(ops.maximum(positions, 0), length - 1)
    elif mode == "reflect":
        indices = (length - 1) - ops.absolute(ops.absolute(positions) - (length - 1))
    else:
        indices = ops.remainder(positions + length, length)
    return ops.take(x, indices, axes=(axis,), frozen=None)


def _tile(call: Call, x: Value, repeats: Value) -> Value:
    require(repeats.size == x.rank, "it needs a count for each axis")
    return ops.tile(x, call.numbers(repeats))


def _trilu(call: Call, x: Value, offset_input: Value | None = None) -> Value:
    (offset,) = call.numbers(offset_input, default=[0])
    diagonals = _diagonal_numbers(*x.shape[-2:])
    is_kept = diagonals >= offset if call.get("upper", 1) else diagonals <= offset
    return ops.where(is_kept, x, literal(0, x.dtype))


def _one_hot(call: Call, indices: Value, depth_input: Value, off_and_on: Value) -> Value:
    depth = int(call.numbers(depth_input)[0])
    indices = as_int64(indices)
    if call.opset >= 11:
        indices = ops.wrap_negative_indices(indices, depth)
    off = ops.select(off_and_on, 0, 0)
    on = ops.select(off_and_on, 0, 1)
    return ops.one_hot(indices, depth, call.get("axis", -1), off, on)


def _compress(call: Call, x: Value, condition: Value) -> Value:
    axis = call.get("axis")
    if axis is None:
        x = ops.view(x, -1)
        axis = 0
    return ops.gather_at(x, axis, np.flatnonzero(constant_data(condition)))


def _reverse_sequence(call: Call, x: Value, lengths: Value) -> Value:
    time_axis = call.get("time_axis", 0)
    batch_axis = call.get("batch_axis", 1)
    times = ops.view(ops.arange(x.shape[time_axis], _INT64), *shape_along(time_axis, x.rank))
    lengths = ops.view(as_int64(lengths), *shape_along(batch_axis, x.rank))
    indices = ops.where(times < lengths, lengths - 1 - times, times)
    return ops.gather_elements(x, ops.expand(indices, x.shape), time_axis)


def _depth_to_space(call: Call, x: Value) -> Value:
    batch_size, depth, height, width = x.shape
    block = call.get("blocksize")
    x = ops.gather_at(channels_last(x), 3, _channels_by_pixel(call, depth, block))
    x = ops.permute(ops.view(x, batch_size, height, width, block, depth // block), (0, 1, 3, 2, 4))
    return channels_first(ops.view(x, batch_size, height * block, width * block, depth // block**2))


def _space_to_depth(call: Call, x: Value) -> Value:
    batch_size, depth, height, width = x.shape
    block = call.get("blocksize")
    new_depth = depth * block**2
    x = ops.view(channels_last(x), batch_size, height // block, block, width // block, depth * block)
    x = ops.view(ops.permute(x, (0, 1, 3, 2, 4)), batch_size, height // block, width // block, new_depth)
    return channels_first(ops.gather_at(x, 3, np.argsort(_channels_by_pixel(call, new_depth, block))))


def _channels_by_pixel(call: Call, depth: int, block: int) -> list[int]:
    """Return the deep tensor's channels, sorted by the pixel of a block that they belong to. DCR has them so."""
    mode = call.get("mode", "DCR")
    require(mode in ("DCR", "CRD"), f"its mode {mode!r} is unknown")
    if mode == "DCR":
        return list(range(depth))
    return sorted(range(depth), key=lambda channel: channel % block**2)


def _scatter_elements(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    return ops.scatter_elements(x, indices, updates, call.get("axis", 0), call.get("reduction", "none"))


def _sequence_empty(call: Call) -> OnnxValue:
    call.ignore("dtype")
    return []


def _sequence_insert(call: Call, parts: list[Value], x: Value, position: Value | None = None) -> OnnxValue:
    (index,) = call.numbers(position, default=[len(parts)])
    return [*parts[:index], x, *parts[index:]]


def _concat_from_sequence(call: Call, parts: list[Value]) -> Value:
    combine: Callable[..., Value] = ops.stack if call.get("new_axis") else ops.join
    return combine(parts, call.get("axis"))


def _identity(call: Call, x: Value) -> Value:
    """By its hints, an Identity may stand for a detach or for the clipping that quantization does."""
    bounds = call.hints.quantized_range
    if bounds is None:
        return ops.straight_through(x) if call.hints.detached else x
    low = align_quant_param(bounds.low, x.shape, bounds.axis, bounds.block_size)
    high = align_quant_param(bounds.high, x.shape, bounds.axis, bounds.block_size)
    if low.size == 1:
        return clip_to_range(x, low.item(), high.item(), 0 if bounds.scale is None else bounds.scale.item())
    clipped = ops.minimum(ops.maximum(x, literal(low, x.dtype)), literal(high, x.dtype))
    if bounds.scale is None:
        return clipped
    scales = align_quant_param(bounds.scale, x.shape, bounds.axis, bounds.block_size)
    return round_per_axis(clipped, literal(scales, x.dtype))


RULES: dict[str, Rule] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "EyeLike": _eye_like,
    "NonZero": _non_zero,
    "Shape": lambda call, x: literal(x.shape[call.get("start") : call.get("end")], _INT64),
    "Size": lambda call, x: literal(x.size, _INT64),
    "Identity": _identity,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda call, x, axes_input=None: ops.unsqueeze(x, *call.numbers(axes_input, "axes")),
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
    "Gather": lambda call, x, indices: ops.gather(x, indices, call.get("axis", 0), call.hints.padding_row(0)),
    "GatherElements": lambda call, x, indices: ops.gather_elements(x, indices, call.get("axis", 0)),
    "GatherND": lambda call, x, indices: ops.gather_nd(x, indices, call.get("batch_dims", 0)),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda call, x, indices, updates: ops.scatter_nd(x, indices, updates, call.get("reduction", "none")),
    "SplitToSequence": _split_to_sequence,
    "SequenceEmpty": _sequence_empty,
    "SequenceConstruct": lambda call, *parts: list(parts),
    "SequenceInsert": _sequence_insert,
    "SequenceAt": lambda call, parts, position: parts[call.numbers(position)[0]],
    "SequenceLength": lambda call, parts: literal(len(parts), _INT64),
    "ConcatFromSequence": _concat_from_sequence,
}
