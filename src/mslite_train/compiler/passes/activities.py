"""The penalties that Keras's activity regularizers add to a loss."""

from __future__ import annotations

import functools

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value
from mslite_train.compiler.passes.batch import batch_size_of


def activity_penalties(graph: Graph) -> Value | None:
    """One for each sample, whose mean the loss gets. As in Keras, an activity's is divided by its first size."""
    rows, parts = batch_size_of(graph), []
    for y, l1, l2 in graph.activities:
        groups = 1 if y.shape[0] % rows else rows
        for size, factor in ((ops.absolute, l1), (ops.square, l2)):
            if factor:
                sums = ops.view(ops.reduce_sum(ops.view(size(y), groups, -1), axes=(1,)), groups)
                parts.append(ops.expand(sums * (factor * groups / y.shape[0]), (rows,)))
    return functools.reduce(ops.add, parts) if parts else None
