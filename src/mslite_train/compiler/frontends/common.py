"""Small helpers that the ONNX, TFLite and .ms frontends share.

In each of them a rule is a function that imports one operator of the format. It takes the node and then its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Shape, Value, literal
from mslite_train.compiler.ir.sizes import is_dynamic, is_equal, upper_bound
from mslite_train.limits import MAX_NODES

MASK_MAGNITUDE = 1e4  # Models subtract at least this much from an attention score to mask it.
# An import stops at this many values. A node of the file may become several, and literals count too.
MAX_CREATED_VALUES = 4 * MAX_NODES
_MAX_GATHERED_LENGTH = 1024  # A longer axis, such as that of a sound, is padded without an index for each entry.


def as_rule(function: Callable[..., Value]) -> Callable[..., Value]:
    """Return the rule for an operator that is `function` of its inputs, and has no attributes."""
    return lambda node, *inputs: function(*inputs)


def optional_inputs(inputs: Sequence[Value | None], count: int) -> list[Value | None]:
    """Return the first `count` inputs, with None for those that the node leaves out at the end."""
    return [inputs[position] if position < len(inputs) else None for position in range(count)]


def add_bias(x: Value, bias: Value | None = None) -> Value:
    return x + bias if bias else x


def is_additive_mask(array: Array) -> bool:
    """Whether `array` has only zeros and one very negative number, as a mask that is added to attention scores."""
    return bool(array.min(initial=0) <= -MASK_MAGNITUDE and np.isin(array, (0, array.min())).all())


def resolve_split_sizes(sizes: Sequence[int], length: int) -> list[int]:
    """Return the sizes of the parts of an axis of that length, where -1 stands for whatever the others leave."""
    remainder = length - sum(sizes) - 1  # The sum includes the -1.
    return [remainder if size == -1 else size for size in sizes]


def is_checked_shape(shape: Shape, target: Sequence[int]) -> bool:
    """Whether a reshape to `target` is how an export of ours checks its guards, which then become a guard again.

    Such a target is the input's shape, plus one along each axis if a guard is broken.
    """
    if len(shape) != len(target) or not is_dynamic(target):
        return False
    excess, *others = {new - old for new, old in zip(target, shape, strict=True)}
    return not others and upper_bound(excess) == 1 and is_equal(excess, 0)


def mirror_pad(x: Value, axis: int, before: int, after: int, mode: Literal["reflect", "symmetric"]) -> Value:
    """Pad one axis as `np.pad` does. A dynamic axis gets a guard that it is long enough to be mirrored only once."""
    length = x.shape[axis]
    if not is_dynamic([length, before, after]) and length <= max(before, after, _MAX_GATHERED_LENGTH):
        return ops.gather_at(x, axis, np.pad(np.arange(length), (before, after), mode))
    skipped = 1 if mode == "reflect" else 0  # A reflection does not repeat the entry at the edge.
    parts = [x]
    if before != 0:
        parts.insert(0, ops.slice_axis(ops.narrow(x, axis, skipped, before), axis, slice(None, None, -1)))
    if after != 0:
        parts.append(ops.slice_axis(ops.narrow(x, axis, length - skipped - after, after), axis, slice(None, None, -1)))
    return ops.join(parts, axis)


def shape_along(axis: int, rank: int) -> Shape:
    """Return the shape with which a vector broadcasts along that axis of a tensor of that rank."""
    return (-1,) + (1,) * (rank - 1 - axis)


def count_created_values() -> int:
    """Return how many values this process has created. Two calls tell how far a loop has unrolled between them."""
    return literal(0).serial
