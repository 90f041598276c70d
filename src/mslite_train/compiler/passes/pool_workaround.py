"""A workaround for MindSpore Lite's pooling kernels, which clamp infinity to the largest float32, and its inverse.

`pool(x)` is written as `pool(x * 0.5) * 2`, so that a clamped result overflows to infinity again.
"""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite


def pool_keeping_infinity(pool: Value, x: Value) -> Value:
    """Return the node `pool` applied to `x`, with the workaround. The bridge's max pool needs none, and is told."""

    def decompose(images: Value) -> list[Value]:
        return [rebuild(pool, [images * 0.5]) * 2]

    if pool.op is not ops.max_pool:
        return decompose(x)[0]
    return ops.with_boundaries(ops.ListedComposite("max_pool"), decompose, [x])[0]


def without_pool_workaround(graph: Graph) -> Graph:
    """Remove the workaround from a graph that was read back from a .ms file."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        pool = _match_scaling(y, inputs, 2)
        if not pool or pool.op not in (ops.max_pool, ops.average_pool):
            return None
        halved = pool.inputs[0]
        x = _match_scaling(halved, halved.inputs, 0.5)
        return rebuild(pool, [x]) if x else None

    return rewrite(graph, rule)


def _match_scaling(y: Value, inputs: tuple[Value, ...], factor: float) -> Value | None:
    """Return `x` if `y`, with those inputs, is `x * factor`."""
    return inputs[0] if y.op is ops.multiply and inputs[1].fill_value == factor and inputs[0].shape == y.shape else None
