"""Opens an ONNX file as a `Source`. It prepares the ONNX graph and its weights once, and imports it for each build."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Container, Mapping
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mslite_train.arguments import format_items
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Hints, OnnxValue, channels_first, dtype_of
from mslite_train.compiler.frontends.onnx.constants import Constants, layer_type
from mslite_train.compiler.frontends.onnx.dequantization import dequantize_graph
from mslite_train.compiler.frontends.onnx.file import load_initializers, parse_model
from mslite_train.compiler.frontends.onnx.frozen_weights import (
    find_frozen_parameters,
    mark_fixed_statistics,
    mark_padding_rows,
)
from mslite_train.compiler.frontends.onnx.importer import Importer
from mslite_train.compiler.frontends.onnx.interface import InterfaceReader
from mslite_train.compiler.frontends.onnx.kv_cache import remove_kv_cache
from mslite_train.compiler.frontends.onnx.parameters import classify_constants
from mslite_train.compiler.frontends.onnx.pytorch_modules import modules_of
from mslite_train.compiler.frontends.onnx.standard import opset_of
from mslite_train.compiler.frontends.quantized_ranges import DEQUANTIZED_NOTICE
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import (
    FLOAT,
    Array,
    DType,
    Graph,
    Role,
    Shape,
    Value,
    ancestors,
    constant,
    empty,
    literal,
    rebuild,
    require,
    rewrite,
)
from mslite_train.compiler.passes.cleanup import with_stochastic_depth
from mslite_train.compiler.passes.last_steps import with_last_steps_as_states
from mslite_train.compiler.passes.recognition import with_composites_recognized
from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata, decode_metadata
from mslite_train.system.mapped import MappedFileReader

# Keras's exporter keeps the norms' names, and PyTorch's older one numbers the filters that it has folded them into.
_FOLDED_NORM_NAME = re.compile(r"(?i)batch_?norm|^onnx::Conv_")


@dataclass(frozen=True)
class _Input:
    shape: Shape  # It has -1 for a dynamic dimension.
    dtype: DType
    attrs: Mapping[str, Any] = field(default_factory=dict)


def open_onnx(
    data: memoryview,
    path: Path | None,
    files: MappedFileReader,
    wanted_outputs: Container[str],
    fed_inputs: Container[str] | None,
) -> Source:
    """`path` is where the file lies, for its external data. `fed_inputs` is None unless the model is to train."""
    model, large_weights = parse_model(data)
    graph = model.graph
    _check_graph(graph)
    cache_shapes = {} if fed_inputs is None else remove_kv_cache(graph, wanted_outputs, fed_inputs)
    opset = opset_of(model.opset_import)
    inputs = _declared_inputs(graph)
    interface = InterfaceReader(model, has_lost_cache=bool(cache_shapes))
    try:
        arrays = load_initializers(graph, large_weights, path, files)
        float_graph = dequantize_graph(graph, arrays, opset, for_training=fed_inputs is not None)
        if float_graph:
            del graph.node[:]
            graph.node.extend(float_graph.nodes)
            arrays |= float_graph.weights
        constants = classify_constants(model, arrays)
        mark_padding_rows(constants)
        if model.producer_name == "pytorch":
            mark_fixed_statistics(constants)
        frozen = find_frozen_parameters(constants, quantized=float_graph is not None)
        metadata = _stored_metadata(model)
    except ModelError:
        raise
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        raise ModelError(f"it is damaged ({error!r})") from None
    del graph.initializer[:]
    if float_graph:
        interface.note_quantization(float_graph.quantized_inputs)
        for name, params in float_graph.quantized_inputs.items():
            inputs[name] = replace(inputs[name], dtype=FLOAT, attrs={"quantized": astuple(params)})
        constants.hints |= {name: Hints(quantized_range=bounds) for name, bounds in float_graph.ranges.items()}
    constant_values = _constant_values(constants)
    hoisted = {name: constant_values[name] for name in constants.inline if name in constant_values}
    files.release()

    def build(shapes: Mapping[str, Shape]) -> Graph:
        input_values = {
            name: Value(shapes[name], x.dtype, Role.INPUT, name, attrs=x.attrs) for name, x in inputs.items()
        }
        batch_size = next((shape[0] for shape in shapes.values() if shape), 1)
        empty_cache = {name: empty((batch_size, *shape), FLOAT) for name, shape in cache_shapes.items()}
        importer = Importer(model, constants.hints, constant_values | input_values | empty_cache, opset, hoisted)
        outputs = _import_outputs(importer, graph)
        network = Graph(tuple(input_values.values()), outputs, has_baked_sizes=bool(importer.size_dependent_layers))
        network = with_composites_recognized(with_stochastic_depth(with_last_steps_as_states(network)))
        return _with_opset_noted(network, opset)

    names = (*constants.arrays, *(node.name for node in graph.node))
    return Source(
        shapes={name: x.shape for name, x in inputs.items()},
        build=build,
        training_warnings=constants.cautions,
        dynamic_axes={x.name: _dynamic_axis_names(x) for x in graph.input if x.name in inputs},
        metadata=metadata,
        interface=functools.partial(interface.read, constants, _filter_ranks(constant_values)),
        frozen=frozen,
        why_some_cannot_train=_why_some_cannot_train(constants),
        warning=DEQUANTIZED_NOTICE if float_graph else "",
        has_int8_activations=bool(float_graph and float_graph.ranges),
        has_folded_norms=any(_FOLDED_NORM_NAME.search(name) for name in names),
        modules=lambda: modules_of(model),
        release=files.release,
    )


def _with_opset_noted(graph: Graph, opset: int) -> Graph:
    """Tell an ONNX export that it may write the newer operators for attention and RMS norms, if the opset has those."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        return rebuild(y, inputs, onnx_opset=opset) if y.op in (ops.norm, ops.attention) else None

    return rewrite(graph, rule) if opset >= ops.FIRST_OPSET_WITH_ATTENTION else graph


