"""Lets a traced array index a constant of the function, as in `weights[labels]`. NumPy has no protocol for that."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler.tracing.tracer import Tracer, value_of


class _Table(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(part, Tracer) for part in (key if isinstance(key, tuple) else [key])):
            return Tracer(value_of(self))[key]
        return super().__getitem__(key)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:  # type: ignore[override, unused-ignore]
        table: Any = Tracer(value_of(self)) if isinstance(indices, Tracer) else np.asarray(self)
        return np.take(table, indices, axis) if mode == "raise" else np.take(table, indices, axis, mode=mode)


def _table(value: Any) -> Any:
    return value.view(_Table) if type(value) is np.ndarray else value


def _cell(cell: types.CellType) -> types.CellType:
    with contextlib.suppress(ValueError):  # It is still empty.
        if type(cell.cell_contents) is np.ndarray:
            return types.CellType(_table(cell.cell_contents))
    return cell


def with_tables(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy whose global, enclosed and default arrays can be indexed so."""
    if isinstance(function, functools.partial):
        keywords = {name: _table(value) for name, value in function.keywords.items()}
        return functools.partial(with_tables(function.func), *map(_table, function.args), **keywords)
    if not isinstance(function, types.FunctionType):
        return function
    copy = types.FunctionType(
        function.__code__,
        {name: _table(value) for name, value in function.__globals__.items()},
        argdefs=tuple(map(_table, function.__defaults__ or ())),
        closure=tuple(map(_cell, function.__closure__ or ())),
    )
    copy.__kwdefaults__ = {name: _table(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copy
