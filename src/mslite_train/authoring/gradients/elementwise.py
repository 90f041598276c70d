"""Activations, functions of one number, and broadcasting arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from mslite_train.authoring.gradients.rule import NoRule, Rule, sum_to
from mslite_train.msfile import Node
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import Activation

# Takes the builder, the node, its input, its output and the output's gradient.
Unary: TypeAlias = Callable[[Builder, Node, int, int, int], int]


def _kernel(b: Builder, kind: int, first: int, second: int, alpha: float = 0.0) -> int:
    return b.emit("ActivationGrad", first, second, activation_type=kind, alpha=alpha)


def _where_positive(b: Builder, dy: int, x: int) -> int:
    return _kernel(b, Activation.RELU, dy, x)


def _exp(b: Builder, x: int) -> int:
    return b.emit("ExpFusion", x)


def _from_input(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    return _kernel(b, node.attrs["activation_type"], dy, x, node.attrs["alpha"])


def _from_output(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    return _kernel(b, node.attrs["activation_type"], y, dy)


def _swish(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    gate = b.activation(x, Activation.SIGMOID)
    return b.mul(dy, b.add(y, b.mul(gate, b.sub(1.0, y))))


def _gelu(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    if not node.attrs["approximate"]:
        return _from_input(b, node, x, y, dy)
    # The gradient kernel is that of the exact form. The tanh form is x * sigmoid(x * (linear + cubic * x^2)).
    linear = 2 * math.sqrt(2 / math.pi)
    curve = b.mul(b.emit("Square", x), 0.044715 * linear)
    gate = b.activation(b.mul(x, b.add(curve, linear)), Activation.SIGMOID)
    return b.mul(dy, b.add(gate, b.mul(b.mul(y, b.sub(1.0, gate)), b.add(b.mul(curve, 3.0), linear))))


def _elu(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    """The kernel is wrong below zero."""
    above = _where_positive(b, dy, x)
    return b.add(above, b.mul(b.sub(dy, above), b.add(y, float(node.attrs["alpha"]))))


def _clip(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    above = _where_positive(b, dy, b.sub(x, float(node.attrs["min_val"])))
    return _where_positive(b, above, b.sub(float(node.attrs["max_val"]), x))


ACTIVATIONS: dict[int, Unary] = {
    Activation.RELU: lambda b, node, x, y, dy: _where_positive(b, dy, y),
    Activation.RELU6: _from_input,
    Activation.LEAKY_RELU: _from_input,
    Activation.HSWISH: _from_input,
    Activation.HSIGMOID: _from_input,
    Activation.SIGMOID: _from_output,
    Activation.TANH: _from_output,
    Activation.SWISH: _swish,
    Activation.GELU: _gelu,
    Activation.ELU: _elu,
    Activation.HARD_TANH: _clip,
    Activation.SOFTPLUS: lambda b, node, x, y, dy: b.mul(dy, b.activation(x, Activation.SIGMOID)),
}


def _activation(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    if (kind := node.attrs["activation_type"]) not in ACTIVATIONS:
        raise NoRule(f"of type {kind}")
    return ACTIVATIONS[kind](b, node, x, y, dy)


def _exponential(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    if (node.attrs["base"], node.attrs["scale"]) != (-1, 1):
        raise NoRule("with a base or a scale")
    return b.mul(dy, y)


def _power(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    exponent = b.values[node.inputs[1]].data
    if exponent is None or exponent.size != 1 or (node.attrs["scale"], node.attrs["shift"]) != (1, 0):
        raise NoRule("without one constant exponent")
    power = float(exponent.flat[0])
    return b.mul(b.mul(dy, power), b.emit("PowFusion", x, power - 1))


def _erf(b: Builder, node: Node, x: int, y: int, dy: int) -> int:
    return b.mul(b.mul(dy, 2 / math.sqrt(math.pi)), _exp(b, b.emit("Neg", b.emit("Square", x))))


_UNARY: dict[str, Unary] = {
    "Activation": _activation,
    "Abs": lambda b, node, x, y, dy: b.sub(_where_positive(b, dy, x), _where_positive(b, dy, b.emit("Neg", x))),
    "Erf": _erf,
    "ExpFusion": _exponential,
    "Log": lambda b, node, x, y, dy: b.div(dy, x),
    "Neg": lambda b, node, x, y, dy: b.emit("Neg", dy),
    "PowFusion": _power,
    "Rsqrt": lambda b, node, x, y, dy: b.mul(b.mul(dy, -0.5), b.div(y, x)),
    "Sqrt": lambda b, node, x, y, dy: b.div(b.mul(dy, 0.5), y),
    "Square": lambda b, node, x, y, dy: b.mul(b.mul(dy, 2.0), x),
}


def _unary(b: Builder, node: Node, dy: int, position: int) -> int:
    if position:
        raise NoRule("with a trainable second input")
    return _UNARY[node.op](b, node, node.inputs[0], node.outputs[0], dy)


def _add(b: Builder, node: Node, dy: int, position: int) -> int:
    return sum_to(b, dy, b.shape(node.inputs[position]))


def _subtract(b: Builder, node: Node, dy: int, position: int) -> int:
    total = _add(b, node, dy, position)
    return b.emit("Neg", total) if position else total


def _multiply(b: Builder, node: Node, dy: int, position: int) -> int:
    return _add(b, node, b.mul(dy, node.inputs[1 - position]), position)


def _divide(b: Builder, node: Node, dy: int, position: int) -> int:
    share = b.div(dy, node.inputs[1])
    return _subtract(b, node, b.mul(share, node.outputs[0]) if position else share, position)


def _extreme(b: Builder, node: Node, dy: int, position: int) -> int:
    """A tie gives each input half."""
    own, other = node.inputs[position], node.inputs[1 - position]
    lead = b.sub(own, other) if node.op == "Maximum" else b.sub(other, own)
    twice = b.add(dy, b.sub(_where_positive(b, dy, lead), _where_positive(b, dy, b.emit("Neg", lead))))
    return _add(b, node, b.mul(twice, 0.5), position)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(("AddFusion", "AddN", "BiasAdd"), _add),
    "SubFusion": _subtract,
    "MulFusion": _multiply,
    **dict.fromkeys(("DivFusion", "RealDiv"), _divide),
    **dict.fromkeys(("Maximum", "Minimum"), _extreme),
}
