"""What the ONNX, TFLite and C backends share to turn the compiler's graph into a `Program`.

Each backend subclasses `Builder`, and gives it an *emitter* for each operator. An emitter is called as
`emitter(builder, y, *y.inputs)`, where `y` is the graph's value to compute. Either it adds nodes and returns the tensor
that holds `y`, or it returns an equal value made of other operators, which is then emitted instead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import decompositions
from mslite_train.compiler.backends.program import Node, Program, Tensor
from mslite_train.compiler.ir import (
    BOOL,
    FLOAT,
    INT,
    Array,
    DType,
    Graph,
    Op,
    Shape,
    Value,
    ancestors,
    literal,
    scope,
)
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes.folding import evaluate_lazily
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.errors import ModelError

T = TypeVar("T")
Emitter: TypeAlias = Callable[..., "Tensor | Value"]


class Builder:
    """Collects the nodes of a program. `builder[x]` is the tensor of the value `x`, which is emitted on first use.

    While an emitter runs, `layer` has the bias and the activation that it must apply after its operator, and `result`
    is the value that comes out after both.
    """

    emitters: ClassVar[Mapping[Op, Emitter]]
    format_name: ClassVar[str]
    layer: FusedLayer
    result: Value

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.has_static_sizes = not graph.dimensions.examples
        self.nodes: list[Node] = []
        self.tensors: dict[Value, Tensor] = {}
        self.cache: dict[object, Any] = {}  # What emitters have derived from constants that several nodes may read.

    def build(self, layers: Mapping[Value, FusedLayer] | None = None) -> Program:
        """Emit the whole graph. `layers` says which operators are fused, by their last value."""
        self.result = self.graph.inputs[0]  # A placeholder, for the nodes that are added outside any emitter.
        self.layer = FusedLayer(self.result)
        inputs = [self.input(x) for x in self.graph.inputs]
        if layers is None:
            layers = fuse_layers(self.graph)
        for y, layer in layers.items():
            self._emit_layer(y, layer)
        outputs: list[Tensor] = []
        for name, y in self.graph.outputs.items():
            tensor = self.output(y)
            if tensor.data is not None or tensor.size_constant or tensor in inputs or tensor in outputs:
                tensor = self.copy(tensor)  # Each output must be a computed tensor with a name of its own.
            tensor.name = name
            outputs.append(tensor)
        return Program(inputs, outputs, self.nodes).pruned()

    def stored_dtype(self, x: Value) -> DType:
        """Return the type that `x` has in the file."""
        if x.quant_params:
            return x.quant_params.dtype
        return {"f": FLOAT, "b": BOOL}.get(x.dtype.kind, INT)

    def copy(self, x: Tensor) -> Tensor:
        """Add a node whose result equals `x`."""
        raise NotImplementedError

    def decompose(self, y: Value) -> Value | None:
        """Return an equal value of other operators, if the format's own does not take `y`'s types or rank."""
        if y.op is ops.matmul and y.dtype.kind != "f":
            return decompositions.through_floats(y)
        return None

    def input(self, x: Value) -> Tensor:
        """Return the tensor that the file's users fill for the graph's input `x`."""
        self.tensors[x] = Tensor(x.shape, self.stored_dtype(x), x.name, quant_params=x.quant_params)
        return self.tensors[x]

    def output(self, y: Value) -> Tensor:
        """Return the tensor that the file's users read for the graph's output `y`."""
        return self[y]

    def constant(self, x: Value, data: Array) -> Tensor:
        """Return the tensor for `x`, which depends on no input and evaluates to `data`."""
        dtype = self.stored_dtype(x)
        if x.quant_params:
            data = x.quant_params.quantize(data)
        elif dtype.kind == "i" and data.dtype != dtype and data.itemsize > 2:
            # `integers.py` has made sure that saturating changes no result.
            data = np.asarray(data.astype(object).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
        with np.errstate(over="ignore"):
            return Tensor(x.shape, dtype, x.name, data.astype(dtype, copy=False), x.quant_params, x)

    def transposed(self, x: Value, order: Shape) -> Value:
        """Return weights with their axes in `order`. A constant stays a constant, with its quantization parameters."""
        if x.data is None:
            return ops.permute(x, order)
        quant_params = x.quant_params
        if quant_params and quant_params.axis is not None:
            quant_params = replace(quant_params, axis=order.index(quant_params.axis))
        data = x.data.transpose(order)
        return self.shared((x, order), replace(x, shape=data.shape, data=data, quant_params=quant_params))

    def shared(self, key: object, constant: T) -> T:
        """Return the first constant that was given for `key`, so that the file stores it once."""
        first: T = self.cache.setdefault(key, constant)
        return first

    def __getitem__(self, x: Value) -> Tensor:
        if x not in self.tensors:
            if not _is_computed(x):
                self.tensors[x] = self.constant(x, evaluate_lazily(x))
            for y in ancestors([x], self.tensors):
                if y not in self.tensors and _is_computed(y):
                    self._emit_layer(y, FusedLayer(y))
        return self.tensors[x]

    def node(self, op: str, *inputs: Tensor | Value, like: Tensor | Value | None = None, **attrs: Any) -> Tensor:
        """Add a node, and return its output. That has the shape, type and quantization of `like`, or of `result`."""
        return self.multi_output_node(op, inputs, [like or self.result], **attrs)[0]

    def multi_output_node(
        self, op: str, inputs: Sequence[Tensor | Value], likes: Sequence[Tensor | Value], **attrs: Any
    ) -> list[Tensor]:
        """Add a node, and return its outputs, which have the shapes, types and quantization of `likes`."""
        tensors = [x if isinstance(x, Tensor) else self[x] for x in inputs]
        outputs = []
        for like in likes:
            dtype = like.dtype if isinstance(like, Tensor) else self.stored_dtype(like)
            outputs.append(Tensor(like.shape, dtype, quant_params=like.quant_params))
        self.nodes.append(Node(op, tensors, outputs, attrs, self.layer.core.layer))
        return outputs

    def result_of_node(self, y: Value, emit_node: Callable[[], Sequence[Tensor]], key: Hashable = None) -> Tensor:
        """Return the tensor of `y`, one of several results. `emit_node` gives them all, and runs once for the node.

        The node is known by `key`, or else by its operator, inputs and attributes.
        """
        key = key or ops.node_key(y, y.inputs)
        if key not in self.cache:
            self.cache[key] = emit_node()
        result: Tensor = self.cache[key][y.attrs["of"]]
        return result

    def _emit_layer(self, y: Value, layer: FusedLayer) -> None:
        """Emit `layer`, whose last value is `y`. Calls nest, because an emitter may ask for values of its own."""
        core = layer.core
        assert core.op
        if core.op in (ops.size_list, ops.iota):
            self.tensors[y] = Tensor(y.shape, self.stored_dtype(y), size_constant=y)
            return
        if core.op not in self.emitters:
            unsupported = core.attrs.get("node", core)
            raise ModelError(f"it has the {unsupported}, for which {self.format_name} has no form")
        outer = self.layer, self.result
        self.layer = layer
        self.result = y
        with scope(core.layer):
            emitted = self.decompose(core) or self.emitters[core.op](self, core, *core.inputs)
            if isinstance(emitted, Value):
                if layer.bias:
                    emitted = emitted + layer.bias
                if layer.activation:
                    emitted = layer.activation(emitted)
                emitted = self[emitted]
        emitted.name = emitted.name or y.name
        self.tensors[y] = emitted
        self.layer, self.result = outer


def _is_computed(x: Value) -> bool:
    """Whether the file has to compute `x`, since it depends on the inputs or on their sizes."""
    if x.depends_on_inputs or x.is_size_constant:
        return True
    return any(y.op and is_dynamic([y.shape, *y.attrs.values()]) for y in ancestors([x]))


def compact_operand(x: Value, y: Value) -> Value:
    """Return the operand `x` of the element-wise `y`, with a literal cut to size 1 along each axis where it repeats.

    An axis is only cut if an operand that is no literal has its full size, so that broadcasting restores it.
    """
    data = x.literal_data
    if data is None and not x.is_size_constant:
        return x
    other_shapes = (other.shape for other in y.inputs if other.literal_data is None and not other.is_size_constant)
    shape_of_others = ops.broadcast_shape((1,) * y.rank, *other_shapes)
    if data is None:
        fill = x.fill_value
        if fill is not None and ops.broadcast_shape(shape_of_others, x.shape) == shape_of_others:
            return literal(np.full((1,) * x.rank, fill), x.dtype)
        is_covered = x.op is ops.broadcast and ops.broadcast_shape(shape_of_others, x.inputs[0].shape) == y.shape
        return x.inputs[0] if is_covered else x
    for axis in range(-x.rank, 0):
        if data.shape[axis] > 1 and data.shape[axis] == shape_of_others[axis]:
            first = data.take([0], axis)
            if (data == first).all():
                data = first
    return x if data is x.literal_data else Value(data.shape, data.dtype, x.role, data=data)


def slice_sizes(crop: Value) -> list[int]:
    """Return the sizes of a crop, with -1 for a dynamic one that reaches the end of its axis and so needs no nodes."""
    lengths = [crop.inputs[0].shape[axis] for axis in crop.attrs["axes"]]
    parts = zip(crop.attrs["starts"], crop.attrs["sizes"], lengths, strict=True)
    return [-1 if is_dynamic(size) and start + size == length else size for start, size, length in parts]


def elementwise_emitter(op: str, **attrs: Any) -> Emitter:
    """Return an emitter that adds the one node `op`, with the value's own attributes and `attrs`."""
    return lambda builder, y, *inputs: builder.node(op, *(compact_operand(x, y) for x in inputs), **y.attrs, **attrs)


def extremum_emitter(for_numbers: str, for_booleans: str) -> Emitter:
    """Return an emitter for a maximum or a minimum, which the graph also uses as logical or and logical and."""

    def emit(builder: Builder, y: Value, *inputs: Value) -> Tensor | Value:
        return elementwise_emitter(for_booleans if y.dtype == BOOL else for_numbers)(builder, y, *inputs)

    return emit


def decomposing_emitter(decomposition: Callable[..., Value]) -> Emitter:
    """Return an emitter that replaces the value by `decomposition(y, *inputs)`."""
    return lambda builder, y, *inputs: decomposition(y, *inputs)
