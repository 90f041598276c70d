"""Works out the manifest of a .ms file that has none: its weights, its predictions, its loss and its gradients.

Such a file comes from MindSpore's own tools or from an early release of this package. Only here do the names of a .ms
file's nodes and tensors decide anything, by MindSpore Lite's own rules.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mslite_train.errors import ModelError, Option
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import FLOAT32, Quantization
from mslite_train.formats.msfile.manifest import Constant, Manifest, read_manifest
from mslite_train.formats.msfile.roles import (
    BACKWARD_NAME,
    CONVOLUTIONS,
    LOSS_NAMES,
    OPTIMIZERS,
    is_training_graph,
    is_update,
)

LITERAL_NAME = re.compile(r"(^|/)data-\d+$")  # It matches the name of a constant that is no weight.
# The graphs that this package wrote before it had manifests have this name, and these marks in their nodes' names.
LEGACY_GRAPH_NAME = "mslite-train"
_CONVOLUTION_1D_MARK = "/Conv1D/"
_DETACHED_MARK = "/Detach/"
_PADDING_ROW_MARK = re.compile(r"/PaddingRow-(\d+)/")

_LAYERS_WITH_WEIGHTS = {
    *CONVOLUTIONS, "MatMulFusion", "FullConnection", "BiasAdd", "BatchNorm", "FusedBatchNorm", "LayerNormFusion",
    "InstanceNorm", "GroupNormFusion", "PReLUFusion", "ScaleFusion", "Gather", "LSTM", "GRU",
}  # fmt: skip
# The inputs of a batch norm that are its running mean and variance.
_STATISTIC_INPUTS = {"FusedBatchNorm": slice(3, 5), "BatchNorm": slice(1, 3)}


def is_written_by_us(graph: Graph) -> bool:
    """Whether any release of this package wrote `graph`."""
    return graph.name == LEGACY_GRAPH_NAME or read_manifest(graph) is not None


def manifest_of(graph: Graph, loss_names: Sequence[str] = LOSS_NAMES) -> Manifest:
    """Return the graph's stored manifest, or else infer one.

    A node belongs to the loss if its name contains one of `loss_names`. Raises ModelError for a training graph whose
    loss cannot be found.
    """
    if manifest := read_manifest(graph):
        return manifest
    if not is_training_graph(graph):
        return _describe_network(graph, graph.nodes)
    predictions, loss = _find_predictions_and_loss(graph, loss_names)
    return replace(
        _describe_network(graph, graph.ancestors(predictions)),
        predictions=tuple(graph.tensors[index].name for index in predictions),
        loss=graph.tensors[loss].name,
    )


def _describe_network(graph: Graph, forward_nodes: Sequence[Node]) -> Manifest:
    input_shapes = {graph.tensors[index].name: graph.tensors[index].shape for index in graph.inputs}
    batch_size = next((shape[0] for shape in input_shapes.values() if shape), None)
    detached = []
    padding_rows = {}
    if graph.name == LEGACY_GRAPH_NAME:
        for node in forward_nodes:
            output_name = graph.tensors[node.outputs[0]].name
            if _DETACHED_MARK in node.name:
                detached.append(output_name)
            if match := _PADDING_ROW_MARK.search(node.name):
                padding_rows[output_name] = int(match[1])
    return Manifest(
        constants=_describe_weights(graph, forward_nodes),
        batch_axes={name: 0 for name, shape in input_shapes.items() if shape[:1] == (batch_size,)},
        detached=tuple(detached),
        frozen_rows=padding_rows,
    )


def _find_predictions_and_loss(graph: Graph, loss_names: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """Return the indices of the tensors that go from the network into the loss, and the index of the loss."""
    producers = graph.producers()
    loss_nodes = [node for node in graph.nodes if any(name in node.name for name in loss_names)]
    predictions = tuple(dict.fromkeys(_network_outputs_read_by(loss_nodes, producers)))
    candidates = [index for index in graph.outputs if index in producers and not is_update(producers[index])]
    if not (predictions and candidates):
        hint = f" The loss seems to come from {producers[candidates[0]].name!r}." if candidates else ""
        raise ModelError(
            f"No node of this model has one of {list(loss_names)} in its name and reads the network's output, so the "
            f"loss cannot be told from the network.{hint} "
            f"Pass {Option.LOSS_NAMES} with a part of the loss nodes' names."
        )
    loss_outputs = {index for node in loss_nodes if not _is_backward(node) for index in node.outputs}
    loss = next((index for index in candidates if index in loss_outputs), candidates[0])
    # A cross-entropy node may output its gradient too. The loss is its first output.
    return predictions, producers[loss].outputs[0]


def _is_backward(node: Node) -> bool:
    return BACKWARD_NAME in node.name


def _network_outputs_read_by(loss_nodes: list[Node], producers: dict[int, Node]) -> Iterator[int]:
    """Yield the tensors that the loss's forward nodes read from the network."""
    loss_outputs = {index for node in loss_nodes for index in node.outputs}
    for node in loss_nodes:
        if _is_backward(node):
            continue
        for index in node.inputs:
            producer = producers.get(index)
            if not producer or _is_backward(producer):
                continue
            # A node that reads from a loss node is inside the loss, whatever its name.
            is_inside_loss = index in loss_outputs or not loss_outputs.isdisjoint(producer.inputs)
            if not is_inside_loss:
                yield index


