"""Builds the compiler's graph from the nodes of an ONNX graph.

A node is imported by its rule if it has one. Otherwise it has to be a function, of the file or of the standard, whose
body is inlined. Branches and loop bodies are inlined too.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import helper

from mslite_train.compiler.frontends.common import MAX_CREATED_VALUES, count_created_values
from mslite_train.compiler.frontends.onnx import (
    arithmetic,
    control_flow,
    convolutions,
    fourier,
    fused,
    layers,
    movement,
    recurrent,
    resampling,
    standard,
)
from mslite_train.compiler.frontends.onnx.call import Call, Hints, OnnxValue, Rule, array_of
from mslite_train.compiler.frontends.onnx.constants import subgraphs_of
from mslite_train.compiler.frontends.onnx.standard import Attributes
from mslite_train.compiler.ir import Value, literal, require, scope
from mslite_train.errors import Error, ModelError
from mslite_train.limits import MAX_NODES

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **control_flow.RULES,
    **convolutions.RULES,
    **fourier.RULES,
    **layers.RULES,
    **movement.RULES,
    **recurrent.RULES,
    **resampling.RULES,
}
_MAX_DEPTH = 32
_LAYER_NORM_OPSET = 17  # The first one that has LayerNormalization.
_CPU_SPECIFIC_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


@dataclass
class Importer:
    """Imports one graph, branch or function body. For a nested one it makes a copy of itself."""

    model: onnx.ModelProto
    hints: Mapping[str, Hints]  # By the name of a node's first output.
    values: MutableMapping[str, OnnxValue]  # What each name in scope stands for. It starts with inputs and constants.
    opset: int
    hoisted: Mapping[str, OnnxValue]  # Weights that a function's body may read, since they were taken out of it.
    caller_attributes: Attributes = field(default_factory=dict)  # A function's nodes may refer to these.
    caller_layer: str = ""  # All nodes of a function's body belong to the layer of its call.
    depth: int = 0
    first_serial: int = field(default_factory=count_created_values)
    # The copies share these two.
    computed_from_sizes: set[Value] = field(default_factory=set)
    size_dependent_layers: list[str] = field(default_factory=list)  # What these compute holds for these sizes only.

    def import_nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[OnnxValue]:
        """Import those of the nodes that the named outputs need, and return the outputs."""
        require(self.depth < _MAX_DEPTH, f"its functions or branches are nested more than {_MAX_DEPTH} deep")
        created_values = count_created_values() - self.first_serial
        require(created_values < MAX_CREATED_VALUES, f"it unfolds to more than {MAX_NODES} nodes")
        for node in _needed_nodes(nodes, outputs):
            try:
                layer = self._layer_name(node)
                with scope(layer):
                    results = self._import_node(node, layer)
            except ModelError as error:
                raise ModelError(f"at its {node.op_type} node {node.name!r}, {error}") from None
            except (Error, MemoryError):
                raise
            except Exception as error:  # A damaged node can fail in any way, here or inside onnx.
                raise ModelError(f"its {node.op_type} node {node.name!r} is not valid ({error!r})") from error
            for name, y in zip(node.output, results, strict=False):
                self.values[name] = y
                if isinstance(y, Value) and y.op and not self.depth and not y.name:
                    y.name = name
        return [self._look_up(name, nodes) for name in outputs]

    def _layer_name(self, node: onnx.NodeProto) -> str:
        if self.caller_layer:
            return self.caller_layer
        return str(node.name.strip("/") or node.op_type)

    def _look_up(self, name: str, nodes: Sequence[onnx.NodeProto] = ()) -> OnnxValue:
        """Return the named value. If there is none, the error names its producer, among `nodes` or the model's."""
        if name in self.values:
            return self.values[name]
        producer = next((node for node in (*nodes, *self.model.graph.node) if name in node.output), None)
        if producer is None:
            raise ModelError(f"it reads {name!r}, which nothing computes")
        raise ModelError(
            f"it reads {name!r}, an output of the {producer.op_type} node {producer.name!r} that is not supported"
        )

    def _attributes_of(self, node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
        """Return the node's attributes, with references resolved. One that the caller does not set is left out."""
        attributes = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = attribute
            elif attribute.ref_attr_name in self.caller_attributes:
                attributes[attribute.name] = self.caller_attributes[attribute.ref_attr_name]
        return attributes

    def _import_node(self, node: onnx.NodeProto, layer: str) -> Sequence[OnnxValue]:
        inputs = [self._look_up(name) if name else None for name in node.input]
        attributes = self._attributes_of(node)
        hints = self.hints.get(node.output[0], Hints())
        from_pytorch = self.model.producer_name == "pytorch"
        call = Call(node, attributes, self.opset, hints, from_pytorch, self._import_subgraph)
        if fused.has_rule(node):
            return self._apply_rule(fused.RULES[node.op_type], call, inputs, {}, layer)
        if node.domain not in standard.DOMAINS:
            function = self._find_function(node)
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._inline(function, call, inputs, defaults, layer)

        opset = self.opset
        if node.op_type == "LayerNormalization":  # ONNX Runtime's optimizers write it into files of older opsets.
            opset = max(opset, _LAYER_NORM_OPSET)
        schema = standard.schema_of(node.op_type, opset)
        standard.check_node(schema, node, attributes)
        defaults = standard.default_attributes(node.op_type, opset)
        if node.op_type in RULES:
            return self._apply_rule(RULES[node.op_type], call, inputs, defaults, layer)
        return self._inline(standard.function_body(schema, call, inputs), call, inputs, defaults, layer)

    def _find_function(self, node: onnx.NodeProto) -> onnx.FunctionProto:
        key = (node.domain, node.op_type, getattr(node, "overload", ""))  # An old onnx has no overloads.
        for function in self.model.functions:
            if (function.domain, function.name, getattr(function, "overload", "")) == key:
                return function
        reason = f"the operator is from the domain {node.domain!r}, and is not supported"
        if node.domain in _CPU_SPECIFIC_DOMAINS:
            reason += ". Optimize it at the level ORT_ENABLE_EXTENDED or below"
        raise ModelError(reason)

    def _apply_rule(
        self, rule: Rule, call: Call, inputs: list[OnnxValue | None], defaults: Attributes, layer: str
    ) -> Sequence[OnnxValue]:
        """Run the rule, and refuse the node if an attribute that the rule has not read differs from its default."""
        while inputs and inputs[-1] is None:
            inputs.pop()
        result = rule(call, *inputs)
        for name in call.attributes.keys() - call.read_attributes:
            value = helper.get_attribute_value(call.attributes[name])
            is_default = name in defaults and helper.get_attribute_value(defaults[name]) == value
            require(is_default, f"its {name}={value!r} is not supported")
        results = result if isinstance(result, tuple) else (result,)
        mixes_sizes_with_data = self._track_sizes(call.node, inputs, results)
        if mixes_sizes_with_data or call.depends_on_sizes:
            self.size_dependent_layers.append(layer)
        return results

    def _track_sizes(
        self, node: onnx.NodeProto, inputs: Sequence[OnnxValue | None], results: Sequence[OnnxValue]
    ) -> bool:
        """Record the results that are computed from sizes, and return whether the node mixes a size with the data.

        A reshape does not count, since its operator shows the sizes that it was made for.
        """
        reads_sizes = any(isinstance(x, Value) and x in self.computed_from_sizes for x in inputs)
        if node.op_type not in ("Shape", "Size") and not reads_sizes:
            return False
        tensors = [y for y in results if isinstance(y, Value)]
        self.computed_from_sizes.update(y for y in tensors if not y.depends_on_inputs)
        return node.op_type != "Reshape" and any(y.depends_on_inputs for y in tensors)

    def _import_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
        """Import a branch or one step of a loop, which also sees the names of the enclosing graphs."""
        local: dict[str, OnnxValue] = {tensor.name: literal(array_of(tensor)) for tensor in graph.initializer}
        local.update(zip((x.name for x in graph.input), inputs, strict=True))
        importer = replace(self, values=ChainMap(local, self.values), depth=self.depth + 1)
        return importer.import_nodes(graph.node, [y.name for y in graph.output])

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: Call,
        inputs: Sequence[OnnxValue | None],
        defaults: Attributes,
        layer: str,
    ) -> list[OnnxValue]:
        arguments = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        omitted = set(function.input) - arguments.keys()
        nodes = [_without_inputs(node, omitted) for node in function.node]
        read_names = (name for node in nodes for name in _names_read_by(node))
        weights = {name: self.hoisted[name] for name in read_names if name in self.hoisted}
        # Attention has no attribute for its dropout, which acts on the result of its softmax.
        softmax_hints = replace(call.hints, in_attention=call.node.op_type == "Attention")
        importer = replace(
            self,
            hints={node.output[0]: softmax_hints for node in nodes if node.op_type == "Softmax"},
            values=weights | arguments,
            opset=standard.opset_of(function.opset_import, self.opset),
            caller_attributes={**defaults, **call.attributes},
            caller_layer=layer,
            depth=self.depth + 1,
        )
        # The call leaves out an output by giving it no name. An empty sequence keeps its position.
        outputs = list(zip(function.output, call.node.output, strict=False))
        results = iter(importer.import_nodes(nodes, [inner for inner, outer in outputs if outer]))
        return [next(results) if outer else [] for _, outer in outputs]


def _names_read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and all names that its subgraphs may take from the enclosing graph."""
    yield from node.input
    for graph in subgraphs_of(node):
        yield from (y.name for y in graph.output)
        for inner in graph.node:
            yield from _names_read_by(inner)


def _needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    needed_names = set(outputs) - {""}
    needed = []
    for node in reversed(nodes):
        if needed_names.intersection(node.output):
            needed_names.update(name for name in _names_read_by(node) if name)
            needed.append(node)
    return needed[::-1]


def _without_inputs(node: onnx.NodeProto, omitted: set[str]) -> onnx.NodeProto:
    """Return a node of a function as it is for a call that omits those inputs."""
    if omitted.isdisjoint(node.input):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in omitted else name for name in node.input]
    return copy
