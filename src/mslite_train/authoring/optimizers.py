"""The optimizers, with PyTorch's definitions, as update nodes.

Every change to a weight is made by an SGD or Adam node, because only those obey the learning rate and virtual batches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache

import numpy as np

from mslite_train.arguments import non_negative
from mslite_train.errors import InputError, InputTypeError
from mslite_train.msfile.builder import Builder


def _fraction(name: str, value: object) -> None:
    if np.float32(non_negative(name, value)) >= 1:
        raise InputError(f"{name} must be less than 1, got {value}.")


def _flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, got {value!r}.")


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, as torch.optim.SGD."""

    learning_rate: float = 0.01
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        non_negative("learning_rate", self.learning_rate)
        non_negative("weight_decay", self.weight_decay)
        _fraction("momentum", self.momentum)
        _flag("nesterov", self.nesterov)
        if self.nesterov and not self.momentum:
            raise InputError("nesterov=True needs a momentum above 0.")


@dataclass(frozen=True)
class Adam:
    """Adam, as torch.optim.Adam. With `decoupled`, the weight decay is that of AdamW."""

    learning_rate: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False

    def __post_init__(self) -> None:
        non_negative("learning_rate", self.learning_rate)
        non_negative("weight_decay", self.weight_decay)
        _flag("decoupled", self.decoupled)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputTypeError(f"betas must be two numbers, got {self.betas!r}.")
        for beta in self.betas:
            _fraction("Each of betas", beta)
        if non_negative("eps", self.eps) < 1e-30:
            raise InputError(f"eps must be at least 1e-30, or a gradient of zero would give NaN. Got {self.eps}.")


def add_updates(b: Builder, optimizer: SGD | Adam, gradients: Mapping[int, int]) -> list[int]:
    """`gradients` is by weight. Returns the outputs of the nodes that change something."""
    b.scope = f"Default/optimizer-{type(optimizer).__name__}"
    first, rate = len(b.nodes), _number(b, "learning_rate", optimizer.learning_rate)
    if isinstance(optimizer, SGD):
        _descend(b, optimizer, gradients, rate)
    else:
        _adam(b, optimizer, gradients, rate)
    return [node.outputs[0] for node in b.nodes[first:]]


def _number(b: Builder, name: str, value: float) -> int:
    return b.constant(name, np.array([value], np.float32))


def _state(b: Builder, prefix: str, weight: int) -> int:
    return b.constant(f"{prefix}.{b.tensors[weight].name}", np.zeros(b.shape(weight), np.float32))


def _descend(b: Builder, sgd: SGD, gradients: Mapping[int, int], rate: int) -> None:
    @cache
    def scratch(size: int) -> int:
        """The kernel insists on a velocity even without momentum. It never reads it then, so one serves many."""
        return b.constant(f"scratch.{size}", np.zeros(size, np.float32))

    momentum = _number(b, "momentum", sgd.momentum)
    readers = Counter([*gradients.values(), *(index for node in b.nodes for index in node.inputs)])
    for weight, gradient in gradients.items():
        # The kernel adds the decay to the gradient in place, so it needs one that nothing else reads.
        if sgd.weight_decay and readers[gradient] > 1:
            gradient = b.mul(gradient, b.constant(f"Default/data-{len(b.tensors)}", np.ones((), np.float32)))
        velocity = _state(b, "accum", weight) if sgd.momentum else scratch(b.tensors[weight].size)
        first_step = _number(b, f"stat.{b.tensors[weight].name}", 0)
        inputs = weight, gradient, rate, velocity, momentum, first_step
        b.emit("SGD", *inputs, nesterov=bool(sgd.nesterov), weight_decay=float(sgd.weight_decay))


def _after(b: Builder, gradient: int, value: int) -> int:
    """The official library runs an update once its inputs are there, so they have to wait for the gradient."""
    rank = len(b.shape(gradient))
    return b.add(value, b.mul(b.slice(gradient, [0] * rank, [1] * rank), 0.0))


def _adam(b: Builder, adam: Adam, gradients: Mapping[int, int], rate: int) -> None:
    betas, decay = [float(beta) for beta in adam.betas], float(adam.weight_decay)
    *powers, eps = (_number(b, name, 1) for name in ("beta1_power", "beta2_power", "corrected_eps"))
    values = [b.mul(power, beta) for power, beta in zip(powers, betas, strict=True)]
    # The kernel adds epsilon before the bias correction, and PyTorch after it.
    values.append(b.mul(b.emit("Sqrt", b.sub(1.0, values[1])), float(adam.eps)))
    # The official library applies a virtual batch after the step, when only constants are still intact.
    for stored, value in zip((*powers, eps), values, strict=True):
        b.emit("Assign", stored, value)
    if decay and adam.decoupled:
        _descend(
            b, SGD(), {weight: _after(b, after, b.mul(weight, decay)) for weight, after in gradients.items()}, rate
        )
    elif decay:
        gradients = {weight: b.add(gradient, b.mul(weight, decay)) for weight, gradient in gradients.items()}
    for weight, gradient in gradients.items():
        moments = _state(b, "moment1", weight), _state(b, "moment2", weight)
        b.emit("Adam", weight, *moments, *powers, rate, *betas, eps, gradient)
