"""Other sizes for a .ms inference graph, where that does not change what it computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from mslite_train.compiler.frontends.ms.lifting import Lifter
from mslite_train.compiler.frontends.ms.names import is_own, manifest_of
from mslite_train.compiler.frontends.ms.rules import RULES
from mslite_train.compiler.ir import literal
from mslite_train.errors import ModelError
from mslite_train.formats.msfile import Graph, Node, edits
from mslite_train.formats.msfile.enums import DTYPES
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer, infer_node, value_of
from mslite_train.formats.msfile.structure import Shape

_ADVICE = "Convert its source again, with input_shapes="


def _depends_on(graph: Graph, node: Node, axes: list[int]) -> bool:
    """Whether the node has numbers that were made for its input's size along those axes."""
    setting = graph.tensors[node.inputs[-1]]
    if node.op == "SliceFusion" and setting.constant:
        return any(size != -1 for size in setting.array()[axes])
    return node.op == "Reshape" or (node.op == "Gather" and setting.constant and setting.array().item() in axes)


def at_own_batch(graph: Graph, shapes: Sequence[Shape]) -> tuple[list[Shape], int | None]:
    """Those input shapes with the batch size that the graph is tied to, and theirs if that is another one."""
    manifest, inputs = manifest_of(graph), [graph.tensors[index] for index in graph.inputs]
    axes = {} if manifest.dynamic_axes else manifest.batch_axes
    own, rows = list(shapes), set()
    for at, x in enumerate(inputs):
        if (axis := axes.get(x.name)) is not None and -1 not in x.shape:
            own[at] = (*shapes[at][:axis], x.shape[axis], *shapes[at][axis + 1 :])
            rows.add(shapes[at][axis])
    if len(graph.subgraphs) > 1 or len(rows) != 1 or own == list(shapes) or any(-1 in x.shape for x in inputs):
        return list(shapes), None
    return own, rows.pop()


def _along_open_axes(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    dynamic_axes, sizes, new = manifest_of(graph).dynamic_axes, dict[str, int](), []
    for x, shape in zip((graph.tensors[index] for index in graph.inputs), shapes, strict=True):
        labels = dynamic_axes.get(x.name, [None] * len(shape))
        for label, size in zip(labels, shape, strict=True):
            if label is not None and sizes.setdefault(label, size) != size:
                raise ModelError(f"its inputs share the axis {label!r}, which got the sizes {sizes[label]} and {size}")
        new.append(tuple(own if label is None else sizes[label] for label, own in zip(labels, x.shape, strict=True)))
    return with_sizes_folded(edits.with_input_shapes(graph, new)) if sizes else graph


def with_sizes_folded(graph: Graph) -> Graph:
    """An export that computes with its inputs' sizes, for the present ones alone. All its shapes are then known."""
    manifest = manifest_of(graph)
    if not (manifest.dynamic_axes and any(node.op == "Shape" for node in graph.nodes)):
        return graph
    tensors, nodes, values, folded = list(graph.tensors), [], [*map(value_of, graph.tensors)], set[int]()
    for node in graph.nodes:
        read, first = [tensors[index] for index in node.inputs], values[node.inputs[0]]
        literals = all(t.constant and not t.quantization and t.name not in manifest.constants for t in read)
        if node.op == "Shape" and first.shape is not None:
            result = np.array(first.shape, np.int32)
        elif literals and not folded.isdisjoint(node.inputs) and node.op in RULES:
            inputs = {index: literal(tensors[index].array()) for index in node.inputs}
            (lifter := Lifter(graph, manifest, inputs, _no_rule)).lift([node])
            result = np.asarray(lifter.values[node.outputs[0]].data, DTYPES[tensors[node.outputs[0]].type])
        else:
            found = infer_node(node, [values[index] for index in node.inputs]) or []
            for at, index in enumerate(node.outputs):
                values[index] = found[at] if at < len(found) else Value(None, None)
            nodes.append(node)
            continue
        folded.add(index := node.outputs[0])
        tensors[index] = tensors[index].holding(result)
        values[index] = value_of(tensors[index])
    plain = edits.pruned(graph.edited(tensors, nodes))
    return edits.with_input_shapes(plain, [plain.tensors[index].shape for index in plain.inputs])


def _no_rule(node: Node, inputs: object) -> NoReturn:
    raise ModelError("it computes with sizes in an unknown way")


def with_other_sizes(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """In the graphs that this package writes, sizes have become slices, indices and pads. Raises ModelError."""
    if [graph.tensors[index].shape for index in graph.inputs] == list(shapes):
        return with_sizes_folded(graph)
    if not is_own(graph):
        return edits.with_input_shapes(graph, shapes)
    graph = _along_open_axes(graph, shapes)
    if [graph.tensors[index].shape for index in graph.inputs] == list(shapes):
        return graph
    if manifest_of(graph).sized or any(node.op == "Shape" for node in graph.nodes):
        raise ModelError(f"it has computed with the sizes that it was converted for. {_ADVICE}")
    before, after = infer(graph), infer(other := edits.with_input_shapes(graph, shapes))
    for node in graph.nodes:
        old, new = before[node.inputs[0]].shape or (), after[node.inputs[0]].shape or ()
        changed = [axis for axis, (m, n) in enumerate(zip(old, new, strict=False)) if m != n]
        if changed and _depends_on(graph, node, changed):
            raise ModelError(f"its {node} was made for the shape {old}. {_ADVICE}")
    return other
