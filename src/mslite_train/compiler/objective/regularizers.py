"""The L1 and L2 penalties that a Keras model's regularizers add to the loss: on weights, and on layers' outputs."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, literal
from mslite_train.compiler.ir.sizes import exact_quotient
from mslite_train.compiler.objective.reduction import sum_all
from mslite_train.compiler.passes.batch import batch_size_of


def weight_penalties(graph: Graph, trainable: Container[Value]) -> list[Value]:
    """Return each penalty on a trainable weight, as a single number."""
    penalties = []
    for weight in graph.constants(Role.PARAMETER).values():
        if weight in trainable and "penalty" in weight.attrs:
            for magnitudes, factor in _magnitudes(weight, *weight.attrs["penalty"]):
                penalties.append(sum_all(magnitudes) * factor)
    return penalties


def activity_penalties(graph: Graph) -> Value | None:
    """Return each sample's penalty from all activity regularizers, or None without any. The loss gets their mean."""
    batch_size = batch_size_of(graph)
    penalties = []
    for y, l1, l2, divisor in graph.activity_regularizers:
        # If the first axis does not divide into samples, they all get the same share.
        groups = batch_size if exact_quotient(y.shape[0], batch_size) is not None else 1
        per_group = exact_quotient(divisor, groups)
        if per_group is None:
            share = literal(groups, y.dtype) * ops.reciprocal_of(divisor, y.dtype)
        else:
            share = ops.reciprocal_of(per_group, y.dtype)
        for magnitudes, factor in _magnitudes(y, l1, l2):
            sums = ops.view(ops.reduce_sum(ops.view(magnitudes, groups, -1), axes=(1,)), groups)
            penalties.append(ops.expand(sums * (factor * share), (batch_size,)))
    return functools.reduce(ops.add, penalties) if penalties else None


def _magnitudes(x: Value, l1: float, l2: float) -> Iterator[tuple[Value, float]]:
    """Yield what each penalty sums, with its factor."""
    if l1:
        yield ops.absolute(x), l1
    if l2:
        yield ops.square(x), l2
