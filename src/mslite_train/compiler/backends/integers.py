"""Prepares a graph for kernels that have 32-bit integers only, where its source may use 8, 16 or 64 bits.

Interval arithmetic finds how large each integer can get. Where one could overflow, the range that an input may have
is halved until it cannot. Types narrower than 32 bits get nodes that make them wrap around as they should.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import (
    INT,
    Bounds,
    DType,
    Graph,
    Role,
    Value,
    ancestors,
    bounds_of,
    literal,
    rebuild,
    rewrite,
)
from mslite_train.compiler.ir.sizes import example_of, is_dynamic, smaller
from mslite_train.errors import ModelError

_INT32 = Bounds(-(2**31), 2**31 - 1)
_EXACT_AS_FLOAT = Bounds(-(2**24), 2**24)
_LARGEST_FLOAT = 2**31 - 128  # The largest float32 that is an int32.
_LARGEST_NARROWED = 2**30  # The magnitude of an input's range after it was first halved, at most.
_DATA_MOVEMENTS = (ops.reshape, ops.transpose, ops.broadcast)
# These give the right result, or an equally extreme one, if a number past 32 bits is replaced by the nearest within.
_SATURATING = (*_DATA_MOVEMENTS, ops.maximum, ops.minimum, ops.where, ops.less, ops.less_equal, ops.index)


def with_int32(graph: Graph) -> tuple[Graph, dict[Value, Bounds]]:
    """Return the graph for 32-bit kernels, and the range within which each input gives the source's results."""
    order = ancestors(y for y in graph.values() if _needs_bounds(y))
    input_ranges = _initial_input_ranges(order, is_training=graph.loss is not None)
    bounds, wrapping = _propagate_bounds(order, input_ranges)
    while overflowing := _first_overflow(order, graph, bounds):
        _narrow_widest_input(overflowing, input_ranges)
        bounds, wrapping = _propagate_bounds(order, input_ranges)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is ops.index:
            if bounds[y.inputs[0]].low >= 0:
                return inputs[0]
            return ops.wrap_negative_indices(inputs[0], y.attrs["size"])
        if _is_float_to_integer_cast(y) and bounds[y.inputs[0]].magnitude >= 2**31:
            inputs = (ops.clip(inputs[0], -_LARGEST_FLOAT, _LARGEST_FLOAT),)
        result = rebuild(y, inputs)
        return _wrap_around(result, y.dtype) if y in wrapping and y.dtype != INT else result

    return rewrite(graph, rule), input_ranges


def _needs_bounds(y: Value) -> bool:
    return y.op is ops.top_indices or "range" in y.attrs or any(_is_integer(x) for x in (y, *y.inputs))


def _is_integer(x: Value) -> bool:
    """Whether `x` is an integer that becomes int32. What only a .ms source's opaque nodes touch keeps its own type."""
    return x.dtype.kind in "iu" and x.op is not ops.native and "tensor" not in x.attrs


def _is_float_to_integer_cast(y: Value) -> bool:
    return y.op is ops.cast and _is_integer(y) and y.inputs[0].dtype.kind == "f"


def _is_graph_input(x: Value) -> bool:
    return x.depends_on_inputs and not x.op


