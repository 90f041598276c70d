"""The manifest of a file that has none. Only here do names decide anything, by MindSpore Lite's own rules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import FLOAT32, Quantization
from mslite_train.formats.msfile.manifest import Constant, Manifest, stored_manifest
from mslite_train.formats.msfile.roles import (
    BACKWARD_NAME,
    CONVOLUTIONS,
    LOSS_NAMES,
    OPTIMIZERS,
    is_training_graph,
    is_update,
)

LITERAL = re.compile(r"(^|/)data-\d+$")
# The graphs that this package wrote before it had manifests have this name, and these marks in their nodes' names.
OWN_NAME = "mslite-train"
_CONVOLUTION_1D, _DETACHED, _PADDING_ROW = "/Conv1D/", "/Detach/", re.compile(r"/PaddingRow-(\d+)/")

_LAYERS = {
    *CONVOLUTIONS, "MatMulFusion", "FullConnection", "BiasAdd", "BatchNorm", "FusedBatchNorm", "LayerNormFusion",
    "InstanceNorm", "GroupNormFusion", "PReLUFusion", "ScaleFusion", "Gather", "LSTM", "GRU",
}  # fmt: skip
_STATISTICS = {"FusedBatchNorm": (3, 4), "BatchNorm": (1, 2)}


def is_own(graph: Graph) -> bool:
    """Whether this package wrote it."""
    return graph.name == OWN_NAME or stored_manifest(graph) is not None


def manifest_of(graph: Graph, loss_names: Sequence[str] = LOSS_NAMES) -> Manifest:
    """The graph's own, if it has one. Raises ModelError for a training graph whose loss cannot be found."""
    if manifest := stored_manifest(graph):
        return manifest
    predictions, loss = _ends(graph, loss_names) if is_training_graph(graph) else (graph.outputs, None)
    forward = graph.ancestors(predictions) if loss is not None else graph.nodes
    shapes = {graph.tensors[index].name: graph.tensors[index].shape for index in graph.inputs}
    rows = next((shape[0] for shape in shapes.values() if shape), None)
    own = [(graph.tensors[node.outputs[0]].name, node.name) for node in forward if graph.name == OWN_NAME]
    manifest = Manifest(
        constants=_constants(graph, forward),
        batch_axes={name: 0 for name, shape in shapes.items() if shape[:1] == (rows,)},
        detached=tuple(tensor for tensor, node in own if _DETACHED in node),
        frozen_rows={tensor: int(found[1]) for tensor, node in own if (found := _PADDING_ROW.search(node))},
    )
    if loss is None:
        return manifest
    return replace(
        manifest, predictions=tuple(graph.tensors[i].name for i in predictions), loss=graph.tensors[loss].name
    )


def _ends(graph: Graph, loss_names: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """The predictions and the loss."""
    producers = graph.producers()
    named = [node for node in graph.nodes if any(name in node.name for name in loss_names)]
    loss_nodes = [node for node in named if BACKWARD_NAME not in node.name]
    predictions = tuple(dict.fromkeys(_predictions(loss_nodes, named, producers)))
    results = [index for index in graph.outputs if index in producers and not is_update(producers[index])]
    if not (predictions and results):
        hint = f" The loss seems to come from {producers[results[0]].name!r}." if results else ""
        raise ModelError(
            f"No node of this model has one of {list(loss_names)} in its name and reads the network's output, so the "
            f"loss cannot be told from the network.{hint} Pass loss_names= with a part of the loss nodes' names."
        )
    from_loss = {index for node in loss_nodes for index in node.outputs}
    return predictions, producers[next((index for index in results if index in from_loss), results[0])].outputs[0]


def _predictions(loss_nodes: list[Node], named: list[Node], producers: dict[int, Node]) -> Iterator[int]:
    from_loss = {index for node in named for index in node.outputs}
    for index in (index for node in loss_nodes for index in node.inputs):
        source = producers.get(index)
        if source and BACKWARD_NAME not in source.name and from_loss.isdisjoint((index, *source.inputs)):
            yield index


def _is_weight(graph: Graph, node: Node, index: int) -> bool:
    tensor = graph.tensors[index]
    real = tensor.type == FLOAT32 or (node.quantization == Quantization.WEIGHTS and tensor.quantization)
    if not (tensor.constant and real) or LITERAL.search(tensor.name):
        return False
    return node.op in _LAYERS or tensor.size > 1 or graph.name == OWN_NAME


def _constants(graph: Graph, forward: Sequence[Node]) -> dict[str, Constant]:
    read = {index for node in forward for index in node.inputs}
    # An optimizer that is spelled out in plain operators ends in an Assign.
    found = {n.inputs[0] for n in graph.nodes if n.op in OPTIMIZERS or (n.op == "Assign" and n.inputs[0] in read)}
    found.update(index for node in forward for index in node.inputs if _is_weight(graph, node, index))
    statistics = {index for node in forward for at in _STATISTICS.get(node.op, ()) for index in node.inputs[at:][:1]}
    producers, ranks = graph.producers(), {}
    for node in (node for node in forward if node.op in CONVOLUTIONS):
        source = producers.get(node.inputs[1])  # One group of a layer reads a slice of that layer's filters.
        index = source.inputs[0] if source and source.op == "SliceFusion" else node.inputs[1]
        if len(shape := graph.tensors[index].shape) == 4:
            ranks[index] = 1 if graph.name == OWN_NAME and _CONVOLUTION_1D in node.name and shape[1] == 1 else 2
    return {
        graph.tensors[index].name: Constant("statistic" if index in statistics else "parameter", ranks.get(index, 0))
        for index in sorted(found)
        if graph.tensors[index].constant
    }


def gradients_in(graph: Graph) -> dict[str, str]:
    """Each weight's gradient, by name: what its optimizer reads, before a weight decay was added."""
    producers, varying, found = graph.producers(), set(graph.inputs), {}
    for node in graph.nodes:
        varying.update(() if varying.isdisjoint(node.inputs) else node.outputs)
        if node.op in OPTIMIZERS:  # Of a weight's two, the first is a decoupled decay.
            index = node.inputs[OPTIMIZERS[node.op].gradient]
            if (last := producers.get(index)) and last.op in ("AddFusion", "AddN") and BACKWARD_NAME not in last.name:
                parts = varying.intersection(last.inputs)
                index = parts.pop() if len(parts) == 1 else index
            found[graph.tensors[node.inputs[0]].name] = graph.tensors[index].name
    return found
