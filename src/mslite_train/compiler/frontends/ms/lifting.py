"""Lifts the nodes of a .ms graph into the compiler's graph, each by its rule in `rules.py`.

A node that no rule covers becomes an opaque `ops.native` value, which the .ms backend writes back as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.ms.rules import RULES, UnsupportedVariant, apply_activation
from mslite_train.compiler.ir import (
    BOOL,
    FLOAT,
    INT,
    Array,
    DType,
    Role,
    Shape,
    Value,
    constant,
    evaluate,
    literal,
    scope,
)
from mslite_train.compiler.ir.sizes import Size, StaticSizeError
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES, TYPE_CODES, Quantization
from mslite_train.formats.msfile.manifest import MANIFEST_PREFIX, Manifest
from mslite_train.formats.msfile.roles import NETWORK_SCOPE

# Returns the shape and dtype of each output of a node that has no rule. An input that is None is as the file has it.
InferOutputs = Callable[[msfile.Node, Sequence[Value | None]], list[tuple[Shape, DType]]]

_PER_CHANNEL_LAYERS = ("MatMulFusion", "FullConnection", "Conv2DFusion", "Conv2dTransposeFusion")


class Lifter:
    """Fills `values`, which maps the index of a tensor to its Value. It starts with what the first nodes read."""

    def __init__(
        self, graph: msfile.Graph, manifest: Manifest, values: dict[int, Value], infer_outputs: InferOutputs
    ) -> None:
        self.graph = graph
        self.manifest = manifest
        self.values = values
        self._infer_outputs = infer_outputs
        self._used_tensors = set(graph.outputs)

    def lift(self, nodes: Sequence[msfile.Node]) -> None:
        """Add the outputs of those nodes to `values`."""
        self._used_tensors.update(index for node in nodes for index in node.inputs)
        for node in nodes:
            with scope(node.name.removeprefix(NETWORK_SCOPE)):
                try:
                    results = self._lift_by_rule(node) or self._lift_as_native(node)
                except ModelError as error:
                    raise ModelError(f"at its {node}, {error}") from None
                except (TypeError, ValueError, LookupError, ArithmeticError) as error:
                    raise ModelError(f"its {node} is not valid ({error})") from None
                for index, y in zip(node.outputs, results, strict=False):
                    self._record_output(index, y)

    def _record_output(self, index: int, y: Value) -> None:
        name = self.graph.tensors[index].name
        if name in self.manifest.detached:
            y = ops.straight_through(y)
        if y.op and not y.name:
            y.name = name
        self.values[index] = y

    def _lift_input(self, index: int, node: msfile.Node) -> Value | None:
        """Return the value of a tensor that `node` reads, or None for a constant that only the runtime can decode."""
        tensor = self.graph.tensors[index]
        if index in self.values:
            return self.values[index]
        if not tensor.is_constant:
            return literal(np.empty(0, INT)) if 0 in tensor.shape else None
        data = self._decode_constant(tensor, node)
        if data is None:
            return None
        is_float = data.dtype.kind == "f"
        entry = self.manifest.constants.get(tensor.name)
        if entry and is_float:
            attrs = {key: getattr(entry, key) for key in ("filter_rank", "layout", "penalty") if getattr(entry, key)}
            self.values[index] = constant(tensor.name, data, Role[entry.role.upper()], **attrs)
        else:
            self.values[index] = literal(data, FLOAT if is_float else None)
        return self.values[index]

    def _decode_constant(self, tensor: msfile.Tensor, node: msfile.Node) -> Array | None:
        if tensor.is_packed:
            return None
        data = tensor.array()
        if not tensor.quantization or DTYPES[tensor.type].kind == "f":
            return data
        if node.quantization != Quantization.WEIGHTS:
            return None
        return _dequantize_weight(tensor, node, has_manifest=self.graph.name.startswith(MANIFEST_PREFIX))

    def _lift_by_rule(self, node: msfile.Node) -> Sequence[Value] | None:
        """Return None if there is no rule, or if it does not cover these inputs, attributes or outputs."""
        if node.op not in RULES or node.quantization not in (Quantization.NONE, Quantization.WEIGHTS):
            return None
        inputs = [self._lift_input(index, node) for index in node.inputs]
        if not all(x and (x.dtype in (FLOAT, INT, BOOL) or x.literal_data is not None) for x in inputs):
            return None
        padding_row = self.manifest.frozen_rows.get(self.graph.tensors[node.outputs[0]].name)
        extra_arguments = [padding_row] if node.op == "Gather" else []
        try:
            result = RULES[node.op](node, *inputs, *extra_arguments)
            results = [apply_activation(node, result)] if isinstance(result, Value) else result
        except UnsupportedVariant:
            return None
        missing_outputs = node.outputs[len(results) :]
        return results if self._used_tensors.isdisjoint(missing_outputs) else None

    def _lift_as_native(self, node: msfile.Node) -> list[Value]:
        tensors = [self.graph.tensors[index] for index in node.inputs + node.outputs]
        inputs = [
            self._lift_input(index, node) if _has_to_be_a_value(tensor) else None
            for index, tensor in zip(node.inputs, tensors, strict=False)
        ]
        dynamic_sizes = [size for x in inputs if x for size in x.shape if isinstance(size, Size)]
        if dynamic_sizes:
            names = [name for size in dynamic_sizes for name in size.names]
            raise StaticSizeError(names, f"its {node} is not known to hold for other sizes")
        inputs = [literal(evaluate([x], {})[0]) if x and x.is_size_constant else x for x in inputs]
        outputs = self._infer_outputs(node, inputs)
        if node.op == "Reshape":
            shape, _ = outputs[0]
            if shape:  # With -1 in front, the target holds for another batch size too.
                tensors[1] = msfile.Tensor(tensors[1].name).with_value(np.array([-1, *shape[1:]], INT))
                inputs[1] = None
        for position, (shape, dtype) in enumerate(outputs, len(inputs)):
            tensors[position] = replace(tensors[position], shape=shape, type=TYPE_CODES[dtype])
        operands = {position: x for position, x in enumerate(inputs) if x and x.size}
        attrs = {"node": node, "tensors": tensors, "positions": tuple(operands)}
        return [
            ops.native(*operands.values(), output=number, shape=shape, dtype=dtype, **attrs)
            for number, (shape, dtype) in enumerate(outputs)
        ]


def _has_to_be_a_value(tensor: msfile.Tensor) -> bool:
    """Whether a native node's input is computed or may be a weight. Other constants stay as the file has them."""
    return not tensor.is_constant or (DTYPES.get(tensor.type) == FLOAT and not tensor.is_packed)


def _dequantize_weight(tensor: msfile.Tensor, node: msfile.Node, *, has_manifest: bool) -> Array | None:
    """Return the floats of a quantized weight that `node` reads, or None if only the runtime knows its scheme."""
    entries = tensor.quantization or ()
    has_corrections = any((entry["variance_correction"], entry["mean_correction"]) != (1, 0) for entry in entries)
    if has_corrections or tensor.clusters:
        return None
    has_channels_last = node.op == "Conv2dTransposeFusion" or (
        node.op == "MatMulFusion" and not node.attrs["transpose_b"]
    )
    channel_axis = -1 if has_channels_last else 0
    scale_shape = [1] * len(tensor.shape)
    if len(entries) > 1:
        # In the files that this package writes, an embedding table with several scales has one for each row.
        is_per_channel = node.op in _PER_CHANNEL_LAYERS or (node.op == "Gather" and has_manifest)
        if not is_per_channel or tensor.shape[channel_axis] != len(entries):
            return None
        scale_shape[channel_axis] = -1
    scale = np.reshape([entry["scale"] for entry in entries], scale_shape)
    zero_point = np.reshape([entry["zero_point"] for entry in entries], scale_shape)
    return np.asarray((tensor.array() - zero_point) * scale, FLOAT)
