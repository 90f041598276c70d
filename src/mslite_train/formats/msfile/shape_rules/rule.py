"""What the rules are made of."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, TYPE_CODES, Format
from mslite_train.formats.msfile.structure import Node, Shape

MANY = 1 << 20
_FLOATS = {code for dtype, code in TYPE_CODES.items() if dtype.kind == "f"}


class Misfit(Exception):
    """The node cannot run. The text completes a sentence that begins with the node."""


class _Open(Exception):
    """The answer depends on data that only a run has."""


@dataclass(frozen=True)
class Value:
    """What is known of a tensor before a run. None stands for unknown."""

    shape: Shape | None
    type: int | None = FLOAT32
    data: NDArray[Any] | None = None
    format: int = Format.NHWC  # Only that of a constant is known.

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise _Open
        return self.shape

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def integers(self) -> list[int]:
        """The value of an input that gives a shape, axes or the like."""
        require(
            self.type is None or (self.type in DTYPES and DTYPES[self.type].kind == "i"),
            "needs integers for axes or sizes",
        )
        if self.size == 0:
            return []
        if self.data is None:
            raise _Open
        require(self.size <= 64, "has too long a list of axes or sizes")
        return [int(number) for number in self.data.flat]

    def shaped(self, shape: Shape | list[int]) -> Value:
        return Value(tuple(shape), self.type)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Misfit(otherwise)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"has axis {axis} for {rank} axes")
    return axis % rank


def same_size(*values: Value) -> None:
    require(len({value.size for value in values}) == 1, "needs inputs of one size")


Shapes: TypeAlias = Callable[..., Value | list[Value]]


@dataclass(frozen=True)
class Rule:
    """`shapes(node, *inputs)` gives the first outputs. `floats` lists the inputs that are read as real numbers."""

    shapes: Shapes
    inputs: tuple[int, int] = (1, 1)
    outputs: tuple[int, int] = (1, 1)
    floats: tuple[int, ...] | range = ()

    def apply(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        require(self.inputs[0] <= len(inputs) <= self.inputs[1], f"has {len(inputs)} inputs")
        require(self.outputs[0] <= len(node.outputs) <= self.outputs[1], f"has {len(node.outputs)} outputs")
        for position, value in enumerate(inputs):
            # Fully quantized nodes compute on integers.
            if position in self.floats and not node.quantization:
                require(value.type is None or value.type in _FLOATS, f"needs real numbers as input {position}")
        try:
            found = self.shapes(node, *inputs)
        except _Open:
            return None
        return found if isinstance(found, list) else [found]
