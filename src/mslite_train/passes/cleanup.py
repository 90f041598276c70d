"""Rewrites that find what a source spelled out, or drop what is not needed."""

from __future__ import annotations

from mslite_train import ops
from mslite_train.ir import Graph, Value, rebuilt, rewrite

_SMALL = 1024


def _chance(y: Value, inputs: tuple[Value, ...]) -> Value | None:
    """Stochastic depth. It is dropout of a constant, which in eval mode gives the mean of what it would draw."""
    source, chance = inputs[0] if inputs else y, None
    if y.op is ops.cast and y.dtype.kind == "f" and source.op in (ops.less, ops.less_equal):
        low, high = source.inputs
        if low.op is ops.uniform:
            chance = high.number
        elif high.op is ops.uniform and low.number is not None:
            chance = 1 - low.number
    elif y.op is ops.floor and source.op is ops.add:
        draw, shift = sorted(source.inputs, key=lambda x: x.op is not ops.uniform)
        chance = shift.number if draw.op is ops.uniform else None
    draws = next((x for x in source.inputs if x.op is ops.uniform), None)
    if chance is None or not 0 < chance <= 1 or not draws:
        return None
    return ops.expand(ops.dropout(ops.full(draws.shape, chance, y.dtype), keep=chance), y.shape)


def with_stochastic_depth(graph: Graph) -> Graph:
    return rewrite(graph, _chance)


def without_dropout(graph: Graph) -> Graph:
    return rewrite(graph, lambda y, inputs: inputs[0] if y.op is ops.dropout else None)


def without_repeats(graph: Graph) -> Graph:
    """Computes once what a phase computes twice."""
    seen: dict[object, Value] = {}

    def identity(x: Value) -> object:
        return (x.dtype, x.shape, x.known.tobytes()) if x.known is not None and x.size <= _SMALL else x

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not (y.op and y.op.compute) or y.op.random:
            return None
        key = y.op, y.phase, *map(identity, inputs), *y.attrs.items()
        if key not in seen:
            seen[key] = rebuilt(y, inputs)
        return seen[key]

    return rewrite(graph, rule)
