"""Simplifies a network's graph for inference, before it is quantized and handed to a backend."""

from __future__ import annotations

from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.backends import decompositions
from mslite_train.compiler.backends.integers import with_int32
from mslite_train.compiler.ir import Graph, Value, rewrite
from mslite_train.compiler.passes import folding, layout
from mslite_train.compiler.passes.adapters import with_adapters_merged
from mslite_train.compiler.passes.cleanup import without_common_subexpressions, without_dropout
from mslite_train.compiler.passes.layer_fusion import with_fusable_nodes_adjacent


class Cleaner:
    """A function that simplifies graphs for one export. The graphs that it returns share their constants."""

    def __init__(self, format: str, quantize: object) -> None:
        self._format = format
        self._quantize = quantize
        self.memo = folding.ConstantCache()

    def __call__(self, graph: Graph) -> Graph:
        graph = with_adapters_merged(without_dropout(graph))
        if self._format != "ms":  # A .ms export can go on training, and its backend sees to the types.
            graph = _with_inference_types(graph)
        if self._quantize == "full":
            graph = rewrite(graph, _decompose_hard_sigmoid)
        graph = layout.without_transposes(without_common_subexpressions(graph))
        # The other formats keep a dense layer's weights as they were, under their names.
        may_rearrange_weights = self._format in ("tflite", "c")
        if may_rearrange_weights:
            graph = layout.with_dense_inputs_flattened(layout.without_transpose_before_dense(graph))
        graph = folding.with_constants_folded(graph, self.memo)
        graph = folding.with_norms_folded(graph, self.memo)
        graph = folding.with_constants_folded(graph, self.memo)
        graph = with_fusable_nodes_adjacent(graph)
        if may_rearrange_weights:
            graph = layout.with_reshapes_merged(graph)
        return folding.with_constants_folded(graph, self.memo)


def _with_inference_types(graph: Graph) -> Graph:
    """Drop what only training needs, and make integers int32. An input whose range that limits is marked with it."""
    graph, ranges = with_int32(folding.with_float32(folding.without_detaches(graph)))
    marked_inputs = {x: replace(x, attrs={"range": bounds[:2]}) for x, bounds in ranges.items()}
    return rewrite(graph, given=marked_inputs)


def _decompose_hard_sigmoid(value: Value, inputs: tuple[Value, ...]) -> Value | None:
    return decompositions.hard_sigmoid(value, *inputs) if value.op is ops.hard_sigmoid else None
