"""NumPy's `matmul` and `einsum`, composed of the batched matmul."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mslite_train.compiler.ir import INT, Value, literal, require
from mslite_train.compiler.ir.sizes import are_equal
from mslite_train.compiler.ops.functions import reduce
from mslite_train.compiler.ops.indexing import gather
from mslite_train.compiler.ops.layers import matmul
from mslite_train.compiler.ops.movement import expand, permute, squeeze, unsqueeze, view
from mslite_train.compiler.ops.reductions import reduce_sum
from mslite_train.compiler.ops.sizes import arange


class _Subscripted(NamedTuple):
    """An operand of an einsum, with a letter for each of its axes."""

    value: Value
    letters: str


def numpy_matmul(a: Value, b: Value, *, flip_a: bool = False, flip_b: bool = False) -> Value:
    """Multiply matrices or vectors, as NumPy does. `flip_a` and `flip_b` transpose an operand first."""
    added_axes = []
    if a.rank == 1:
        a = unsqueeze(a, 0)
        added_axes.append(-2)
    if b.rank == 1:
        b = unsqueeze(b, 1)
        added_axes.append(-1)
    return squeeze(matmul(a, b, flips=(flip_a, flip_b)), *added_axes)


def einsum(equation: str, *operands: Value) -> Value:
    """Contract the operands in pairs, from left to right."""
    subscripts, output = _parse_equation(equation, operands)
    result, *others = map(_take_diagonals, operands, subscripts)
    for position, other in enumerate(others, 1):
        still_needed = output + "".join(subscripts[position + 1 :])
        result = _contract(result, other, still_needed)
    return _permute_to(_sum_out(result, output), output)


def _parse_equation(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """Return the subscripts of each operand and of the output. The axes of an ellipsis get digits as their letters."""
    mismatch = f"its equation {equation!r} does not fit its inputs"
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in [*parts, right])
    require(well_formed and len(parts) == len(operands), mismatch)

    ellipsis_ranks = [
        x.rank - len(part.replace("...", "")) if "..." in part else 0 for x, part in zip(operands, parts, strict=True)
    ]
    digits = "".join(map(str, range(max(ellipsis_ranks))))
    subscripts = [
        part.replace("...", digits[len(digits) - rank :]) for part, rank in zip(parts, ellipsis_ranks, strict=True)
    ]
    counts = Counter("".join(subscripts))
    if arrow:
        output = right.replace("...", digits)
    else:  # The implicit output has the letters that occur once, in alphabetical order.
        output = digits + "".join(sorted(letter for letter in counts if counts[letter] == 1 and letter.isalpha()))
    ranks_fit = all(x.rank == len(letters) for x, letters in zip(operands, subscripts, strict=True))
    require(ranks_fit and set(output) <= set(counts), mismatch)
    return subscripts, output


def _permute_to(operand: _Subscripted, letters: str) -> Value:
    return permute(operand.value, map(operand.letters.index, letters))


def _sum_out(operand: _Subscripted, kept: str) -> _Subscripted:
    """Sum over the axes whose letters are not in `kept`."""
    axes = [axis for axis, letter in enumerate(operand.letters) if letter not in kept]
    remaining = "".join(letter for letter in operand.letters if letter in kept)
    return _Subscripted(reduce(reduce_sum, operand.value, axes, keep=False), remaining)


def _take_diagonals(x: Value, letters: str) -> _Subscripted:
    """Replace each pair of axes that have the same letter by their diagonal."""
    for letter in letters:
        while letters.count(letter) > 1:
            pair = letters.index(letter), letters.rindex(letter)
            others = [axis for axis in range(x.rank) if axis not in pair]
            x = permute(x, [*others, *pair])
            size = x.shape[-1]
            require(are_equal([size], [x.shape[-2]]), f"its axes {letter!r} differ in size")
            x = gather(view(x, *x.shape[:-2], -1), arange(size) * literal(size + 1, INT), -1)
            letters = "".join(letters[axis] for axis in others) + letter
    return _Subscripted(x, letters)


def _contract(first: _Subscripted, second: _Subscripted, kept: str) -> _Subscripted:
    """Contract two operands with one batched matmul, summing over the letters that are not in `kept`."""
    left = _sum_out(first, kept + second.letters)
    right = _sum_out(second, kept + first.letters)
    sizes: dict[str, int] = {}
    for letter, size in zip(left.letters + right.letters, left.value.shape + right.value.shape, strict=True):
        if size != 1 or letter not in sizes:  # A size of one broadcasts.
            sizes[letter] = size
    shared = [letter for letter in left.letters if letter in right.letters]
    batch = "".join(letter for letter in shared if letter in kept)
    depth = "".join(letter for letter in shared if letter not in kept)
    rows = "".join(letter for letter in left.letters if letter not in shared)
    columns = "".join(letter for letter in right.letters if letter not in shared)

    def shape_of(letters: str) -> tuple[int, ...]:
        return tuple(sizes[letter] for letter in letters)

    def as_matrices(operand: _Subscripted, height: str, width: str) -> Value:
        letters = batch + height + width
        expanded = expand(_permute_to(operand, letters), shape_of(letters))
        return view(expanded, *shape_of(batch), math.prod(shape_of(height)), math.prod(shape_of(width)))

    y = numpy_matmul(as_matrices(left, rows, depth), as_matrices(right, depth, columns))
    letters = batch + rows + columns
    return _Subscripted(view(y, *shape_of(letters)), letters)
