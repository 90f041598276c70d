"""The graph that every format gets."""

from __future__ import annotations

from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.backends import compositions
from mslite_train.compiler.backends.integers import with_int32
from mslite_train.compiler.ir import Graph, rewrite
from mslite_train.compiler.passes import folding, layout
from mslite_train.compiler.passes.adapters import with_adapters_merged
from mslite_train.compiler.passes.cleanup import without_common_subexpressions, without_dropout
from mslite_train.compiler.passes.layers import with_layers_together


class Cleaner:
    """The graphs that one of these has cleaned share their constants."""

    def __init__(self, kind: str, quantize: object) -> None:
        self._kind, self._quantize, self.memo = kind, quantize, folding.Memo()

    def __call__(self, graph: Graph) -> Graph:
        graph = with_adapters_merged(without_dropout(graph))
        if self._kind != "ms":  # That one can go on training, and its backend sees to the types.
            graph, ranges = with_int32(folding.as_floats(folding.without_detaches(graph)))
            graph = rewrite(graph, given={x: replace(x, attrs={"range": ends[:2]}) for x, ends in ranges.items()})
        if self._quantize == "full":
            graph = rewrite(graph, lambda y, x: compositions.hard_sigmoid(y, *x) if y.op is ops.hard_sigmoid else None)
        graph = layout.without_transposes(without_common_subexpressions(graph))
        # The others keep a dense layer's weights as they were, under their names.
        final = self._kind in ("tflite", "c")
        graph = layout.with_dense_rows(layout.with_flattening_in_place(graph)) if final else graph
        graph = folding.with_norms_folded(folding.with_constants_folded(graph, self.memo), self.memo)
        graph = with_layers_together(folding.with_constants_folded(graph, self.memo))
        return folding.with_constants_folded(layout.with_few_moves(graph) if final else graph, self.memo)
