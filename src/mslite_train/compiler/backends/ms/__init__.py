"""Lowers the compiler's graph to the nodes of a plain .ms file, avoiding the faults of MindSpore Lite's kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mslite_train.compiler import ir
from mslite_train.compiler.backends.integers import dynamic_index_limits, with_int32
from mslite_train.compiler.backends.ms.fusion import fuse_bias_and_activation
from mslite_train.compiler.backends.ms.kernels import EMITTERS
from mslite_train.compiler.backends.ms.workarounds import (
    apply_workarounds,
    split_grouped_convolutions,
    with_dynamic_padding_apart,
)
from mslite_train.compiler.backends.ms.writer import LoweredFile, Writer
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.compiler.passes.composites import with_composites_listed
from mslite_train.compiler.passes.frozen_int8 import QuantizedWeight
from mslite_train.formats import msfile
from mslite_train.formats.msfile.repairs import with_repairs

__all__ = ["LoweredFile", "lower", "lower_with_sizes", "split_grouped_convolutions", "with_dynamic_padding_apart"]


def lower(graph: ir.Graph) -> msfile.Graph:
    """Return the .ms graph. One that trains also gets the repairs for faults in MindSpore Lite's training loop."""
    file = lower_with_sizes(graph, {}).file
    return with_repairs(file) if graph.loss else file


def lower_with_sizes(
    graph: ir.Graph, int8_weights: Mapping[str, QuantizedWeight], *, computes_sizes: bool = False
) -> LoweredFile:
    """Return the .ms graph without `lower`'s repairs, and what in it depends on the dynamic dimensions.

    The parameters in `int8_weights` are stored as int8. With `computes_sizes`, the file is an export, which has to
    work at any size: of its size constants, only lists of sizes and ranges are left to the caller.
    """
    index_limits = dynamic_index_limits(graph)
    graph, input_ranges = with_int32(split_grouped_convolutions(with_composites_listed(graph), training=False))
    graph = without_common_subexpressions(apply_workarounds(graph, input_ranges, any_size=computes_sizes))
    writer = Writer(graph, int8_weights, computes_sizes=computes_sizes)
    for value in graph.values():
        writer.add(value, EMITTERS)
    lowered = writer.finish(input_ranges)
    file = fuse_bias_and_activation(lowered.file, inference=graph.loss is None)
    msfile.check(file)
    return replace(lowered, file=file, index_limits=index_limits)
