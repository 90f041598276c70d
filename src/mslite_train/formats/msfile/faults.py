"""Tests for the cases in which a kernel of MindSpore Lite gives wrong numbers or corrupts memory.

The compiler and the runtime use them to decide where a workaround or a refusal is needed.
"""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.formats.msfile.enums import Activation, Quantization, ReduceMode
from mslite_train.formats.msfile.structure import Graph, Node

# With several threads, LayerNormFusion skips rows of a small input, and the others race when an index occurs twice.
WRONG_WITH_SEVERAL_THREADS = {
    "LayerNormFusion",
    "ScatterElements",
    "ScatterNdUpdate",
    "TensorScatterAdd",
    "UnsortedSegmentSum",
}
# A graph uses these operators to test for NaN, so it is meant to end there.
_TESTS_FOR_NAN = {"Where", "Greater", "GreaterEqual"}
# The kernels of these operators may turn NaN into a number.
_DROPS_NAN = {
    "Maximum", "Minimum", "ExpFusion", "Softmax", "LogSoftmax", "TopKFusion", "Cast", "Clip", "MaxPoolFusion",
    "AvgPoolFusion",
}  # fmt: skip
_LONG_ROW_MIN_DEPTH = 1500
_LONG_ROW_MAX_COLUMNS = 128


def needs_explicit_padding(length: int, size: int, stride: int, dilation: int, pads: Sequence[int]) -> bool:
    """Whether a convolution's input must be padded by a separate node, judging by one spatial axis.

    The kernels assume that every window touches the input, and that some windows lie wholly inside it. `length` is the
    input's size along the axis, `size` the filter's, and `pads` the padding before and after.
    """
    span = (size - 1) * dilation + 1
    output_length = (length + sum(pads) - span) // stride + 1
    return any(
        pad > span - 1 or pad > length or pad > output_length or (pad != 0 and dilation > length) for pad in pads
    )


def hits_long_row_fault(rows: int, depth: int, columns: int) -> bool:
    """Whether a matmul of (rows, depth) by (depth, columns) has the shape for which the kernel sums the wrong terms.

    The fault does not occur in inference with a constant right operand.
    """
    return rows == 1 and depth >= _LONG_ROW_MIN_DEPTH and 1 < columns <= _LONG_ROW_MAX_COLUMNS


def uncorrected_tanh_nodes(graph: Graph) -> list[int]:
    """Return the positions of the tanh nodes that lack the workaround for the kernel's low accuracy.

    The graph is one that this package wrote. A fully quantized one needs no workaround.
    """
    if any(node.quantization == Quantization.ALL for node in graph.nodes):
        return []
    # The workaround can be recognized because it both doubles and squares the result of its tanh node.
    doubled = {node.inputs[0] for node in graph.nodes if node.op == "AddFusion" and len(set(node.inputs)) == 1}
    squared = {node.inputs[0] for node in graph.nodes if node.op == "Square"}
    corrected = doubled & squared
    return [
        position for position, node in enumerate(graph.nodes) if _is_tanh(node) and node.outputs[0] not in corrected
    ]


def _is_tanh(node: Node) -> bool:
    return node.op == "Activation" and node.attrs["activation_type"] == Activation.TANH


def node_that_drops_nan(graph: Graph, source: int) -> Node | None:
    """Return the first node that a NaN in the tensor `source` would reach, and that may turn it into a number."""
    reached = {source}
    for node in graph.nodes:
        if reached.isdisjoint(node.inputs) or node.op in _TESTS_FOR_NAN:
            continue
        is_max_or_min = node.op == "ReduceFusion" and node.attrs["mode"] in (ReduceMode.MAX, ReduceMode.MIN)
        if is_max_or_min or node.op in _DROPS_NAN or node.attrs.get("activation_type"):
            return node
        reached.update(node.outputs)
    return None
