"""Early stopping, and the users' own code in the loop."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mslite_train.arguments import listing, non_negative, whole_number
from mslite_train.errors import InputError, InputTypeError

# How the names of figures that should rise, or fall, end.
_RISING, _FALLING = ("accuracy", "acc", "f1", "auc"), ("loss", "error", "mse", "mae")
# For each moment: the names of its method, of which the first that a callback has is called, and their arguments.
_HOOKS = {
    "train_begin": (("on_train_begin",), ("logs",)),
    "epoch_begin": (("on_epoch_begin",), ("epoch", "logs")),
    "batch_begin": (("on_train_batch_begin", "on_batch_begin"), ("step", "logs")),
    "batch_end": (("on_train_batch_end", "on_batch_end"), ("step", "logs")),
    "test_begin": (("on_test_begin",), ("logs",)),
    "test_end": (("on_test_end",), ("logs",)),
    "epoch_end": (("on_epoch_end",), ("epoch", "logs")),
    "train_end": (("on_train_end",), ("logs",)),
}
_NEVER_CALLED = ("on_test_batch_begin", "on_test_batch_end")


@dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    """A callback that ends the run after `patience` epochs in which `monitor` has not improved by `min_delta`.

    With `mode="auto"`, an accuracy should rise, and a loss or an error should fall. Other figures need a `mode`.
    """

    monitor: str = "val_loss"
    patience: int = 0
    min_delta: float = 0.0
    mode: Literal["auto", "min", "max"] = "auto"
    restore_best_weights: bool = True

    def __post_init__(self) -> None:
        whole_number("patience", self.patience, 0)
        non_negative("min_delta", self.min_delta)
        if not isinstance(self.monitor, str):
            raise InputTypeError(f"monitor must be a name, such as 'val_loss', got {self.monitor!r}.")
        if self.mode not in ("auto", "min", "max"):
            raise InputError(f"mode must be 'auto', 'min' or 'max', got {self.mode!r}.")
        if self.mode == "auto" and not self.monitor.lower().endswith(_RISING + _FALLING):
            raise InputError(f"EarlyStopping cannot tell if {self.monitor!r} should rise. Pass mode='max' or 'min'.")

    def improves(self, value: float, best: float | None) -> bool:
        """Whether `value` counts as better than the best so far."""
        if best is None or math.isnan(best):
            return best is None or not math.isnan(value)
        rising = self.mode == "max" or (self.mode == "auto" and self.monitor.lower().endswith(_RISING))
        return (value - best if rising else best - value) > self.min_delta


class Hooks:
    """The callbacks of one call of `fit`, sorted by when they run."""

    def __init__(self, callbacks: object, schedule: object) -> None:
        given = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
        stoppers = [item for item in given if isinstance(item, EarlyStopping)]
        if len(stoppers) > 1:
            raise InputError(f"fit takes one EarlyStopping, got {len(stoppers)}.")
        self.early_stopping = stoppers[0] if stoppers else None
        self.at: dict[str, list[Callable[..., object]]] = {moment: [] for moment in _HOOKS}
        for item in (item for item in given if not isinstance(item, EarlyStopping)):
            for moment, function in _functions_of(item).items():
                self.at[moment].append(function)
        self.epoch_end, self.batch_end = self.at["epoch_end"], self.at["batch_end"]
        self._stateful: dict[str, Any] = {}
        for item in (schedule, *given):
            if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
                # By class and not by position, so that adding a callback does not hand it another's state.
                kind = type(item).__name__
                self._stateful[f"{kind}/{sum(key.startswith(f'{kind}/') for key in self._stateful)}"] = item

    def call(self, moment: str, *arguments: object) -> None:
        for function in self.at[moment]:
            function(*arguments)

    def state(self) -> dict[str, Any]:
        states = {}
        for key, item in self._stateful.items():
            state = item.state_dict()
            try:
                states[key] = json.loads(json.dumps(state, default=_plain))
            except (TypeError, ValueError) as error:
                raise InputTypeError(f"{type(item).__name__}.state_dict() must fit in JSON: {error}.") from None
        return states

    def restore(self, states: dict[str, Any]) -> None:
        for key, item in self._stateful.items():
            if key in states:
                item.load_state_dict(states[key])


def _functions_of(callback: object) -> dict[str, Callable[..., object]]:
    """By moment. A plain function is for the end of an epoch."""
    found: dict[str, Callable[..., object]] = {"epoch_end": callback} if callable(callback) else {}
    for moment, (names, _) in _HOOKS.items():
        methods = [method for name in names if callable(method := getattr(callback, name, None))]
        if methods:
            found[moment] = methods[0]
    if isinstance(callback, type) or not found:
        raise InputTypeError(
            "A callback is a function of (epoch, logs), or an object with on_epoch_end or on_batch_end. "
            f"Got {callback!r}."
        )
    # Keras's base class has every hook, as a method that does nothing.
    never_called = [
        name
        for name in _NEVER_CALLED
        if hasattr(callback, name) and not getattr(getattr(callback, name), "__qualname__", "").startswith("Callback.")
    ]
    if never_called:
        raise InputError(
            f"fit cannot call {listing(never_called)} of {type(callback).__name__}, since validation runs in one "
            "piece. Use on_test_end, which gets its figures."
        )
    for moment, function in found.items():
        _check_takes(function, _HOOKS[moment][1])
    return found


def _check_takes(function: Callable[..., object], arguments: tuple[str, ...]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-in functions do not tell.
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise InputTypeError(
            f"The callback {name} must take ({', '.join(arguments)}), and takes {signature}."
        ) from None


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def scalar(value: Any) -> Any:
    """The number in an array or a tensor without axes, such as `np.where` and PyTorch give. Else `value` itself."""
    return value.item() if getattr(value, "shape", None) == () else value


def asks_to_stop(functions: list[Callable[..., object]], number: int, logs: dict[str, float]) -> bool:
    """Calls them all. Only True counts, so that a lambda that returns what `file.write` did stops nothing."""
    answers = [function(number, logs) for function in functions]
    return any(scalar(answer) is True for answer in answers)
