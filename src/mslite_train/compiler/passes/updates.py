"""Builds the nodes that change the weights from their gradients: first clipping, then weight decay, then the step.

Every change to a weight is made by an SGD or Adam node, because only those obey `learning_rate` at run time. The
runtime gives all of them one learning rate, so each further optimizer's is a fixed multiple of the first one's.
`w` is a weight here, and `dw` its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Phase, Role, Value, constant, scope
from mslite_train.compiler.optimizers import SGD, Adam, KerasOptimizer, Optimizer
from mslite_train.compiler.passes.keras_optimizers import DIRECTION_RULES, OptimizerState, slot_variable

Gradients: TypeAlias = dict[Value, Value]  # By weight.
OptimizerGroups: TypeAlias = Sequence[tuple[Optimizer, set[Value]]]  # Each optimizer, and the weights that it trains.

_MAX_PARTIAL_SUMS = 1024


@dataclass(frozen=True)
class _GroupContext:
    """What the nodes of one optimizer share. Its own learning rate is `learning_rate * multiplier`."""

    learning_rate: Value
    multiplier: float
    name_suffix: str  # It tells the names of this optimizer's scalars from those of the others.

    def scalar(self, name: str, value: float) -> Value:
        return _state_scalar(name + self.name_suffix, value)


def build_updates(groups: OptimizerGroups, gradients: Gradients, clip_norm: float | None) -> tuple[Value, ...]:
    """Return the nodes that update the weights and the optimizers' state."""
    with scope("parameters", Phase.BACKWARD):
        gradients = {w: ops.gradient_of(w, dw) for w, dw in gradients.items()}
    if clip_norm is not None:
        with scope("clip", Phase.UPDATE):
            gradients = _clip_by_global_norm(gradients, clip_norm)
    first_optimizer, _ = groups[0]
    base_rate = float(first_optimizer.learning_rate)
    learning_rate = _state_scalar("learning_rate", base_rate)
    updates: list[Value] = []
    for index, (optimizer, weights) in enumerate(groups):
        if index == 0:
            group = _GroupContext(learning_rate, multiplier=1.0, name_suffix="")
        else:
            group = _GroupContext(learning_rate, float(optimizer.learning_rate) / base_rate, f".{index}")
        if group_gradients := {w: dw for w, dw in gradients.items() if w in weights}:
            updates += _optimizer_updates(optimizer, group_gradients, group)
    return tuple(updates)


def _optimizer_updates(optimizer: Optimizer, gradients: Gradients, group: _GroupContext) -> list[Value]:
    if isinstance(optimizer, KerasOptimizer):
        with scope(optimizer.kind, Phase.UPDATE):
            return _keras_updates(optimizer, gradients, group)
    with scope(type(optimizer).__name__, Phase.UPDATE):
        if isinstance(optimizer, SGD):
            return _sgd_updates(optimizer, gradients, group)
        return _adam_updates(optimizer, gradients, group)


def _state_scalar(name: str, value: float) -> Value:
    return constant(name, np.array([value]), Role.STATE)


def _sum_of_squares(x: Value) -> Value:
    """Sum by columns first, since one running sum of millions of float32 terms would lose the small ones."""
    max_columns = min(math.isqrt(x.size), _MAX_PARTIAL_SUMS)
    columns = max(n for n in range(1, max_columns + 1) if x.size % n == 0)
    partial_sums = ops.reduce_sum(ops.view(x * x, -1, columns), axes=(0,))
    return ops.reduce_sum(ops.view(partial_sums, -1), axes=(0,))


def _clip_by_global_norm(gradients: Gradients, limit: float) -> Gradients:
    """Scale the gradients as torch.nn.utils.clip_grad_norm_ does."""
    squares = ops.join([_sum_of_squares(dw) for dw in gradients.values()], 0)
    norm = ops.sqrt(ops.reduce_sum(squares, axes=(0,)))
    factor = ops.view(ops.minimum(limit / (norm + 1e-6), 1))
    return {w: dw * factor for w, dw in gradients.items()}


def _decoupled_decay_updates(gradients: Gradients, decay: float, group: _GroupContext) -> list[Value]:
    """Shrink each weight by an SGD node of its own, whose gradient is `w * decay`."""
    # The official library runs an update as soon as its inputs are there, and the backward pass still needs the old
    # weight. Adding 0 times an element of the gradient makes the update wait.
    decay_terms = {w: w * decay + ops.select(ops.view(dw, -1), 0, 0) * 0 for w, dw in gradients.items()}
    return _sgd_updates(SGD(), decay_terms, group)


