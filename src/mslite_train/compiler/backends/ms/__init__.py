"""Writes a graph as a plain .ms model, in which MindSpore Lite's kernels meet none of their known faults."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.compiler import ir
from mslite_train.compiler.backends.integers import in_32_bits
from mslite_train.compiler.backends.ms.fusion import fused
from mslite_train.compiler.backends.ms.guards import guarded, without_groups
from mslite_train.compiler.backends.ms.kernels import KERNELS
from mslite_train.compiler.backends.ms.writer import Writer
from mslite_train.compiler.passes.cleanup import without_repeats
from mslite_train.compiler.passes.frozen import Coded
from mslite_train.formats import msfile
from mslite_train.formats.msfile.repairs import repaired

__all__ = ["lower", "unrepaired", "without_groups"]


def lower(graph: ir.Graph) -> msfile.Graph:
    return repaired(unrepaired(graph, {})) if graph.loss else unrepaired(graph, {})


def unrepaired(graph: ir.Graph, coded: Mapping[str, Coded]) -> msfile.Graph:
    """The parameters in `coded` are stored as int8."""
    graph, ranges = in_32_bits(without_groups(graph, training=False))
    graph = without_repeats(guarded(graph, ranges))
    writer = Writer(graph, coded)
    for value in graph.values():
        writer.add(value, KERNELS)
    result = fused(writer.finish(ranges), inference=graph.loss is None)
    msfile.check(result)
    return result
