"""Interval bounds on a value's elements, known at compile time.

Backends use them to leave out a kernel's workaround where the values that trigger its fault cannot occur.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import MappingProxyType
from typing import NamedTuple

from mslite_train.compiler.ir.sizes import Binding, interval_of, is_dynamic, upper_bound

_LARGEST_SIZE = 2**31 - 1
_largest_sizes: ContextVar[Binding | None] = ContextVar("largest_sizes", default=MappingProxyType({}))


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
    """Return what the bounds of a sum or an index take a dynamic size to be at most.

    By default each dimension is at most its example, as in every training step.
    """
    largest = _largest_sizes.get()
    if largest is None and is_dynamic(size):
        return int(min(upper_bound(size), _LARGEST_SIZE))
    _, high = interval_of(size, largest)
    return high


@contextlib.contextmanager
def sizes_up_to(largest: Binding | None) -> Iterator[None]:
    """Have bounds hold up to those sizes of the dimensions, and not only up to the examples. None sets no limit."""
    token = _largest_sizes.set(largest)
    try:
        yield
    finally:
        _largest_sizes.reset(token)
