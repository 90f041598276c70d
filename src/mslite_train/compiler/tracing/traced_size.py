"""A dynamic size as the user's function sees it, for example in `x.shape[0]`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np

from mslite_train.compiler.ir.sizes import Size, is_equal


def _is_different(a: int, b: int) -> bool:
    return not is_equal(a, b)


_COMPARISONS = {operator.eq: is_equal, operator.ne: _is_different}


class TracedSize:
    """Behaves like the int that it stands for, and never gives that away without a guard or a static dimension.

    Arithmetic with integers gives another one. With floats or arrays, it acts as a scalar of the graph. Unlike those of
    a `Size`, its `==` and its hash hold at all sizes, since the user's function may branch on them.
    """

    def __init__(self, size: int, as_array: Callable[[int], Any]) -> None:
        self.size = size
        self._as_array = as_array

    def __repr__(self) -> str:
        return repr(self.size)

    def __index__(self) -> int:
        return int(self.size)

    def __float__(self) -> float:
        return float(self.size)

    def __hash__(self) -> int:
        return hash(int(self.size))

    def __bool__(self) -> bool:
        return bool(self.size)

    def __neg__(self) -> Any:
        return TracedSize(-self.size, self._as_array)

    def _operate(self, function: Callable[[Any, Any], Any], other: Any, *, reflected: bool = False) -> Any:
        own: Any = self.size
        if isinstance(other, TracedSize):
            other = other.size
        is_integer = isinstance(other, int | np.integer | Size)
        is_power_of_size = function is operator.pow and (reflected or not is_integer or other < 0)
        if is_integer and function is not operator.truediv and not is_power_of_size:
            function = _COMPARISONS.get(function, function)
        elif is_integer or isinstance(other, float | np.floating) or hasattr(other, "__array_ufunc__"):
            own = self._as_array(own) * 1.0 if is_power_of_size else self._as_array(own)
            other = self._as_array(other) if isinstance(other, Size) else other
        else:  # For example, a list that is to be repeated.
            return NotImplemented
        result = function(other, own) if reflected else function(own, other)
        return TracedSize(result, self._as_array) if isinstance(result, Size) else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [self._as_array(item.size) if isinstance(item, TracedSize) else item for item in inputs]
        return getattr(ufunc, method)(*arrays, **options)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge"):
    _method = partialmethod(TracedSize._operate, getattr(operator, _name))  # noqa: SLF001
    setattr(TracedSize, f"__{_name}__", _method)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _method = partialmethod(TracedSize._operate, getattr(operator, _name), reflected=True)  # noqa: SLF001
    setattr(TracedSize, f"__r{_name}__", _method)
