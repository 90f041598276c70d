"""A model in the operators of a format, before it is laid out as a file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, DType, Graph, Op, QuantParams, Shape, Value, ancestors, evaluate, scope
from mslite_train.compiler.passes.layers import Layer, layers_of
from mslite_train.errors import ModelError

T = TypeVar("T")
Labels: TypeAlias = tuple[str | None, ...]  # A name for each open axis, and None for the others.
# Takes the builder, a value and its inputs. It gives the value's tensor, or an equal value of other operators.
Kernel: TypeAlias = Callable[..., "Tensor | Value"]


@dataclass(eq=False)
class Tensor:
    """`value` is the constant that it stores, if any. `native` is for the backend's own use."""

    shape: Shape
    dtype: DType
    name: str = ""
    data: Array | None = None
    quant_params: QuantParams | None = None
    value: Value | None = None
    labels: Labels = ()
    native: Any = None


@dataclass(eq=False)
class Node:
    op: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""


class Sizes(Enum):
    """Which of the sizes in a graph its file is to hold for."""

    FIXED = auto()
    OPEN_BATCH = auto()
    OPEN = auto()


@dataclass(frozen=True)
class Program:
    """`notes` are for the backend's own use."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[Node]
    notes: Any = None

    def pruned(self) -> Program:
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=nodes[::-1])

    def tensors(self) -> list[Tensor]:
        """The inputs and outputs come first."""
        inner = (x for node in self.nodes for x in (*node.inputs, *node.outputs))
        return list(dict.fromkeys((*self.inputs, *self.outputs, *inner)))


def holding(numbers: Any, dtype: Any = None, quant_params: QuantParams | None = None) -> Tensor:
    data = np.asarray(numbers, dtype)
    return Tensor(data.shape, data.dtype, data=data, quant_params=quant_params)


def constants_once(program: Program) -> Program:
    """Equal constants without a name become one."""
    seen: dict[object, Tensor] = {}

    def first(x: Tensor) -> Tensor:
        return (
            x if x.data is None or x.name else seen.setdefault((x.dtype, x.shape, x.quant_params, x.data.tobytes()), x)
        )

    return replace(program, nodes=[replace(node, inputs=[*map(first, node.inputs)]) for node in program.nodes])


def unique_names(wishes: Iterable[tuple[Any, str]]) -> dict[Any, str]:
    """Of two that want one name, the first gets it."""
    names: dict[Any, str] = {}
    taken: dict[str, int] = {}
    for owner, wish in wishes:
        if owner not in names:
            name = wish
            while name in taken:
                taken[wish] += 1
                name = f"{wish}_{taken[wish]}"
            names[owner], taken[name] = name, 0
    return names


def compact(x: Value, y: Value) -> Value:
    """An operand of the element-wise `y`. A literal need not repeat itself along an axis that another operand has."""
    if (data := x.literal_data) is None:
        return x
    others = np.broadcast_shapes((1,) * y.rank, *(other.shape for other in y.inputs if other.literal_data is None))
    for axis in range(-x.rank, 0):
        if data.shape[axis] == others[axis] > 1 and (data == (first := data.take([0], axis))).all():
            data = first
    return x if data is x.literal_data else Value(data.shape, data.dtype, x.role, data=data)


class Builder:
    """Turns a graph into a Program. While a kernel runs, `layer` has the bias and the activation that it must apply."""

    kernels: ClassVar[Mapping[Op, Kernel]]
    format_name: ClassVar[str]

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self.sizes, self.nodes = graph, sizes, list[Node]()
        self.made: dict[object, Any] = {}  # What kernels have made for a constant that several nodes may read.
        self.tensors: dict[Value, Tensor] = {}

    def stored_dtype(self, x: Value) -> DType:
        raise NotImplementedError

    def copy(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def composed(self, y: Value) -> Value | None:
        """An equal value, where the operator's kernel does not take these types or this many axes."""
        raise NotImplementedError

    def input(self, x: Value) -> Tensor:
        """The tensor that the file's users fill."""
        self.tensors[x] = Tensor(x.shape, self.stored_dtype(x), x.name, quant_params=x.quant_params)
        return self.tensors[x]

    def constant(self, x: Value, data: Array) -> Tensor:
        dtype = self.stored_dtype(x)
        if x.quant_params:
            data = x.quant_params.quantize(data)
        elif dtype.kind == "i" and data.dtype != dtype:  # The pass for integers has made sure that this does no harm.
            data = data.astype(object).clip(np.iinfo(dtype).min, np.iinfo(dtype).max) if data.itemsize > 2 else data
        with np.errstate(over="ignore"):
            return Tensor(x.shape, dtype, x.name, np.asarray(data, dtype), x.quant_params, x)

    def transposed(self, x: Value, order: Shape) -> Value:
        """Weights in a kernel's order. A constant stays one, with its grid."""
        if x.data is None:
            return ops.permute(x, order)
        quant_params = x.quant_params and replace(
            x.quant_params, axis=None if x.quant_params.axis is None else order.index(x.quant_params.axis)
        )
        return self.once(
            (x, order), replace(x, shape=(data := x.data.transpose(order)).shape, data=data, quant_params=quant_params)
        )

    def once(self, key: object, made: T) -> T:
        first: T = self.made.setdefault(key, made)
        return first

    def output(self, y: Value) -> Tensor:
        """The tensor that the file's users read."""
        return self[y]

    def __getitem__(self, x: Value) -> Tensor:
        if x not in self.tensors:
            if not x.depends_on_inputs:
                self.tensors[x] = self.constant(x, evaluate([x], {})[0])
            for y in ancestors([x], self.tensors):
                if y.depends_on_inputs and y not in self.tensors:
                    self._add(y, Layer(y))
        return self.tensors[x]

    def node(self, op: str, *inputs: Tensor | Value, like: Tensor | Value | None = None, **attrs: Any) -> Tensor:
        """The result is like the value whose kernel runs, unless `like` is given."""
        like, name = like or self.result, self.layer.core.layer
        read = [x if isinstance(x, Tensor) else self[x] for x in inputs]
        y = Tensor(
            like.shape,
            like.dtype if isinstance(like, Tensor) else self.stored_dtype(like),
            quant_params=like.quant_params,
        )
        self.nodes.append(Node(op, read, [y], attrs, name))
        return y

    def _add(self, y: Value, layer: Layer) -> None:
        core, outer = layer.core, dict(vars(self))
        assert core.op
        self.layer, self.result = layer, y
        with scope(core.layer):
            if core.op not in self.kernels:
                what = f"{core.attrs['node']}" if "node" in core.attrs else f"{core}"
                raise ModelError(f"it has the {what}, for which {self.format_name} has no form")
            made = self.composed(core) or self.kernels[core.op](self, core, *core.inputs)
            if isinstance(made, Value):
                made = made + layer.bias if layer.bias else made
                made = self[layer.activation(made) if layer.activation else made]
        made.name = made.name or y.name
        self.tensors[y] = made
        vars(self).update(outer)

    def build(self, layers: Mapping[Value, Layer] | None = None) -> Program:
        self.layer, self.result = Layer(self.graph.inputs[0]), self.graph.inputs[0]
        inputs, outputs = [self.input(x) for x in self.graph.inputs], list[Tensor]()
        for y, layer in (layers_of(self.graph) if layers is None else layers).items():
            self._add(y, layer)
        for name, y in self.graph.outputs.items():
            end = self.output(y)
            outputs.append(self.copy(end) if end.data is not None or end in (*inputs, *outputs) else end)
            outputs[-1].name = name
        return Program(inputs, outputs, self.nodes).pruned()
