"""A `Program` is a model in the operators of one file format, before it is serialized.

Each backend's `emit` turns the compiler's graph into a program, and its `write` turns the program into a file's pieces.
In between, `runtime_sizes.py` adds the nodes that compute dynamic sizes, and takes those sizes out of the shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler.ir import FLOAT, INT, Array, DType, Graph, QuantParams, Shape, Value, literal
from mslite_train.compiler.ir.sizes import is_dynamic

Labels: TypeAlias = tuple[str | None, ...]  # A name for each dynamic axis, and None for each static one.


@dataclass(eq=False)
class Tensor:
    """A tensor of the file. A constant has `data`, which for a large weight may be a `LazyArray`."""

    shape: Shape
    dtype: DType
    name: str = ""
    data: Array | None = None
    quant_params: QuantParams | None = None
    value: Value | None = None  # The graph's constant that this tensor stores, if any.
    size_constant: Value | None = None  # The list of sizes or the range that it stands for, until nodes compute it.
    labels: Labels = ()
    is_variable: bool = False  # Whether the node that reads it also writes it, for the next call.
    backend_data: Any = None  # What a backend's `emit` passes on to its `write`.


ABSENT = Tensor((0,), FLOAT)  # It stands for an optional input that a node leaves out.


@dataclass(eq=False)
class Node:
    """`op` and `attrs` are in the terms of the file format. `name` is that of the layer that the node belongs to."""

    op: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    intermediates: Sequence[Tensor] = ()  # In TFLite, they only hold the quantization parameters of its inner results.


@dataclass(frozen=True)
class Program:
    """`nodes` are in the order in which they run."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[Node]
    backend_data: Any = None  # What a backend's `emit` passes on to its `write`.
    # If it streams, that many of the last inputs are its state, and as many of the last outputs the next state.
    state_count: int | None = None
    # The state that a .tflite file keeps inside: the name of each such input, with that of its next value.
    variables: Mapping[str, str] = field(default_factory=dict)
    graph: Graph | None = None  # The graph that an export has translated into it.

    def pruned(self) -> Program:
        """Return the program without the nodes that no output depends on."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=kept[::-1])

    def tensors(self) -> list[Tensor]:
        """Return each tensor once: the inputs, the outputs, and then the others in the order of their first use."""
        used = (x for node in self.nodes for x in (*node.inputs, *node.outputs, *node.intermediates))
        return list(dict.fromkeys((*self.inputs, *self.outputs, *used)))


def constant_tensor(numbers: Any, dtype: Any = None, quant_params: QuantParams | None = None) -> Tensor:
    """Return a tensor with those numbers, which may be dynamic sizes."""
    if is_dynamic(numbers):
        sizes = literal(numbers, INT)
        return Tensor(sizes.shape, np.dtype(dtype), size_constant=sizes)
    data = np.asarray(numbers, dtype)
    return Tensor(data.shape, data.dtype, data=data, quant_params=quant_params)


def merge_equal_constants(program: Program) -> Program:
    """Return the program with one tensor for each set of equal constants. Those with a name stay separate."""
    first_by_content: dict[object, Tensor] = {}

    def first_equal(x: Tensor) -> Tensor:
        if x.data is None or x.name:
            return x
        return first_by_content.setdefault((x.dtype, x.shape, x.quant_params, x.data.tobytes()), x)

    nodes = [replace(node, inputs=[first_equal(x) for x in node.inputs]) for node in program.nodes]
    return replace(program, nodes=nodes)


def with_ports_cast(
    program: Program, dtype: DType, new_dtypes: Mapping[str, str], cast: Callable[[Tensor, Tensor], Node]
) -> Program:
    """Give the named inputs and outputs that have `dtype` new types. `cast(x, y)` returns a node that converts one."""
    retyped = {
        x: replace(x, dtype=np.dtype(new_dtypes[x.name]))
        for x in (*program.inputs, *program.outputs)
        if x.dtype == dtype and x.name in new_dtypes
    }
    before = [cast(retyped[x], x) for x in program.inputs if x in retyped]
    after = [cast(y, retyped[y]) for y in program.outputs if y in retyped]
    inputs, outputs = ([retyped.get(x, x) for x in side] for side in (program.inputs, program.outputs))
    return replace(program, inputs=inputs, outputs=outputs, nodes=[*before, *program.nodes, *after])


def unique_names(requests: Iterable[tuple[Any, str]]) -> dict[Any, str]:
    """Return a distinct name for each object, given pairs of an object and its preferred name.

    The first to ask for a name gets it, and later ones get `name_1`, `name_2` and so on.
    """
    names: dict[Any, str] = {}
    last_suffix: dict[str, int] = {}  # It has an entry for each name that is taken.
    for owner, preferred in requests:
        if owner in names:
            continue
        name = preferred
        while name in last_suffix:
            last_suffix[preferred] += 1
            name = f"{preferred}_{last_suffix[preferred]}"
        names[owner] = name
        last_suffix[name] = 0
    return names
