"""Other sizes for a .ms inference graph, where that does not change what it computes."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.errors import ModelError
from mslite_train.frontends.ms.names import is_own, manifest_of
from mslite_train.msfile import Graph, Node, edits
from mslite_train.msfile.shapes import infer
from mslite_train.msfile.structure import Shape

_ADVICE = "Convert its source again, with input_shapes="


def _depends_on(graph: Graph, node: Node, axes: list[int]) -> bool:
    """Whether the node has numbers that were made for its input's size along those axes."""
    setting = graph.tensors[node.inputs[-1]]
    if node.op == "SliceFusion" and setting.constant:
        return any(size != -1 for size in setting.array()[axes])
    return node.op == "Reshape" or (node.op == "Gather" and setting.constant and setting.array().item() in axes)


def at_own_batch(graph: Graph, shapes: Sequence[Shape]) -> tuple[list[Shape], int | None]:
    """Those input shapes with the batch size that the graph has, and theirs if that is another one."""
    axes, inputs = manifest_of(graph).batch_axes, [graph.tensors[index] for index in graph.inputs]
    own, rows = list(shapes), set()
    for at, x in enumerate(inputs):
        if (axis := axes.get(x.name)) is not None and -1 not in x.shape:
            own[at] = (*shapes[at][:axis], x.shape[axis], *shapes[at][axis + 1 :])
            rows.add(shapes[at][axis])
    if len(graph.subgraphs) > 1 or len(rows) != 1 or own == list(shapes) or any(-1 in x.shape for x in inputs):
        return list(shapes), None
    return own, rows.pop()


def with_other_sizes(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """In the graphs that this package writes, sizes have become slices, indices and pads. Raises ModelError."""
    if [graph.tensors[index].shape for index in graph.inputs] == list(shapes):
        return graph
    if not is_own(graph):
        return edits.with_input_shapes(graph, shapes)
    if manifest_of(graph).sized:
        raise ModelError(f"it has computed with the sizes that it was converted for. {_ADVICE}")
    before, after = infer(graph), infer(other := edits.with_input_shapes(graph, shapes))
    for node in graph.nodes:
        old, new = before[node.inputs[0]].shape or (), after[node.inputs[0]].shape or ()
        changed = [axis for axis, (m, n) in enumerate(zip(old, new, strict=False)) if m != n]
        if changed and _depends_on(graph, node, changed):
            raise ModelError(f"its {node} was made for the shape {old}. {_ADVICE}")
    return other
