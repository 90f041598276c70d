"""Rewrites that find what a source spelled out, or drop what is not needed."""

from __future__ import annotations

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuilt, rewrite

_LARGEST_COMPARED = 2**22  # A mask for 2,048 tokens.
_SCALINGS = (ops.multiply, ops.divide)


def _chance(y: Value, inputs: tuple[Value, ...]) -> tuple[Value | None, float | None]:
    """For a random mask of ones and zeros: the numbers that it draws, and the chance of a one."""
    source, chance = inputs[0] if inputs else y, None
    if y.op is ops.cast and y.dtype.kind == "f" and source.op in (ops.less, ops.less_equal):
        low, high = source.inputs
        if low.op is ops.uniform:
            chance = high.fill_value
        elif high.op is ops.uniform and low.fill_value is not None:
            chance = 1 - low.fill_value
    elif y.op is ops.floor and source.op is ops.add:
        draw, shift = sorted(source.inputs, key=lambda x: x.op is not ops.uniform)
        chance = shift.fill_value if draw.op is ops.uniform else None
    return next((x for x in source.inputs if x.op is ops.uniform), None), chance


def _rescales(y: Value, chance: float, readers: Mapping[Value, list[Value]]) -> bool:
    """Whether the mask `y`, or the product that it goes into, is divided by its chance."""
    near = {y}
    for _ in range(3):
        near |= {z for x in near for z in readers[x] if z.op in (*_SCALINGS, ops.reshape, ops.broadcast, ops.cast)}
    near |= {x for z in near for x in z.inputs}
    factors = ((x.fill_value, z.op) for z in near if z.op in _SCALINGS for x in z.inputs if x.fill_value)
    return any(math.isclose(1 / n if op is ops.multiply else n, chance, rel_tol=1e-4) for n, op in factors)


def with_stochastic_depth(graph: Graph) -> Graph:
    """It is dropout of a constant. For other random numbers, the file does not say what stands in eval mode."""
    readers: defaultdict[Value, list[Value]] = defaultdict(list)
    for y in graph.values():
        for x in y.inputs:
            readers[x].append(y)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        draws, chance = _chance(y, inputs)
        if not (draws and chance and 0 < chance <= 1 and (chance == 1 or _rescales(y, chance, readers))):
            return None
        return ops.expand(ops.dropout(ops.full(draws.shape, chance, y.dtype), keep=chance), y.shape)

    return rewrite(graph, rule)


def without_dropout(graph: Graph) -> Graph:
    return rewrite(graph, lambda y, inputs: inputs[0] if y.op is ops.dropout else None)


def without_common_subexpressions(graph: Graph) -> Graph:
    """Computes once what a phase computes twice."""
    seen: dict[object, Value] = {}

    @functools.cache
    def identity(x: Value) -> object:
        if x.literal_data is None or x.size > _LARGEST_COMPARED:
            return x
        return x.dtype, x.shape, hashlib.sha256(x.literal_data.tobytes()).digest()

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not (y.op and y.op.compute) or y.op.random:
            return None
        key = y.op, y.phase, *map(identity, inputs), *y.attrs.items()
        if key not in seen:
            seen[key] = rebuilt(y, inputs)
        return seen[key]

    return rewrite(graph, rule)
