"""Finds what the tensors and nodes of a .ms training graph are for, from its operators and its manifest.

A training file is one flat list of nodes: the network, the loss, the gradients and the updates. `find_roles` tells them
apart for the runtime.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Graph, Node

# MindSpore Lite takes a node with one of these in its name for part of the loss.
LOSS_NAMES = ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
BACKWARD_NAME = "Gradients"  # And it takes a node with this in its name for part of the backward pass.
NETWORK_SCOPE = "Default/network/"  # This package starts the names of forward nodes with this.


def layer_of(name: str) -> str:
    """Return the layer in a node's name, which is what stands between the scope and the operator.

    For example, "Gradients/Default/network/head/MatMul-3" gives "head". A name without a layer is returned whole.
    """
    without_scope = re.sub(f"^({BACKWARD_NAME}/)?Default/(network/)?", "", name)
    layer, _, _ = without_scope.rpartition("/")
    return layer or name


@dataclass(frozen=True)
class OptimizerInputs:
    """The positions of an optimizer node's inputs. The weight is always at position 0."""

    learning_rate: int  # The learning rate.
    gradient: int
    state: tuple[int, ...]  # What the optimizer keeps between steps, such as Adam's moments.
    obeys_c_api: bool = True  # Whether the C API's learning rate and virtual batches have an effect on this operator.


OPTIMIZERS = {
    "SGD": OptimizerInputs(learning_rate=2, gradient=1, state=(3, 5)),
    "ApplyMomentum": OptimizerInputs(learning_rate=2, gradient=3, state=(1,)),
    "Adam": OptimizerInputs(learning_rate=5, gradient=9, state=(1, 2)),
    "AdamWeightDecay": OptimizerInputs(learning_rate=3, gradient=8, state=(1, 2), obeys_c_api=False),
}
_SGD_VELOCITY, _SGD_MOMENTUM = 3, 4  # Positions among the inputs of SGD.
_RUNNING_STATISTICS = slice(3, 5)  # The mean and the variance among the inputs of FusedBatchNorm.
CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion")
# The operators that pass on the values of their first input, in another shape, order or type.
VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims", "Transpose", "Cast"}
# The operators that read class labels or indices, and the position of that input.
_INDEX_POSITIONS = {"SparseSoftmaxCrossEntropyWithLogits": 1, "NLLLoss": 1, "Gather": 1, "OneHot": 0}


@dataclass(frozen=True)
class Roles:
    """The parts of a training graph. Tensors are given by their index, and the dicts' keys are tensor names."""

    forward: tuple[Node, ...]  # The nodes that compute the predictions, which are all that runs in eval mode.
    optimizers: tuple[Node, ...]
    predictions: tuple[int, ...]
    loss: int
    features: tuple[int, ...]  # The inputs that the predictions need. The other inputs are labels.
    weights: dict[str, int]  # The parameters and the batch-norm statistics.
    trainable: frozenset[int]  # The weights that an optimizer or an Assign node updates.
    optimizer_state: dict[str, int]  # The constants besides weights that a step updates.


def is_update(node: Node) -> bool:
    """Whether the node overwrites its first input."""
    return node.op in OPTIMIZERS or node.op == "Assign"


def is_training_graph(graph: Graph) -> bool:
    return any(is_update(node) for node in graph.nodes)


def updated_tensors(graph: Graph) -> set[int]:
    return {node.inputs[0] for node in graph.nodes if is_update(node)}


def _state_tensors(graph: Graph, optimizer: Node) -> list[int]:
    positions = list(OPTIMIZERS[optimizer.op].state)
    if optimizer.op == "SGD":
        momentum = graph.tensors[optimizer.inputs[_SGD_MOMENTUM]]
        if momentum.is_constant and not momentum.array().any():  # Without momentum, SGD never reads its velocity.
            positions.remove(_SGD_VELOCITY)
    return [optimizer.inputs[position] for position in positions]


def find_roles(graph: Graph, manifest: Manifest) -> Roles:
    indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    producers = graph.producers()
    loss_name = manifest.loss or ""
    are_computed = all(indices.get(name) in producers for name in (*manifest.predictions, loss_name))
    if not manifest.predictions or not are_computed:
        raise ModelError("The manifest of this model is damaged: it names outputs that no node computes.")
    predictions = tuple(indices[name] for name in manifest.predictions)
    forward = graph.ancestors(predictions)
    forward_inputs = {index for node in forward for index in node.inputs}
    weights = {name: indices[name] for name in manifest.weights if graph.tensors[indices[name]].is_constant}
    optimizers = tuple(node for node in graph.nodes if node.op in OPTIMIZERS)
    updated = updated_tensors(graph)
    state = updated.union(index for node in optimizers for index in _state_tensors(graph, node))
    state.difference_update(weights.values())
    return Roles(
        forward=tuple(forward),
        optimizers=optimizers,
        predictions=predictions,
        loss=indices[loss_name],
        features=tuple(index for index in graph.inputs if index in forward_inputs),
        weights=weights,
        trainable=frozenset(updated.intersection(weights.values())),
        optimizer_state={
            graph.tensors[index].name: index for index in sorted(state) if graph.tensors[index].is_constant
        },
    )


def changing_weights(roles: Roles) -> list[str]:
    """Return the names of the weights that a step changes: those that train, and the running statistics that move."""
    changing = set(roles.trainable)
    for node in roles.forward:
        if node.op == "FusedBatchNorm" and node.attrs["mode"]:  # A mode other than 0 is training mode.
            changing.update(node.inputs[_RUNNING_STATISTICS])
    return [name for name, index in roles.weights.items() if index in changing]


def _index_limit(node: Node, values: list[Value]) -> int | None:
    """Return how many classes or rows the indices that the node reads choose from, if that is known."""
    if node.op == "OneHot":
        depth = values[node.inputs[1]].data if len(node.inputs) > 1 else None
        return None if depth is None or depth.size != 1 else int(depth.flat[0])
    first_shape = values[node.inputs[0]].shape
    if not first_shape:
        return None
    if node.op == "Gather":
        axis = values[node.inputs[-1]].data
        return None if axis is None else first_shape[int(axis.flat[0])]
    return first_shape[-1]


def index_limits(graph: Graph, inputs: Iterable[int]) -> dict[int, int]:
    """Return, for each of `inputs` that holds class labels or embedding indices, the number that they stay below."""
    if len(graph.subgraphs) > 1:
        return {}
    source_inputs = {index: index for index in inputs}  # The graph input whose values a tensor holds.
    uses = []  # Each node that reads such values as indices, with their source.
    for node in graph.nodes:
        if node.op in VIEWS and node.inputs and node.inputs[0] in source_inputs:
            source_inputs[node.outputs[0]] = source_inputs[node.inputs[0]]
        elif node.op in _INDEX_POSITIONS and len(node.inputs) > _INDEX_POSITIONS[node.op]:
            index = node.inputs[_INDEX_POSITIONS[node.op]]
            if index in source_inputs:
                uses.append((node, source_inputs[index]))
    if not uses:
        return {}
    needed_nodes = graph.ancestors(index for node, _ in uses for index in node.inputs)
    values = infer_shapes(graph.edited(graph.tensors, needed_nodes))
    limits: dict[int, int] = {}
    for node, source in uses:
        limit = _index_limit(node, values)
        if limit is not None:
            limits[source] = min(limit, limits.get(source, limit))
    return limits
