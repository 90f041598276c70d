"""Helpers that produce C source text: numbers, blocks, loops and index expressions."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, Shape

TYPES = {
    FLOAT: "float",
    INT: "int32_t",
    BOOL: "uint8_t",
    np.dtype(np.int8): "int8_t",
    np.dtype(np.int16): "int16_t",
    np.dtype(np.uint8): "uint8_t",
}
_LINES_AT_ONCE = 2048


def number(value: Any) -> str:
    """Return a C literal that reads back as the same float32 or integer."""
    if not isinstance(value, float | np.floating):
        return "INT32_MIN" if value == -(2**31) else str(int(value))
    with np.errstate(over="ignore"):
        text = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text) or f"{text}f"


def array_rows(data: Array) -> Iterator[str]:
    """Yield the lines of an array's initializer, some thousand numbers at a time."""
    is_float = data.dtype.kind == "f"
    width = 8 if data.itemsize > 1 else 20  # Numbers on a line.
    entry = " %#.9gf," if is_float else " %d,"  # Nine digits tell any two float32 apart.
    for start in range(0, data.size, width * _LINES_AT_ONCE):
        numbers = data.flat[start : start + width * _LINES_AT_ONCE].tolist()
        full_lines, rest = divmod(len(numbers), width)
        template = f" {entry * width}\n" * full_lines + (f" {entry * rest}\n" if rest else "")
        text = template % tuple(numbers)
        yield text.replace("inff", "INFINITY").replace("nanf", "NAN").replace("-2147483648,", "INT32_MIN,")


def block(head: str, *lines: str) -> str:
    """Return `head { lines }`, indented. Empty lines are left out."""
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return f"{head} {{\n{body}\n}}".lstrip()


def loop(name: str, count: int | str, *lines: str) -> str:
    return block(f"for (int32_t {name} = 0; {name} < {count}; {name}++)", *lines)


def linear_sum(terms: Iterable[tuple[str, int]], start: int = 0) -> str:
    """Return the sum of each name times its factor, plus `start`."""
    parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor]
    if start or not parts:
        parts.append(str(start))
    return " + ".join(parts).replace("+ -", "- ")


def strides_of(shape: Shape, rank: int | None = None) -> list[int]:
    """Return the strides of an array, padded to `rank`. A missing axis, or one of size 1, gets 0, and so broadcasts."""
    strides = [math.prod(shape[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(shape)]
    return [0] * ((len(shape) if rank is None else rank) - len(shape)) + strides


def loop_nest(shape: Shape, strides: Sequence[Sequence[int]], body: Callable[..., str], name: str = "i") -> str:
    """Return nested loops over `shape`, for several arrays with the given strides. `body` gets the index into each.

    Neighbouring axes that are contiguous in every array share one loop.
    """
    counts: list[int] = []
    loop_strides: list[list[int]] = []  # For each loop, the stride in each array.
    for size, *axis_strides in zip(shape, *strides, strict=True):
        if counts and loop_strides[-1] == [stride * size for stride in axis_strides]:
            counts[-1] *= size
            loop_strides[-1] = axis_strides
        elif size > 1:
            counts.append(size)
            loop_strides.append(axis_strides)
    counters = [f"{name}{depth}" for depth in range(len(counts))]
    indices = [
        linear_sum(zip(counters, [per_array[array] for per_array in loop_strides], strict=True))
        for array in range(len(strides))
    ]
    text = body(*indices)
    for counter, count in zip(reversed(counters), reversed(counts), strict=True):
        text = loop(counter, count, text)
    return text
