"""Refuses the graphs that the official library would get wrong in silence, and that no repair mends."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from mslite_train.capi.runtime import runtime
from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.enums import Quantization
from mslite_train.formats.msfile.faults import has_long_row
from mslite_train.formats.msfile.repairs import missing_workspace
from mslite_train.formats.msfile.roles import CONVOLUTIONS, updated_tensors
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.structure import Shape


def _convolution_faults(graph: Graph, shapes: list[Shape]) -> Iterator[str]:
    for node in (node for node in graph.nodes if node.op in CONVOLUTIONS):
        filters, groups = shapes[node.inputs[1]], node.attrs["group"]
        if len(filters) == 4 and groups > 1 and (filters[0], filters[3]) != (groups, 1):
            yield f"crashes on the grouped {node}"
        elif len(filters) == 4 and node.op == "Conv2dTransposeFusion" and (groups > 1 or filters[::3] == (1, 1)):
            yield f"would give zeros for the depthwise {node}"
    if missing_workspace(list(graph.nodes), shapes):
        yield "would corrupt memory on a convolution this large"


def _stale_copies(graph: Graph) -> Iterator[str]:
    trained = updated_tensors(graph)
    for node in graph.nodes:
        trains = node.op == "FusedBatchNorm" and node.attrs["mode"] and len(node.outputs) >= 5
        if node.op in ("ScaleFusion", "BatchNorm", "FusedBatchNorm") and not trains:
            for index in trained.intersection(node.inputs[1:]):
                yield f"would go on using the first value of {graph.tensors[index].name!r} in {node}"


def _long_rows(nodes: Iterable[Node], shapes: list[Shape]) -> Iterator[str]:
    for node in (node for node in nodes if node.op in ("MatMulFusion", "FullConnection")):
        right, result = shapes[node.inputs[1]], shapes[node.outputs[0]]
        if len(right) < 2 or not result:
            continue
        dense = node.op == "FullConnection"
        rows = math.prod(result[:-1] if dense else result[-2:-1])
        depth = right[-1 if dense or node.attrs["transpose_b"] else -2]
        if has_long_row(rows, depth, result[-1]):
            yield f"may sum the wrong terms of the one long row in {node}"


def _rough_layers(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op in ("LSTM", "GRU") and node.quantization != Quantization.ALL:
            yield f"has a tanh inside the {node} that is off by up to 1e-4"


def check_runtime_can_predict(graph: Graph) -> None:
    if not runtime().extensions.has_official_faults:
        return
    if fault := next(_rough_layers(graph), None):
        raise UnsupportedError(f"The official library {fault}. Unset MSLITE_HOME, or convert the model's source.")
    if len(graph.subgraphs) > 1:
        return
    computed = (node for node in graph.nodes if node.inputs[1:] and not graph.tensors[node.inputs[1]].constant)
    for fault in _long_rows(computed, [value.shape or () for value in infer(graph)]):
        raise UnsupportedError(f"The official library {fault}. Pass the model through mt.convert.")


def check_official_library_can_train(graph: Graph) -> None:
    shapes = [value.shape or () for value in infer(graph)]
    searches = _convolution_faults(graph, shapes), _stale_copies(graph), _long_rows(graph.nodes, shapes)
    for fault in itertools.chain(*searches, _rough_layers(graph)):
        raise UnsupportedError(f"The official library {fault}. Unset MSLITE_HOME to train on the bundled runtime.")
