"""From gradients to the nodes that change the weights: the decay, then the step.

Every change to a weight is made by an SGD or Adam node, because only those obey the learning rate and virtual batches.
"""

from __future__ import annotations

from functools import cache
from typing import TypeAlias

import numpy as np

from mslite_train import ops
from mslite_train.ir import Phase, Role, Value, constant, scope
from mslite_train.optimizers import SGD, Adam

Gradients: TypeAlias = dict[Value, Value]  # By weight.


def updates_for(optimizer: SGD | Adam, gradients: Gradients) -> tuple[Value, ...]:
    with scope(type(optimizer).__name__, Phase.UPDATE):
        rate = _number("learning_rate", optimizer.learning_rate)
        if isinstance(optimizer, SGD):  # Its kernel does the decay.
            return _descent(optimizer, gradients, rate)
        decay = float(optimizer.weight_decay)
        if optimizer.decoupled and decay:
            return *_descent(SGD(), _decay_alone(gradients, decay), rate), *_adam(optimizer, gradients, rate)
        return _adam(optimizer, {w: dw + w * decay for w, dw in gradients.items()} if decay else gradients, rate)


def _number(name: str, value: float) -> Value:
    return constant(name, np.array([value]), Role.STATE)


def _state(prefix: str, weight: Value) -> Value:
    return constant(f"{prefix}.{weight.name}", np.zeros(weight.shape, np.float32), Role.STATE)


def _decay_alone(gradients: Gradients, decay: float) -> Gradients:
    """The official library runs an update once its inputs are there, so this one has to wait for the gradient."""
    return {w: w * decay + ops.select(ops.view(dw, -1), 0, 0) * 0 for w, dw in gradients.items()}


def _descent(sgd: SGD, gradients: Gradients, rate: Value) -> tuple[Value, ...]:
    @cache
    def scratch(size: int) -> Value:
        """The kernel insists on a velocity even without momentum. It never reads it then, so one serves many."""
        return constant(f"scratch.{size}", np.zeros(size, np.float32), Role.STATE)

    def step(weight: Value, gradient: Value) -> Value:
        velocity = _state("accum", weight) if sgd.momentum else scratch(weight.size)
        inputs = weight, gradient, rate, velocity, momentum, _number(f"stat.{weight.name}", 0)
        return ops.sgd(*inputs, nesterov=bool(sgd.nesterov), weight_decay=float(sgd.weight_decay))

    momentum = _number("momentum", sgd.momentum)
    return tuple(map(step, gradients, gradients.values()))


def _adam(adam: Adam, gradients: Gradients, rate: Value) -> tuple[Value, ...]:
    betas = [float(beta) for beta in adam.betas]
    *powers, eps = (_number(name, 1) for name in ("beta1_power", "beta2_power", "corrected_eps"))
    values = [power * beta for power, beta in zip(powers, betas, strict=True)]
    # The kernel adds epsilon before the bias correction, and PyTorch after it.
    values.append(ops.sqrt(ops.absolute(1 - values[1])) * float(adam.eps))
    # The official library applies a virtual batch after the step, when only constants are still intact.
    counts = tuple(map(ops.assign, (*powers, eps), values))
    return counts + tuple(
        ops.adam(w, _state("moment1", w), _state("moment2", w), *powers, rate, *betas, eps, dw)
        for w, dw in gradients.items()
    )
