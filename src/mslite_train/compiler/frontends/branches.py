"""Imports an ONNX `If` or a TFLite `IF` whose condition depends on the data.

The graph has no control flow. So it computes both branches, and a `where` picks each result. A source for one sample at
a time may decide on that sample. In a batch, each sample then takes its own branch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import count_created_values
from mslite_train.compiler.ir import Op, Value, ancestors, rebuild, require, scope
from mslite_train.compiler.ir.sizes import are_equal
from mslite_train.errors import ModelError

Branch: TypeAlias = Callable[[], Sequence[object]]  # It imports a branch, and returns its results.

# The input of each operator that can make its result or its gradient infinite or NaN.
_SINGULAR_INPUT: dict[Op | None, int] = {ops.divide: 1, ops.log: 0, ops.sqrt: 0, ops.power: 0, ops.exp: 0}


def select_branch(condition: Value, then_branch: Branch, else_branch: Branch) -> list[Value]:
    """Return the results of `then_branch` where the condition holds, and those of `else_branch` elsewhere."""
    while condition.op is ops.reshape:  # Converters make a scalar of it, which would hide its batch axis.
        (condition,) = condition.inputs
    then_results = _import_branch(then_branch, condition)
    else_results = _import_branch(else_branch, ops.logical_not(condition))
    results = []
    for a, b in zip(then_results, else_results, strict=True):
        require(
            a.rank == b.rank and are_equal(a.shape, b.shape),
            f"its condition depends on the data, so its branches need one shape, and they give {a.shape} and {b.shape}",
        )
        require(_can_select(condition, a), f"its condition has the shape {condition.shape}, and needs one element")
        results.append(ops.where(_aligned(condition, a), a, b))
    return results


def _can_select(condition: Value, x: Value) -> bool:
    """Whether the condition has one element, or one for each entry along the first axis of `x`."""
    if condition.rank and x.rank and condition.shape[0] == x.shape[0]:
        return all(size == 1 for size in condition.shape[1:])
    return condition.size == 1


def _aligned(condition: Value, x: Value) -> Value:
    """Return the condition with the rank of `x`, so that their first axes line up. A scalar stays one."""
    if condition.rank > x.rank:
        return ops.squeeze(condition, *range(x.rank, condition.rank))
    return ops.unsqueeze(condition, *range(condition.rank, x.rank)) if condition.rank else condition


def _import_branch(branch: Branch, is_taken: Value) -> list[Value]:
    """Return the branch's results, computed so that it does no harm to training where it is not taken."""
    first_serial = count_created_values()
    results = []
    for y in branch():
        if not isinstance(y, Value):
            raise ModelError("its condition depends on the data, so its branches have to give plain tensors")
        results.append(y)
    replacements: dict[Value, Value] = {}
    for y in ancestors(results):
        if y.op and y.serial > first_serial:
            with scope(y.layer):
                replacements[y] = _rebuild_harmlessly(y, [replacements.get(x, x) for x in y.inputs], is_taken)
    return [replacements.get(y, y) for y in results]


def _rebuild_harmlessly(y: Value, inputs: list[Value], is_taken: Value) -> Value:
    """Keep samples that do not take the branch out of its running statistics, and away from its singularities.

    Their gradient there is zero, but zero times infinity would be NaN, as in `x / norm if norm > 0 else x`.
    """
    if y.op is ops.batch_norm:
        return rebuild(y, inputs, fixed=True)
    if y.op in _SINGULAR_INPUT:
        position = _SINGULAR_INPUT[y.op]
        x = inputs[position]
        if x.depends_on_inputs and _can_select(is_taken, x):
            inputs[position] = ops.where(_aligned(is_taken, x), x, 1)
    return rebuild(y, inputs)
