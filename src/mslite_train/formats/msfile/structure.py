"""The contents of a .ms file as immutable records, which `reader` builds and `writer` stores.

Nodes and graphs refer to a tensor by its index in `Graph.tensors`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.flatbuffer import Table, layout
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, TYPE_CODES, Format, TensorKind
from mslite_train.formats.msfile.operators import ATTRIBUTES
from mslite_train.formats.pieces import DeferredBytes, array_bytes, piece_of

Shape: TypeAlias = tuple[int, ...]
ELIDED = memoryview(b"\0")  # The `data` of a constant whose values are kept elsewhere. It is compared by identity.


@dataclass(frozen=True, slots=True)
class Tensor:
    """An input, a constant or a node's result. For a result, `shape` and `type` are only hints to the runtime."""

    name: str
    shape: Shape = ()  # A dynamic dimension is -1.
    type: int = FLOAT32
    data: memoryview | None = None  # Only a constant has any.
    kind: int = TensorKind.COMPUTED
    format: int = Format.NHWC
    quantization: tuple[Table, ...] | None = None  # The quantization parameters: one set, or one for each channel.
    clusters: tuple[float, ...] | None = None  # The centroids of a weight that was quantized by clustering.
    huffman: bool = False  # Whether `data` is Huffman-coded.
    compression: int = 0  # How else `data` is compressed, or 0.
    external: tuple[Table, ...] | None = None  # Where the data is, if it is in another file.
    ref_count: int = 0  # This field and the next are only carried through.
    offset: int = 0
    deferred: DeferredBytes | None = None  # A value that becomes bytes only as the file is written. `data` is ELIDED.

    @property
    def is_constant(self) -> bool:
        return bool(self.data)

    @property
    def is_packed(self) -> bool:
        """Whether `data` is compressed or bit-packed, or of a type that NumPy lacks, so that `array` cannot read it."""
        is_bit_packed = any(entry["bits"] not in (8, 16, 32) for entry in self.quantization or ())
        return self.huffman or bool(self.compression) or is_bit_packed or self.type not in DTYPES

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_name(self, name: str) -> Tensor:
        """Return this tensor under another name. This is faster than `dataclasses.replace`."""
        if name == self.name:
            return self
        _, *other_fields = tensor_fields(self)
        return Tensor(name, *other_fields)

    def with_shape(self, shape: Shape) -> Tensor:
        """Return this tensor with another shape. This is faster than `dataclasses.replace`."""
        if shape == self.shape:
            return self
        name, _, *other_fields = tensor_fields(self)
        return Tensor(name, shape, *other_fields)

    def array(self) -> NDArray[Any]:
        """Return a constant's value, without copying it."""
        if self.deferred:
            return self.deferred.array
        return np.frombuffer(self.data or b"", DTYPES[self.type], self.size).reshape(self.shape)

    def with_value(self, value: NDArray[Any], *, lazily: bool = False) -> Tensor:
        """Return this tensor as a constant with that value. If the dtype changes, quantization parameters are dropped.

        A contiguous array is not copied. With `lazily`, the bytes of any other large one are made only on writing.
        """
        piece = piece_of(value) if lazily else array_bytes(value)
        data, deferred = (ELIDED, piece) if isinstance(piece, DeferredBytes) else (piece, None)
        type_code = TYPE_CODES[value.dtype]
        template = self if type_code == self.type else Tensor(self.name, type=type_code, format=self.format)
        return replace(template, shape=value.shape, data=data, deferred=deferred, kind=TensorKind.CONSTANT)


tensor_fields = operator.attrgetter(*(item.name for item in fields(Tensor)))  # Returns all their values, in order.


@cache
def _default_attributes(op: str) -> Table:
    return {item.name: item.default for item in layout(ATTRIBUTES[op])}


@dataclass(frozen=True, slots=True)
class Node:
    """One use of an operator.

    `attrs` always has every attribute of the operator: one that is left out gets its default, or None if it is a list.
    Nodes may share this dict, so it must not be changed in place.
    """

    name: str
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: Table = field(default_factory=dict)
    quantization: int = 0  # A value of `enums.Quantization`.
    device: int = -1  # The kind of device that the node asks for, or -1 for any.

    def __post_init__(self) -> None:
        defaults = _default_attributes(self.op)
        if self.attrs.keys() == defaults.keys():
            return
        if unknown := self.attrs.keys() - defaults.keys():
            raise TypeError(f"{self.op} has no attribute {sorted(unknown)}")
        object.__setattr__(self, "attrs", defaults | self.attrs)

    def with_tensors(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Node:
        """Return this node with other inputs and outputs. This is faster than `dataclasses.replace`."""
        return Node(self.name, self.op, inputs, outputs, self.attrs, self.quantization, self.device)

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"


@dataclass(frozen=True)
class Subgraph:
    """The main graph, or the body of a branch or a loop. Nodes and tensors are indices into those of the `Graph`."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[int, ...]
    tensors: tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    """A whole model."""

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Only a model with control flow has several. If there is none, the writer adds one that lists everything.
    subgraphs: tuple[Subgraph, ...] = ()
    name: str = ""  # The files of this package keep their manifest here.
    version: str = "MindSpore Lite 2.0.0"
    framework: int = 3  # The converter's number for the source's format. 3 is MindSpore.
    pool_size: int = 0  # This field and `obfuscation` are only carried through.
    obfuscated: bool = False
    obfuscation: memoryview | None = None

    def producers(self) -> dict[int, Node]:
        """Return the node that computes each tensor, by the tensor's index."""
        return {output: node for node in self.nodes for output in node.outputs}

    def ancestors(self, tensors: Iterable[int]) -> list[Node]:
        """Return the nodes that those tensors depend on, in file order."""
        needed = set(tensors)
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]

    def edited(self, tensors: Iterable[Tensor], nodes: Iterable[Node] | None = None) -> Graph:
        """Return a copy with other tensors, and perhaps other nodes. It drops the subgraphs, and so control flow."""
        return replace(self, tensors=tuple(tensors), nodes=self.nodes if nodes is None else tuple(nodes), subgraphs=())
