"""The optimizers' settings. The public ones have PyTorch's definitions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import non_negative
from mslite_train.errors import InputError, InputTypeError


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


@dataclass(frozen=True)
class KerasOptimizer:
    """The one that a Keras file was compiled with. `kind` and the `options` have Keras's names and definitions.

    With `has_plain_epsilon`, RMSprop and Adagrad add epsilon to the square root, and not under it.
    """

    kind: str
    learning_rate: float
    options: Mapping[str, float]
    has_plain_epsilon: bool = False

    @property
    def has_a_kernel(self) -> bool:
        return self.kind in ("SGD", "Adam") and not self.options.get("amsgrad")

    @property
    def is_linear(self) -> bool:
        """Whether what its optimizer nodes get is a linear function of the gradient, if no norm of all is clipped."""
        return self.has_a_kernel and not (self.options["clipnorm"] or self.options["clipvalue"])


@dataclass(frozen=True)
class AtRate:
    """Stands for the default optimizer of a source, at another learning rate."""

    learning_rate: float

    def __post_init__(self) -> None:
        non_negative("learning_rate", self.learning_rate)


Optimizer: TypeAlias = SGD | Adam | KerasOptimizer


def settings_of(optimizers: Iterable[Optimizer]) -> dict[str, tuple[float, ...]]:
    """The values that the optimizers have for each setting. The first one's learning rate is the model's own."""
    first, *others = optimizers
    settings = {"ratio of learning rates": [other.learning_rate / first.learning_rate for other in others]}
    for optimizer in (first, *others):
        own = optimizer.options if isinstance(optimizer, KerasOptimizer) else asdict(optimizer)
        for name in sorted(own.keys() - {"learning_rate"}):
            settings.setdefault(name, []).extend(np.ravel(own[name]))
    return {name: tuple(map(float, values)) for name, values in settings.items()}


def optimizers_of(given: object) -> dict[str, Optimizer]:
    """By the pattern of their parameters' names."""
    found: dict[Any, Any] = dict(given) if isinstance(given, Mapping) else {"*": given}
    if not found or not all(isinstance(key, str) and isinstance(item, Optimizer) for key, item in found.items()):
        raise InputTypeError(
            f"optimizer must be an mt.SGD(...), an mt.Adam(...), or a dict of those by pattern, got {given!r}."
        )
    first, *others = (float(item.learning_rate) for item in found.values())
    if any(not first or (rate and not 1e-12 < rate / first < 1e12) for rate in others):
        raise InputError(
            "The other optimizers' rates are kept as multiples of the first one's, so that must be above 0 and within "
            f"a factor of 1e12 of them. Got {[first, *others]}."
        )
    return found
