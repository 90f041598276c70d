"""Opens a .ms inference graph as a `Source`, whose builds resize the graph and lift its nodes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.frozen_weights import frozen_by_default
from mslite_train.compiler.frontends.merged_weights import NodeInputs, find_needed_copies
from mslite_train.compiler.frontends.ms.inferred_manifest import is_written_by_us, manifest_of
from mslite_train.compiler.frontends.ms.lifting import Lifter
from mslite_train.compiler.frontends.ms.output_shapes import OutputShapes, ShapeProbe
from mslite_train.compiler.frontends.ms.resizing import split_off_batch_size, with_other_sizes
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, Graph, Role, Shape, Value
from mslite_train.compiler.ir.sizes import examples_of, is_dynamic
from mslite_train.compiler.passes import batch
from mslite_train.compiler.passes.pool_workaround import without_pool_workaround
from mslite_train.compiler.passes.recognition import with_composites_recognized
from mslite_train.compiler.passes.tanh_workaround import without_tanh_workaround
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.enums import DTYPES, Quantization
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import is_training_graph

_SIZED_BY_DATA = {"NonMaxSuppression", "NonZero", "Unique", "DetectionPostProcess", "Range", "SparseToDense"}
_INT8_CANNOT_TRAIN = "its layers with int8 activations cannot train, so start from a float32 export"


def open_ms_graph(graph: msfile.Graph, wanted_outputs: Sequence[str] = (), *, probe: ShapeProbe) -> Source:
    """Return the graph as a source. If it is another tool's, builds leave out what `wanted_outputs` do not need."""
    msfile.check(graph)
    if is_training_graph(graph):
        raise ModelError("it is a training model already. Open it with mt.TrainModel, or start from its export")
    graph = edits.with_unique_names(graph)
    manifest = manifest_of(graph)
    cautions = []
    if buffers := [name for name, constant in manifest.constants.items() if constant.role == "buffer"]:
        cautions.append(f"The constants {format_items(buffers, 3)} were folded from others, and do not train.")
    has_int8_layers = any(node.quantization not in (Quantization.NONE, Quantization.WEIGHTS) for node in graph.nodes)
    return Source(
        shapes={graph.tensors[index].name: graph.tensors[index].shape for index in graph.inputs},
        build=functools.partial(_build, graph, wanted_outputs, probe),
        training_warnings=cautions,
        verbatim_graph=graph if _has_to_stay_verbatim(graph) else None,
        dynamic_axes=manifest.dynamic_axes,
        metadata=manifest.metadata,
        frozen=frozen_by_default(_float_parameters(graph, manifest)),
        why_some_cannot_train=_INT8_CANNOT_TRAIN if has_int8_layers else "",
    )


def _has_to_stay_verbatim(graph: msfile.Graph) -> bool:
    """Whether the graph has control flow, quantized nodes, or nodes whose output size depends on the data."""
    return len(graph.subgraphs) > 1 or any(node.quantization or _is_sized_by_data(node) for node in graph.nodes)


def _is_sized_by_data(node: msfile.Node) -> bool:
    return node.op in _SIZED_BY_DATA or (node.op == "Where" and len(node.inputs) == 1)


def _float_parameters(graph: msfile.Graph, manifest: Manifest) -> dict[str, Array]:
    names = {name for name, constant in manifest.constants.items() if constant.role == "parameter"}
    stored = (
        tensor for tensor in graph.tensors if tensor.name in names and tensor.is_constant and not tensor.is_packed
    )
    return {tensor.name: tensor.array() for tensor in stored if DTYPES[tensor.type] == FLOAT}


def _build(graph: msfile.Graph, wanted_outputs: Sequence[str], probe: ShapeProbe, shapes: Mapping[str, Shape]) -> Graph:
    if len(graph.subgraphs) > 1:
        raise ModelError("it has control flow, which MindSpore Lite cannot train")
    input_shapes = [examples_of(shapes[graph.tensors[index].name]) for index in graph.inputs]
    reads_shapes = any(node.op == "Shape" for node in graph.nodes)
    new_batch_size = None
    if is_written_by_us(graph):
        input_shapes, new_batch_size = split_off_batch_size(graph, input_shapes)
    resized = with_other_sizes(graph, input_shapes)
    dynamic_shapes = {name: shape for name, shape in shapes.items() if is_dynamic(shape)}
    if dynamic_shapes and reads_shapes:  # Resizing may have folded what the graph computes from its shapes.
        resized = edits.with_input_shapes(graph, input_shapes)
    graph = edits.with_zeroed_scatters(resized)
    if not is_written_by_us(graph):
        graph = _undo_converter_changes(_keep_outputs(graph, wanted_outputs))
    manifest = manifest_of(graph)
    network = _lift_graph(graph, manifest, probe, dynamic_shapes)
    network = with_composites_recognized(without_tanh_workaround(without_pool_workaround(network)))
    if reads_shapes and manifest.dynamic_axes:
        network = replace(network, has_baked_sizes=True)
    if new_batch_size:
        return batch.with_batch_size(replace(network, batch_axes=manifest.batch_axes), new_batch_size)
    return network


