"""Lets the user's function call `len`, `np.arange`, `np.eye` and the like with a dynamic size, and keep it dynamic.

Python wants an int from `len`, and NumPy hands these functions to no other class. So the copy of the function that is
traced finds the replacements below under those names. Other functions that it calls still get the real ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.tracing.rules import diagonal_offsets
from mslite_train.compiler.tracing.tracer import Tracer, filled, unwrap_sizes


def traced_len(item: Any) -> Any:
    return item.shape[0] if isinstance(item, Tracer) and item.ndim else len(item)


def _arange(start: int, stop: int | None = None, *, dtype: Any = int) -> Tracer:
    if stop is None:
        start, stop = 0, start
    return Tracer(ops.arange(stop - start) + start).astype(dtype)


def _eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Tracer:
    return Tracer(ops.equal(diagonal_offsets(N, N if M is None else M), k)).astype(dtype)


def _tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Tracer:
    return Tracer(diagonal_offsets(N, N if M is None else M) <= k).astype(dtype)


_REPLACEMENTS: dict[str, Callable[..., Tracer]] = {
    "arange": _arange,
    "eye": _eye,
    "identity": lambda n, dtype=float: _eye(n, dtype=dtype),
    "tri": _tri,
    "zeros": lambda shape, dtype=float: filled(shape, 0, dtype),
    "ones": lambda shape, dtype=float: filled(shape, 1, dtype),
    "full": lambda shape, fill_value, dtype=None: filled(shape, fill_value, dtype or np.result_type(fill_value)),
}


class TracedNumPy:
    """The module `numpy`, but an array that is created with a dynamic size is a tracer."""

    def __getattr__(self, name: str) -> Any:
        original = getattr(np, name)
        if name not in _REPLACEMENTS:
            return original

        def create(*args: Any, **options: Any) -> Any:
            args, options = unwrap_sizes((args, options))
            function = _REPLACEMENTS[name] if is_dynamic([*args, *options.values()]) else original
            return function(*args, **options)

        return create
