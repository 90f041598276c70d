"""From gradients to the nodes that change the weights: the clipping, the decay, then the step.

Every change to a weight is made by an SGD or Adam node, because only those obey the learning rate and virtual batches.
Those give all nodes one rate, so each further optimizer's rate is a fixed multiple of the first one's.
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
from mslite_train.compiler.passes.keras_optimizers import DIRECTIONS, State

Gradients: TypeAlias = dict[Value, Value]  # By weight.
Groups: TypeAlias = Sequence[tuple[Optimizer, set[Value]]]


@dataclass(frozen=True)
class _Group:
    """`suffix` keeps the names of its numbers apart from those of the others."""

    rate: Value
    multiple: float
    suffix: str

    def number(self, name: str, value: float) -> Value:
        return _number(name + self.suffix, value)


def updates_for(groups: Groups, gradients: Gradients, clip_norm: float | None) -> tuple[Value, ...]:
    """Each group is an optimizer and its weights."""
    with scope("parameters", Phase.BACKWARD):
        gradients = {w: ops.gradient_of(w, dw) for w, dw in gradients.items()}
    with scope("clip", Phase.UPDATE):
        gradients = gradients if clip_norm is None else _clipped(gradients, clip_norm)
    first, updates = float(groups[0][0].learning_rate), list[Value]()
    rate = _number("learning_rate", first)
    for number, (optimizer, weights) in enumerate(groups):
        group = _Group(rate, float(optimizer.learning_rate) / first if number else 1.0, f".{number}" * bool(number))
        if own := {w: dw for w, dw in gradients.items() if w in weights}:
            updates += _steps(optimizer, own, group)
    return tuple(updates)


def _steps(optimizer: Optimizer, gradients: Gradients, group: _Group) -> list[Value]:
    if isinstance(optimizer, KerasOptimizer):
        with scope(optimizer.kind, Phase.UPDATE):
            return _as_in_keras(optimizer, gradients, group)
    with scope(type(optimizer).__name__, Phase.UPDATE):
        if isinstance(optimizer, SGD):
            return _descent(optimizer, gradients, group)
        return _adam(optimizer, gradients, group)


def _as_in_keras(optimizer: KerasOptimizer, gradients: Gradients, group: _Group) -> list[Value]:
    """Keras clips each gradient by itself, and every optimizer's weight decay is decoupled."""
    options, state, updates = optimizer.options, State(), []
    if limit := options["clipnorm"]:
        norms = {w: ops.view(ops.sqrt(_sum_of_squares(dw))) for w, dw in gradients.items()}
        gradients = {w: dw * (limit / ops.maximum(norms[w], limit)) for w, dw in gradients.items()}
    if limit := options["clipvalue"]:
        gradients = {w: ops.clip(dw, -limit, limit) for w, dw in gradients.items()}
    if optimizer.kind == "Adam" and optimizer.has_a_kernel:
        betas, decay = (options["beta_1"], options["beta_2"]), options["weight_decay"]
        adam = Adam(betas=betas, eps=options["epsilon"], weight_decay=decay, decoupled=True)
        return _adam(adam, gradients, group, corrects_eps=False)
    if options["weight_decay"]:
        updates += _descent(SGD(), _decay_alone(gradients, options["weight_decay"]), replace(group, suffix=".decay"))
    directions = {w: DIRECTIONS[optimizer.kind](optimizer, state, w, dw) for w, dw in gradients.items()}
    momentum = options.get("momentum", 0)
    sgd = SGD(momentum=momentum, nesterov=bool(momentum and options.get("nesterov")))
    return [*state.updates, *updates, *_descent(sgd, directions, group)]


def _number(name: str, value: float) -> Value:
    return constant(name, np.array([value]), Role.STATE)


def _state(prefix: str, weight: Value) -> Value:
    return constant(f"{prefix}.{weight.name}", np.zeros(weight.shape, np.float32), Role.STATE)


def _sum_of_squares(x: Value) -> Value:
    """By columns first, since one running sum of millions of float32 terms would lose the small ones."""
    columns = max(n for n in range(1, min(math.isqrt(x.size), 1024) + 1) if not x.size % n)
    sums = ops.reduce_sum(ops.view(x * x, -1, columns), axes=(0,))
    return ops.reduce_sum(ops.view(sums, -1), axes=(0,))


def _clipped(gradients: Gradients, limit: float) -> Gradients:
    """As torch.nn.utils.clip_grad_norm_."""
    norm = ops.sqrt(ops.reduce_sum(ops.join([*map(_sum_of_squares, gradients.values())], 0), axes=(0,)))
    factor = ops.view(ops.minimum(limit / (norm + 1e-6), 1))
    return {w: dw * factor for w, dw in gradients.items()}


def _decay_alone(gradients: Gradients, decay: float) -> Gradients:
    """The official library runs an update once its inputs are there, so this one has to wait for the gradient."""
    return {w: w * decay + ops.select(ops.view(dw, -1), 0, 0) * 0 for w, dw in gradients.items()}


def _descent(sgd: SGD, gradients: Gradients, group: _Group) -> list[Value]:
    """Its kernel does the decay."""

    @cache
    def scratch(size: int) -> Value:
        """The kernel insists on a velocity even without momentum. It never reads it then, so one serves many."""
        return constant(f"scratch.{size}{group.suffix}", np.zeros(size, np.float32), Role.STATE)

    def step(weight: Value, gradient: Value) -> Value:
        velocity = _state("accum", weight) if sgd.momentum else scratch(weight.size)
        inputs = weight, gradient * group.multiple, group.rate, velocity, momentum, _number(f"stat.{weight.name}", 0)
        return ops.sgd(*inputs, nesterov=bool(sgd.nesterov), weight_decay=float(sgd.weight_decay) * group.multiple)

    momentum = group.number("momentum", sgd.momentum)
    return list(map(step, gradients, gradients.values()))


def _adam(adam: Adam, gradients: Gradients, group: _Group, *, corrects_eps: bool = True) -> list[Value]:
    betas, decay, updates = [float(beta) for beta in adam.betas], float(adam.weight_decay), []
    if decay and adam.decoupled:
        updates += _descent(SGD(), _decay_alone(gradients, decay), group)
    elif decay:
        gradients = {w: dw + w * decay for w, dw in gradients.items()}
    *powers, eps = (group.number(name, 1) for name in ("beta1_power", "beta2_power", "corrected_eps"))
    values = [power * beta for power, beta in zip(powers, betas, strict=True)]
    # The official library applies a virtual batch after the step, when only constants are still intact.
    if corrects_eps:  # The kernel and Keras add epsilon before the bias correction, and PyTorch after it.
        corrected = ops.sqrt(ops.absolute(1 - values[1])) * float(adam.eps)
        updates += map(ops.assign, (*powers, eps), (*values, corrected))
    else:
        eps = group.number("eps", adam.eps)
        updates += map(ops.assign, powers, values)
    if (multiple := group.multiple) != 1:
        # The kernel multiplies the rate by sqrt(1 - power 2) / (1 - power 1). Lowering a power loses no precision.
        at, stretch = (0, 1 / multiple) if 0 < multiple < 1 else (1, multiple**2)
        powers[at] = group.number("scaled_power", 1)
        updates.append(ops.assign(powers[at], 1 - (1 - values[at]) * stretch))
    return updates + [
        ops.adam(w, _state("moment1", w), _state("moment2", w), *powers, group.rate, *betas, eps, dw)
        for w, dw in gradients.items()
    ]
