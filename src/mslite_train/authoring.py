"""From a model that another framework wrote to one that MindSpore Lite runs or trains."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from mslite_train import losses, msfile
from mslite_train.arguments import listing, names, suggestion, whole_number
from mslite_train.backends.ms import lower, without_groups
from mslite_train.errors import InputError, InputTypeError, ModelError
from mslite_train.files import Bytes, PathLike, path_of
from mslite_train.frontends.formats import open_source
from mslite_train.frontends.ms.names import manifest_of
from mslite_train.frontends.ms.resizing import at_own_batch, with_other_sizes
from mslite_train.frontends.ms.source import source_of
from mslite_train.ir import Graph, Role, Shape, Value, ancestors
from mslite_train.msfile import edits
from mslite_train.optimizers import SGD, Adam
from mslite_train.passes import batch
from mslite_train.passes.classes import with_new_head
from mslite_train.passes.cleanup import without_dropout, without_repeats
from mslite_train.passes.gradients import gradients_of
from mslite_train.passes.layout import without_transposes
from mslite_train.passes.parameters import in_training_mode, select
from mslite_train.passes.updates import updates_for
from mslite_train.sizing import Sizing

_DEFAULT_OPTIMIZER = Adam()


def convert(
    source: PathLike | Bytes,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
) -> bytes:
    """The bytes of a .ms inference model, from the path or the bytes of an ONNX, TFLite or MindIR file.

    An open batch size becomes 1, and `Model.predict` takes any number of rows all the same. Other open sizes must be
    given in `input_shapes`, by input name. `batch_axis` says where the inputs have the batch, if the graph does not.
    """
    with _explained(source, "converted"):
        opened = open_source(source)
        sizing = Sizing(opened, input_shapes, batch_axis)
        if opened.as_it_is:
            return msfile.write(resized(opened.as_it_is, list(sizing.closed(1).values())))
        return msfile.write(lower(without_transposes(without_dropout(sizing.for_inference()))))


def resized(graph: msfile.Graph, shapes: Sequence[Shape]) -> msfile.Graph:
    """A .ms inference graph for inputs of other shapes. Converters write the batch size into reshapes and constants."""
    shapes, rows = at_own_batch(graph, shapes)
    graph = with_other_sizes(graph, shapes)
    if rows:
        inputs = {graph.tensors[index].name for index in graph.inputs}
        axes = {name: axis for name, axis in manifest_of(graph).batch_axes.items() if name in inputs}
        graph = lower(without_dropout(batch.with_rows(Sizing(source_of(graph), None, axes).as_declared(), rows)))
    graph = edits.with_safe_padding(graph)
    msfile.check(graph)
    return graph


def make_trainable(
    source: PathLike | Bytes,
    *,
    loss: str | losses.CrossEntropy = "cross_entropy",
    optimizer: SGD | Adam = _DEFAULT_OPTIMIZER,
    batch_size: int = 32,
    trainable: str | Iterable[str] | None = None,
    num_classes: int | None = None,
    output: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
) -> bytes:
    """The bytes of a .ms training model, from the path or the bytes of an ONNX, TFLite, MindIR or .ms inference model.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse" or "l1". `trainable` has patterns of parameter names,
    such as "fc.*", and the default is all. `num_classes` replaces the last layer with a fresh one, which always trains.
    `output` names the output that the loss reads, if there are several. The last two options are as in `convert`.
    """
    objective = losses.parse(loss)
    if not isinstance(optimizer, SGD | Adam):
        raise InputTypeError(f"optimizer must be an mt.SGD(...) or an mt.Adam(...), got {optimizer!r}.")
    rows = whole_number("batch_size", batch_size, 1)
    classes = None if num_classes is None else whole_number("num_classes", num_classes, 1, 2**20)
    patterns = ["*"] if trainable is None else names("trainable", trainable)
    if not patterns and not classes:
        raise InputError("trainable is empty, so there is nothing to train. Leave it out to train every parameter.")
    with _explained(source, "made trainable"):
        opened = open_source(source, output)
        whole = opened.build
        opened = replace(opened, build=lambda shapes: _network(whole(shapes), output))
        graph = Sizing(opened, input_shapes, batch_axis).for_training(rows)
        graph, fresh = with_new_head(graph, classes) if classes else (graph, set())
        if not (parameters := graph.constants(Role.PARAMETER)):
            why = " ".join(opened.cautions) or "If it is quantized, start from the float model."
            raise ModelError(f"it has no float32 parameters. {why[:-1]}")
        chosen = select(parameters, [*patterns, *fresh])
        graph = training_graph(graph, objective, optimizer, chosen)
        data = msfile.write(lower(graph))
    idle = chosen - {update.inputs[0] for update in graph.updates}
    for caution in (*opened.cautions, *_cautions(parameters, idle, everything=trainable is None)):
        warnings.warn(caution, stacklevel=2)
    return data


def training_graph(network: Graph, loss: str | losses.CrossEntropy, optimizer: SGD | Adam, chosen: set[Value]) -> Graph:
    """With the loss, its gradients, and the updates of the chosen parameters."""
    graph = losses.with_loss(in_training_mode(without_groups(network, training=True), chosen), loss)
    graph = without_repeats(without_transposes(graph))
    assert graph.loss
    if not (gradients := gradients_of(graph.loss, chosen)):
        raise ModelError("its loss does not depend on any of the trainable parameters")
    return replace(graph, updates=updates_for(optimizer, gradients))


@contextlib.contextmanager
def _explained(source: object, verb: str) -> Iterator[None]:
    """Makes a sentence of the clause in a ModelError."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputTypeError(
            f"Expected the path or the bytes of an ONNX, TFLite, MindIR or .ms file, got {type(source).__name__}. "
            "Export a PyTorch module with torch.onnx.export first."
        )
    try:
        yield
    except ModelError as error:
        label = "The model" if isinstance(source, Bytes) else path_of(source)
        raise ModelError(f"{label} cannot be {verb}: {error}.") from None


def _network(graph: Graph, output: str | None) -> Graph:
    """The part of the graph that computes the chosen output."""
    if output is None and len(graph.outputs) > 1:
        raise InputError(f"The model has the outputs {listing(graph.outputs)}. Pass output= with the one to train.")
    if output is not None and (not isinstance(output, str) or output not in graph.outputs):
        raise InputError(f"The model has no output {output!r}. {suggestion(output, graph.outputs)}")
    name = output or next(iter(graph.outputs))
    if (y := graph.outputs[name]).dtype.kind != "f" or y in graph.inputs:
        raise ModelError(f"its output {name!r} is not float32 scores that a layer computes")
    if not y.varies:
        raise ModelError("its output does not depend on its inputs")
    read = set(ancestors([y]))
    return replace(graph, inputs=tuple(x for x in graph.inputs if x in read), outputs={name: y})


def _cautions(parameters: Mapping[str, Value], idle: set[Value], *, everything: bool) -> Iterator[str]:
    if everything and all(any(part in name for name in parameters) for part in ("lora_A", "lora_B")):
        yield "The model has LoRA adapters, and its base trains too. To train them alone, pass trainable=['*lora_*']."
    if idle:
        yield (
            f"No gradient reaches {listing(sorted(x.name for x in idle), 3)}, which so will not train: "
            "a detach, a rounding or a comparison stands in the way."
        )
