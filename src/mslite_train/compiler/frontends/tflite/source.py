"""Opens a .tflite file as a `Source`. It reads the file and finds its weights once, and imports it for each build."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple

from mslite_train.compiler.frontends.quantized_ranges import DEQUANTIZED_NOTICE
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.tflite.file import File, Subgraph, read_file
from mslite_train.compiler.frontends.tflite.importer import Importer, reporting_file_damage
from mslite_train.compiler.frontends.tflite.interface import declared_shape, read_interface, read_labels
from mslite_train.compiler.frontends.tflite.parameters import (
    BATCH_NORM_NAME,
    InputSlot,
    constant_values,
    find_frozen_parameters,
    mark_padding_rows,
)
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.frontends.tflite.variables import find_state_variables
from mslite_train.compiler.frontends.tflite.weight_scales import read_weight_scales
from mslite_train.compiler.ir import FLOAT, Graph, Role, Shape, Value, require
from mslite_train.compiler.ir.sizes import examples_of, is_dynamic
from mslite_train.compiler.passes import batch
from mslite_train.compiler.passes.last_steps import with_last_steps_as_states
from mslite_train.compiler.passes.recognition import with_composites_recognized
from mslite_train.compiler.passes.state import NEXT
from mslite_train.errors import ModelError
from mslite_train.formats.tflite_file import read_editable
from mslite_train.limits import MAX_RANK


def open_tflite(data: bytes, wanted_outputs: Sequence[str] = ()) -> Source:
    """Builds have only the `wanted_outputs`, or all outputs if none is named or a name is unknown."""
    with reporting_file_damage("it is damaged"):
        file = read_file(data)
        if not all(x.name for x in (*file.subgraphs[0].inputs, *file.subgraphs[0].outputs)):
            data = _with_ports_named(data)
            file = read_file(data)
        main = file.subgraphs[0]
        constants = constant_values(file)
        variables = find_state_variables(file).values()
        mark_padding_rows(constants)
        frozen = find_frozen_parameters(constants, quantized=file.is_quantized)
    outputs = [y for y in main.outputs if y.name in wanted_outputs]
    if not wanted_outputs or len(outputs) != len(wanted_outputs):
        outputs = main.outputs
    require(main.inputs and outputs and all(y.name for y in outputs), "it has no inputs or no outputs")
    require(len({x.name for x in main.inputs}) == len(main.inputs), "two of its inputs have one name")
    shapes = {x.name: declared_shape(x) for x in main.inputs}
    shapes |= {variable.input_name: variable.shape for variable in variables}
    return Source(
        shapes=shapes,
        state=tuple(variable.input_name for variable in variables),
        has_stateful_layers=any(op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM" for op in main.operators),
        build=functools.partial(_build, file, constants, outputs),
        dynamic_axes={name: _dynamic_axis_names(name, shape) for name, shape in shapes.items()},
        metadata=file.metadata,
        frozen=frozen,
        folds_scaling=True,
        warning=DEQUANTIZED_NOTICE if file.is_quantized else "",
        has_folded_norms=any(BATCH_NORM_NAME.search(y.name) for op in main.operators for y in op.outputs),
        weight_scales=functools.partial(read_weight_scales, constants),
        has_int8_activations=_has_int8_activations(file),
        has_per_tensor_scales=_has_per_tensor_dense_scales(main),
        interface=functools.partial(read_interface, data, file, constants),
        class_names=read_labels(data, file),
    )


def _with_ports_named(data: bytes) -> bytes:
    """Name the inputs and outputs of a file whose strings were stripped, to save a microcontroller's flash."""
    file = read_editable(data)
    for side in ("input", "output"):
        for position, index in enumerate(file.main[f"{side}s"]):
            tensor = file.main["tensors"][index]
            tensor["name"] = tensor["name"] or f"{side}_{position}"
    return file.to_bytes()


