"""What is known of a value's numbers before a run. A backend guards a kernel only where these allow its fault."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple


class Bounds(NamedTuple):
    """`nan` says that an operator may make NaN out of numbers, here or on the way here."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = False

    @staticmethod
    def around(numbers: Iterable[float]) -> Bounds:
        found = [float(number) for number in numbers]
        return UNBOUNDED if any(map(math.isnan, found)) else Bounds(min(found), max(found))

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


UNBOUNDED = Bounds()
