"""An ONNX file as a source."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mslite_train.arguments import listing
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Notes, Term, channels_first, dtype_of
from mslite_train.compiler.frontends.onnx.constants import Constants, kind_of
from mslite_train.compiler.frontends.onnx.decoders import without_cache
from mslite_train.compiler.frontends.onnx.frozen import frozen_of, mark_held_norms, mark_padding_rows
from mslite_train.compiler.frontends.onnx.importer import Importer, opset_of
from mslite_train.compiler.frontends.onnx.modules import modules_of
from mslite_train.compiler.frontends.onnx.parameters import classify
from mslite_train.compiler.frontends.onnx.quantized import dequantized
from mslite_train.compiler.frontends.onnx.weights import parsed, weights_of
from mslite_train.compiler.frontends.ranges import NOTICE
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import FLOAT, DType, Graph, Role, Shape, Value, constant, literal, require
from mslite_train.compiler.passes.cleanup import with_stochastic_depth
from mslite_train.compiler.passes.masking import with_safe_masks
from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata, metadata_from
from mslite_train.system.mapped import Mappings

_FOLDED_NORM = re.compile(r"(?i)batch_?norm|^onnx::Conv_")


def open_onnx(
    data: memoryview, path: Path | None, files: Mappings, wanted: Container[str], fed: Container[str] | None
) -> Source:
    """`path` is where the file lies, for its external data. `wanted` and `fed` are as in `open_source`."""
    model, payloads = parsed(data)
    graph = model.graph
    require(graph.node and graph.output, "it has no nodes or no outputs")
    require(not graph.sparse_initializer, "it has sparse weights, which are not supported")
    labelled: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.node]
    names = (
        *(item.name for item in labelled),
        *(n for node in graph.node for n in (node.op_type, *node.input, *node.output)),
    )
    require(all(isinstance(name, str) and "\0" not in name for name in names), "it is damaged: a name is not text")
    require(all(node.output for node in graph.node), "it is damaged: a node has no outputs")
    cache = {} if fed is None else without_cache(graph, wanted, fed)
    opset, declared = opset_of(model.opset_import), _declared_inputs(graph)
    try:
        arrays = weights_of(graph, payloads, path, files)
        if real := dequantized(graph, arrays, opset, for_training=fed is not None):
            del graph.node[:]
            graph.node.extend(real.nodes)
        constants = classify(model, arrays | real.arrays if real else arrays)
        mark_padding_rows(constants)
        if model.producer_name == "pytorch":
            mark_held_norms(constants)
        frozen = frozen_of(constants, quantized=bool(real))
        metadata = next(
            (metadata_from(json.loads(e.value)) for e in model.metadata_props if e.key == METADATA_KEY), Metadata()
        )
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        raise error if isinstance(error, ModelError) else ModelError(f"it is damaged ({error!r})") from None
    del graph.initializer[:]
    quantized = {
        name: {"quantized": astuple(quant_params)} for name, quant_params in (real.inputs if real else {}).items()
    }
    declared |= {name: (declared[name][0], FLOAT) for name in quantized}
    constants.notes |= {name: Notes(ends=ends) for name, ends in (real.ranges if real else {}).items()}
    terms = _terms(graph, constants)
    hoisted = {name: terms[name] for name in constants.inline if name in terms}
    files.release()

    def build(shapes: Mapping[str, Shape]) -> Graph:
        inputs = {
            name: Value(shapes[name], dtype, Role.INPUT, name, attrs=quantized.get(name, {}))
            for name, (_, dtype) in declared.items()
        }
        outputs = [value.name for value in graph.output]
        rows = next((shape[0] for shape in shapes.values() if shape), 1)
        past = {name: literal(np.empty((rows, *sizes), FLOAT)) for name, sizes in cache.items()}
        importer = Importer(model, constants.notes, terms | inputs | past, opset, hoisted)
        results = importer.run(graph.node, outputs)
        tensors = {name: y for name, y in zip(outputs, results, strict=True) if isinstance(y, Value)}
        require(
            all(name in tensors and tensors[name].dtype.kind in "biuf" for name in outputs),
            "an output is not an array of numbers",
        )
        return with_safe_masks(
            with_stochastic_depth(Graph(tuple(inputs.values()), tensors, sized=bool(importer.sized)))
        )

    shapes = {name: shape for name, (shape, _) in declared.items()}
    dynamic_axes = {value.name: _open_axes(value) for value in graph.input if value.name in declared}
    # Keras's exporter keeps the norms' names, and PyTorch's older one numbers the filters that it has folded them into.
    folded = any(_FOLDED_NORM.search(name) for name in (*constants.arrays, *(node.name for node in graph.node)))
    return Source(
        shapes,
        build,
        constants.cautions,
        dynamic_axes=dynamic_axes,
        metadata=metadata,
        frozen=frozen,
        incomplete=_left_as_integers(graph, constants) or _lost_by_folding(constants),
        notice=NOTICE * bool(real),
        has_folded_norms=folded,
        modules=lambda: modules_of(model),
        release=files.release,
    )


def _left_as_integers(graph: onnx.GraphProto, constants: Constants) -> str:
    names = [node.input[0] for node in graph.node if node.op_type == "DequantizeLinear" and node.input]
    weights = [name for name in names if name in constants.arrays]
    if not weights:
        return ""
    return f"its quantized weights {listing(weights, 3)} cannot train, since it also gives or computes with integers"


def _lost_by_folding(constants: Constants) -> str:
    if not constants.lost:
        return ""
    return (
        f"the exporter has folded {listing(sorted(constants.lost), 3)} into other constants, "
        "so it would not train as in PyTorch. Export the model with optimize=False"
    )


def _open_axes(value: onnx.ValueInfoProto) -> tuple[str | None, ...]:
    dims = enumerate(value.type.tensor_type.shape.dim)
    return tuple(None if d.dim_value > 0 else str(d.dim_param) or f"{value.name}_{axis}" for axis, d in dims)


def _declared_inputs(graph: onnx.GraphProto) -> dict[str, tuple[Shape, DType]]:
    constants, found = {tensor.name for tensor in graph.initializer}, {}
    for value in (value for value in graph.input if value.name not in constants):
        kind = value.type.tensor_type
        require(
            kind.HasField("shape") and value.name,
            f"its input {value.name!r} is not an array with a known number of axes",
        )
        require(
            all(d.dim_value or not d.HasField("dim_value") for d in kind.shape.dim),
            f"its input {value.name!r} is empty",
        )
        found[value.name] = (
            tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in kind.shape.dim),
            dtype_of(kind.elem_type),
        )
    require(found, "it has no inputs")
    return found


def _terms(graph: onnx.GraphProto, constants: Constants) -> dict[str, Term]:
    """A weight that a convolution reads first is stored as its kernel takes it, and read through a view."""
    first_use: dict[str, tuple[str, int]] = {}
    for node in graph.node:
        for position, name in enumerate(node.input):
            first_use.setdefault(name, (kind_of(node), position))
    terms: dict[str, Term] = {}
    for name, array in constants.arrays.items():
        attrs = {"inline": True} if name in constants.inline else {}
        if (role := constants.roles.get(name)) is None:
            terms[name] = literal(array)
        elif first_use.get(name) not in (("Conv", 1), ("ConvTranspose", 1)) or array.ndim < 3:
            terms[name] = constant(name, array, role, **attrs)
        else:
            flat, stored = array.ndim == 3, np.moveaxis(array, 1, -1)
            filters = constant(name, stored[:, None] if flat else stored, role, filter_rank=array.ndim - 2, **attrs)
            terms[name] = channels_first(ops.squeeze(filters, 1) if flat else filters)
    return terms