def _sgd_updates(sgd: SGD, gradients: Gradients, group: _GroupContext) -> list[Value]:
    @cache
    def unused_velocity(size: int) -> Value:
        """The kernel insists on a velocity even without momentum. It never reads it then, so one serves many."""
        return constant(f"scratch.{size}{group.name_suffix}", np.zeros(size, np.float32), Role.STATE)

    momentum = group.scalar("momentum", sgd.momentum)
    attrs = {"nesterov": bool(sgd.nesterov), "weight_decay": float(sgd.weight_decay) * group.multiplier}
    updates = []
    for w, dw in gradients.items():
        velocity = slot_variable("accum", w) if sgd.momentum else unused_velocity(w.size)
        scaled_gradient = dw * group.multiplier
        first_step_flag = _state_scalar(f"stat.{w.name}", 0)
        updates.append(ops.sgd(w, scaled_gradient, group.learning_rate, velocity, momentum, first_step_flag, **attrs))
    return updates


def _adam_updates(adam: Adam, gradients: Gradients, group: _GroupContext, *, keras_eps: bool = False) -> list[Value]:
    """The kernel and Keras add epsilon before the bias correction. PyTorch, whose way is the default, adds it after."""
    updates: list[Value] = []
    decay = float(adam.weight_decay)
    if decay and adam.decoupled:
        updates += _decoupled_decay_updates(gradients, decay, group)
    elif decay:
        gradients = {w: dw + w * decay for w, dw in gradients.items()}

    # The Adam nodes read what changes from step to step out of state tensors, and not from the nodes that compute it.
    # The official library applies the C API's virtual batch after the step, when only constants are still intact.
    beta1, beta2 = map(float, adam.betas)
    power1 = group.scalar("beta1_power", 1)
    power2 = group.scalar("beta2_power", 1)
    eps = group.scalar("corrected_eps", 1)
    next_power1 = power1 * beta1
    next_power2 = power2 * beta2
    if keras_eps:
        eps = group.scalar("eps", adam.eps)
        updates += [ops.assign(power1, next_power1), ops.assign(power2, next_power2)]
    else:
        next_eps = ops.sqrt(ops.absolute(1 - next_power2)) * float(adam.eps)
        updates += [ops.assign(power1, next_power1), ops.assign(power2, next_power2), ops.assign(eps, next_eps)]

    # The kernel multiplies the learning rate by sqrt(1 - power2) / (1 - power1), so the group's multiplier goes into
    # one of the powers. It goes into the one that it lowers, which loses no precision.
    if 0 < group.multiplier < 1:
        power1 = group.scalar("scaled_power", 1)
        updates.append(ops.assign(power1, 1 - (1 - next_power1) * (1 / group.multiplier)))
    elif group.multiplier != 1:
        power2 = group.scalar("scaled_power", 1)
        updates.append(ops.assign(power2, 1 - (1 - next_power2) * group.multiplier**2))

    for w, dw in gradients.items():
        moment1, moment2 = slot_variable("moment1", w), slot_variable("moment2", w)
        updates.append(ops.adam(w, moment1, moment2, power1, power2, group.learning_rate, beta1, beta2, eps, dw))
    return updates


def _keras_updates(optimizer: KerasOptimizer, gradients: Gradients, group: _GroupContext) -> list[Value]:
    """Keras clips each gradient by itself, and the weight decay of all its optimizers is decoupled."""
    options = optimizer.options
    if limit := options["clipnorm"]:
        norms = {w: ops.view(ops.sqrt(_sum_of_squares(dw))) for w, dw in gradients.items()}
        gradients = {w: dw * (limit / ops.maximum(norms[w], limit)) for w, dw in gradients.items()}
    if limit := options["clipvalue"]:
        gradients = {w: ops.clip(dw, -limit, limit) for w, dw in gradients.items()}
    decay = options["weight_decay"]
    if optimizer.kind == "Adam" and optimizer.has_kernel:
        betas = options["beta_1"], options["beta_2"]
        adam = Adam(betas=betas, eps=options["epsilon"], weight_decay=decay, decoupled=True)
        return _adam_updates(adam, gradients, group, keras_eps=True)

    decay_updates = _decoupled_decay_updates(gradients, decay, replace(group, name_suffix=".decay")) if decay else []
    state = OptimizerState()
    directions = {w: DIRECTION_RULES[optimizer.kind](optimizer, state, w, dw) for w, dw in gradients.items()}
    momentum = options.get("momentum", 0)
    sgd = SGD(momentum=momentum, nesterov=bool(momentum and options.get("nesterov")))
    return [*state.assignments, *decay_updates, *_sgd_updates(sgd, directions, group)]
