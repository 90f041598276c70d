"""Turns `x * (1 + erf(x / sqrt(2))) / 2` into one GELU. ONNX has no operator for that before opset 20.

The operator and its gradient each take one exponential, and a third of the formula's passes over the numbers.
"""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite

_TOLERANCE = 2e-7  # It allows for a constant's rounding to float32.


def with_gelu_fused(graph: Graph) -> Graph:
    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        return _as_gelu(rebuild(y, inputs)) if y.op in (ops.multiply, ops.divide) else None

    return rewrite(graph, rule) if any(y.op is ops.erf for y in graph.values()) else graph


def _as_gelu(y: Value) -> Value:
    """Return a GELU if `y` is that formula, wherever it has the factor of a half. Return `y` otherwise."""
    product, outer_scale = _without_factors(y)
    if product.op is not ops.multiply:
        return y
    for first, second in product.inputs, product.inputs[::-1]:
        x, x_scale = _without_factors(first)
        gate, gate_scale = _without_factors(second)
        is_halved = math.isclose(outer_scale * x_scale * gate_scale, 0.5, rel_tol=_TOLERANCE)
        if is_halved and x.shape == y.shape and _is_gate_of(gate, x):
            return ops.gelu(x)
    return y


def _is_gate_of(gate: Value, x: Value) -> bool:
    """Whether `gate` is `1 + erf(x / sqrt(2))`."""
    if gate.op is not ops.add:
        return False
    erf, one = gate.inputs if gate.inputs[0].op is ops.erf else gate.inputs[::-1]
    if erf.op is not ops.erf or one.fill_value != 1:
        return False
    argument, scale = _without_factors(erf.inputs[0])
    return argument is x and math.isclose(scale, math.sqrt(0.5), rel_tol=_TOLERANCE)


def _without_factors(y: Value) -> tuple[Value, float]:
    """Split `y` into a value and a number that multiplies it. Only literals count, since a parameter may change."""
    scale = 1.0
    while y.op in (ops.multiply, ops.divide):
        left, right = y.inputs
        if y.op is ops.multiply and left.fill_value:
            left, right = right, left
        number = right.fill_value
        if not number:
            break
        scale *= number if y.op is ops.multiply else 1 / number
        y = left
    return y, scale
