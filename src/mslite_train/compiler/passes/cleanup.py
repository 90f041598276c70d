"""Small rewrites that tidy a graph: recognize stochastic depth, remove dropout, and merge repeated computations."""

from __future__ import annotations

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Container, Mapping

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite

_MAX_HASHED_SIZE = 2**22  # That of an attention mask for 2,048 tokens.
_SCALING_OPS = (ops.multiply, ops.divide)
_MAX_DISTANCE_TO_RESCALING = 3  # In nodes, from a random mask.


def with_stochastic_depth(graph: Graph) -> Graph:
    """Turn each random mask of stochastic depth, as in `x * (uniform() < p) / p`, into dropout of the constant `p`.

    Evaluation then switches it off as it does any dropout. Other random numbers stay, because the file does not say
    what should replace them in evaluation.
    """
    readers: defaultdict[Value, list[Value]] = defaultdict(list)
    for y in graph.values():
        for x in y.inputs:
            readers[x].append(y)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        keep = _keep_probability(y, inputs)
        if not (keep and 0 < keep <= 1 and (keep == 1 or _is_rescaled(y, keep, readers))):
            return None
        noise = next(x for x in inputs[0].inputs if x.op is ops.uniform)
        return ops.expand(ops.dropout(ops.full(noise.shape, keep, y.dtype), keep=keep), y.shape)

    return rewrite(graph, rule)


def _keep_probability(y: Value, inputs: tuple[Value, ...]) -> float | None:
    """Return the probability of a 1 if `y` is a random mask of ones and zeros, and otherwise None."""
    if y.op is ops.cast and y.dtype.kind == "f" and inputs[0].op in (ops.less, ops.less_equal):
        smaller, larger = inputs[0].inputs
        if smaller.op is ops.uniform:  # uniform() < p
            return larger.fill_value
        if larger.op is ops.uniform and smaller.fill_value is not None:  # uniform() > 1 - p
            return 1 - smaller.fill_value
    if y.op is ops.floor and inputs[0].op is ops.add:  # floor(uniform() + p)
        noise, shift = sorted(inputs[0].inputs, key=lambda x: x.op is not ops.uniform)
        if noise.op is ops.uniform:
            return shift.fill_value
    return None


def _is_rescaled(mask: Value, keep: float, readers: Mapping[Value, list[Value]]) -> bool:
    """Whether `mask`, or the element-wise product that it goes into, is divided by the probability `keep`."""
    followed_ops = (*_SCALING_OPS, ops.reshape, ops.broadcast, ops.cast)
    nearby = {mask}
    for _ in range(_MAX_DISTANCE_TO_RESCALING):
        nearby |= {y for x in nearby for y in readers[x] if y.op in followed_ops}
    nearby |= {x for y in nearby for x in y.inputs}
    for y in nearby:
        if y.op in _SCALING_OPS:
            numbers = [x.fill_value for x in y.inputs if x.fill_value]
            divisors = [1 / number for number in numbers] if y.op is ops.multiply else numbers
            if any(math.isclose(divisor, keep, rel_tol=1e-4) for divisor in divisors):
                return True
    return False


def without_dropout(graph: Graph, layers: Container[str] | None = None) -> Graph:
    """Remove the dropout of those layers, by default of all."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if layers is not None and y.layer not in layers:
            return None
        if y.op is ops.attention:
            return rebuild(y, inputs, keep=1.0)
        return inputs[0] if y.op is ops.dropout else None

    return rewrite(graph, rule)


def without_common_subexpressions(graph: Graph) -> Graph:
    """Merge nodes that have the same operator, attributes and inputs, and belong to the same phase of a step."""
    nodes: dict[object, Value] = {}

    @functools.cache
    def input_key(x: Value) -> object:
        """Literals are compared by their contents, and all other values by identity."""
        if x.literal_data is None or x.size > _MAX_HASHED_SIZE:
            return x
        return x.dtype, x.shape, hashlib.sha256(x.literal_data.tobytes()).digest()

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not (y.op and y.op.compute) or y.op.random or (y.op is ops.attention and y.attrs["keep"] < 1):
            return None
        key = y.op, y.phase, *map(input_key, inputs), *y.attrs.items()
        if key not in nodes:
            nodes[key] = rebuild(y, inputs)
        return nodes[key]

    return rewrite(graph, rule)
