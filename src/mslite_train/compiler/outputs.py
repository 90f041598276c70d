"""Which of a model's outputs train, and which get a new head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mslite_train.arguments import listing, names, suggestion, whole_number
from mslite_train.compiler.ir import Graph, ancestors
from mslite_train.compiler.objective import Goal
from mslite_train.compiler.passes.meaning import with_plain_ending
from mslite_train.errors import InputError, ModelError
from mslite_train.formats.msfile.manifest import BINARY


def wanted_outputs(goals: Sequence[Goal], output: object) -> list[str] | None:
    """None leaves the choice to the model."""
    if goals[0].output is not None:
        if output is not None:
            raise InputError("loss names its outputs already, so leave out output=.")
        return names("Each key of loss", [goal.output for goal in goals])
    wanted = None if output is None else list(dict.fromkeys(names("output", output)))
    if wanted is not None and len(wanted) != 1 and not (wanted and goals[0].kind == "function"):
        raise InputError(f"This loss reads one output, got output={output!r}. For several, pass a dict of losses.")
    return wanted


def with_outputs(graph: Graph, wanted: Sequence[str] | None, goals: Sequence[Goal]) -> Graph:
    """The part of the graph that computes the wanted outputs."""
    if wanted is None and len(graph.outputs) > 1 and goals[0].kind != "function":
        raise InputError(
            f"The model has the outputs {listing(graph.outputs)}. Pass output= with the one to train, "
            "or loss= with a dict that has a loss for each."
        )
    for name in wanted or graph.outputs:
        if (y := graph.outputs.get(name)) is None:
            raise InputError(f"The model has no output {name!r}. {suggestion(name, graph.outputs)}")
        if y.dtype.kind != "f" or y in graph.inputs:
            raise ModelError(f"its output {name!r} is not float32 scores that a layer computes")
        if not y.depends_on_inputs:
            raise ModelError("its output does not depend on its inputs")
    # Losses by name leave the outputs in the model's order. A function gets them in the order that was asked for.
    order = wanted if wanted and goals[0].output is None else graph.outputs
    outputs = {name: graph.outputs[name] for name in order if not wanted or name in wanted}
    read = set(ancestors(outputs.values()))
    return replace(graph, inputs=tuple(x for x in graph.inputs if x in read), outputs=outputs)


def with_plain_endings(graph: Graph, goals: Sequence[Goal]) -> Graph:
    """A loss on probabilities needs their softmax or sigmoid as one operator, to reach the logits."""
    for name in graph.outputs:
        if kind_of_loss(goals, name) in ("cross_entropy", *BINARY):
            graph = with_plain_ending(graph, name)
    return graph


def kind_of_loss(goals: Sequence[Goal], output: str) -> str:
    return next(goal.kind for goal in goals if goal.output in (None, output))


def new_heads(num_classes: object, graph: Graph, goals: Sequence[Goal]) -> dict[str, int]:
    """The number of classes, by output."""
    if num_classes is None:
        return {}
    if not isinstance(num_classes, Mapping):
        fitting = [goal.output for goal in goals if goal.kind == "cross_entropy" and goal.output] or [*graph.outputs]
        if len(fitting) > 1:
            raise InputError(f"The model has several outputs. Pass num_classes={{{fitting[0]!r}: {num_classes}}}.")
        num_classes = {fitting[0]: num_classes}
    for name in (name for name in num_classes if name not in graph.outputs):
        raise InputError(f"num_classes names {name!r}, which is no output. {suggestion(name, graph.outputs)}")
    return {name: whole_number("num_classes", classes, 1, 2**20) for name, classes in num_classes.items()}
