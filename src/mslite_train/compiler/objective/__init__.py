"""Adds the training loss to a graph: a term for each output, the regularizers' penalties, and their weighted sum.

`arguments` parses what `make_trainable` is told about the loss. `terms` builds each term, and `regularizers` the
penalties.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Phase, Value, literal, scope
from mslite_train.compiler.ir.sizes import example_of
from mslite_train.compiler.objective.arguments import Loss, LossSpec, parse_losses, with_loss_options
from mslite_train.compiler.objective.reduction import sum_all
from mslite_train.compiler.objective.regularizers import activity_penalties, weight_penalties
from mslite_train.compiler.objective.terms import build_term
from mslite_train.compiler.passes.batch import batch_size_of

__all__ = ["Loss", "LossSpec", "parse_losses", "with_loss", "with_loss_options"]


def with_loss(graph: Graph, specs: Sequence[LossSpec], trainable: Container[Value] = ()) -> Graph:
    """Return the graph with its `loss` and `terms`, and with the labels as further inputs."""
    terms = []
    batch_axes = dict(graph.batch_axes)
    taken_names = {*graph.outputs, *(x.name for x in graph.inputs)}
    for spec in specs:
        prefix = f"{spec.output}_" if len(specs) > 1 else ""
        with scope(prefix + spec.kind, Phase.LOSS):
            term = build_term(spec, graph)
        terms.append(term)
        for number, labels in enumerate(term.labels, 1):
            labels.name = f"{prefix}labels_{number}" if len(term.labels) > 1 else f"{prefix}labels"
            while labels.name in taken_names:
                labels.name += "_"
            taken_names.add(labels.name)
            batch_axes[labels.name] = labels.attrs["batch_axis"]
    # These are no nodes of the loss phase, since the runtime takes whatever such a node reads for a model output.
    with scope("penalty", Phase.BACKWARD):
        penalties = weight_penalties(graph, trainable)
        if per_sample := activity_penalties(graph):
            terms[0] = replace(terms[0], activity=per_sample)
            penalties.append(sum_all(per_sample) / per_sample.size)
    with scope("total", Phase.LOSS):
        weighted_terms = [term.value * _factor(spec, graph) for spec, term in zip(specs, terms, strict=True)]
        total = functools.reduce(ops.add, weighted_terms + penalties)
    inputs = (*graph.inputs, *(labels for term in terms for labels in term.labels))
    return replace(
        graph, inputs=inputs, loss=total, terms=tuple(terms), batch_axes=batch_axes, activity_regularizers=(), masks={}
    )


def _factor(spec: LossSpec, graph: Graph) -> Value | float:
    if not spec.sums_over_batch:
        return spec.factor
    batch_size = batch_size_of(graph)
    return literal(batch_size, FLOAT) * (spec.factor / example_of(batch_size))
