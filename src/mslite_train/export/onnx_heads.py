"""Puts new heads into the file of an ONNX source, which so keeps its operators and its opset.

The old heads' weights are replaced. The file is then read again, to see that it ends as the trained network does: it
may not, if a constant has the old number of classes or the head has another activation now.
"""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.onnx.template import fill
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.ir import Array, Graph, Role, Shape, Value, ancestors, require
from mslite_train.compiler.ir.sizes import analysis, examples_of
from mslite_train.compiler.passes.output_kinds import with_fused_activations
from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import Metadata, decompress_field
from mslite_train.formats.pieces import Piece, joined
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.runtime.shape_probe import probe_output_shapes

_MISFIT = "its new head does not fit the nodes of the old one"


def with_new_heads(
    source: SourceInterface, weights: Mapping[str, Array], graph: Graph, metadata: Metadata
) -> list[Piece]:
    """Return the source's file with those weights and the heads of `graph`.

    Raises ModelError with a clause if it cannot take them.
    """
    require(importlib.util.find_spec("onnx"), "it has a new head, and the package onnx is not installed")
    from mslite_train.compiler.frontends.onnx.heads import HeadEditor

    parameters = graph.constants(Role.PARAMETER)
    heads = {name: np.asarray(parameters[name].data) for name in source.head_weights}
    editor = HeadEditor(decompress_field(source.template))
    for name, array in heads.items():
        editor.replace_weight(name, array, parameters[name].attrs.get("filter_rank", 0))
    written = _read_again(joined(fill(source, weights, metadata, editor.to_bytes())), graph)
    written_parameters = written.constants(Role.PARAMETER)
    require(heads.keys() <= written_parameters.keys(), _MISFIT)
    require(all(np.array_equal(np.asarray(written_parameters[name].data), heads[name]) for name in heads), _MISFIT)
    for name in source.new_heads:
        require(_sample_shape(written, graph, name) == _sample_shape(graph, graph, name), _MISFIT)
        require(_operators_after(written, name, heads) == _operators_after(graph, name, heads), _MISFIT)
        editor.set_output_shape(name, examples_of(written.outputs[name].shape))
    return fill(source, weights, metadata, editor.to_bytes())


def _read_again(data: bytes, trained: Graph) -> Graph:
    """Build the file with its own static sizes, and with those of training for the others."""
    shapes = {x.name: examples_of(x.shape) for x in trained.inputs}
    try:
        source = open_source(data, probe=probe_output_shapes, augment=False)
        for name, declared in source.shapes.items():
            sizes = zip(declared, shapes.get(name, (1,) * len(declared)), strict=True)
            shapes[name] = tuple(size if size > 0 else example for size, example in sizes)
        return source.build(shapes)
    except ModelError:
        raise ModelError(_MISFIT) from None


def _sample_shape(graph: Graph, trained: Graph, output_name: str) -> Shape:
    shape = examples_of(graph.outputs[output_name].shape)
    return tuple(size for axis, size in enumerate(shape) if axis != trained.batch_axes.get(output_name))


@analysis()
def _operators_after(graph: Graph, output_name: str, weight_names: Collection[str]) -> Counter[object]:
    """Count the operators between those weights and the output, but for the views."""
    downstream: set[Value] = set()
    for y in ancestors([with_fused_activations(graph, output_name).outputs[output_name]]):
        if (y.role is Role.PARAMETER and y.name in weight_names) or not downstream.isdisjoint(y.inputs):
            downstream.add(y)
    return Counter(y.op for y in downstream if y.op not in (None, ops.reshape, ops.transpose))
