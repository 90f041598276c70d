"""Decides from the arguments of `make_trainable` which of a model's outputs train, and which get a new head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mslite_train.arguments import check_integer, check_names, format_items, suggest_names
from mslite_train.compiler.ir import Graph, ancestors
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.passes.output_kinds import with_fused_activations
from mslite_train.compiler.passes.state import own_outputs
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.formats.msfile.manifest import BINARY_LOSSES

_MAX_CLASSES = 2**20


def parse_output_names(specs: Sequence[LossSpec], output: object) -> list[str] | None:
    """Return the output names that the keys of `loss` or the argument `output` give, or None if neither does."""
    if specs[0].output is not None:
        if output is not None:
            raise InputError(f"The loss names its outputs already, so leave out {Option.TRAIN_OUTPUT}.")
        return check_names("Each key of loss", [spec.output for spec in specs])
    if output is None:
        return None
    output_names = list(dict.fromkeys(check_names("output", output)))
    if not output_names or (len(output_names) > 1 and specs[0].kind != "function"):
        raise InputError(f"This loss reads one output, got output={output!r}. For several, pass a dict of losses.")
    return output_names


def with_outputs(graph: Graph, output_names: Sequence[str] | None, specs: Sequence[LossSpec]) -> Graph:
    """Return the part of the graph that computes those outputs, or all for None. Refuse one that cannot train."""
    if output_names is None and len(graph.outputs) > 1 and specs[0].kind != "function":
        raise InputError(
            f"The model has the outputs {format_items(graph.outputs)}. Pass {Option.TRAIN_OUTPUT} with the one to "
            f"train, or a loss for each, as in {Option.LOSS_PER_OUTPUT.spell(*graph.outputs)}."
        )
    selected = list(output_names or graph.outputs)
    for name in selected:
        y = graph.outputs.get(name)
        if y is None:
            raise InputError(f"The model has no output {name!r}. {suggest_names(name, graph.outputs)}")
        if y.dtype.kind != "f" or y in graph.inputs:
            raise ModelError(f"its output {name!r} is not float32 scores that a layer computes")
        if not y.depends_on_inputs:
            raise ModelError("its output does not depend on its inputs")
    # Losses by name leave the outputs in the model's order. A function gets them in the order that was asked for.
    if specs[0].output is not None:
        selected = [name for name in graph.outputs if name in selected]
    outputs = {name: graph.outputs[name] for name in selected}
    used = set(ancestors(outputs.values()))
    return replace(graph, inputs=tuple(x for x in graph.inputs if x in used), outputs=outputs)


def with_classifier_activations_fused(graph: Graph, specs: Sequence[LossSpec]) -> Graph:
    """Make one operator of the softmax or sigmoid before each classification loss, so that it can reach the logits."""
    for name in own_outputs(graph):
        if loss_kind_of(specs, name) in ("cross_entropy", *BINARY_LOSSES):
            graph = with_fused_activations(graph, name)
    return graph


def loss_kind_of(specs: Sequence[LossSpec], output_name: str) -> str:
    return next(spec.kind for spec in specs if spec.output in (None, output_name))


def parse_num_classes(num_classes: object, graph: Graph, specs: Sequence[LossSpec]) -> dict[str, int]:
    """Return the number of classes for each output that gets a new head. A single number must fit only one output."""
    if num_classes is None:
        return {}
    if not isinstance(num_classes, Mapping):
        classifiers = [spec.output for spec in specs if spec.kind == "cross_entropy" and spec.output]
        candidates = classifiers or list(own_outputs(graph))
        if len(candidates) > 1:
            raise InputError(
                f"The model has several outputs. Pass {Option.NUM_CLASSES_OF.spell(candidates[0], num_classes)}."
            )
        num_classes = {candidates[0]: num_classes}
    for name in num_classes:
        if name not in own_outputs(graph):
            raise InputError(
                f"{Option.NUM_CLASSES} names {name!r}, which is no output. {suggest_names(name, graph.outputs)}"
            )
    return {name: check_integer(str(Option.NUM_CLASSES), count, 1, _MAX_CLASSES) for name, count in num_classes.items()}
