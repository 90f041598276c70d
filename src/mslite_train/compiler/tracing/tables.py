"""Lets a traced array index a lookup table of the user's function, as in `class_weights[labels]`.

NumPy never hands such an indexing to the index's own class. So the function is copied, with the arrays that it can
reach by name replaced by views of a subclass that knows about tracers. The copy also gets the `len` and the
`numpy` of `creation.py`. So do the user's helper functions that it calls.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sysconfig
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mslite_train.compiler.tracing.creation import TracedNumPy, traced_len
from mslite_train.compiler.tracing.tracer import Tracer, value_of

# Code in any other folder counts as the user's.
LIBRARY_FOLDERS = (str(Path(__file__).parents[2]), sysconfig.get_path("purelib"), os.path.dirname(np.__file__))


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


class _Copier:
    """Copies a function of the user's, and those of the user's that it calls by name, each of them once."""

    def __init__(self) -> None:
        self._copies: dict[types.FunctionType, types.FunctionType] = {}

    def copy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, functools.partial):
            keywords = {name: self._for_tracing(value) for name, value in function.keywords.items()}
            return functools.partial(self.copy(function.func), *map(self._for_tracing, function.args), **keywords)
        if not isinstance(function, types.FunctionType):
            return function
        if function in self._copies:
            return self._copies[function]
        # The copy is registered before its surroundings are replaced, since they may refer to it.
        cells = tuple(map(_copy_if_replaceable, function.__closure__ or ()))
        namespace = {"len": traced_len} | function.__globals__
        copy = self._copies[function] = types.FunctionType(function.__code__, namespace, closure=cells)
        copy.__dict__ = function.__dict__
        for name in _names_in(function.__code__) & function.__globals__.keys():
            namespace[name] = self._for_tracing(namespace[name])
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if cell is not original:
                cell.cell_contents = self._for_tracing(cell.cell_contents)
        copy.__defaults__ = tuple(map(self._for_tracing, function.__defaults__ or ()))
        copy.__kwdefaults__ = {name: self._for_tracing(x) for name, x in (function.__kwdefaults__ or {}).items()}
        return copy

    def _for_tracing(self, value: Any) -> Any:
        if not _is_replaceable(value):
            return value
        if value is np:
            return TracedNumPy()
        return value.view(_Table) if type(value) is np.ndarray else self.copy(value)


def _is_replaceable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_replaceable(value.func)
    if isinstance(value, types.FunctionType):
        return not value.__code__.co_filename.startswith(LIBRARY_FOLDERS)
    return value is np or type(value) is np.ndarray


def _copy_if_replaceable(cell: types.CellType) -> types.CellType:
    with contextlib.suppress(ValueError):  # Reading a closure variable that has no value yet raises this.
        if _is_replaceable(cell.cell_contents):
            return types.CellType(cell.cell_contents)
    return cell


def _names_in(code: types.CodeType) -> set[str]:
    """Return the global and attribute names that the code reads, also in its lambdas and comprehensions."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def with_tables(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of the function in which tracers can index the global, enclosed and default-argument arrays."""
    return _Copier().copy(function)
