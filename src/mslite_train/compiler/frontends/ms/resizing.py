"""Gives a .ms inference graph other input shapes, where that does not change what it computes.

In the graphs that this package writes, sizes have become slices, indices and pads. Such a graph takes other sizes along
the axes that it was exported with as dynamic, and along others only if no node was made for the old size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from mslite_train.compiler.frontends.ms.inferred_manifest import is_written_by_us, manifest_of
from mslite_train.compiler.frontends.ms.lifting import Lifter
from mslite_train.compiler.frontends.ms.rules import RULES
from mslite_train.compiler.ir import Array, literal
from mslite_train.errors import ModelError, Option
from mslite_train.formats.msfile import Graph, Node, Tensor, edits
from mslite_train.formats.msfile.enums import DTYPES
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shapes import infer_node, infer_shapes, stored_value_of
from mslite_train.formats.msfile.structure import Shape


def _advice() -> str:
    return f"Convert its source again, with {Option.INPUT_SHAPES}"


def _input_shapes(graph: Graph) -> list[Shape]:
    return [graph.tensors[index].shape for index in graph.inputs]


def _reads_shapes(graph: Graph) -> bool:
    return any(node.op == "Shape" for node in graph.nodes)


def split_off_batch_size(graph: Graph, shapes: Sequence[Shape]) -> tuple[list[Shape], int | None]:
    """Take a change of the batch size out of the requested input shapes, for a graph that is tied to one batch size.

    Return the shapes with the graph's own batch size, and the requested batch size, which the caller has to apply to
    the lifted graph. If there is no such change, return the shapes as they are and None.
    """
    manifest = manifest_of(graph)
    inputs = [graph.tensors[index] for index in graph.inputs]
    if manifest.dynamic_axes or len(graph.subgraphs) > 1 or any(-1 in x.shape for x in inputs):
        return list(shapes), None
    adjusted = list(shapes)
    batch_sizes = set()
    for position, x in enumerate(inputs):
        axis = manifest.batch_axes.get(x.name)
        if axis is not None:
            shape = shapes[position]
            adjusted[position] = (*shape[:axis], x.shape[axis], *shape[axis + 1 :])
            batch_sizes.add(shape[axis])
    if len(batch_sizes) != 1 or adjusted == list(shapes):
        return list(shapes), None
    return adjusted, batch_sizes.pop()


def with_other_sizes(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """Return the graph for those input shapes. Raises ModelError if it would compute something else with them."""
    if _input_shapes(graph) == list(shapes):
        return with_sizes_folded(graph)
    if not is_written_by_us(graph):
        return edits.with_input_shapes(graph, shapes)
    graph = _resize_dynamic_axes(graph, shapes)
    if _input_shapes(graph) == list(shapes):
        return graph
    has_sizes_in_constants = manifest_of(graph).sized
    if has_sizes_in_constants or _reads_shapes(graph):
        raise ModelError(f"it has computed with the sizes that it was converted for. {_advice()}")

    before = infer_shapes(graph)
    resized = edits.with_input_shapes(graph, shapes)
    after = infer_shapes(resized)
    for node in graph.nodes:
        old_shape = before[node.inputs[0]].shape or ()
        new_shape = after[node.inputs[0]].shape or ()
        changed_axes = [axis for axis, (old, new) in enumerate(zip(old_shape, new_shape, strict=False)) if old != new]
        if changed_axes and _is_tied_to_sizes(graph, node, changed_axes):
            raise ModelError(f"its {node} was made for the shape {old_shape}. {_advice()}")
    return resized


def _is_tied_to_sizes(graph: Graph, node: Node, axes: list[int]) -> bool:
    """Whether the node has constants that were made for its input's size along those axes."""
    last_input = graph.tensors[node.inputs[-1]]  # It is a slice's sizes, or a gather's axis.
    if node.op == "SliceFusion" and last_input.is_constant:
        return any(size != -1 for size in last_input.array()[axes])
    if node.op == "Gather" and last_input.is_constant:
        return last_input.array().item() in axes
    return node.op == "Reshape"


def _resize_dynamic_axes(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """Apply the sizes that `shapes` has for the graph's dynamic axes, and leave the static ones."""
    dynamic_axes = manifest_of(graph).dynamic_axes
    sizes: dict[str, int] = {}
    new_shapes = []
    for index, shape in zip(graph.inputs, shapes, strict=True):
        x = graph.tensors[index]
        axis_names = dynamic_axes.get(x.name, [None] * len(shape))
        for name, size in zip(axis_names, shape, strict=True):
            if name is not None and sizes.setdefault(name, size) != size:
                raise ModelError(f"its inputs share the axis {name!r}, which got the sizes {sizes[name]} and {size}")
        old_sizes = zip(axis_names, x.shape, strict=True)
        new_shapes.append(tuple(size if name is None else sizes[name] for name, size in old_sizes))
    return with_sizes_folded(edits.with_input_shapes(graph, new_shapes)) if sizes else graph


def with_sizes_folded(graph: Graph) -> Graph:
    """Replace what a dynamic export computes from its inputs' shapes with constants. All its shapes are then known."""
    manifest = manifest_of(graph)
    if not (manifest.dynamic_axes and _reads_shapes(graph)):
        return graph
    tensors = list(graph.tensors)
    inferred = [stored_value_of(tensor) for tensor in graph.tensors]
    kept_nodes = []
    folded: set[int] = set()
    for node in graph.nodes:
        input_shape = inferred[node.inputs[0]].shape
        reads_literals = all(_is_literal(tensors[index], manifest) for index in node.inputs)
        if node.op == "Shape" and input_shape is not None:
            result = np.array(input_shape, np.int32)
        elif reads_literals and not folded.isdisjoint(node.inputs) and node.op in RULES and len(node.outputs) == 1:
            result = _evaluate_node(graph, manifest, tensors, node)
        else:
            outputs = infer_node(node, [inferred[index] for index in node.inputs]) or []
            for position, index in enumerate(node.outputs):
                inferred[index] = outputs[position] if position < len(outputs) else Value(None, None)
            kept_nodes.append(node)
            continue
        index = node.outputs[0]
        folded.add(index)
        tensors[index] = tensors[index].with_value(result)
        inferred[index] = stored_value_of(tensors[index])
    static = edits.prune(graph.edited(tensors, kept_nodes))
    return edits.with_input_shapes(static, _input_shapes(static))  # This infers and stores the other shapes anew.


def _is_literal(tensor: Tensor, manifest: Manifest) -> bool:
    return tensor.is_constant and not tensor.quantization and tensor.name not in manifest.constants


def _evaluate_node(graph: Graph, manifest: Manifest, tensors: Sequence[Tensor], node: Node) -> Array:
    """Return the first output of a node that reads only literals. Lifting such a node computes it."""
    inputs = {index: literal(tensors[index].array()) for index in node.inputs}
    lifter = Lifter(graph, manifest, inputs, infer_outputs=_refuse_node)
    lifter.lift([node])
    output = node.outputs[0]
    return np.asarray(lifter.values[output].data, DTYPES[tensors[output].type])


def _refuse_node(node: Node, inputs: object) -> NoReturn:
    """The lifter asks for the output shapes of a node that no rule could lift. Such a node cannot be computed."""
    raise ModelError("it computes with sizes in an unknown way")
