"""The building blocks of shape rules.

A rule's function takes a node and a `Value` for each input, and returns a `Value` for the output, or a list of them.
It calls `require` to refuse the node. It need not handle unknown inputs: reading an unknown shape or unknown integers
ends the function, and leaves its outputs unknown.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, TYPE_CODES, Format
from mslite_train.formats.msfile.structure import Node, Shape

MANY = 1 << 20  # As the largest number of inputs or outputs, this stands for no limit.
_MAX_LIST_LENGTH = 64  # Of an input that lists axes or sizes.
_FLOAT_TYPES = {code for dtype, code in TYPE_CODES.items() if dtype.kind == "f"}


class InvalidNode(Exception):
    """The node cannot run. The text completes a sentence that begins with the node."""


class _UnknownUntilRun(Exception):
    """A rule needs a shape or a value that is known only when the model runs."""


@dataclass(frozen=True, eq=False)
class Value:
    """What is known of a tensor before a run. None stands for unknown. Values are compared by identity."""

    shape: Shape | None
    type: int | None = FLOAT32
    data: NDArray[Any] | None = None  # The value of a constant.
    format: int = Format.NHWC  # This is reliable only for a constant.

    @property
    def dims(self) -> Shape:
        """The shape, for a rule that cannot go on without it."""
        if self.shape is None:
            raise _UnknownUntilRun
        return self.shape

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def integers(self) -> list[int]:
        """Return the value of an input that lists sizes, axes or the like."""
        may_be_integers = self.type is None or (self.type in DTYPES and DTYPES[self.type].kind == "i")
        require(may_be_integers, "needs integers for axes or sizes")
        if self.size == 0:
            return []
        if self.data is None:
            raise _UnknownUntilRun
        require(self.size <= _MAX_LIST_LENGTH, "has too long a list of axes or sizes")
        return [int(number) for number in self.data.flat]

    def with_shape(self, shape: Shape | list[int]) -> Value:
        """Return a computed tensor of that shape, with this one's type."""
        return Value(tuple(shape), self.type)


def require(condition: object, fault: str) -> None:
    """Refuse the node unless `condition` holds. `fault` completes a sentence that begins with the node."""
    if not condition:
        raise InvalidNode(fault)


def normalize_axis(axis: int, rank: int) -> int:
    """Check an axis that may count from the end, and return it counted from the start."""
    require(-rank <= axis < rank, f"has the axis {axis}, which is out of range for a tensor of rank {rank}")
    return axis % rank


def require_same_size(*values: Value) -> None:
    require(len({value.size for value in values}) == 1, "needs inputs of one size")


@dataclass(frozen=True)
class Rule:
    """The shape rule of one operator."""

    infer: Callable[..., Value | list[Value]]  # It is called as `infer(node, *inputs)`, and may omit the last outputs.
    inputs: tuple[int, int] = (1, 1)  # The smallest and the largest number of inputs.
    outputs: tuple[int, int] = (1, 1)  # The smallest and the largest number of outputs.
    floats: tuple[int, ...] | range = ()  # The positions of the inputs that the kernel reads as floats.
    reads_indices: bool = False  # Whether `infer` looks at which tensors the node has, and not only at their values.

    def apply(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        """Return the node's outputs, or None if they depend on something unknown. Raises InvalidNode."""
        require(self.inputs[0] <= len(inputs) <= self.inputs[1], f"has {len(inputs)} inputs")
        require(self.outputs[0] <= len(node.outputs) <= self.outputs[1], f"has {len(node.outputs)} outputs")
        for position, value in enumerate(inputs):
            # Fully quantized nodes compute on integers.
            if position in self.floats and not node.quantization:
                require(value.type is None or value.type in _FLOAT_TYPES, f"needs floats as input {position}")
        try:
            outputs = self.infer(node, *inputs)
        except _UnknownUntilRun:
            return None
        return outputs if isinstance(outputs, list) else [outputs]
