"""Replaces composites by their decompositions, for a format that has no operator for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite

Expansion = Callable[[Value, Sequence[Value]], Sequence[Value] | None]


def with_composites_expanded(graph: Graph, keeps: Callable[[Value], bool] = lambda y: False) -> Graph:
    """Decompose each composite, but those for which `keeps` is true."""
    return expand_composites(graph, lambda y, inputs: None if keeps(y) else decomposition(y, inputs))


def with_composites_listed(graph: Graph) -> Graph:
    """Decompose each composite for a .ms file, and mark the boundaries of those that its manifest lists."""
    return expand_composites(graph, _listed_decomposition)


def with_cross_entropy_listed(graph: Graph) -> Graph:
    """Mark the boundaries of each cross-entropy. The node stays, since its gradient has a kernel of its own."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.cross_entropy:
            return None
        (losses,) = ops.with_boundaries(ops.ListedComposite(y.op.name), lambda *marked: [rebuild(y, marked)], inputs)
        return losses

    return rewrite(graph, rule)


def expand_composites(graph: Graph, expand: Expansion) -> Graph:
    """Call `expand(y, inputs)` once for each composite node. It returns all results, or None to keep the node."""
    if not any(y.op and y.op.decompose for y in graph.values()):
        return graph
    results: dict[Hashable, Sequence[Value] | None] = {}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not (y.op and y.op.decompose):
            return None
        key = ops.node_key(y, inputs) if "of" in y.attrs else y  # Equal nodes may differ in their dropout.
        if key not in results:
            results[key] = expand(y, inputs)
        node_results = results[key]
        return node_results[y.attrs.get("of", 0)] if node_results else None

    return rewrite(graph, rule)


def decomposition(y: Value, inputs: Sequence[Value]) -> Sequence[Value]:
    """Return all results of the composite `y` for those inputs, in primitive operators."""
    assert y.op
    assert y.op.decompose
    return y.op.decompose(*inputs, **ops.node_attributes(y))


def _listed_decomposition(y: Value, inputs: Sequence[Value]) -> Sequence[Value]:
    if not y.depends_on_inputs or y.op not in (ops.recurrent, ops.norm, ops.attention):
        return decomposition(y, inputs)
    assert y.op
    options = {name: item for name, item in ops.node_attributes(y).items() if name != "onnx_opset"}
    listed = ops.ListedComposite(y.op.name, options)
    if y.op is ops.norm:
        return ops.with_boundaries(listed, lambda *marked: decomposition(y, marked), inputs)
    if y.op is ops.attention:
        return _listed_attention(y, ops.AttentionInputs.of(inputs), listed)

    def listed_layer(cell: ops.Cell, layer_inputs: ops.RecurrentInputs) -> list[Value]:
        operands = list(map(ops.or_empty, layer_inputs))
        return ops.with_boundaries(listed, lambda *marked: decomposition(y, marked), operands)

    cell, layer_inputs = ops.cell_of(y), ops.RecurrentInputs.of(inputs)
    layer = functools.partial(ops.with_lengths_as_mask, listed_layer) if layer_inputs.lengths else listed_layer
    return layer(cell, layer_inputs)


def _listed_attention(y: Value, inputs: ops.AttentionInputs, listed: ops.ListedComposite) -> Sequence[Value]:
    """A boundary must cost no nodes. So the masks get none, which would keep the writer from storing them compactly."""
    projections = inputs.queries, inputs.keys, inputs.values
    masks = ops.or_empty(inputs.bias), ops.or_empty(inputs.mask)
    if any(map(ops.is_matrix_transpose, projections)):  # The matmul takes it over, unless a boundary is in between.
        return decomposition(y, [*projections, *masks])
    return ops.with_boundaries(listed, lambda *marked: decomposition(y, [*marked, *masks]), projections)