def _check_graph(graph: onnx.GraphProto) -> None:
    require(graph.node and graph.output, "it has no nodes or no outputs")
    require(not graph.sparse_initializer, "it has sparse weights, which are not supported")
    named_items: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.node]
    names = [item.name for item in named_items]
    names += [name for node in graph.node for name in (node.op_type, *node.input, *node.output)]
    # Protobuf gives bytes for a string that is not UTF-8.
    require(all(isinstance(name, str) and "\0" not in name for name in names), "it is damaged: a name is not text")
    require(all(node.output for node in graph.node), "it is damaged: a node has no outputs")


def _declared_inputs(graph: onnx.GraphProto) -> dict[str, _Input]:
    """Return the graph's inputs, but for the initializers that old files list among them."""
    initializers = {tensor.name for tensor in graph.initializer}
    inputs = {}
    for x in graph.input:
        if x.name in initializers:
            continue
        tensor_type = x.type.tensor_type
        dims = tensor_type.shape.dim
        require(
            tensor_type.HasField("shape") and x.name,
            f"its input {x.name!r} is not an array with a known number of axes",
        )
        is_empty = any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in dims)
        require(not is_empty, f"its input {x.name!r} is empty")
        shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in dims)
        inputs[x.name] = _Input(shape, dtype_of(tensor_type.elem_type))
    require(inputs, "it has no inputs")
    return inputs


def _dynamic_axis_names(x: onnx.ValueInfoProto) -> tuple[str | None, ...]:
    """Return a name for each dynamic dimension of an input, and None for each static one."""
    names: list[str | None] = []
    for axis, dim in enumerate(x.type.tensor_type.shape.dim):
        if dim.dim_value > 0:
            names.append(None)
        else:
            is_named = dim.dim_param not in ("", "?")  # Paddle's exporter gives every unknown size a question mark.
            names.append(str(dim.dim_param) if is_named else f"{x.name}_{axis}")
    return tuple(names)


def _stored_metadata(model: onnx.ModelProto) -> Metadata:
    """Return what an export of this package has stored in the file, such as the names of the classes."""
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            return decode_metadata(json.loads(entry.value))
    return Metadata()


def _constant_values(constants: Constants) -> dict[str, OnnxValue]:
    """Return the value that nodes read for each constant. All builds share these."""
    first_readers: dict[str, tuple[str, int]] = {}
    for node in constants.graph.node:
        for position, name in enumerate(node.input):
            first_readers.setdefault(name, (layer_type(node), position))
    values: dict[str, OnnxValue] = {}
    for name, array in constants.arrays.items():
        role = constants.roles.get(name)
        attrs = {"inline": True} if name in constants.inline else {}
        if role is None:
            values[name] = literal(array)
        elif first_readers.get(name) in (("Conv", 1), ("ConvTranspose", 1)) and array.ndim >= 3:
            values[name] = _filters(name, array, role, attrs)
        else:
            values[name] = constant(name, array, role, **attrs)
    return values


def _filters(name: str, array: Array, role: Role, attrs: Mapping[str, Any]) -> Value:
    """Store a convolution's filters as its kernel takes them, and return a view of them in ONNX's layout."""
    is_1d = array.ndim == 3
    stored = np.moveaxis(array, 1, -1)
    if is_1d:  # The kernel takes them as 2-D filters with a height of 1.
        stored = stored[:, None]
    filters = constant(name, stored, role, filter_rank=array.ndim - 2, **attrs)
    return channels_first(ops.squeeze(filters, 1) if is_1d else filters)


def _filter_ranks(constant_values: Mapping[str, OnnxValue]) -> dict[str, int]:
    """Return the number of spatial axes of each constant that `_filters` has stored in another layout."""
    views = [x for x in constant_values.values() if isinstance(x, Value)]
    return {x.name: x.attrs["filter_rank"] for x in ancestors(views) if "filter_rank" in x.attrs}


def _import_outputs(importer: Importer, graph: onnx.GraphProto) -> dict[str, Value]:
    names = [y.name for y in graph.output]
    outputs = {}
    for name, y in zip(names, importer.import_nodes(graph.node, names), strict=True):
        if not isinstance(y, Value) or y.dtype.kind not in "biuf":
            raise ModelError("an output is not an array of numbers")
        outputs[name] = y
    return outputs


def _why_some_cannot_train(constants: Constants) -> str:
    """Return the clause for `Source.why_some_cannot_train`, which is empty if all of the model's weights can train."""
    dequantized = [node.input[0] for node in constants.graph.node if node.op_type == "DequantizeLinear" and node.input]
    if integer_weights := [name for name in dequantized if name in constants.arrays]:
        return (
            f"its quantized weights {format_items(integer_weights, 3)} cannot train, "
            "since it also gives or computes with integers"
        )
    if constants.lost_parameters:
        return (
            f"the exporter has folded {format_items(sorted(constants.lost_parameters), 3)} into other constants, "
            "so it would not train as in PyTorch. Export the model with optimize=False"
        )
    return ""
