"""Pieces of C. A node is the body of a function, whose inputs are a, b, c and so on, and whose result is y."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.ir import BOOL, FLOAT, INT, Shape

TYPES = {FLOAT: "float", INT: "int32_t", BOOL: "uint8_t", np.dtype(np.int8): "int8_t"}


def number(value: Any) -> str:
    """It reads back as the same float32 or integer."""
    if not isinstance(value, float | np.floating):
        return "INT32_MIN" if value == -(2**31) else str(int(value))
    with np.errstate(over="ignore"):
        text = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text) or f"{text}f"


def block(head: str, *lines: str) -> str:
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return f"{head} {{\n{body}\n}}".lstrip()


def loop(name: str, count: int | str, *lines: str) -> str:
    return block(f"for (int32_t {name} = 0; {name} < {count}; {name}++)", *lines)


def total(terms: Iterable[tuple[str, int]], start: int = 0) -> str:
    """The sum of each name times its factor."""
    parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor]
    return " + ".join([*parts, *[str(start)] * bool(start or not parts)]).replace("+ -", "- ")


def strides_of(shape: Shape, rank: int | None = None) -> list[int]:
    """An axis that is missing or of size one gets 0, and so broadcasts."""
    own = [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]
    return [0] * ((len(shape) if rank is None else rank) - len(shape)) + own


def nest(shape: Shape, strides: Sequence[Sequence[int]], body: Callable[..., str], name: str = "i") -> str:
    """Loops over that shape. `body` gets the place in each array, of which `strides` has the steps."""
    axes: list[tuple[int, Sequence[int]]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if axes and all(outer == step * size for outer, step in zip(axes[-1][1], steps, strict=True)):
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    text = body(*(total((f"{name}{n}", steps[at]) for n, (_, steps) in enumerate(axes)) for at in range(len(strides))))
    for n, (size, _) in reversed(list(enumerate(axes))):
        text = loop(f"{name}{n}", size, text)
    return text
