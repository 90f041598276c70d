"""The reshapes around attention, between (batch, time, features) and (batch, head, time, head size)."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Value, require


def split_heads(x: Value, head_count: int) -> Value:
    require(x.rank == 3, f"it has an input of the shape {x.shape}, and needs three axes")
    return ops.move_axis(ops.view(x, *x.shape[:2], head_count, -1), 2, 1)


def merge_heads(x: Value) -> Value:
    return ops.view(ops.move_axis(x, 1, 2), x.shape[0], x.shape[2], -1)


def repeat_heads(x: Value, repeats: int) -> Value:
    """Give each of the query heads that share a head of keys or values its own copy."""
    batch_size, head_count, *sizes = x.shape
    return ops.view(ops.tile(ops.unsqueeze(x, 2), (1, 1, repeats, 1, 1)), batch_size, head_count * repeats, *sizes)


def rotated_halves(x: Value, cos: Value, sin: Value) -> list[Value]:
    """Apply a rotary embedding that pairs each feature of a head's first half with one of its second half."""
    a, b = ops.split(x, 3, [x.shape[3] // 2] * 2)
    return [a * cos - b * sin, b * cos + a * sin]