def _range_of(dtype: DType) -> Bounds:
    return Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _intersect(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(max(a.low, b.low), min(a.high, b.high))


def _input_behind(x: Value) -> Value | None:
    """Return the graph's input of which `x` is only a rearrangement or an integer cast, if there is one."""
    while x.op in _DATA_MOVEMENTS or (x.op is ops.cast and x.inputs[0].dtype.kind in "iu"):
        x = x.inputs[0]
    return x if x.role in (Role.INPUT, Role.LABEL) else None


def _indexed_axes(values: Iterable[Value]) -> Iterator[tuple[Value, int]]:
    """Yield each of the graph's inputs that holds indices, with the size of an axis that it indexes."""
    for y in values:
        if y.op is ops.index and (indices := _input_behind(y.inputs[0])):
            yield indices, y.attrs["size"]


def dynamic_index_limits(graph: Graph) -> dict[str, int]:
    """Return, for each input that indexes a dynamic axis, the size that its numbers must stay below."""
    limits: dict[str, int] = {}
    for indices, size in _indexed_axes(graph.values()):
        if is_dynamic(size):
            limits[indices.name] = smaller(size, limits.get(indices.name, size))
    return limits


def _initial_input_ranges(order: list[Value], *, is_training: bool) -> dict[Value, Bounds]:
    """Return what limits each input from the start: its type, a declared range, or the axis that it indexes."""
    ranges = {x: _intersect(_range_of(x.dtype), _INT32) for x in order if _is_graph_input(x) and _is_integer(x)}
    ranges |= {x: Bounds(*x.attrs["range"]) for x in order if "range" in x.attrs}
    for indices, size in _indexed_axes(order):
        if indices in ranges:
            last = _INT32.high if is_dynamic(size) and not is_training else example_of(size) - 1  # An export may grow.
            ranges[indices] = _intersect(ranges[indices], Bounds(0, last))
    return ranges


def _propagate_bounds(
    order: list[Value], input_ranges: Mapping[Value, Bounds]
) -> tuple[dict[Value, Bounds], set[Value]]:
    """Return the bounds of each value, and the values that may wrap around in the source, too."""
    bounds = dict(input_ranges)
    wrapping = set()
    for y in order:
        if y in bounds:
            continue
        bounds[y] = bounds_of([y], {x: bounds[x] for x in y.inputs})[y]
        if _is_integer(y) and (y.dtype.itemsize < 4 or y.dtype == INT):
            type_range = _range_of(y.dtype)
            if not bounds[y].within(type_range.low, type_range.high):
                bounds[y] = type_range
                wrapping.add(y)
    return bounds, wrapping


def _first_overflow(order: list[Value], graph: Graph, bounds: Mapping[Value, Bounds]) -> Value | None:
    """Return the first value whose bounds are too wide for the kernels, or None."""

    def fits(x: Value, limits: Bounds = _INT32) -> bool:
        if _is_integer(x):
            limits = _intersect(limits, _range_of(x.dtype))
        return not x.size or bounds[x].within(limits.low, limits.high)

    for y in order:
        # The kernels for these two compute in float32.
        if y.op is ops.matmul and _is_integer(y) and not all(fits(x, _EXACT_AS_FLOAT) for x in (y, *y.inputs)):
            return y
        if y.op is ops.top_indices and y.inputs[0].dtype == np.float64 and not fits(y.inputs[0], _EXACT_AS_FLOAT):
            return y.inputs[0]
        too_wide = [x for x in y.inputs if _is_integer(x) and not fits(x)]
        compares_saturated = len(too_wide) == len(y.inputs) > 1
        if too_wide and (y.op not in _SATURATING or compares_saturated):
            return too_wide[0]
        may_saturate = not y.op or y.op in _SATURATING or _is_float_to_integer_cast(y)
        if _is_integer(y) and not may_saturate and not fits(y):
            return y
    return next((y for y in graph.outputs.values() if _is_integer(y) and not fits(y)), None)


def _narrow_widest_input(y: Value, input_ranges: dict[Value, Bounds]) -> None:
    """Halve the widest range among the inputs that `y` grows with, down to a power of two."""
    # Booleans and indices are bounded whatever they are computed from.
    bounded = {x for x in ancestors([y]) if x.dtype.kind == "b" or x.op in (ops.index, ops.top_indices)}
    inputs = [x for x in ancestors([y], bounded) if _is_graph_input(x) and x not in bounded]
    magnitudes = {x: input_ranges.get(x, Bounds()).magnitude for x in inputs}
    widest = max(inputs, key=lambda x: magnitudes[x], default=None)
    if widest is None or magnitudes[widest] <= 1:
        raise ModelError(
            f"the {y} may not fit the 32-bit integers that MindSpore Lite computes with. Clip what it is computed from"
        )
    magnitude = min(magnitudes[widest], 2 * _LARGEST_NARROWED)
    limit = 2 ** math.ceil(math.log2(magnitude) - 1)
    input_ranges[widest] = _intersect(input_ranges.get(widest, Bounds()), Bounds(-limit, limit))


def _wrap_around(y: Value, dtype: DType) -> Value:
    """Reduce `y`, which a kernel computes in 32 bits, to the range of the narrower `dtype`."""
    low, high, _ = _range_of(dtype)
    span = literal(high - low + 1, INT)
    return ops.cast(ops.modulo(ops.cast(y, dtype=INT) - int(low), span) + int(low), dtype=dtype)
