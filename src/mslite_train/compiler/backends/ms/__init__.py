"""Lowers the compiler's graph to the nodes of a plain .ms file, avoiding the faults of MindSpore Lite's kernels."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.compiler import ir
from mslite_train.compiler.backends.integers import with_int32
from mslite_train.compiler.backends.ms.fusion import fuse_bias_and_activation
from mslite_train.compiler.backends.ms.kernels import EMITTERS
from mslite_train.compiler.backends.ms.workarounds import apply_workarounds, split_grouped_convolutions
from mslite_train.compiler.backends.ms.writer import Writer
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.compiler.passes.frozen_int8 import QuantizedWeight
from mslite_train.formats import msfile
from mslite_train.formats.msfile.repairs import with_repairs

__all__ = ["lower", "lower_without_repairs", "split_grouped_convolutions"]


def lower(graph: ir.Graph) -> msfile.Graph:
    """Return the .ms graph. One that trains also gets the repairs for faults in MindSpore Lite's training loop."""
    file = lower_without_repairs(graph, {})
    return with_repairs(file) if graph.loss else file


def lower_without_repairs(graph: ir.Graph, int8_weights: Mapping[str, QuantizedWeight]) -> msfile.Graph:
    """Return the .ms graph without `lower`'s repairs. The parameters in `int8_weights` are stored as int8."""
    graph, input_ranges = with_int32(split_grouped_convolutions(graph, training=False))
    graph = without_common_subexpressions(apply_workarounds(graph, input_ranges))
    writer = Writer(graph, int8_weights)
    for value in graph.values():
        writer.add(value, EMITTERS)
    result = fuse_bias_and_activation(writer.finish(input_ranges), inference=graph.loss is None)
    msfile.check(result)
    return result
