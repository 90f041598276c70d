"""What the rules are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from mslite_train.msfile import Node
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.structure import Shape

Rule: TypeAlias = Callable[[Builder, Node, int, int], int]


class NoRule(Exception):
    """The rule does not cover this node. The text follows the node's name."""


def known(b: Builder, index: int) -> list[int]:
    """The numbers in an input that gives axes, sizes or the like."""
    if (data := b.values[index].data) is None:
        raise NoRule("with computed axes or sizes")
    return [int(number) for number in data.flat]


def sum_to(b: Builder, dy: int, shape: Shape) -> int:
    """Undoes broadcasting."""
    full = b.shape(dy)
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = [axis for axis, size in enumerate(full) if size != padded[axis]]
    if axes and len(full) in (2, 4) and padded == (1,) * (len(full) - 1) + full[-1:]:
        return b.reshape(b.emit("BiasAddGrad", dy), shape)
    return b.reshape(b.reduce(dy, axes), shape)
