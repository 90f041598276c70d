"""Checks of plain arguments, with messages that name the argument."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import InputError, InputTypeError
from mslite_train.system import mapped

FLOAT32_MAX = 3.4028234663852886e38


def whole_number(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputTypeError(f"{name} must be a whole number, got {value!r}.")
    if not low <= int(value) <= high:
        raise InputError(f"{name} must be from {low} to {high}, got {value}.")
    return int(value)


def non_negative(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, got {value!r}.")
    if value < 0 or not value <= FLOAT32_MAX:
        raise InputError(f"{name} must be finite and not negative, got {value}.")
    return float(value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputTypeError(f"{name} must be True or False, got {value!r}.")


def names(name: str, value: object) -> list[str]:
    """One name or several, as a list."""
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not all(isinstance(item, str) and "\0" not in item for item in found):
        raise InputTypeError(f"{name} must be a name or a list of names, got {value!r}.")
    return [str(item) for item in found]


def listing(items: Iterable[object], most: int = 8) -> str:
    found = [repr(item) for item in items]
    return ", ".join(found[:most]) + (f" and {len(found) - most} more" if len(found) > most else "")


def suggestion(wanted: object, known: Iterable[str]) -> str:
    """A sentence that helps someone who asked for a name that is not there."""
    choices = list(known)
    if close := difflib.get_close_matches(str(wanted), choices):
        return f"The closest names are {listing(close)}."
    return f"The names are {listing(choices)}."


def as_array(value: object, owner: object) -> NDArray[Any]:
    """An array of real numbers, not copied if it is one."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{owner} got an array with masked values. Fill them first.")
    if getattr(value, "requires_grad", False):
        value = value.detach()  # type: ignore[attr-defined]
    try:
        array = np.asarray(value)
        mapped.watch_array(value if isinstance(value, np.ndarray) else array)
        if array.dtype == object and array.ndim:  # As from a table with columns of several types.
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{owner} got a {type(value).__name__} that is not a regular array: {error}") from None
    if array.dtype.kind not in "biuf":
        got = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise InputTypeError(f"{owner} takes an array of real numbers, got {got}.")
    return array
