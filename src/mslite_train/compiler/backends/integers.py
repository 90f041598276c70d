"""The kernels have 32-bit integers only. This finds the inputs for which those give the source's results."""

from __future__ import annotations

import math
from collections.abc import Mapping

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
    rebuilt,
    rewrite,
)
from mslite_train.errors import ModelError

_INT32 = Bounds(-(2**31), 2**31 - 1)
_EXACT_AS_FLOAT = Bounds(-(2**24), 2**24)
_LARGEST_FLOAT = 2**31 - 128  # The largest float32 that is an int32.
_MOVES = (ops.reshape, ops.transpose, ops.broadcast)
# These give the right result, or an equally extreme one, if a number past 32 bits is replaced by the nearest within.
_SATURATING = (*_MOVES, ops.maximum, ops.minimum, ops.where, ops.less, ops.less_equal, ops.index)


def _range(dtype: DType) -> Bounds:
    return Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _is_integer(x: Value) -> bool:
    """Those that only native nodes touch keep their own type."""
    return x.dtype.kind in "iu" and x.op is not ops.native and "tensor" not in x.attrs


def _meet(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(max(a.low, b.low), min(a.high, b.high))


def _viewed_input(x: Value) -> Value | None:
    while x.op in _MOVES or (x.op is ops.cast and x.inputs[0].dtype.kind in "iu"):
        x = x.inputs[0]
    return x if x.role in (Role.INPUT, Role.LABEL) else None


def _first_ranges(order: list[Value]) -> dict[Value, Bounds]:
    ranges = {x: _meet(_range(x.dtype), _INT32) for x in order if x.depends_on_inputs and not x.op and _is_integer(x)}
    ranges |= {x: Bounds(*x.attrs["range"]) for x in order if "range" in x.attrs}
    for y in order:
        if y.op is ops.index and (x := _viewed_input(y.inputs[0])) and x in ranges:
            ranges[x] = _meet(ranges[x], Bounds(0, y.attrs["size"] - 1))
    return ranges


def _bounds(order: list[Value], ranges: Mapping[Value, Bounds]) -> tuple[dict[Value, Bounds], set[Value]]:
    """Also gives the values of narrow types that may wrap around."""
    found, wrapping = dict(ranges), set()
    for y in (y for y in order if y not in found):
        found[y] = bounds_of([y], {x: found[x] for x in y.inputs})[y]
        narrow = _is_integer(y) and (y.dtype.itemsize < 4 or y.dtype == INT)
        if narrow and not found[y].within(*_range(y.dtype)[:2]):
            found[y] = _range(y.dtype)
            wrapping.add(y)
    return found, wrapping


def _first_overflow(order: list[Value], graph: Graph, found: Mapping[Value, Bounds]) -> Value | None:
    def fits(x: Value, room: Bounds = _INT32) -> bool:
        return not x.size or found[x].within(*_meet(room, _range(x.dtype) if _is_integer(x) else room)[:2])

    for y in order:
        wide = [x for x in y.inputs if _is_integer(x) and not fits(x)]
        if y.op is ops.matmul and _is_integer(y) and not all(fits(x, _EXACT_AS_FLOAT) for x in (y, *y.inputs)):
            return y
        if y.op is ops.top_indices and y.inputs[0].dtype == np.float64 and not fits(y.inputs[0], _EXACT_AS_FLOAT):
            return y.inputs[0]
        if wide and (y.op not in _SATURATING or len(wide) == len(y.inputs) > 1):
            return wide[0]
        if _is_integer(y) and y.op and y.op not in _SATURATING and not fits(y):
            from_real = y.op is ops.cast and y.inputs[0].dtype.kind == "f"
            if not from_real:
                return y
    return next((y for y in graph.outputs.values() if _is_integer(y) and not fits(y)), None)


def _narrow_an_input(y: Value, ranges: dict[Value, Bounds]) -> None:
    """Halves the widest range among the inputs that `y` grows with."""
    ends = {x for x in ancestors([y]) if x.dtype.kind == "b" or x.op in (ops.index, ops.top_indices)}
    sizes = {
        x: ranges.get(x, Bounds()).size
        for x in ancestors([y], ends)
        if x.depends_on_inputs and not x.op and x not in ends
    }
    widest = max(sizes, key=sizes.__getitem__, default=None)
    if widest is None or sizes[widest] <= 1:
        raise ModelError(
            f"the {y} may not fit the 32-bit integers that MindSpore Lite computes with. Clip what it is computed from"
        )
    size = min(2 ** math.ceil(math.log2(min(sizes[widest], 2**40)) - 1), 2**30)
    ranges[widest] = _meet(ranges.get(widest, Bounds()), Bounds(-size, size))


def _wrapped(y: Value) -> Value:
    low, high, _ = _range(y.dtype)
    span = literal(high - low + 1, INT)
    return ops.modulo(ops.cast(y, dtype=INT) - int(low), span) + int(low)


def with_int32(graph: Graph) -> tuple[Graph, dict[Value, Bounds]]:
    """The graph with narrow types wrapping around as they should, and the range that each input has to stay in."""
    order = ancestors(
        y
        for y in graph.values()
        if y.op is ops.top_indices or "range" in y.attrs or any(map(_is_integer, (y, *y.inputs)))
    )
    ranges = _first_ranges(order)
    found, wrapping = _bounds(order, ranges)
    while y := _first_overflow(order, graph, found):
        _narrow_an_input(y, ranges)
        found, wrapping = _bounds(order, ranges)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is ops.index:
            return inputs[0] if found[y.inputs[0]].low >= 0 else ops.wrap_negative_indices(inputs[0], y.attrs["size"])
        if y.op is ops.cast and _is_integer(y) and inputs[0].dtype.kind == "f" and found[y.inputs[0]].size >= 2**31:
            inputs = (ops.clip(inputs[0], -_LARGEST_FLOAT, _LARGEST_FLOAT),)
        result = rebuilt(y, inputs)
        return ops.cast(_wrapped(result), dtype=y.dtype) if y in wrapping and y.dtype != INT else result

    return rewrite(graph, rule), ranges
