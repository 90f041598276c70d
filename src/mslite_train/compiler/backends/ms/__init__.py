"""Writes a graph as a plain .ms model, in which MindSpore Lite's kernels meet none of their known faults."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.compiler import ir
from mslite_train.compiler.backends.integers import with_int32
from mslite_train.compiler.backends.ms.fusion import fused
from mslite_train.compiler.backends.ms.kernels import KERNELS
from mslite_train.compiler.backends.ms.workarounds import guarded, without_groups
from mslite_train.compiler.backends.ms.writer import Writer
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.compiler.passes.frozen import QuantizedWeight
from mslite_train.formats import msfile
from mslite_train.formats.msfile.repairs import repaired

__all__ = ["lower", "unrepaired", "without_groups"]


def lower(graph: ir.Graph) -> msfile.Graph:
    return repaired(unrepaired(graph, {})) if graph.loss else unrepaired(graph, {})


def unrepaired(graph: ir.Graph, coded: Mapping[str, QuantizedWeight]) -> msfile.Graph:
    """The parameters in `coded` are stored as int8."""
    graph, ranges = with_int32(without_groups(graph, training=False))
    graph = without_common_subexpressions(guarded(graph, ranges))
    writer = Writer(graph, coded)
    for value in graph.values():
        writer.add(value, KERNELS)
    result = fused(writer.finish(ranges), inference=graph.loss is None)
    msfile.check(result)
    return result
