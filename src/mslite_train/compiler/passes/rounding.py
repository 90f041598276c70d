"""Finds and removes the `ops.fake_quantize` nodes of a graph that rounds as an int8 model does."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Value

# Each element of their result is one of their first input.
_PICKING_OPS = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max)


def picks_elements(y: Value) -> bool:
    """Whether `y` has only elements of its first input, and zeros. Rounding before it is the same as after it."""
    return y.op in _PICKING_OPS or (y.op is ops.pad and not y.attrs["fill"])


def find_rounding(x: Value) -> Value | None:
    """Return the `fake_quantize` node that has rounded all elements of `x`, if there is one."""
    while picks_elements(x):
        x = x.inputs[0]
    return x if x.op is ops.fake_quantize else None
