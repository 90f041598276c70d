"""The `callbacks=` of `fit`: `EarlyStopping`, and the user's functions and objects, which follow Keras's protocol."""

from __future__ import annotations

import inspect
import json
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from mslite_train.arguments import check_flag, check_integer, check_non_negative, format_items
from mslite_train.errors import InputError, InputTypeError

# The ends of the names of metrics that should rise, and of those that should fall.
_RISING = "accuracy", "acc", "f1", "auc"
_FALLING = "loss", "error", "mse", "mae"


class _Event(NamedTuple):
    methods: tuple[str, ...]  # The first of these that a callback has is called.
    arguments: tuple[str, ...]


_EVENTS = {
    "train_begin": _Event(("on_train_begin",), ("logs",)),
    "epoch_begin": _Event(("on_epoch_begin",), ("epoch", "logs")),
    "batch_begin": _Event(("on_train_batch_begin", "on_batch_begin"), ("step", "logs")),
    "batch_end": _Event(("on_train_batch_end", "on_batch_end"), ("step", "logs")),
    "test_begin": _Event(("on_test_begin",), ("logs",)),
    "test_end": _Event(("on_test_end",), ("logs",)),
    "epoch_end": _Event(("on_epoch_end",), ("epoch", "logs")),
    "train_end": _Event(("on_train_end",), ("logs",)),
}
_UNSUPPORTED_METHODS = "on_test_batch_begin", "on_test_batch_end"


@dataclass(frozen=True, kw_only=True)
class EarlyStopping:
    """A callback that ends the run after `patience` epochs in which `monitor` has not improved by `min_delta`.

    With `mode="auto"`, an accuracy should rise, and a loss or an error should fall. Other metrics need a `mode`.

    With `include_start`, the model is validated before the first step too. If no epoch does better, it ends as it
    began, with its optimizer's state and its batch norms' statistics, and a replay memory keeps no new sample.
    """

    monitor: str = "val_loss"
    patience: int = 0
    min_delta: float = 0.0
    mode: Literal["auto", "min", "max"] = "auto"
    restore_best_weights: bool = True
    include_start: bool = False

    def __post_init__(self) -> None:
        check_integer("patience", self.patience, 0)
        check_non_negative("min_delta", self.min_delta)
        check_flag("include_start", self.include_start)
        if self.include_start and not self.restore_best_weights:
            raise InputError("include_start needs restore_best_weights, or the starting weights could not come back.")
        if not isinstance(self.monitor, str):
            raise InputTypeError(f"monitor must be a name, such as 'val_loss', got {self.monitor!r}.")
        if self.mode not in ("auto", "min", "max"):
            raise InputError(f"mode must be 'auto', 'min' or 'max', got {self.mode!r}.")
        if self.mode == "auto" and not has_known_direction(self.monitor):
            raise InputError(f"EarlyStopping cannot tell if {self.monitor!r} should rise. Pass mode='max' or 'min'.")

    def improves(self, value: float, best: float | None) -> bool:
        """Whether `value` counts as better than the best so far."""
        if best is None:
            return True
        if math.isnan(best):
            return not math.isnan(value)
        should_rise = self.mode == "max" or (self.mode == "auto" and self.monitor.lower().endswith(_RISING))
        gain = value - best if should_rise else best - value
        return gain > self.min_delta


def has_known_direction(metric: str) -> bool:
    """Whether a metric's name tells if it should rise or fall."""
    return metric.lower().endswith(_RISING + _FALLING)


@dataclass(frozen=True)
class Observer:
    """Wraps a callback that may stop the run, but changes neither the model nor the logs.

    So `fit` keeps the checks that it skips when a callback might set the learning rate or add a metric.
    `on_data` gets the samples that the run trains and validates on, when all is ready for its first step.
    """

    callback: object
    on_data: Callable[[Any, Any], None] | None = None


