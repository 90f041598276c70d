"""MindSpore Lite's tanh is off by 1e-4 near 5. Up to half of that it is accurate, and where it errs beyond, the
formula for the double angle is flat."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rewrite

SATURATION = 10  # From here on, tanh is 1 in float32.


def tanh_by_halving(x: Value) -> Value:
    """The tuned plan knows these nodes, and runs its own tanh for them."""
    half = ops.tanh(x * 0.5)
    return (half + half) / (ops.square(half) + 1)


def _argument(numerator: Value, denominator: Value) -> Value | None:
    if numerator.op is not ops.add or denominator.op is not ops.add:
        return None
    (half, other), (square, one) = numerator.inputs, denominator.inputs
    if half is not other or half.op is not ops.tanh or square.op is not ops.square or square.inputs[0] is not half:
        return None
    (halved,) = half.inputs
    if one.fill_value != 1 or halved.op is not ops.multiply or halved.inputs[1].fill_value != 0.5:
        return None
    return halved.inputs[0]


def with_plain_tanh(graph: Graph) -> Graph:
    """Undoes `tanh_by_halving`, and the clip that keeps the kernel from overflowing."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        x = _argument(*inputs) if y.op is ops.divide else None
        if x is None or x.shape != y.shape:
            return None
        is_clipped = x.op is ops.clamp and (x.attrs["low"], x.attrs["high"]) == (-SATURATION, SATURATION)
        return ops.tanh(x.inputs[0] if is_clipped else x)

    return rewrite(graph, rule)