def _keep_outputs(graph: msfile.Graph, names: Sequence[str]) -> msfile.Graph:
    """Prune the graph to the named outputs. All outputs stay if none is named, or if a name is unknown."""
    chosen = tuple(index for index in graph.outputs if graph.tensors[index].name in names)
    if names and len(chosen) == len(names):
        graph = replace(graph, outputs=chosen)
    return edits.prune(graph)


def _lift_graph(
    graph: msfile.Graph, manifest: Manifest, probe: ShapeProbe, dynamic_shapes: Mapping[str, Shape]
) -> Graph:
    """`graph` is sized for the examples of `dynamic_shapes`, which has the inputs with dynamic sizes by name."""
    inputs = {index: _input_value(graph.tensors[index], manifest) for index in graph.inputs}
    inputs = {index: replace(x, shape=dynamic_shapes.get(x.name, x.shape)) for index, x in inputs.items()}
    lifter = Lifter(graph, manifest, dict(inputs), OutputShapes(graph, probe).of_node)
    lifter.lift(graph.nodes)
    outputs = {graph.tensors[index].name: lifter.values[index] for index in graph.outputs}
    # Lifting turns a Shape node into numbers, and a pool that rounds up into pads. Both hold for these sizes only.
    sized = manifest.sized or any(node.op == "Shape" or node.attrs.get("round_mode") for node in graph.nodes)
    return Graph(tuple(inputs.values()), outputs, has_baked_sizes=sized)


def _input_value(tensor: msfile.Tensor, manifest: Manifest) -> Value:
    attrs: dict[str, object] = {}
    if DTYPES[tensor.type] not in (FLOAT, INT, BOOL):
        attrs["tensor"] = tensor  # The backend writes it back as it was.
    if tensor.name in manifest.ranges:
        attrs["range"] = manifest.ranges[tensor.name]
    if tensor.name in manifest.quantized:
        attrs["quantized"] = astuple(manifest.quantized[tensor.name])
    return Value(tensor.shape, DTYPES[tensor.type], Role.INPUT, tensor.name, attrs=attrs)


def _undo_converter_changes(graph: msfile.Graph) -> msfile.Graph:
    tensors, nodes = _separate_merged_weights(graph)
    return edits.with_unique_names(graph.edited(tensors, [_with_kernel_momentum(node) for node in nodes]))


def _separate_merged_weights(graph: msfile.Graph) -> tuple[list[msfile.Tensor], list[msfile.Node]]:
    """Return the tensors and nodes, with a copy for each layer of the equal weights that the converter stored once."""
    weight_names = set(manifest_of(graph).weights)
    weights = {
        index: tensor.array()
        for index, tensor in enumerate(graph.tensors)
        if tensor.name in weight_names and DTYPES.get(tensor.type) == FLOAT and not tensor.is_packed
    }
    producers = graph.producers()
    readers = []
    for node in graph.nodes:
        layer = producers.get(node.inputs[0], node) if node.op in ("BiasAdd", "AddFusion") else node
        readers.append(NodeInputs(node.inputs, layer.inputs))

    tensors = list(graph.tensors)
    nodes = list(graph.nodes)
    for copy in find_needed_copies(readers, weights):
        inputs = list(nodes[copy.node_index].inputs)
        copy_index = len(graph.tensors) + copy.number
        if copy_index == len(tensors):
            tensors.append(tensors[inputs[copy.position]])
        inputs[copy.position] = copy_index
        nodes[copy.node_index] = replace(nodes[copy.node_index], inputs=tuple(inputs))
    return tensors, nodes


def _with_kernel_momentum(node: msfile.Node) -> msfile.Node:
    """Give a batch norm the weight of the new statistics. Some converters copy ONNX's, which is that of the old."""
    if node.op != "FusedBatchNorm":
        return node
    momentum = node.attrs["momentum"]
    return replace(node, attrs=node.attrs | {"momentum": min(momentum, 1 - momentum)})
