"""The shapes and numbers for which a kernel of MindSpore Lite gives wrong numbers or corrupts memory."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.formats.msfile.enums import Activation, Quantization, ReduceMode
from mslite_train.formats.msfile.structure import Graph, Node

# The first skips rows of a small input, and the threads of the others race for a place that is named twice.
WRONG_ON_THREADS = {"LayerNormFusion", "ScatterElements", "ScatterNdUpdate", "TensorScatterAdd", "UnsortedSegmentSum"}
_TEST_FOR_NAN = {"Where", "Greater", "GreaterEqual"}
_DROP_NAN = {"Maximum", "Minimum", "ExpFusion", "Softmax", "LogSoftmax", "TopKFusion", "Cast", "Clip"}
_DROP_NAN |= {"MaxPoolFusion", "AvgPoolFusion"}


def needs_explicit_padding(length: int, size: int, stride: int, dilation: int, pads: Sequence[int]) -> bool:
    """For one axis of a convolution. Its kernels take it that windows meet the input, and that some lie inside it."""
    span = (size - 1) * dilation + 1
    output = (length + sum(pads) - span) // stride + 1
    return max(pads) > min(span - 1, length, output) or (dilation > length and max(pads) > 0)


def has_long_row(rows: int, depth: int, columns: int) -> bool:
    """For a matrix product, which then sums the wrong terms unless it predicts with a constant right side."""
    return rows == 1 and depth >= 1500 and 1 < columns <= 128


def rough_tanh_nodes(graph: Graph) -> list[int]:
    """The positions of the tanh nodes of one of our files that lack the workaround. An int8 file needs none."""
    doubled = {node.inputs[0] for node in graph.nodes if node.op == "AddFusion" and len(set(node.inputs)) == 1}
    doubled &= {node.inputs[0] for node in graph.nodes if node.op == "Square"}
    if any(node.quantization == Quantization.ALL for node in graph.nodes):
        return []
    return [
        position
        for position, node in enumerate(graph.nodes)
        if node.op == "Activation" and node.attrs["activation_type"] == Activation.TANH
        if node.outputs[0] not in doubled
    ]


def node_that_drops_nan(graph: Graph, source: int) -> Node | None:
    """One that NaN in that tensor would reach, and whose kernel may make a number of it."""
    reached = {source}
    for node in graph.nodes:
        if reached.isdisjoint(node.inputs) or node.op in _TEST_FOR_NAN:
            continue
        extreme = node.op == "ReduceFusion" and node.attrs["mode"] in (ReduceMode.MAX, ReduceMode.MIN)
        if extreme or node.op in _DROP_NAN or node.attrs.get("activation_type"):
            return node
        reached.update(node.outputs)
    return None
