"""Tensor contractions of any rank, composed of batched matmuls."""

from __future__ import annotations

import math
import re
from collections import Counter

import numpy as np

from mslite_train.compiler.ir import Value, require
from mslite_train.compiler.ops.functions import reduce
from mslite_train.compiler.ops.indexing import gather_at
from mslite_train.compiler.ops.layers import matmul
from mslite_train.compiler.ops.movement import expand, permute, squeeze, unsqueeze, view
from mslite_train.compiler.ops.reductions import reduce_sum

Term = tuple[Value, str]  # An operand, with a letter for each axis.


def numpy_matmul(a: Value, b: Value, *, flip_a: bool = False, flip_b: bool = False) -> Value:
    """NumPy's matmul, which takes vectors too."""
    y = matmul(unsqueeze(a, 0) if a.rank == 1 else a, unsqueeze(b, 1) if b.rank == 1 else b, flips=(flip_a, flip_b))
    return squeeze(y, *[-2] * (a.rank == 1), *[-1] * (b.rank == 1))


def einsum(equation: str, *operands: Value) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in [*parts, right])
    require(well_formed and len(parts) == len(operands), f"its equation {equation!r} does not fit its inputs")
    counts = [x.rank - len(part) + 3 if "..." in part else 0 for x, part in zip(operands, parts, strict=True)]
    dots = "".join(map(str, range(max(counts))))
    names = [part.replace("...", dots[len(dots) - count :]) for part, count in zip(parts, counts, strict=True)]
    once = sorted(letter for letter, count in Counter("".join(names)).items() if count == 1 and letter.isalpha())
    result = right.replace("...", dots) if arrow else dots + "".join(once)
    fits = all(x.rank == len(name) for x, name in zip(operands, names, strict=True))
    require(fits and set(result) <= set("".join(names)), f"its equation {equation!r} does not fit its inputs")
    term, *others = map(_diagonals, operands, names)
    for at, other in enumerate(others):
        term = _contracted(term, other, result + "".join(names[at + 2 :]))
    return _arranged(_summed(term, result), result)


def _arranged(term: Term, letters: str) -> Value:
    return permute(term[0], map(term[1].index, letters))


def _summed(term: Term, kept: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return reduce(reduce_sum, x, axes, keep=False), "".join(letter for letter in letters if letter in kept)


def _diagonals(x: Value, letters: str) -> Term:
    for letter in letters:
        while letters.count(letter) > 1:
            pair = letters.index(letter), letters.rindex(letter)
            rest = [axis for axis in range(x.rank) if axis not in pair]
            x, letters = permute(x, [*rest, *pair]), "".join(letters[axis] for axis in rest) + letter
            require(x.shape[-1] == x.shape[-2], f"its axes {letter!r} differ in size")
            x = gather_at(view(x, *x.shape[:-2], -1), -1, np.arange(x.shape[-1]) * (x.shape[-1] + 1))
    return x, letters


def _contracted(first: Term, second: Term, kept: str) -> Term:
    """As a product of batches of matrices."""
    (a, left), (b, right) = _summed(first, kept + second[1]), _summed(second, kept + first[1])
    sizes = dict(sorted(zip(left + right, a.shape + b.shape, strict=True), key=lambda pair: pair[1] != 1))
    batch, depth = ("".join(c for c in left if c in right and (c in kept) == stays) for stays in (True, False))
    rows, columns = "".join(c for c in left if c not in right), "".join(c for c in right if c not in left)

    def matrices(term: Term, *groups: str) -> Value:
        letters = batch + "".join(groups)
        whole = expand(_arranged(term, letters), tuple(sizes[c] for c in letters))
        return view(whole, *whole.shape[: len(batch)], *(math.prod(sizes[c] for c in group) for group in groups))

    y = numpy_matmul(matrices((a, left), rows, depth), matrices((b, right), depth, columns))
    return view(y, *(sizes[c] for c in batch + rows + columns)), batch + rows + columns
