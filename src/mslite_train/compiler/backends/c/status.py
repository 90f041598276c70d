"""The status that a C export returns. It tells of an index past the end of its table, or an integer input out of range.

A kernel goes on with the nearest valid index, so that it never reads outside its array, and sets a flag.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from mslite_train.compiler.backends.c.text import loop, number
from mslite_train.compiler.backends.program import Tensor
from mslite_train.compiler.ir import INT

FLAG = "met_bad_input"  # A static variable, which is 0 or 1.
FLAG_DEFINITION = f"static int {FLAG};"


def macros(prefix: str) -> Iterator[str]:
    yield "/* What a call returns. BAD_INPUT stands for an integer out of range, such as an unknown token. */"
    yield f"#define {prefix}_OK 0"
    yield f"#define {prefix}_BAD_INPUT 1"


def checked_index(text: str, size: int) -> str:
    """Declare m as the index `text`, clamped so that bad input cannot reach outside the array."""
    return f"const int32_t m = {text} < 0 ? 0 : {text} >= {size} ? {size - 1} : {text};\n{FLAG} |= m != {text};"


def input_checks(parameters: Mapping[Tensor, str], ranges: Mapping[str, tuple[float, float]]) -> Iterator[str]:
    """Yield a loop for each integer input that gives the source's results only within its entry in `ranges`."""
    limits = np.iinfo(INT)
    for x, label in parameters.items():
        if x.dtype != INT or x.name not in ranges:
            continue
        low, high = ranges[x.name]
        failures = []
        if low > limits.min:
            failures.append(f"{label}[i] < {number(int(low))}")
        if high < limits.max:
            failures.append(f"{label}[i] > {number(int(high))}")
        if failures:
            yield loop("i", math.prod(x.shape), f"{FLAG} |= {' || '.join(failures)};")