class Hooks:
    """The callbacks of one call of `fit`, checked and sorted by the event at which they run.

    The schedule is given too, because a checkpoint stores its `state_dict()` as it does a callback's.
    """

    def __init__(self, callbacks: object, schedule: object) -> None:
        if callbacks is None:
            callbacks = []
        items = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        early_stoppings = [item for item in items if isinstance(item, EarlyStopping)]
        if len(early_stoppings) > 1:
            raise InputError(f"fit takes one EarlyStopping, got {len(early_stoppings)}.")
        self.early_stopping = early_stoppings[0] if early_stoppings else None

        self._functions: dict[str, list[Callable[..., object]]] = {event: [] for event in _EVENTS}
        self.may_change_model = False
        self.may_add_metrics = False
        for item in items:
            if isinstance(item, EarlyStopping):
                continue
            if isinstance(item, Observer):
                functions = _functions_by_event(item.callback)
            else:
                functions = _functions_by_event(item)
                self.may_change_model = True
                self.may_add_metrics |= "epoch_end" in functions
            for event, function in functions.items():
                self._functions[event].append(function)
        self.on_data = [item.on_data for item in items if isinstance(item, Observer) and item.on_data]
        self.batch_begin = self._functions["batch_begin"]
        self.batch_end = self._functions["batch_end"]
        self.epoch_end = self._functions["epoch_end"]

        # A state is stored by class and not by position, so that adding a callback does not hand it another's.
        self._stateful: dict[str, Any] = {}
        class_counts = Counter[str]()
        for item in (schedule, *items):
            if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
                class_name = type(item).__name__
                self._stateful[f"{class_name}/{class_counts[class_name]}"] = item
                class_counts[class_name] += 1

    def call(self, event: str, *arguments: object) -> None:
        for function in self._functions[event]:
            function(*arguments)

    def states(self) -> dict[str, Any]:
        """Return a copy of each `state_dict()`, as a checkpoint's JSON will give it back."""
        states = {}
        for key, item in self._stateful.items():
            state = item.state_dict()
            try:
                states[key] = json.loads(json.dumps(state, default=_numpy_to_json))
            except (TypeError, ValueError) as error:
                raise InputTypeError(f"{type(item).__name__}.state_dict() must fit in JSON: {error}.") from None
        return states

    def load_states(self, states: dict[str, Any]) -> None:
        for key, item in self._stateful.items():
            if key in states:
                item.load_state_dict(states[key])


def _functions_by_event(callback: object) -> dict[str, Callable[..., object]]:
    """Return what to call of one callback. A plain function is for the end of an epoch."""
    functions: dict[str, Callable[..., object]] = {"epoch_end": callback} if callable(callback) else {}
    for name, event in _EVENTS.items():
        for method_name in event.methods:
            method = getattr(callback, method_name, None)
            if callable(method):
                functions[name] = method
                break
    if isinstance(callback, type) or not functions:
        raise InputTypeError(
            "A callback is a function of (epoch, logs), or an object with on_epoch_end or on_batch_end. "
            f"Got {callback!r}."
        )
    unsupported = [name for name in _UNSUPPORTED_METHODS if _defines_method(callback, name)]
    if unsupported:
        raise InputError(
            f"fit cannot call {format_items(unsupported)} of {type(callback).__name__}, since validation runs in one "
            "piece. Use on_test_end, which gets its metrics."
        )
    for name, function in functions.items():
        _check_signature(function, _EVENTS[name].arguments)
    return functions


def _defines_method(callback: object, name: str) -> bool:
    """Whether it has that method, other than the empty one that it inherits from Keras's `Callback`."""
    if not hasattr(callback, name):
        return False
    return not getattr(getattr(callback, name), "__qualname__", "").startswith("Callback.")


def _check_signature(function: Callable[..., object], arguments: tuple[str, ...]) -> None:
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


def _numpy_to_json(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def unwrap_scalar(value: Any) -> Any:
    """Return the number in an array or a tensor without axes, as `np.where` and PyTorch give. Else return `value`."""
    return value.item() if getattr(value, "shape", None) == () else value


def call_and_check_stop(functions: list[Callable[..., object]], epoch_or_step: int, logs: dict[str, float]) -> bool:
    """Call every function, and return whether any asked to stop the run.

    Only True asks for that, so that a lambda that returns what `file.write` did stops nothing.
    """
    results = [function(epoch_or_step, logs) for function in functions]
    return any(unwrap_scalar(result) is True for result in results)


def checked_logs(logs: dict[str, float]) -> dict[str, float]:
    """Return logs that callbacks may have added to, with every value as a float."""
    for name, value in logs.items():
        if not isinstance(name, str) or not isinstance(unwrap_scalar(value), numbers.Real):
            raise InputTypeError(f"A callback may add numbers to logs, by name. Got {name!r}: {value!r}.")
    return {name: float(unwrap_scalar(value)) for name, value in logs.items()}
