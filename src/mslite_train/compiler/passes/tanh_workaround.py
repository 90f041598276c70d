"""A workaround for MindSpore Lite's tanh kernel, which is off by 1e-4 near 5, and its inverse.

`tanh(x)` is written as `2 * t / (t * t + 1)` with `t = tanh(x / 2)`. The kernel is accurate up to about 2.5, and where
it errs beyond that, this formula is so flat that the error disappears.
"""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rewrite

TANH_SATURATION = 10  # From here on, tanh is 1 in float32.


def tanh_by_halving(x: Value) -> Value:
    """Return `tanh(x)` with the workaround. It is listed as a composite, so that the bridge can run its own tanh."""

    def decompose(marked: Value) -> list[Value]:
        t = ops.tanh(marked * 0.5)
        return [(t + t) / (ops.square(t) + 1)]

    return ops.with_boundaries(ops.ListedComposite("tanh"), decompose, [x])[0]


def without_tanh_workaround(graph: Graph) -> Graph:
    """Remove the workaround from a graph that was read from a .ms file, and the clip that prevents an overflow."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        x = _match_workaround(*inputs) if y.op is ops.divide else None
        if x is None or x.shape != y.shape:
            return None
        is_clipped = x.op is ops.clamp and (x.attrs["low"], x.attrs["high"]) == (-TANH_SATURATION, TANH_SATURATION)
        return ops.tanh(x.inputs[0] if is_clipped else x)

    return rewrite(graph, rule)


def _match_workaround(numerator: Value, denominator: Value) -> Value | None:
    """Return `x` if the quotient is what `tanh_by_halving(x)` builds."""
    if numerator.op is not ops.add or denominator.op is not ops.add:
        return None
    t, second_term = numerator.inputs
    square, one = denominator.inputs
    if t is not second_term or t.op is not ops.tanh or square.op is not ops.square or square.inputs[0] is not t:
        return None
    (halved,) = t.inputs
    if one.fill_value != 1 or halved.op is not ops.multiply or halved.inputs[1].fill_value != 0.5:
        return None
    return halved.inputs[0]
