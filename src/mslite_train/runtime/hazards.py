"""Refuses the graphs that the official library would get wrong without an error, and that no repair fixes.

Each search yields clauses that follow "The official library". docs/reference/runtimes.md lists the faults.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import Quantization
from mslite_train.formats.msfile.faults import hits_long_row_fault
from mslite_train.formats.msfile.repairs import missing_workspace
from mslite_train.formats.msfile.roles import CONVOLUTIONS, updated_tensors
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Shape

# A batch norm in train mode also gives the scale, the shift and the two statistics.
_TRAINING_NORM_OUTPUTS = 5


def check_official_library_can_predict(graph: Graph) -> None:
    if fault := next(_inexact_recurrent_layers(graph), None):
        raise UnsupportedError(f"The official library {fault}. Unset MSLITE_HOME, or convert the model's source.")
    if len(graph.subgraphs) > 1:
        return
    # In an inference model, a matmul with a constant matrix is correct.
    candidates = (
        node for node in graph.nodes if len(node.inputs) > 1 and not graph.tensors[node.inputs[1]].is_constant
    )
    shapes = _shapes_of(graph)
    if fault := next(itertools.chain(_long_row_matmuls(candidates, shapes), _grouped_batches(graph, shapes)), None):
        raise UnsupportedError(f"The official library {fault}. Pass the model through mt.convert.")


def check_official_library_can_train(graph: Graph) -> None:
    shapes = _shapes_of(graph)
    faults = itertools.chain(
        _convolution_faults(graph, shapes),
        _stale_parameter_copies(graph),
        _long_row_matmuls(graph.nodes, shapes),
        _inexact_recurrent_layers(graph),
    )
    if fault := next(faults, None):
        raise UnsupportedError(f"The official library {fault}. Unset MSLITE_HOME to train on the bundled runtime.")


def _shapes_of(graph: Graph) -> list[Shape]:
    return [value.shape or () for value in infer_shapes(graph)]


def _convolution_faults(graph: Graph, shapes: list[Shape]) -> Iterator[str]:
    for node in graph.nodes:
        if node.op not in CONVOLUTIONS or len(shapes[node.inputs[1]]) != 4:
            continue
        filter_count, _, _, channels_per_filter = shapes[node.inputs[1]]
        groups = node.attrs["group"]
        is_depthwise = filter_count == groups and channels_per_filter == 1
        if groups > 1 and not is_depthwise:
            yield f"crashes on the grouped {node}"
        elif node.op == "Conv2dTransposeFusion" and (groups > 1 or filter_count == channels_per_filter == 1):
            yield f"would give zeros for the depthwise {node}"
    if missing_workspace(list(graph.nodes), shapes):
        yield "would corrupt memory on a convolution this large"


def _grouped_batches(graph: Graph, shapes: list[Shape]) -> Iterator[str]:
    for node in graph.nodes:
        if node.op != "Conv2DFusion" or node.attrs["group"] == 1:
            continue
        images, filters = (shapes[index] for index in node.inputs[:2])
        if len(images) == len(filters) == 4 and images[0] > 1 and filters[3] > 1:
            yield f"is wrong for more than one image in the grouped {node}"


def _stale_parameter_copies(graph: Graph) -> Iterator[str]:
    """Scales, and batch norms in eval mode, copy their parameters once, and so never see them train."""
    trained = updated_tensors(graph)
    for node in graph.nodes:
        is_training_norm = (
            node.op == "FusedBatchNorm" and node.attrs["mode"] and len(node.outputs) >= _TRAINING_NORM_OUTPUTS
        )
        if node.op in ("ScaleFusion", "BatchNorm", "FusedBatchNorm") and not is_training_norm:
            for index in trained.intersection(node.inputs[1:]):
                yield f"would go on using the first value of {graph.tensors[index].name!r} in {node}"


def _long_row_matmuls(nodes: Iterable[Node], shapes: list[Shape]) -> Iterator[str]:
    for node in nodes:
        if node.op not in ("MatMulFusion", "FullConnection"):
            continue
        right, result = shapes[node.inputs[1]], shapes[node.outputs[0]]
        if len(right) < 2 or not result:
            continue
        is_dense = node.op == "FullConnection"
        rows = math.prod(result[:-1] if is_dense else result[-2:-1])
        inner_size = right[-1] if is_dense or node.attrs["transpose_b"] else right[-2]
        if hits_long_row_fault(rows, inner_size, result[-1]):
            yield f"may sum the wrong terms of the one long row in {node}"


def _inexact_recurrent_layers(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op in ("LSTM", "GRU") and node.quantization != Quantization.ALL:
            yield f"has a tanh inside the {node} that is off by up to 1e-4"
