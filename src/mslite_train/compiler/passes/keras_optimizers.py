"""Keras's optimizers that have no kernel. Each turns a gradient into the direction of a plain SGD step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Role, Value, constant
from mslite_train.compiler.optimizers import KerasOptimizer


class State:
    """Collects the assignments that take an optimizer's state to the next step."""

    def __init__(self) -> None:
        self.updates: list[Value] = []
        self._products: dict[str, Value] = {}

    def advanced(self, kind: str, weight: Value, step: Callable[[Value], Value], start: float = 0) -> Value:
        """The next value of a state that has the weight's shape."""
        old = constant(f"{kind}.{weight.name}", np.full(weight.shape, start, np.float32), Role.STATE)
        self.updates.append(ops.assign(old, new := step(old)))
        return new

    def average(self, kind: str, weight: Value, x: Value, decay: float) -> Value:
        return self.advanced(kind, weight, lambda old: old * decay + x * (1 - decay))

    def product(self, name: str, factor: Value | float) -> Value:
        """Of the factors of all steps up to this one. All weights share it."""
        if name not in self._products:
            old = constant(name, np.ones(1, np.float32), Role.STATE)
            self._products[name] = old * factor
            self.updates.append(ops.assign(old, self._products[name]))
        return self._products[name]


Direction: TypeAlias = Callable[[KerasOptimizer, State, Value, Value], Value]  # Of a weight, for its gradient.


def _root(optimizer: KerasOptimizer, squares: Value) -> Value:
    epsilon = optimizer.options["epsilon"]
    return ops.sqrt(squares) + epsilon if optimizer.has_plain_epsilon else ops.sqrt(squares + epsilon)


def _rmsprop(optimizer: KerasOptimizer, state: State, weight: Value, gradient: Value) -> Value:
    rho = optimizer.options["rho"]
    squares = state.average("moment2", weight, ops.square(gradient), rho)
    if optimizer.options["centered"]:
        squares = ops.maximum(squares - ops.square(state.average("moment1", weight, gradient, rho)), 0)
    return gradient / _root(optimizer, squares)


def _adagrad(optimizer: KerasOptimizer, state: State, weight: Value, gradient: Value) -> Value:
    start = optimizer.options["initial_accumulator_value"]
    return gradient / _root(optimizer, state.advanced("squares", weight, lambda old: old + ops.square(gradient), start))


def _adadelta(optimizer: KerasOptimizer, state: State, weight: Value, gradient: Value) -> Value:
    rho, epsilon = optimizer.options["rho"], optimizer.options["epsilon"]
    squares = state.average("moment2", weight, ops.square(gradient), rho)
    steps = constant(f"squared_steps.{weight.name}", np.zeros(weight.shape, np.float32), Role.STATE)
    direction = gradient * ops.sqrt(steps + epsilon) / ops.sqrt(squares + epsilon)
    state.updates.append(ops.assign(steps, steps * rho + ops.square(direction) * (1 - rho)))
    return direction


def _amsgrad(optimizer: KerasOptimizer, state: State, weight: Value, gradient: Value) -> Value:
    beta1, beta2, epsilon = (optimizer.options[key] for key in ("beta_1", "beta_2", "epsilon"))
    first = state.average("moment1", weight, gradient, beta1)
    second = state.average("moment2", weight, ops.square(gradient), beta2)
    largest = state.advanced("largest_moment2", weight, lambda old: ops.maximum(old, second))
    correction = ops.sqrt(1 - state.product("beta2_power", beta2)) / (1 - state.product("beta1_power", beta1))
    return first * correction / (ops.sqrt(largest) + epsilon)


def _adamax(optimizer: KerasOptimizer, state: State, weight: Value, gradient: Value) -> Value:
    beta1, beta2, epsilon = (optimizer.options[key] for key in ("beta_1", "beta_2", "epsilon"))
    first = state.average("moment1", weight, gradient, beta1)
    largest = state.advanced("largest", weight, lambda old: ops.maximum(old * beta2, ops.absolute(gradient)))
    return first / ((largest + epsilon) * (1 - state.product("beta1_power", beta1)))


def _nadam(optimizer: KerasOptimizer, state: State, weight: Value, gradient: Value) -> Value:
    beta1, beta2, epsilon = (optimizer.options[key] for key in ("beta_1", "beta_2", "epsilon"))
    first = state.average("moment1", weight, gradient, beta1)
    second = state.average("moment2", weight, ops.square(gradient), beta2)
    warmup = state.product("warmup_power", 0.96)
    momentum, following = (1 - warmup * 0.5) * beta1, (1 - warmup * 0.48) * beta1
    product = state.product("momentum_product", momentum)
    ahead = first * (following / (1 - product * following)) + gradient * ((1 - momentum) / (1 - product))
    return ahead / (ops.sqrt(second / (1 - state.product("beta2_power", beta2))) + epsilon)


DIRECTIONS: dict[str, Direction] = {
    "SGD": lambda optimizer, state, weight, gradient: gradient,
    "Adam": _amsgrad,
    "RMSprop": _rmsprop,
    "Adagrad": _adagrad,
    "Adadelta": _adadelta,
    "Adamax": _adamax,
    "Nadam": _nadam,
}
