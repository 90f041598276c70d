"""Lets a traced array index a lookup table of the user's function, as in `class_weights[labels]`.

NumPy never hands such an indexing to the index's own class. So the function is copied, with the arrays that it can
reach by name replaced by views of a subclass that knows about tracers. The copy also gets the `len` and the
`numpy` of `creation.py`.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler.tracing.creation import TracedNumPy, traced_len
from mslite_train.compiler.tracing.tracer import Tracer, value_of


class _Table(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """An array that becomes a constant of the graph when a tracer indexes it."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, Tracer) for part in parts):
            return Tracer(value_of(self))[key]
        return super().__getitem__(key)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:  # type: ignore[override, unused-ignore]
        table: Any = Tracer(value_of(self)) if isinstance(indices, Tracer) else np.asarray(self)
        return np.take(table, indices, axis) if mode == "raise" else np.take(table, indices, axis, mode=mode)


def _as_table(value: Any) -> Any:
    if value is np:
        return TracedNumPy()
    return value.view(_Table) if type(value) is np.ndarray else value


def _cell_with_table(cell: types.CellType) -> types.CellType:
    with contextlib.suppress(ValueError):  # Reading a closure variable that has no value yet raises this.
        if type(cell.cell_contents) is np.ndarray or cell.cell_contents is np:
            return types.CellType(_as_table(cell.cell_contents))
    return cell


def with_tables(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of the function in which tracers can index the global, enclosed and default-argument arrays."""
    if isinstance(function, functools.partial):
        keywords = {name: _as_table(value) for name, value in function.keywords.items()}
        return functools.partial(with_tables(function.func), *map(_as_table, function.args), **keywords)
    if not isinstance(function, types.FunctionType):
        return function
    copy = types.FunctionType(
        function.__code__,
        {"len": traced_len} | {name: _as_table(value) for name, value in function.__globals__.items()},
        argdefs=tuple(map(_as_table, function.__defaults__ or ())),
        closure=tuple(map(_cell_with_table, function.__closure__ or ())),
    )
    copy.__kwdefaults__ = {name: _as_table(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copy
