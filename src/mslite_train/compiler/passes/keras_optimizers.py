"""The Keras optimizers for which MindSpore Lite has no kernel, built from ordinary operators.

Each function turns a weight's gradient into the direction of its step, such as `gradient / sqrt(mean_square)` for
RMSprop. A plain SGD node then applies that direction, so that it obeys the learning rate. The formulas are Keras's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Role, Value, constant
from mslite_train.compiler.optimizers import KerasOptimizer

_NADAM_DECAY = 0.96  # Nadam's momentum at step t is beta_1 * (1 - 0.5 * 0.96**t).


def slot_variable(slot: str, weight: Value, initial: float = 0) -> Value:
    """Return a new tensor of optimizer state that has the shape of `weight`."""
    return constant(f"{slot}.{weight.name}", np.full(weight.shape, initial, np.float32), Role.STATE)


class OptimizerState:
    """Creates state tensors, and collects in `assignments` the nodes that store their values for the next step."""

    def __init__(self) -> None:
        self.assignments: list[Value] = []
        self._running_products: dict[str, Value] = {}

    def update(self, slot: str, weight: Value, step: Callable[[Value], Value], initial: float = 0) -> Value:
        """Create a slot for `weight` that becomes `step(old)` in each step, and return that new value."""
        old = slot_variable(slot, weight, initial)
        new = step(old)
        self.assignments.append(ops.assign(old, new))
        return new

    def moving_average(self, slot: str, weight: Value, x: Value, decay: float) -> Value:
        return self.update(slot, weight, lambda old: old * decay + x * (1 - decay))

    def running_product(self, name: str, factor: Value | float) -> Value:
        """Return the product of `factor` over all steps so far, such as `beta**t`. All weights share it."""
        if name not in self._running_products:
            old = constant(name, np.ones(1, np.float32), Role.STATE)
            self._running_products[name] = old * factor
            self.assignments.append(ops.assign(old, self._running_products[name]))
        return self._running_products[name]


def _sqrt_with_epsilon(optimizer: KerasOptimizer, squares: Value) -> Value:
    epsilon = optimizer.options["epsilon"]
    return ops.sqrt(squares) + epsilon if optimizer.adds_epsilon_after_sqrt else ops.sqrt(squares + epsilon)


def _rmsprop(optimizer: KerasOptimizer, state: OptimizerState, weight: Value, gradient: Value) -> Value:
    rho = optimizer.options["rho"]
    mean_square = state.moving_average("moment2", weight, ops.square(gradient), rho)
    if optimizer.options["centered"]:
        mean = state.moving_average("moment1", weight, gradient, rho)
        mean_square = ops.maximum(mean_square - ops.square(mean), 0)
    return gradient / _sqrt_with_epsilon(optimizer, mean_square)


def _adagrad(optimizer: KerasOptimizer, state: OptimizerState, weight: Value, gradient: Value) -> Value:
    initial = optimizer.options["initial_accumulator_value"]
    sum_of_squares = state.update("squares", weight, lambda old: old + ops.square(gradient), initial)
    return gradient / _sqrt_with_epsilon(optimizer, sum_of_squares)


def _adadelta(optimizer: KerasOptimizer, state: OptimizerState, weight: Value, gradient: Value) -> Value:
    rho, epsilon = optimizer.options["rho"], optimizer.options["epsilon"]
    mean_square = state.moving_average("moment2", weight, ops.square(gradient), rho)
    squared_steps = slot_variable("squared_steps", weight)  # The direction reads it before it is updated.
    direction = gradient * ops.sqrt(squared_steps + epsilon) / ops.sqrt(mean_square + epsilon)
    state.assignments.append(ops.assign(squared_steps, squared_steps * rho + ops.square(direction) * (1 - rho)))
    return direction


def _amsgrad(optimizer: KerasOptimizer, state: OptimizerState, weight: Value, gradient: Value) -> Value:
    beta1, beta2, epsilon = (optimizer.options[key] for key in ("beta_1", "beta_2", "epsilon"))
    moment1 = state.moving_average("moment1", weight, gradient, beta1)
    moment2 = state.moving_average("moment2", weight, ops.square(gradient), beta2)
    largest_moment2 = state.update("largest_moment2", weight, lambda old: ops.maximum(old, moment2))
    correction2 = ops.sqrt(1 - state.running_product("beta2_power", beta2))
    correction1 = 1 - state.running_product("beta1_power", beta1)
    return moment1 * (correction2 / correction1) / (ops.sqrt(largest_moment2) + epsilon)


def _adamax(optimizer: KerasOptimizer, state: OptimizerState, weight: Value, gradient: Value) -> Value:
    beta1, beta2, epsilon = (optimizer.options[key] for key in ("beta_1", "beta_2", "epsilon"))
    moment1 = state.moving_average("moment1", weight, gradient, beta1)
    largest = state.update("largest", weight, lambda old: ops.maximum(old * beta2, ops.absolute(gradient)))
    return moment1 / ((largest + epsilon) * (1 - state.running_product("beta1_power", beta1)))


def _nadam(optimizer: KerasOptimizer, state: OptimizerState, weight: Value, gradient: Value) -> Value:
    beta1, beta2, epsilon = (optimizer.options[key] for key in ("beta_1", "beta_2", "epsilon"))
    moment1 = state.moving_average("moment1", weight, gradient, beta1)
    moment2 = state.moving_average("moment2", weight, ops.square(gradient), beta2)
    warmup = state.running_product("warmup_power", _NADAM_DECAY)
    momentum = (1 - warmup * 0.5) * beta1
    next_momentum = (1 - warmup * (0.5 * _NADAM_DECAY)) * beta1
    momentum_product = state.running_product("momentum_product", momentum)
    moment_term = moment1 * (next_momentum / (1 - momentum_product * next_momentum))
    gradient_term = gradient * ((1 - momentum) / (1 - momentum_product))
    lookahead = moment_term + gradient_term
    corrected_moment2 = moment2 / (1 - state.running_product("beta2_power", beta2))
    return lookahead / (ops.sqrt(corrected_moment2) + epsilon)


# Takes the optimizer, its state, a weight and that weight's gradient.
DirectionRule: TypeAlias = Callable[[KerasOptimizer, OptimizerState, Value, Value], Value]

DIRECTION_RULES: dict[str, DirectionRule] = {
    "SGD": lambda optimizer, state, weight, gradient: gradient,
    "Adam": _amsgrad,  # Adam without AMSGrad has a kernel.
    "RMSprop": _rmsprop,
    "Adagrad": _adagrad,
    "Adadelta": _adadelta,
    "Adamax": _adamax,
    "Nadam": _nadam,
}
