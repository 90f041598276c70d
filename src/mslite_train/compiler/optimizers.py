"""The settings of the optimizers. `passes/updates.py` builds the nodes that carry them out.

`SGD` and `Adam` are public, and have PyTorch's definitions. `KerasOptimizer` is what a Keras file was compiled with.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import check_non_negative
from mslite_train.errors import InputError, InputTypeError, Option


def _check_below_one(name: str, value: object) -> None:
    if np.float32(check_non_negative(name, value)) >= 1:
        raise InputError(f"{name} must be less than 1, got {value}.")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, got {value!r}.")


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, as torch.optim.SGD.

    `weight_decay` adds that multiple of each weight to its gradient. `nesterov` needs a `momentum` above 0.
    """

    learning_rate: float = 0.01
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_non_negative("learning_rate", self.learning_rate)
        check_non_negative("weight_decay", self.weight_decay)
        _check_below_one("momentum", self.momentum)
        _check_flag("nesterov", self.nesterov)
        if self.nesterov and not self.momentum:
            raise InputError(f"{Option.NESTEROV} needs a momentum above 0.")


@dataclass(frozen=True)
class Adam:
    """The Adam optimizer, as torch.optim.Adam.

    `betas` are the decay rates of the moving averages of the gradient and of its square. `weight_decay` adds that
    multiple of each weight to its gradient. With `decoupled=True` it shrinks the weights directly, as AdamW does.
    """

    learning_rate: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False

    def __post_init__(self) -> None:
        check_non_negative("learning_rate", self.learning_rate)
        check_non_negative("weight_decay", self.weight_decay)
        _check_flag("decoupled", self.decoupled)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputTypeError(f"betas must be two numbers, got {self.betas!r}.")
        for beta in self.betas:
            _check_below_one("Each of betas", beta)
        if check_non_negative("eps", self.eps) < 1e-30:
            raise InputError(f"eps must be at least 1e-30, or a gradient of zero would give NaN. Got {self.eps}.")


@dataclass(frozen=True)
class KerasOptimizer:
    """The optimizer that a Keras file was compiled with. `kind` and `options` have Keras's names and definitions.

    With `adds_epsilon_after_sqrt`, RMSprop and Adagrad add epsilon to the square root, and not under it.
    """

    kind: str
    learning_rate: float
    options: Mapping[str, float]
    adds_epsilon_after_sqrt: bool = False

    @property
    def has_kernel(self) -> bool:
        """Whether MindSpore Lite has a kernel for it. The others are composed of ordinary operators."""
        return self.kind in ("SGD", "Adam") and not self.options.get("amsgrad")


@dataclass(frozen=True)
class LearningRateOverride:
    """Asks for a source's default optimizer, but with this learning rate."""

    learning_rate: float

    def __post_init__(self) -> None:
        check_non_negative("learning_rate", self.learning_rate)


Optimizer: TypeAlias = SGD | Adam | KerasOptimizer


def summarize_settings(optimizers: Iterable[Optimizer]) -> dict[str, tuple[float, ...]]:
    """Return, for the manifest, the values that the optimizers have for each setting.

    The first one's learning rate is left out. It is the model's own, and may change while it trains.
    """
    first, *others = optimizers
    settings = {"ratio of learning rates": [other.learning_rate / first.learning_rate for other in others]}
    for optimizer in (first, *others):
        options = optimizer.options if isinstance(optimizer, KerasOptimizer) else asdict(optimizer)
        for name in sorted(options.keys() - {"learning_rate"}):
            settings.setdefault(name, []).extend(np.ravel(options[name]))
    return {name: tuple(map(float, values)) for name, values in settings.items()}


def parse_optimizers(argument: object) -> dict[str, Optimizer]:
    """Check the `optimizer` of `make_trainable`, and return the optimizers by the pattern of their parameters."""
    optimizers: dict[Any, Any] = dict(argument) if isinstance(argument, Mapping) else {"*": argument}
    is_valid = all(isinstance(pattern, str) and isinstance(item, Optimizer) for pattern, item in optimizers.items())
    if not optimizers or not is_valid:
        raise InputTypeError(
            f"optimizer must be an mt.SGD(...), an mt.Adam(...), or a dict of those by pattern, got {argument!r}."
        )
    learning_rates = [float(optimizer.learning_rate) for optimizer in optimizers.values()]
    base = learning_rates[0]
    for learning_rate in learning_rates[1:]:
        if base == 0 or (learning_rate != 0 and not 1e-12 < learning_rate / base < 1e12):
            raise InputError(
                "The other optimizers' learning rates are kept as multiples of the first one's, so that must be "
                f"above 0 and within a factor of 1e12 of them. Got {learning_rates}."
            )
    return optimizers
