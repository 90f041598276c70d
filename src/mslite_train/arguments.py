"""Validation of the arguments that users pass to the public API, and helpers that word error messages.

In each check, `name` is the argument's name as the user knows it, and appears in the error.
"""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import InputError, InputTypeError
from mslite_train.system import mapped
from mslite_train.system.lazy_samples import LazySamples

FLOAT32_MAX = 3.4028234663852886e38
_INT32_MAX = 2**31 - 1


def check_integer(name: str, value: object, low: int, high: int = _INT32_MAX) -> int:
    """Return `value` as an int, after checking that it is an integer from `low` to `high` inclusive."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} must be an integer, got {value!r}.")
    if not low <= int(value) <= high:
        raise InputError(f"{name} must be from {low} to {high}, got {value}.")
    return int(value)


def check_non_negative(name: str, value: object) -> float:
    """Return `value` as a float, after checking that it is not negative and is finite as a float32."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, got {value!r}.")
    if value < 0 or not value <= FLOAT32_MAX:  # NaN fails the second comparison.
        raise InputError(f"{name} must be finite and not negative, got {value}.")
    return float(value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputTypeError(f"{name} must be True or False, got {value!r}.")


def check_names(name: str, value: object) -> list[str]:
    """Return `value`, which must be a string or an iterable of strings, as a list of strings."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not all(isinstance(item, str) and "\0" not in item for item in items):
        raise InputTypeError(f"{name} must be a name or a list of names, got {value!r}.")
    return [str(item) for item in items]


def check_numbers(name: str, value: object) -> tuple[float, ...]:
    """Return a finite number, or a list of them, as a tuple. None gives an empty one."""
    if value is None:
        return ()
    array = as_array(value, name)
    if array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise InputError(f"{name} must be a finite number, or a list of them. Got {value!r}.")
    return tuple(array.astype(float).ravel().tolist())


def format_items(items: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` items as text for a message, such as "'a', 'b' and 3 more"."""
    texts = [repr(item) for item in items]
    shown = ", ".join(texts[:limit])
    if len(texts) > limit:
        return f"{shown} and {len(texts) - limit} more"
    return shown


def suggest_names(wanted: object, known: Iterable[str]) -> str:
    """Return a sentence for an unknown-name error: the `known` names closest to `wanted`, or else a list of them."""
    choices = list(known)
    if close := difflib.get_close_matches(str(wanted), choices):
        return f"The closest names are {format_items(close)}."
    return f"The names are {format_items(choices)}."


def as_array(value: object, owner: object) -> NDArray[Any]:
    """Return `value` as a NumPy array of booleans, integers or floats, without a copy if it already is one.

    `owner` is the function or tensor that received the value, for error messages. If the array is memory-mapped, its
    file is watched for changes until the current public call ends.
    """
    if type(value) is LazySamples:
        return cast("NDArray[Any]", value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{owner} got an array with masked values. Fill them first.")
    if getattr(value, "requires_grad", False):  # NumPy cannot read a PyTorch tensor that is part of an autograd graph.
        value = value.detach()  # type: ignore[attr-defined]
    try:
        array = np.asarray(value)
        mapped.watch_array(value if isinstance(value, np.ndarray) else array)
        if array.dtype == object and array.ndim:  # A data frame with columns of several types gives such an array.
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{owner} got a {type(value).__name__} that is not a regular array: {error}") from None
    if array.dtype.kind not in "biuf":
        got = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise InputTypeError(f"{owner} takes an array of real numbers, got {got}.")
    return array
