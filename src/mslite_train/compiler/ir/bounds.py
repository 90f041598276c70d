"""Interval bounds on a value's elements, known at compile time.

Backends use them to leave out a kernel's workaround where the values that trigger its fault cannot occur.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from mslite_train.compiler.ir.sizes import example_of, is_dynamic

_LARGEST_SIZE = 2**31 - 1
_has_no_size_limit = ContextVar("has_no_size_limit", default=False)


class Bounds(NamedTuple):
    """A closed interval that holds every element of a value."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = False  # Whether this value's operator, or an earlier one, can produce NaN from inputs that have none.

    @staticmethod
    def enclosing(numbers: Iterable[float]) -> Bounds:
        """Return the smallest interval that holds the numbers. It is unbounded if one of them is NaN."""
        floats = [float(number) for number in numbers]
        if any(map(math.isnan, floats)):
            return UNBOUNDED
        return Bounds(min(floats), max(floats))

    @property
    def magnitude(self) -> float:
        """The largest absolute value in the interval."""
        return max(-self.low, self.high)

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


UNBOUNDED = Bounds()


def largest_count(size: int) -> int:
    """Return what the bounds of a sum or an index take a dynamic size to be at most: its value in this build.

    No training step is larger. An export may be, and only its 32-bit integers could then overflow.
    """
    return _LARGEST_SIZE if _has_no_size_limit.get() and is_dynamic(size) else example_of(size)


@contextlib.contextmanager
def sizes_without_limit() -> Iterator[None]:
    """Have bounds hold at all sizes, and not only up to the examples."""
    token = _has_no_size_limit.set(True)
    try:
        yield
    finally:
        _has_no_size_limit.reset(token)
