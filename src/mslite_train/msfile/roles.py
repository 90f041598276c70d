"""What the tensors and nodes of a training graph are for. The naming rules are MindSpore Lite's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mslite_train.errors import ModelError
from mslite_train.msfile.enums import FLOAT32, Quantization
from mslite_train.msfile.shape_rules import Value
from mslite_train.msfile.shapes import infer
from mslite_train.msfile.structure import Graph, Node

LOSS_NAMES = ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
BACKWARD_NAME = "Gradients"


@dataclass(frozen=True)
class OptimizerInputs:
    """Positions among an optimizer node's inputs. The weight is at 0."""

    rate: int
    gradient: int
    steerable: bool = True  # Whether the C API's learning rate and virtual batches reach it.


OPTIMIZERS = {
    "SGD": OptimizerInputs(rate=2, gradient=1),
    "ApplyMomentum": OptimizerInputs(rate=2, gradient=3),
    "Adam": OptimizerInputs(rate=5, gradient=9),
    "AdamWeightDecay": OptimizerInputs(rate=3, gradient=8, steerable=False),
}
CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion")
LAYERS = {
    *CONVOLUTIONS, "MatMulFusion", "FullConnection", "BiasAdd", "BatchNorm", "FusedBatchNorm", "LayerNormFusion",
    "InstanceNorm", "GroupNormFusion", "PReLUFusion", "ScaleFusion", "Gather", "LSTM", "GRU",
}  # fmt: skip
# Where a batch norm has its running mean and variance among its inputs.
STATISTICS = {"FusedBatchNorm": (3, 4), "BatchNorm": (1, 2)}
VIEWS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims", "Transpose", "Cast"}
# The file has only 2-D convolutions. This in a node's name says that its filters have a height of one for that reason.
CONVOLUTION_1D = "/Conv1D/"
LITERAL = re.compile(r"(^|/)data-\d+$")


@dataclass(frozen=True)
class Roles:
    """Tensors are given by their index."""

    forward: tuple[Node, ...]  # What runs in eval mode.
    loss_nodes: tuple[Node, ...]
    optimizers: tuple[Node, ...]
    predictions: tuple[int, ...]
    loss: int
    features: tuple[int, ...]  # The inputs that the predictions need. The others are labels.
    weights: dict[str, int]  # Parameters and batch-norm statistics.
    trainable: frozenset[int]
    filters: frozenset[int]  # The weights that the file stores as OHWI.
    flat_filters: frozenset[int]  # Those of them that belong to a 1-D convolution.


def is_batch_counter(name: object) -> bool:
    """PyTorch keeps one beside each batch norm's statistics. The format has no use for it."""
    return str(name).rpartition(".")[2] == "num_batches_tracked"


def is_training_graph(graph: Graph) -> bool:
    return any(node.op in OPTIMIZERS or node.op == "Assign" for node in graph.nodes)


def find_roles(graph: Graph, loss_names: Sequence[str] = LOSS_NAMES) -> Roles:
    """Raises ModelError for a graph that cannot be trained."""
    if not is_training_graph(graph):
        raise ModelError(
            "This is an inference model: it has no optimizer. Open it with mt.Model to predict, "
            "or give TrainModel what mt.make_trainable makes of it."
        )
    if len(graph.subgraphs) > 1:
        raise ModelError("This model has control flow, which MindSpore Lite cannot train.")
    producers = graph.producers()
    named = [node for node in graph.nodes if any(name in node.name for name in loss_names)]
    loss_nodes = [node for node in named if BACKWARD_NAME not in node.name]
    predictions = tuple(dict.fromkeys(_predictions(loss_nodes, named, producers)))
    results = [index for index in graph.outputs if index in producers and not _updates(producers[index])]
    if not (predictions and results):
        hint = f" The loss seems to come from {producers[results[0]].name!r}." if results else ""
        raise ModelError(
            f"No node of this model has one of {list(loss_names)} in its name and reads the network's output, so the "
            f"loss cannot be told from the network.{hint} Pass loss_names= with a part of the loss nodes' names."
        )
    forward = graph.ancestors(predictions)
    read = {index for node in forward for index in node.inputs}
    trainable = _trainable(graph, read)
    loss_outputs = {index for node in loss_nodes for index in node.outputs}
    filters = {_filters(node, producers): node for node in forward if node.op in CONVOLUTIONS}
    return Roles(
        forward=tuple(forward),
        loss_nodes=tuple(loss_nodes),
        optimizers=tuple(node for node in graph.nodes if node.op in OPTIMIZERS),
        predictions=predictions,
        loss=producers[next((index for index in results if index in loss_outputs), results[0])].outputs[0],
        features=tuple(index for index in graph.inputs if index in read),
        weights={graph.tensors[index].name: index for index in sorted(trainable | _layer_weights(graph, forward))},
        trainable=frozenset(trainable),
        filters=frozenset(filters),
        flat_filters=frozenset(index for index, node in filters.items() if CONVOLUTION_1D in node.name),
    )


def _filters(convolution: Node, producers: dict[int, Node]) -> int:
    """A convolution that is one group of a layer reads a slice of that layer's filters."""
    source = producers.get(convolution.inputs[1])
    return source.inputs[0] if source and source.op == "SliceFusion" else convolution.inputs[1]


def _updates(node: Node) -> bool:
    return node.op in OPTIMIZERS or node.op == "Assign"


def _predictions(loss_nodes: list[Node], named: list[Node], producers: dict[int, Node]) -> Iterator[int]:
    from_loss = {index for node in named for index in node.outputs}
    for index in (index for node in loss_nodes for index in node.inputs):
        source = producers.get(index)
        if source and BACKWARD_NAME not in source.name and from_loss.isdisjoint((index, *source.inputs)):
            yield index


def _trainable(graph: Graph, read_forward: set[int]) -> set[int]:
    targets = {node.inputs[0] for node in graph.nodes if node.op in OPTIMIZERS}
    # An optimizer that is spelled out in plain operators ends in an Assign.
    targets |= {node.inputs[0] for node in graph.nodes if node.op == "Assign"} & read_forward
    return {index for index in targets if graph.tensors[index].constant}


def _layer_weights(graph: Graph, forward: list[Node]) -> set[int]:
    found = set()
    for node in forward:
        for index in node.inputs:
            tensor = graph.tensors[index]
            real = tensor.type == FLOAT32 or (node.quantization == Quantization.WEIGHTS and tensor.quantization)
            if tensor.constant and real and not LITERAL.search(tensor.name) and (node.op in LAYERS or tensor.size > 1):
                found.add(index)
    return found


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
