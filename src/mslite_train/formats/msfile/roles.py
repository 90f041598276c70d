"""What the tensors and nodes of a training graph are for, by its operators and its manifest."""

from __future__ import annotations

import re
from dataclasses import dataclass

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.structure import Graph, Node

# MindSpore Lite takes a node with one of these in its name for part of the loss, or of the backward pass.
LOSS_NAMES = ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
BACKWARD_NAME = "Gradients"
NETWORK_SCOPE = "Default/network/"  # The names of the forward nodes that this package writes begin so.


def layer_of(name: str) -> str:
    """A node's name has its phase, its layer and then its operator."""
    return re.sub(f"^({BACKWARD_NAME}/)?Default/(network/)?", "", name).rpartition("/")[0] or name


@dataclass(frozen=True)
class OptimizerInputs:
    """Positions among an optimizer node's inputs. The weight is at 0."""

    rate: int
    gradient: int
    state: tuple[int, ...]
    steerable: bool = True  # Whether the C API's learning rate and virtual batches reach it.


OPTIMIZERS = {
    "SGD": OptimizerInputs(rate=2, gradient=1, state=(3, 5)),
    "ApplyMomentum": OptimizerInputs(rate=2, gradient=3, state=(1,)),
    "Adam": OptimizerInputs(rate=5, gradient=9, state=(1, 2)),
    "AdamWeightDecay": OptimizerInputs(rate=3, gradient=8, state=(1, 2), steerable=False),
}
CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion")
VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims", "Transpose", "Cast"}


@dataclass(frozen=True)
class Roles:
    """Tensors are given by their index."""

    forward: tuple[Node, ...]  # What runs in eval mode.
    optimizers: tuple[Node, ...]
    predictions: tuple[int, ...]
    loss: int
    features: tuple[int, ...]  # The inputs that the predictions need. The others are labels.
    weights: dict[str, int]
    trainable: frozenset[int]
    optimizer_state: dict[str, int]


def is_update(node: Node) -> bool:
    return node.op in OPTIMIZERS or node.op == "Assign"


def is_training_graph(graph: Graph) -> bool:
    return any(map(is_update, graph.nodes))


def updated_tensors(graph: Graph) -> set[int]:
    return {node.inputs[0] for node in graph.nodes if is_update(node)}


def _state_of(graph: Graph, node: Node) -> list[int]:
    """Without a momentum, SGD never reads its velocity."""
    idle = node.op == "SGD" and (momentum := graph.tensors[node.inputs[4]]).constant and not momentum.array().any()
    return [node.inputs[at] for at in OPTIMIZERS[node.op].state[idle:]]


def find_roles(graph: Graph, manifest: Manifest) -> Roles:
    places = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    computed = graph.producers()
    if not manifest.predictions or not all(
        places.get(name) in computed for name in (*manifest.predictions, manifest.loss or "")
    ):
        raise ModelError("The manifest of this model is damaged: it names outputs that no node computes.")
    predictions = tuple(places[name] for name in manifest.predictions)
    forward = graph.ancestors(predictions)
    read = {index for node in forward for index in node.inputs}
    weights = {name: places[name] for name in manifest.weights if graph.tensors[places[name]].constant}
    optimizers = tuple(node for node in graph.nodes if node.op in OPTIMIZERS)
    updated = updated_tensors(graph)
    state = updated.union(index for node in optimizers for index in _state_of(graph, node))
    return Roles(
        forward=tuple(forward),
        optimizers=optimizers,
        predictions=predictions,
        loss=places[manifest.loss or ""],
        features=tuple(index for index in graph.inputs if index in read),
        weights=weights,
        trainable=frozenset(updated.intersection(weights.values())),
        optimizer_state={
            graph.tensors[index].name: index
            for index in sorted(state.difference(weights.values()))
            if graph.tensors[index].constant
        },
    )


def changing_weights(roles: Roles) -> list[str]:
    """The names of those that train, and of the running statistics that a step moves."""
    norms = (node for node in roles.forward if node.op == "FusedBatchNorm" and node.attrs["mode"])
    changing = roles.trainable.union(*(node.inputs[3:5] for node in norms))
    return [name for name, index in roles.weights.items() if index in changing]


def _index_limit(node: Node, position: int, values: list[Value]) -> int | None:
    first, last = values[node.inputs[0]], values[node.inputs[-1]]
    if node.op in ("SparseSoftmaxCrossEntropyWithLogits", "NLLLoss") and position == 1 and first.shape:
        return first.shape[-1]
    if node.op == "Gather" and position == 1 and first.shape and last.data is not None:
        return first.shape[int(last.data.flat[0])]
    if node.op == "OneHot" and position == 0 and len(node.inputs) > 1:
        depth = values[node.inputs[1]].data
        return None if depth is None or depth.size != 1 else int(depth.flat[0])
    return None


def index_limits(graph: Graph) -> dict[int, int]:
    """For each input that holds class labels or rows of an embedding: how many there are."""
    if len(graph.subgraphs) > 1:
        return {}
    values = infer(graph)
    origin = {index: index for index in graph.inputs}
    limits: dict[int, int] = {}
    for node in graph.nodes:
        for position, index in enumerate(node.inputs):
            if index not in origin:
                continue
            if node.op in VIEWS and position == 0:
                origin[node.outputs[0]] = origin[index]
            elif (limit := _index_limit(node, position, values)) is not None:
                limits[origin[index]] = min(limit, limits.get(origin[index], limit))
    return limits
