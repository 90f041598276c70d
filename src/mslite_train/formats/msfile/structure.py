"""A .ms file as plain objects. Nodes and graphs refer to tensors by their position in `Graph.tensors`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.flatbuffer import Later, Table, layout
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, TYPE_CODES, Format, TensorKind
from mslite_train.formats.msfile.operators import ATTRIBUTES

Shape: TypeAlias = tuple[int, ...]
ELIDED = memoryview(b"\0")  # The data of a constant whose numbers are kept elsewhere.


@dataclass(frozen=True)
class Tensor:
    """For a computed tensor, `shape` and `type` are only hints: the runtime works them out again.

    A constant with `later` has ELIDED data, and gets its bytes only as the file is written.
    """

    name: str
    shape: Shape = ()
    type: int = FLOAT32
    data: memoryview | None = None
    kind: int = TensorKind.COMPUTED
    format: int = Format.NHWC
    quantization: tuple[Table, ...] | None = None
    clusters: tuple[float, ...] | None = None
    huffman: bool = False
    compression: int = 0
    external: tuple[Table, ...] | None = None
    ref_count: int = 0
    offset: int = 0
    later: Later | None = None

    @property
    def constant(self) -> bool:
        return bool(self.data)

    @property
    def packed(self) -> bool:
        """Whether `data` is something other than one value per element."""
        odd_width = any(entry["bits"] not in (8, 16, 32) for entry in self.quantization or ())
        return self.huffman or bool(self.compression) or odd_width or self.type not in DTYPES

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def named(self, name: str) -> Tensor:
        """Faster than `replace`."""
        return self if name == self.name else Tensor(name, *[*vars(self).values()][1:])

    def array(self) -> NDArray[Any]:
        """A constant's value, not copied."""
        if self.later:
            return self.later.array
        return np.frombuffer(self.data or b"", DTYPES[self.type], self.size).reshape(self.shape)

    def holding(self, value: NDArray[Any], *, lazily: bool = False) -> Tensor:
        """This tensor as a plain constant with that value, which is not copied if it is contiguous."""
        later = Later(value) if lazily and value.nbytes >= 2**16 and not value.flags.c_contiguous else None
        data = ELIDED if later else Later(value).data()
        same_type = self.type == TYPE_CODES[value.dtype]
        plain = self if same_type else Tensor(self.name, type=TYPE_CODES[value.dtype], format=self.format)
        return replace(plain, shape=value.shape, data=data, later=later, kind=TensorKind.CONSTANT)


@cache
def _defaults(op: str) -> Table:
    return {item.name: item.default for item in layout(ATTRIBUTES[op])}


@dataclass(frozen=True)
class Node:
    """`attrs` gets every attribute of the operator: the default of one that is left out, or None for a list.

    Nodes may share one such dict.
    """

    name: str
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: Table = field(default_factory=dict)
    quantization: int = 0
    device: int = -1

    def __post_init__(self) -> None:
        if self.attrs.keys() == (defaults := _defaults(self.op)).keys():
            return
        if unknown := self.attrs.keys() - defaults.keys():
            raise TypeError(f"{self.op} has no attribute {sorted(unknown)}")
        object.__setattr__(self, "attrs", defaults | self.attrs)

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"


@dataclass(frozen=True)
class Subgraph:
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[int, ...]
    tensors: tuple[int, ...]


@dataclass(frozen=True)
class Graph:
    """Without `subgraphs`, the file gets the one that lists everything."""

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    subgraphs: tuple[Subgraph, ...] = ()
    name: str = ""
    version: str = "MindSpore Lite 2.0.0"
    framework: int = 3
    pool_size: int = 0
    obfuscated: bool = False
    obfuscation: memoryview | None = None

    def producers(self) -> dict[int, Node]:
        return {output: node for node in self.nodes for output in node.outputs}

    def ancestors(self, wanted: Iterable[int]) -> list[Node]:
        """The nodes that those tensors depend on, in file order."""
        needed, found = set(wanted), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                found.append(node)
        return found[::-1]

    def edited(self, tensors: Iterable[Tensor], nodes: Iterable[Node] | None = None) -> Graph:
        """A graph without control flow, with other tensors and perhaps other nodes."""
        return replace(self, tensors=tuple(tensors), nodes=self.nodes if nodes is None else tuple(nodes), subgraphs=())
