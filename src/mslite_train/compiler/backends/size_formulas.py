"""Finds a formula for a size that changes with the model's input sizes, from its values in a few sample builds.

The compiler's graph has concrete shapes only, so a model with dynamic dimensions is built several times, for different
input sizes. A `Size` is one dimension as seen across those builds: (8, 3, 5) may be the batch size, and (16, 6, 10) is
then twice the batch size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mslite_train.compiler.ir import Shape

Size: TypeAlias = tuple[int, ...]  # A number for each sample build.

_MAX_CANDIDATES = 200  # A product of n sizes chooses among this many, divided by n squared, to bound the search.


class StaticSizeError(Exception):
    """A dimension has to stay static, since the sample builds follow no known rule. The message is a clause."""


class Formula(NamedTuple):
    """The size `coefficient * product(factors) + offset`."""

    coefficient: int
    factors: tuple[Size, ...]
    offset: int


def is_dynamic(size: Size) -> bool:
    return len(set(size)) > 1


def sizes_of(shapes: Sequence[Shape]) -> list[Size]:
    """Return the size along each axis of a tensor, given its shape in each build."""
    if len({len(shape) for shape in shapes}) > 1:
        raise StaticSizeError("its number of axes depends on the sizes")
    return list(zip(*shapes, strict=True))


def candidate_factors(known: Sequence[Size]) -> Iterator[tuple[Size, ...]]:
    """Yield the ways to choose one, two or three of the known sizes."""
    for count in (1, 2, 3):
        yield from itertools.combinations_with_replacement(known[: _MAX_CANDIDATES // count**2], count)


def fit_formula(size: Size, known: Sequence[Size]) -> Formula | None:
    """Return the simplest formula of the `known` sizes that gives `size` in every build, or None."""
    if size in known:
        return Formula(1, (size,), 0)
    target = np.array(size)
    for factors in candidate_factors(known):
        product = np.prod(factors, 0)
        coefficient = target[0] // product[0]
        if (target == coefficient * product).all():
            return Formula(int(coefficient), factors, 0)
    for other in known:
        if len(set(other)) <= 2:  # A line fits any two points, which proves nothing.
            continue
        build = next(build for build, number in enumerate(other) if number != other[0])
        slope = (size[build] - size[0]) // (other[build] - other[0])
        offsets = tuple((target - slope * np.array(other)).tolist())
        if not is_dynamic(offsets):
            return Formula(slope, (other,), offsets[0])
    return None
