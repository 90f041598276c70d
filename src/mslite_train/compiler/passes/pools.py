"""Kernels for pools stop at the largest numbers. Halving before and doubling after makes those infinite again."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuilt, rewrite


def keeping_infinity(pool: Value, x: Value) -> Value:
    return rebuilt(pool, [x * 0.5]) * 2


def _unscaled(y: Value, inputs: tuple[Value, ...], factor: float) -> Value | None:
    return inputs[0] if y.op is ops.multiply and inputs[1].fill_value == factor and inputs[0].shape == y.shape else None


def with_plain_pools(graph: Graph) -> Graph:
    """Undoes `keeping_infinity`."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        pool = _unscaled(y, inputs, 2)
        if not (pool and pool.op in (ops.max_pool, ops.average_pool)):
            return None
        whole = _unscaled(pool.inputs[0], pool.inputs[0].inputs, 0.5)
        return whole and rebuilt(pool, [whole])

    return rewrite(graph, rule)
