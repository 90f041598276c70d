"""Avoids the official library's fault with a matmul of one long row, in a training graph that has been resized.

The compiler avoids the fault at the file's own sizes. Smaller ones, such as a batch of one sample, may still meet it.
The bridge corrects the kernel, and so a file need not pay for that case at every step.
"""

from __future__ import annotations

from mslite_train.formats.msfile.faults import hits_long_row_fault
from mslite_train.formats.msfile.patches import Patch, apply_patches
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Graph, Shape


def with_long_rows_doubled(graph: Graph) -> Graph:
    """Give each such matmul its row twice, and take the first row of its result."""
    shapes = [value.shape or () for value in infer_shapes(graph)]
    tensors = list(graph.tensors)
    patches = {}
    for position, node in enumerate(graph.nodes):
        if node.op != "MatMulFusion":
            continue
        left, *others = node.inputs
        (output,) = node.outputs
        shape, result = shapes[left], shapes[output]
        row_axis, depth_axis = (-1, -2) if node.attrs["transpose_a"] else (-2, -1)
        if len(shape) < 2 or not result or not hits_long_row_fault(shape[row_axis], shape[depth_axis], result[-1]):
            continue
        patch = Patch(node, tensors)
        rows = patch.tensor(left, shape=_with_two_rows(shape, row_axis))
        patch.add("Concat", (left, left), rows, axis=len(shape) + row_axis)
        product = patch.tensor(output, shape=_with_two_rows(result, -2))
        patch.add_copy(node, inputs=(rows, *others), outputs=(product,))
        starts, sizes = patch.integers([0] * len(result)), patch.integers(result)
        patch.add("SliceFusion", (product, starts, sizes), output, axes=tuple(range(len(result))))
        patches[position] = patch.nodes
    return apply_patches(graph, tensors, patches)


def _with_two_rows(shape: Shape, axis: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = 2
    return tuple(sizes)
