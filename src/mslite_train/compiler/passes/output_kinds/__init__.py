"""Finds what kind of values an output holds: logits, probabilities or log-probabilities.

The passes that add a loss or a new head depend on that.

Probabilities arise at an activation such as a softmax or a sigmoid. From there to the output, each value gets bounds,
and after a softmax a class axis. An output that still lies between 0 and 1 holds probabilities:
`(softmax(a) + softmax(b)) / 2` does, and `sigmoid(a) * 10 - 5` does not.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mslite_train.compiler.ir import Graph, Role, Value, rewrite
from mslite_train.compiler.ir.sizes import analysis
from mslite_train.compiler.passes.output_kinds.propagation import propagate_score_info
from mslite_train.compiler.passes.output_kinds.score_info import OutputKind, ScoreInfo
from mslite_train.compiler.passes.output_kinds.tail import fuse_tail
from mslite_train.compiler.passes.patterns import EPSILON, in_creation_order

__all__ = ["OutputKind", "ScoreInfo", "analyze_output", "with_fused_activations"]


@analysis()
def analyze_output(output: Value) -> ScoreInfo:
    """Return what `output` holds.

    It analyzes a copy in which each decomposed softmax or sigmoid is one operator. So the result's `activations` may be
    missing from the graph, unless that comes from `with_fused_activations`.
    """
    output = fuse_tail(output).get(output, output)
    info = propagate_score_info(output)
    if info is None or info.kind is OutputKind.LOGITS:
        return ScoreInfo()
    # `is_pooled` promises that the same steps on `1 - p` give `1 - output`. A sum does so if its weights add up to 1.
    return replace(info, is_pooled=info.is_pooled and np.allclose(info.high, 1, atol=EPSILON))


def with_fused_activations(graph: Graph, output_name: str) -> Graph:
    """Prepare an output of probabilities or log-probabilities for training. Any other output stays as it is.

    Each decomposed softmax or sigmoid becomes one operator. Parameters that weigh a mean of probabilities become
    buffers: if they trained they would no longer add up to 1, and a cross-entropy would only ask for larger ones.
    """
    output = graph.outputs[output_name]
    info = analyze_output(output)
    if info.kind not in (OutputKind.PROBABILITIES, OutputKind.LOG_PROBABILITIES):
        return graph
    if fused := fuse_tail(output):
        activities = tuple(x._replace(value=fused.get(x.value, x.value)) for x in graph.activity_regularizers)
        graph = replace(
            graph, outputs={**graph.outputs, output_name: fused.get(output, output)}, activity_regularizers=activities
        )
    if info.mixing_weights:
        buffers = {x: replace(x, role=Role.BUFFER) for x in in_creation_order(info.mixing_weights)}
        graph = rewrite(graph, given=buffers)
    return graph