def _dynamic_axis_names(input_name: str, shape: Shape) -> tuple[str | None, ...]:
    """Return a name for each dynamic dimension, and None for each static one. All inputs share the first axis."""
    names: list[str | None] = []
    for axis, size in enumerate(shape):
        if size > 0:
            names.append(None)
        else:
            names.append("batch" if axis == 0 else f"{input_name}_{axis}")
    return tuple(names)


def _has_int8_activations(file: File) -> bool:
    operators = [op for subgraph in file.subgraphs for op in subgraph.operators]
    return any(y.quantized and y.quantized.dtype in ("int8", "uint8") for op in operators for y in op.outputs)


def _has_per_tensor_dense_scales(main: Subgraph) -> bool:
    weights = [op.inputs[1] for op in main.operators if op.kind == "FULLY_CONNECTED" and len(op.inputs) > 1]
    return bool(weights) and all(x and x.scale_count == 1 for x in weights)


def _build(
    file: File, constants: Mapping[InputSlot, Value], outputs: Sequence[Tensor], shapes: Mapping[str, Shape]
) -> Graph:
    try:
        return _import_model(file, constants, outputs, shapes)
    except ModelError:
        # The converter may call the batch dynamic, and still write its stored size into constants. Such a model is
        # imported for that size, and then given the other.
        inputs = file.subgraphs[0].inputs
        stored_batch_shapes = {x.name: (*x.shape[:1], *shapes[x.name][1:]) for x in inputs}
        stored_batch_shapes |= {variable.input_name: variable.shape for variable in find_state_variables(file).values()}
        if stored_batch_shapes == shapes or not inputs[0].shape:
            raise
        if is_dynamic(list(shapes.values())) and _fits_examples(file, constants, outputs, shapes):
            raise
        graph = _import_model(file, constants, outputs, stored_batch_shapes)
        return batch.with_batch_size(batch.with_batch_axes(graph, 0), shapes[inputs[0].name][0])


def _fits_examples(
    file: File, constants: Mapping[InputSlot, Value], outputs: Sequence[Tensor], shapes: Mapping[str, Shape]
) -> bool:
    """Whether the model can be imported with the examples in place of the dynamic sizes."""
    try:
        _import_model(file, constants, outputs, {name: examples_of(shape) for name, shape in shapes.items()})
    except ModelError:
        return False
    return True


def _import_model(
    file: File, constants: Mapping[InputSlot, Value], outputs: Sequence[Tensor], shapes: Mapping[str, Shape]
) -> Graph:
    main = file.subgraphs[0]
    inputs = tuple(_input_value(x, shapes[x.name]) for x in main.inputs)
    variables = find_state_variables(file)
    state = {
        handle: Value(shapes[name], dtype, Role.INPUT, name, attrs={NEXT: output_name})
        for handle, (name, output_name, _, dtype) in variables.items()
    }
    with reporting_file_damage("it is damaged"):
        importer = Importer(file, constants, state)
        results = importer.import_subgraph(0, inputs, outputs=outputs)
        next_state = {variable.output_name: importer.next_state(handle) for handle, variable in variables.items()}
    require(all(isinstance(y, Value) for y in results), "an output is not an array of numbers")
    # What these operators become holds for these input sizes only.
    kinds = {op.kind for subgraph in file.subgraphs for op in subgraph.operators}
    sized = any(kind in ("SHAPE", "WHILE") or kind.startswith("RESIZE") for kind in kinds)
    named_results = {tensor.name: y for tensor, y in zip(outputs, results, strict=True)}
    graph = Graph((*inputs, *state.values()), named_results | next_state, has_baked_sizes=sized)
    return with_composites_recognized(with_last_steps_as_states(graph))


def _input_value(x: Tensor, shape: Shape) -> Value:
    is_valid = x.dtype and x.name and 0 not in shape and len(shape) <= MAX_RANK
    require(is_valid, f"its input {x.name!r} is no array of numbers with a name, and with at most {MAX_RANK} axes")
    attrs = {"quantized": astuple(x.quantized)} if x.quantized else {}
    return Value(shape, x.dtype or FLOAT, Role.INPUT, x.name, attrs=attrs)
