"""From an inference model to a training model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mslite_train.arguments import listing, names, suggestion, whole_number
from mslite_train.authoring.backward import add_gradients
from mslite_train.authoring.canonical import canonical
from mslite_train.authoring.head import with_new_head
from mslite_train.authoring.losses import LOSSES
from mslite_train.authoring.optimizers import SGD, Adam, add_updates
from mslite_train.authoring.parameters import IMPORTED, find_parameters, select, with_merged_apart
from mslite_train.authoring.sources import InputShapes, explained, load_source
from mslite_train.authoring.trials import measured, rebatched
from mslite_train.errors import InputError, InputTypeError, ModelError
from mslite_train.files import Bytes, PathLike
from mslite_train.msfile import Graph, check, write
from mslite_train.msfile.builder import pruned
from mslite_train.msfile.edits import with_unique_names
from mslite_train.msfile.enums import FLOAT32
from mslite_train.msfile.roles import BACKWARD_NAME, LOSS_NAMES, is_training_graph

_DEFAULT_OPTIMIZER = Adam()


def make_trainable(
    source: PathLike | Bytes,
    *,
    loss: str = "cross_entropy",
    optimizer: SGD | Adam = _DEFAULT_OPTIMIZER,
    batch_size: int = 32,
    trainable: str | Iterable[str] | None = None,
    num_classes: int | None = None,
    output: str | None = None,
    input_shapes: InputShapes | None = None,
) -> bytes:
    """The bytes of a .ms training model, from the path or the bytes of an ONNX, TFLite, MindIR or .ms inference model.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse" or "l1". `trainable` has patterns of parameter names,
    such as "fc.*", and the default is all. `num_classes` replaces the last layer with a fresh one, which always trains.
    `output` names the output that the loss reads, if there are several. `input_shapes` is as in `convert`.
    """
    if not isinstance(loss, str) or loss not in LOSSES:
        raise InputError(f"loss must be one of {listing(LOSSES)}, got {loss!r}.")
    if not isinstance(optimizer, SGD | Adam):
        raise InputTypeError(f"optimizer must be an mt.SGD(...) or an mt.Adam(...), got {optimizer!r}.")
    rows = whole_number("batch_size", batch_size, 1)
    classes = None if num_classes is None else whole_number("num_classes", num_classes, 1, 2**20)
    patterns = ["*"] if trainable is None else names("trainable", trainable)
    if not patterns and not classes:
        raise InputError("trainable is empty, so there is nothing to train. Leave it out to train every parameter.")
    with explained(source, "made trainable"):
        graph = _network(load_source(source, input_shapes, rows), output)
        graph = measured(rebatched(graph, rows))
        graph, fresh = with_new_head(graph, classes) if classes else (graph, set())
        if not (parameters := find_parameters(graph)):
            raise ModelError("it has no float32 parameters. If it is quantized, start from the float model")
        chosen = select(parameters, [*patterns, *fresh])
        b = canonical(graph, chosen)
        objective = LOSSES[loss](b, graph.outputs[0])
        if not (gradients := add_gradients(b, objective.start, objective.gradient, chosen, parameters)):
            raise ModelError("its loss does not depend on any of the trainable parameters")
        updates = add_updates(b, optimizer, gradients)
        result = b.graph(inputs=(*graph.inputs, objective.labels), outputs=(objective.value,))
        result = with_unique_names(pruned(result, updates))
        check(result)
        return write(result)


def _network(graph: Graph, output: str | None) -> Graph:
    """The part of the graph that computes the chosen output."""
    if is_training_graph(graph):
        raise ModelError("it is a training model already. Open it with mt.TrainModel, or start from its export")
    if len(graph.subgraphs) > 1:
        raise ModelError("it has control flow, which MindSpore Lite cannot train")
    outputs = {graph.tensors[index].name: index for index in graph.outputs}
    if output is None and len(outputs) > 1:
        raise InputError(f"The model has the outputs {listing(outputs)}. Pass output= with the one to train.")
    if output is not None and (not isinstance(output, str) or output not in outputs):
        raise InputError(f"The model has no output {output!r}. {suggestion(output, outputs)}")
    index = graph.outputs[0] if output is None else outputs[output]
    if graph.tensors[index].type != FLOAT32 or index in graph.inputs:
        raise ModelError(f"its output {graph.tensors[index].name!r} is not float32 scores that a layer computes")
    read = {index for node in graph.ancestors([index]) for index in node.inputs}
    if not (inputs := tuple(index for index in graph.inputs if index in read)):
        raise ModelError("its output does not depend on its inputs")
    graph = pruned(replace(graph, inputs=inputs, outputs=(index,)))
    graph = graph.edited(graph.tensors, (replace(node, name=_neutral(node.name)) for node in graph.nodes))
    return graph if graph.name == IMPORTED else with_merged_apart(graph)


def _neutral(name: str) -> str:
    """The runtime takes a node for part of the loss or the backward pass by its name."""
    for word in (*LOSS_NAMES, BACKWARD_NAME):
        name = name.replace(word, word.swapcase())
    return name
