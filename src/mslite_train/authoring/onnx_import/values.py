"""What an ONNX value is while the model is rewritten.

ONNX has channels first and the kernels have them last. So a tensor carries the order in which its axes are stored, and
is transposed only for an operator that needs another. Truth values are stored as float32, and integers as int32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from mslite_train.errors import ModelError
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import DTYPES, FLOAT32, INT32
from mslite_train.msfile.structure import Shape

REAL = np.dtype(np.float32)
TRUTH = np.dtype(bool)
Order: TypeAlias = tuple[int, ...]


class Delegate(Exception):
    """The rule leaves this node to MindSpore Lite's converter."""


@dataclass(frozen=True)
class Placed:
    """A tensor of the new graph, whose axis `n` is the ONNX value's axis `order[n]`. `shape` is the ONNX value's."""

    index: int
    order: Order
    shape: Shape
    dtype: np.dtype[Any]

    @staticmethod
    def of(b: Builder, index: int, order: Iterable[int], dtype: np.dtype[Any] = REAL) -> Placed:
        axes = tuple(order)
        return Placed(index, axes, tuple(b.shape(index)[axes.index(axis)] for axis in range(len(axes))), dtype)

    @staticmethod
    def plain(b: Builder, index: int, dtype: np.dtype[Any] = REAL) -> Placed:
        return Placed.of(b, index, range(len(b.shape(index))), dtype)

    @property
    def is_plain(self) -> bool:
        return list(self.order) == sorted(self.order)


@dataclass(eq=False)
class Weight:
    """A parameter, or a batch norm's statistic. It is stored once, in the layout that its first reader wants."""

    name: str
    array: NDArray[Any]
    dtype: np.dtype[Any] = REAL
    stored: dict[Builder, Placed] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        return self.array.shape


# An array is a value that is known now and never trained.
Term: TypeAlias = Placed | Weight | NDArray[Any]


def stored_type(dtype: np.dtype[Any]) -> int:
    return INT32 if dtype.kind in "iu" else FLOAT32


def settle(b: Builder, term: Term) -> Placed:
    """The term as a tensor, in whatever order it has."""
    if isinstance(term, Placed):
        return term
    if isinstance(term, np.ndarray):
        return Placed.plain(b, place(b, term), term.dtype)
    if b not in term.stored:
        term.stored[b] = Placed.plain(b, b.constant(term.name, term.array))
    return term.stored[b]


def place(b: Builder, term: Term, order: Sequence[int] | None = None) -> int:
    """The term's tensor with its axes in that order. A term with fewer axes gets the new ones that it needs."""
    rank = len(term.shape)
    order = range(rank) if order is None else order
    missing = len(order) - rank
    # Leading axes of size one are implied by broadcasting.
    axes = [axis - missing for axis in order]
    axes = axes[next((at for at, axis in enumerate(axes) if axis >= 0), len(axes)) :]
    own, new = [axis for axis in axes if axis >= 0], [at for at, axis in enumerate(axes) if axis < 0]
    if isinstance(term, np.ndarray):
        if not term.size:
            raise ModelError("an input is empty")
        limited = term.clip(-(2**31) + 1, 2**31 - 1) if term.dtype == np.int64 else term
        with np.errstate(over="ignore"):
            return b.literal(np.expand_dims(np.transpose(limited, own), new).astype(DTYPES[stored_type(term.dtype)]))
    placed = settle(b, term)
    return b.unsqueeze(b.transpose(placed.index, map(placed.order.index, own)), new)


def shared_order(terms: Sequence[Term]) -> Order:
    """The order in which to combine terms: that of the largest computed one."""
    rank = max(len(term.shape) for term in terms)
    full = [term for term in terms if isinstance(term, Placed) and len(term.shape) == rank]
    return max(full, key=lambda term: np.prod(term.shape)).order if full else tuple(range(rank))


class Call:
    """One ONNX node with its inputs. None stands for an optional input that is left out."""

    def __init__(self, b: Builder, node: onnx.NodeProto, inputs: list[Term | None], opset: int) -> None:
        self.b, self.node, self.inputs, self.opset = b, node, inputs, opset
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        self.attrs: dict[str, Any] = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()
        }

    @property
    def terms(self) -> list[Term]:
        return [term for term in self.inputs if term is not None]

    @property
    def x(self) -> Placed:
        return settle(self.b, self.terms[0])

    def optional(self, position: int) -> Term | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def numbers(self, position: int, attribute: str = "", default: Iterable[Any] = ()) -> list[Any]:
        """A list that newer opsets give as an input and older ones as an attribute."""
        term = self.optional(position)
        if isinstance(term, Placed):
            raise ModelError(f"input {position} depends on the data, and it has to be a constant")
        given = term.array if isinstance(term, Weight) else term
        found = self.attrs.get(attribute, list(default)) if given is None else given
        return list(np.ravel(found).tolist())

    def axis(self, default: int) -> int:
        return range(len(self.terms[0].shape))[int(self.attrs.get("axis", default))]

    def like(self, x: Placed, index: int) -> Placed:
        return Placed.of(self.b, index, x.order, x.dtype)


Rule: TypeAlias = Callable[[Call], Term | list[Term]]