def _is_weight(graph: Graph, reader: Node, index: int) -> bool:
    tensor = graph.tensors[index]
    holds_floats = tensor.type == FLOAT32 or (reader.quantization == Quantization.WEIGHTS and tensor.quantization)
    if not (tensor.is_constant and holds_floats) or LITERAL_NAME.search(tensor.name):
        return False
    # In MindSpore's files, a single number outside such a layer is taken for a literal, such as an epsilon.
    return reader.op in _LAYERS_WITH_WEIGHTS or tensor.size > 1 or graph.name == LEGACY_GRAPH_NAME


def _describe_weights(graph: Graph, forward_nodes: Sequence[Node]) -> dict[str, Constant]:
    forward_inputs = {index for node in forward_nodes for index in node.inputs}
    weights = set()
    for node in graph.nodes:
        # An optimizer that is decomposed into plain operators ends in an Assign.
        if node.op in OPTIMIZERS or (node.op == "Assign" and node.inputs[0] in forward_inputs):
            weights.add(node.inputs[0])
    statistics: set[int] = set()
    for node in forward_nodes:
        weights.update(index for index in node.inputs if _is_weight(graph, node, index))
        if node.op in _STATISTIC_INPUTS:
            statistics.update(node.inputs[_STATISTIC_INPUTS[node.op]])
    filter_ranks = _filter_ranks(graph, forward_nodes)
    return {
        graph.tensors[index].name: Constant(
            "statistic" if index in statistics else "parameter", filter_ranks.get(index, 0)
        )
        for index in sorted(weights)
        if graph.tensors[index].is_constant
    }


def _filter_ranks(graph: Graph, forward_nodes: Sequence[Node]) -> dict[int, int]:
    """Return the number of spatial axes of each convolution's filters, by tensor index. The file stores all as 2-D."""
    producers = graph.producers()
    ranks = {}
    for node in forward_nodes:
        if node.op not in CONVOLUTIONS:
            continue
        index = node.inputs[1]
        producer = producers.get(index)
        if producer and producer.op == "SliceFusion":  # One group of a layer reads a slice of that layer's filters.
            index = producer.inputs[0]
        shape = graph.tensors[index].shape
        if len(shape) == 4:
            is_1d = graph.name == LEGACY_GRAPH_NAME and _CONVOLUTION_1D_MARK in node.name and shape[1] == 1
            ranks[index] = 1 if is_1d else 2
    return ranks


def find_gradient_names(graph: Graph) -> dict[str, str]:
    """Map each weight's name to that of its gradient: what its optimizer reads, before a weight decay was added."""
    producers = graph.producers()
    data_dependent = set(graph.inputs)
    gradients = {}
    for node in graph.nodes:
        if not data_dependent.isdisjoint(node.inputs):
            data_dependent.update(node.outputs)
        if node.op not in OPTIMIZERS:
            continue
        gradient = node.inputs[OPTIMIZERS[node.op].gradient]
        producer = producers.get(gradient)
        if producer and producer.op in ("AddFusion", "AddN") and not _is_backward(producer):
            # The sum is the gradient and the weight decay, of which only the gradient depends on the data.
            terms = data_dependent.intersection(producer.inputs)
            if len(terms) == 1:
                gradient = terms.pop()
        # If a weight has two optimizer nodes, the first is a decoupled decay, and the second's entry replaces it.
        gradients[graph.tensors[node.inputs[0]].name] = graph.tensors[gradient].name
    return gradients
