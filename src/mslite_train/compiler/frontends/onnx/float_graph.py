"""Builds the float32 version of a quantized ONNX graph, one node at a time. `dequantization.py` says which nodes.

An activation that was integers keeps its name, and now holds the floats that those stood for. The builder remembers
the quantization parameters of each, so that it notices when a node reads it with others, or needs the integers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mslite_train.compiler.frontends.onnx.call import QuantizedRange, int_attribute
from mslite_train.compiler.frontends.onnx.constants import constant_node_data, nodes_in, readers_by_name, subgraphs_of
from mslite_train.compiler.frontends.onnx.quant_params import NeedsIntegers, OnnxQuantParams
from mslite_train.compiler.frontends.quantized_ranges import rescaling
from mslite_train.compiler.ir import FLOAT, Array
from mslite_train.formats.msfile.manifest import InputQuantization

# These move or pick the entries of their first input, so they do the same to floats as to integers.
_DATA_MOVEMENT = {
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice", "Split", "MaxPool", "Identity",
    "Resize", "DepthToSpace", "SpaceToDepth", "Expand", "Tile", "GatherElements", "GatherND", "ReduceMax", "ReduceMin",
}  # fmt: skip


@dataclass
class FloatGraph:
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)  # The dequantized ones.
    ranges: dict[str, QuantizedRange] = field(default_factory=dict)  # By the output of the Identity that is to clip.
    quantized_inputs: dict[str, InputQuantization] = field(default_factory=dict)  # The inputs that were integers.


class FloatGraphBuilder:
    """Values are given by name. Any method raises NeedsIntegers if the graph has no float32 version."""

    def __init__(self, graph: onnx.GraphProto, initializers: dict[str, Array]) -> None:
        self._graph = graph
        self._result = FloatGraph()
        self._input_types = {x.name: x.type.tensor_type.elem_type for x in graph.input if x.name not in initializers}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.readers = readers_by_name(graph)
        self.constants: dict[str, Array] = {}  # As the quantized graph has them.
        for node in graph.node:
            array = constant_node_data(node)
            if array is not None:
                self.constants[node.output[0]] = array
        self.constants |= initializers
        self.params_of: dict[str, OnnxQuantParams] = {}  # For each activation that was integers and is floats now.
        self._kept_nodes: dict[str, onnx.NodeProto] = {}  # The copies of the nodes that stay, by their outputs.
        self._float_names: dict[str, str] = {}  # For the integers of a weight that is stored as floats, its name.

    def constant(self, name: str) -> Array:
        """Return a scale, a zero point or another constant. An input that is left out is a uint8 zero."""
        if not name:
            return np.zeros((), np.uint8)
        if name in self.constants:
            return self.constants[name]
        # PyTorch's exporter casts its zero points, and stores equal ones once.
        producer = self.producers.get(name)
        if producer is None or producer.op_type not in ("Cast", "Identity"):
            raise NeedsIntegers
        array = self.constant(producer.input[0])
        type_code = int_attribute(producer, "to")
        return array.astype(helper.tensor_dtype_to_np_dtype(type_code)) if type_code else array

    def read_params(self, scale: str, zero_point: str, axis: int = 0, block_size: int = 0) -> OnnxQuantParams:
        scales = self.constant(scale).astype(np.float64)
        zero_points = self.constant(zero_point)
        return OnnxQuantParams(scales, zero_points.astype(np.float64), zero_points.dtype.name, axis, block_size)

    def as_floats(self, name: str, params: OnnxQuantParams) -> str:
        """Return the value that has the floats which a node gets by reading the integers `name` with `params`."""
        if name in self.constants:
            return self.add_weight(name, params.dequantize(self.constants[name]), float(params.scale.max()))
        if name not in self.params_of:
            self._dequantize_source(name, params)
        if self.params_of[name].equals(params):
            return name
        factor, shift = rescaling(self.params_of[name].per_tensor(), params.per_tensor())
        rescaled = f"{name}/rescaled_{len(self._result.nodes)}"
        self.add_node("Mul", [name, self.add_literal(factor)], f"{rescaled}/scaled")
        self.add_node("Add", [f"{rescaled}/scaled", self.add_literal(shift)], rescaled)
        return rescaled

    def _dequantize_source(self, name: str, params: OnnxQuantParams) -> None:
        """Make floats of integers that no node has quantized: an input or a constant, which may have been moved."""
        if name in self._input_types:
            params = replace(params, dtype=helper.tensor_dtype_to_np_dtype(self._input_types[name]).name)
            self._result.quantized_inputs[name] = params.per_tensor()
            self.params_of[name] = params
            return
        node = self._kept_nodes.get(name)
        if node is None or node.op_type not in _DATA_MOVEMENT or not params.is_per_tensor:
            raise NeedsIntegers
        source = node.input[0]
        if source in self.constants:
            node.input[0] = self.as_floats(source, params)
        elif source not in self.params_of:
            self._dequantize_source(source, params)
        self.params_of |= dict.fromkeys(_moved_outputs(node), self.params_of.get(source, params))

    def add_weight(self, integers_name: str, floats: Array, tolerance: float) -> str:
        """Add a dequantized weight, and return its name: the one it had in the float model, unless that is taken."""
        name = self._float_names.get(integers_name, integers_name.removesuffix("_quantized"))
        while not self._can_name_weight(name, integers_name, floats, tolerance):
            name += "_"
        self._result.weights[name] = floats
        return name

    def _can_name_weight(self, name: str, integers_name: str, floats: Array, tolerance: float) -> bool:
        if name in self._result.weights:
            return np.array_equal(self._result.weights[name], floats)
        if name not in self.constants:
            producer = self.producers.get(name)
            return name not in self._input_types and (producer is None or producer.input[:1] == [integers_name])
        if name in (integers_name, self._float_names.get(integers_name)) or not self.readers[name]:
            return True
        # ONNX Runtime keeps the float weight for the layers that it has not quantized.
        other = self.constants[name]
        return other.shape == floats.shape and np.allclose(other, floats, rtol=0, atol=tolerance)

    def quantize_weight(self, name: str, params: OnnxQuantParams, output: str) -> None:
        """Make `output` a constant with the integers of a weight that is stored as floats."""
        self.constants[output] = params.quantize(self.constants[name])
        self._float_names[output] = name

    def add_literal(self, number: float) -> str:
        name = f"quantization/Constant_output_{len(self._result.nodes)}"
        value = numpy_helper.from_array(np.array(number, FLOAT))
        self._result.nodes.append(helper.make_node("Constant", [], [name], value=value))
        return name

    def add_node(self, op_type: str, inputs: Sequence[str], output: str, name: str = "") -> None:
        self._result.nodes.append(helper.make_node(op_type, inputs, [output], name))

    def add_node_like(
        self, original: onnx.NodeProto, op_type: str, inputs: Sequence[str], outputs: Iterable[str]
    ) -> onnx.NodeProto:
        """Add and return a float node with the name and the attributes of a quantized one."""
        if int_attribute(original, "channels_last"):
            raise NeedsIntegers
        node = helper.make_node(op_type, inputs, list(outputs), original.name)
        node.attribute.extend(
            attribute for attribute in original.attribute if attribute.name not in ("channels_last", "opset")
        )
        self._result.nodes.append(node)
        return node

    def add_clip(
        self, original: onnx.NodeProto, x: str, params: OnnxQuantParams, bounds: QuantizedRange | None = None
    ) -> None:
        """Stand for the quantized output of `original` by clipping `x` to `bounds`, or else to all of its range."""
        output = original.output[0]
        self.add_node("Identity", [x], output, original.name)
        self.params_of[output] = params
        self._result.ranges[output] = bounds or params.float_range()

    def keep(self, node: onnx.NodeProto) -> None:
        """Add a node as it is."""
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        self._result.nodes.append(copy)
        self._kept_nodes |= dict.fromkeys(node.output, copy)
        if node.op_type in _DATA_MOVEMENT and node.input[0] in self.params_of:
            params = self.params_of[node.input[0]]
            params.per_tensor()  # This refuses several scales, from which moving would take the entries away.
            self.params_of |= dict.fromkeys(_moved_outputs(node), params)

    def finish(self) -> FloatGraph:
        if any(self._needs_integers(node) for node in self._kept_nodes.values()):
            raise NeedsIntegers
        self._bypass_identities_of_weights()
        if self._exposes_integers():
            raise NeedsIntegers
        return self._result

    def has_quantized_weights(self) -> bool:
        """Whether a matrix or a filter was dequantized, or a weight is clipped to a quantized range."""
        result = self._result
        clips_weight = any(
            node.output[0] in result.ranges and self._is_constant(node.input[0]) for node in result.nodes
        )
        return clips_weight or any(array.ndim > 1 for array in result.weights.values())

    def _is_constant(self, name: str) -> bool:
        return name in self._result.weights or name in self.constants

    def _needs_integers(self, node: onnx.NodeProto) -> bool:
        """Whether a node that stays as it was would get floats where it computed with integers."""
        names = list(node.input)
        only_moves = node.op_type in _DATA_MOVEMENT and node.output[0] in self.params_of
        only_ranks = (
            node.op_type in ("ArgMax", "ArgMin")
            and names[0] in self.params_of
            and self.params_of[names[0]].is_per_tensor
        )
        if only_moves or only_ranks or node.op_type in ("Shape", "Size"):
            del names[0]
        for subgraph in subgraphs_of(node):
            names += [name for inner in nodes_in(subgraph) for name in inner.input]
        if any(name in self.params_of for name in names):
            return True
        # An integer constant may keep its name as it becomes floats.
        replaced = (name for name in names if name in self.constants and name in self._result.weights)
        return any(self.constants[name].dtype.kind != "f" for name in replaced)

    def _bypass_identities_of_weights(self) -> None:
        """Make each layer read its weights directly, as in a float model, and drop the nodes that this leaves idle."""
        result = self._result
        aliases: dict[str, str] = {}
        for node in result.nodes:
            node.input[:] = [aliases.get(name, name) for name in node.input]
            if node.op_type == "Identity" and self._is_constant(node.input[0]) and node.output[0] not in result.ranges:
                aliases[node.output[0]] = node.input[0]
        dropped = aliases.keys() - {y.name for y in self._graph.output}
        dropped |= result.weights.keys() & self._kept_nodes.keys()  # The Constant nodes that had their integers.
        result.nodes = [node for node in result.nodes if node.output[0] not in dropped]

    def _exposes_integers(self) -> bool:
        """Whether an output was integers, or something still needs the results of a DynamicQuantizeLinear."""
        nodes = self._result.nodes
        outputs = {y.name for y in self._graph.output}
        if outputs & (self.params_of.keys() | self._float_names.keys()):
            return True
        used = outputs | {name for node in nodes for name in node.input}
        quantizers = [node for node in self._graph.node if node.op_type == "DynamicQuantizeLinear"]
        dynamic_results = {name for node in quantizers for name in node.output}
        # The Mul of the scales of an integer matmul is still there, but nothing reads it.
        dead_nodes = [node for node in nodes if node.output[0] not in used]
        read_by_dead_nodes = {name for node in dead_nodes for name in node.input}
        return bool((dynamic_results - read_by_dead_nodes) & used)


def _moved_outputs(node: onnx.NodeProto) -> Sequence[str]:
    return node.output[:1] if node.op_type == "MaxPool" else node.output  # A pool's second output has indices.
