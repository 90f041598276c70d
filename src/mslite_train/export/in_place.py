"""Exports a model to its source's format by writing the trained weights into the source's own file.

The result has the operators, types and scales that the app or the firmware already runs. Where that cannot be, the
compiler writes a new file, and `source_interface` keeps what it can.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.compiler import ops
from mslite_train.compiler.backends.onnx import template as onnx_template
from mslite_train.compiler.backends.tflite.source_parts import write_labels
from mslite_train.compiler.backends.tflite.template import holds_exactly, write_weights
from mslite_train.compiler.backends.tflite.template_outputs import RESCALING_LAYERS, Head
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.quantized_ranges import float_range, with_rounding
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.frontends.tflite.tensors import has_scales
from mslite_train.compiler.ir import Array, Graph, Role, Value, ancestors, require
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.compiler.passes.adapters import with_adapters_merged
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.compiler.passes.folding import evaluate_lazily
from mslite_train.compiler.passes.output_kinds import analyze_output
from mslite_train.compiler.passes.patterns import count_readers
from mslite_train.compiler.passes.rounding import find_rounding, rounds_activations, rounds_weights
from mslite_train.compiler.passes.state import state_inputs
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.errors import ModelError, Option
from mslite_train.export.calibration import CalibrationSamples, at_example_sizes
from mslite_train.export.onnx_heads import with_new_heads
from mslite_train.export.options import Options
from mslite_train.export.output_ranges import (
    calibration_options,
    describe_new_scale,
    fitted_port,
    is_always_within,
    is_within,
)
from mslite_train.export.report import Comparison, Report
from mslite_train.export.streaming import with_state
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Metadata, decompress_field
from mslite_train.formats.pieces import Piece, joined
from mslite_train.formats.source_interface import Port, SourceInterface
from mslite_train.formats.tflite_file import EditableFile, read_editable
from mslite_train.formats.tflite_schema import TYPES
from mslite_train.runtime.shape_probe import probe_output_shapes

WEIGHT_ROLES = Role.PARAMETER, Role.STATISTIC, Role.BUFFER
_STATEFUL_OPERATORS = ("VAR_HANDLE", "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN", "SVDF")
_ACTIVATION_TYPES = {"full": ("int8", "uint8"), "int16": ("int16",)}  # By the option `quantize`.


def asks_for_another_file(network: Network, source: SourceInterface, options: Options) -> bool:
    """Whether the user's options, or those of `make_trainable`, ask for something that the source's file is not."""
    # A stateful model may have trained on a longer sequence than one call takes.
    state = [x.name for x in state_inputs(network.graph)]
    is_stateful = bool(state) or not source.operators.keys().isdisjoint(_STATEFUL_OPERATORS)
    ports = {port.name: port for port in source.inputs}
    is_stream_already = state and all(name in ports for name in state)
    if options.outputs is not None or options.keep_float or (options.streaming and not is_stream_already):
        return True
    if rounds_activations(network.graph) and not source.activation_types:  # The source's file would not round.
        return True
    if options.quantize and not (source.format == "tflite" and _has_activations_for(source, options.quantize)):
        return True
    for x in network.graph.inputs:
        if x.name not in ports:
            continue
        batch_axis = network.graph.batch_axes.get(x.name)
        for axis, (declared, size) in enumerate(zip(ports[x.name].shape, examples_of(x.shape), strict=True)):
            if axis != batch_axis and declared not in (-1, size) and not is_stateful:
                return True
            if options.batch_size and not _can_be_static(source, declared, options.batch_size, axis == batch_axis):
                return True
    return False


def _can_be_static(source: SourceInterface, declared: int, batch_size: int, is_batch: bool) -> bool:
    """Whether a dimension of the source's file is what `batch_size` asks for. A dynamic batch in TFLite starts as 1."""
    if source.format == "onnx":
        return not is_batch or declared == batch_size
    return abs(declared) == batch_size if is_batch else declared != -1


def _has_activations_for(source: SourceInterface, quantize: object) -> bool:
    return not set(source.activation_types).isdisjoint(_ACTIVATION_TYPES.get(str(quantize), ()))


@contextlib.contextmanager
def reporting_template_damage() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (*DAMAGE_ERRORS, StopIteration):
        raise ModelError("its record of the source's file does not fit its weights") from None


def write_in_place(
    network: Network, source: SourceInterface, options: Options, metadata: Metadata
) -> tuple[list[Piece], Report]:
    """Return the source's file with the trained weights, and the report.

    A ModelError's text is a clause that says why the file cannot take them.
    """
    require(source.template, source.why_no_template)
    weights = trained_weights(network.graph, source)
    with reporting_template_damage():
        if source.format == "onnx":
            variances = [y.inputs[4].data for y in network.graph.values() if y.op is ops.batch_norm]
            require(all(x is None or x.min() >= 0 for x in variances), "a batch norm has a negative variance")
            if source.initializers:  # Otherwise nothing has trained, and the template has all weights.
                places = {*source.head_weights, *(entry.weight for entry in source.initializers)}
                _check_has_place(network.graph, weights, places)
            if source.new_heads:
                return with_new_heads(source, weights, network.graph, metadata), Report()
            return onnx_template.fill(source, weights, metadata), Report()
        file = read_editable(decompress_field(source.template))
        head_weights: set[str] = set()
        for name in source.new_heads:
            head_weights |= _resize_head(file, source, network.graph, name)
        _check_has_place(network.graph, weights, {use.weight for use in source.operator_inputs})
    trained_rounded = rounds_activations(network.graph) or rounds_weights(network.graph)
    if not trained_rounded and options.calibration is None:
        _check_needs_no_rounding(file, source, weights)
    warning_texts = _fit_output_ranges(file, source, network, options)
    with reporting_template_damage():
        write_weights(file, source.operator_inputs, weights, head_weights, trained_rounded=trained_rounded)
        write_labels(file, source, metadata)
        if options.batch_size:
            for tensor in file.main["tensors"]:
                tensor["signature"] = None
        pieces = file.pieces()
    report = _measure_drift(pieces, network.graph, options)
    return pieces, replace(report, warnings=[*warning_texts, *report.warnings])


def _check_needs_no_rounding(file: EditableFile, source: SourceInterface, weights: Mapping[str, Array]) -> None:
    """Refuse to round what training did not, and nothing measures: that can undo all that the model has learned."""
    require(
        not source.activation_types,
        f"it trained in float32, and goes back into integers only with {calibration_options(source)}",
    )
    with reporting_template_damage():
        is_exact = holds_exactly(file, source.operator_inputs, weights)
    require(is_exact, f"it trained in float32, and has int8 weights again only with {Option.QUANTIZE_WEIGHTS}")


def _check_has_place(graph: Graph, weights: Mapping[str, Array], source_weights: Container[str]) -> None:
    trained = graph.constants(Role.PARAMETER, Role.STATISTIC)
    homeless = [name for name in trained if name in weights and name not in source_weights]
    require(not homeless, f"its source has no place for {format_items(homeless, 3)}")


def _measure_drift(pieces: list[Piece], graph: Graph, options: Options) -> Report:
    """Compare the written file, as its runtime rounds, with the trained graph. That takes calibration data."""
    if options.calibration is None or state_inputs(graph):
        return Report()
    graph = at_example_sizes(without_dropout(graph))
    samples = CalibrationSamples(graph, options.calibration)
    written = with_rounding(open_source(joined(pieces), list(graph.outputs), probe=probe_output_shapes, augment=False))
    if written.shapes.keys() != {x.name for x in graph.inputs} or written.state:
        return Report()
    batch_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
    builder = NetworkBuilder(written, {x.name: x.shape for x in graph.inputs}, batch_axes)
    rounded = builder.for_training(samples.batch_size)
    rounded = replace(rounded, outputs={name: rounded.outputs[name] for name in graph.outputs})
    drift = Comparison(graph, samples, options.classifiers).drift_of(rounded)
    return drift.to_report(f"Measure its accuracy. With {Option.NOT_IN_PLACE}, all its ranges are chosen anew.")


def trained_weights(graph: Graph, source: SourceInterface) -> dict[str, Array]:
    """Return each weight by its name, with its adapter added to it."""
    weights = {name: evaluate_lazily(x) for name, x in graph.constants(*WEIGHT_ROLES).items()}
    adapters = [name for name in weights if name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX))]
    source_weights = {use.weight for use in source.operator_inputs} | {entry.weight for entry in source.initializers}
    if source_weights.issuperset(adapters):
        return weights
    merged = with_adapters_merged(graph)
    readers = count_readers(merged)
    unmerged = {name for name in adapters if name.endswith(LORA_B_SUFFIX)}
    for y in merged.values():
        if y.op is ops.add and not y.depends_on_inputs and y.inputs[0].name in weights and readers[y.inputs[0]] == 1:
            unmerged -= {x.name for x in ancestors([y])}
            weights[y.inputs[0].name] = evaluate_lazily(y)
    require(not unmerged, f"its adapters {format_items(sorted(unmerged), 3)} belong to no plain weight of the source")
    return {name: data for name, data in weights.items() if name not in adapters}


def _resize_head(file: EditableFile, source: SourceInterface, graph: Graph, output_name: str) -> set[str]:
    """Give the file's last layer the new head's classes, and return the names of its weights."""
    head = Head.of(file, output_name)
    y = graph.outputs[output_name]
    activations = [x.op for x in analyze_output(y).activations]
    require(activations == head.activations, f"the new head of {output_name!r} ends in another activation")
    head.set_classes(source.new_heads[output_name])
    is_alike = tuple(head.results[-1]["shape"][1:]) == examples_of(y.shape)[1:]
    layer = head.operators[0]
    uses = [use for use in source.operator_inputs if not use.subgraph and file.main["operators"][use.operator] is layer]
    constant_positions = {position for position, x in enumerate(layer["inputs"]) if position and x >= 0}
    is_alike &= constant_positions <= {use.position for use in uses}
    require(is_alike, f"the new head of {output_name!r} has other layers than the old one")
    names = {use.weight for use in uses}
    is_shared = any(use.weight in names and use not in uses for use in source.operator_inputs)
    require(not is_shared, f"another layer or signature shares the old head of {output_name!r}")
    return names


def _fit_output_ranges(file: EditableFile, source: SourceInterface, network: Network, options: Options) -> list[str]:
    """Give quantized results the ranges that they need now. Return a warning for each new one that nobody asked for.

    Training clips each activation to its range in the source, but for the outputs and a new head's scores.
    """
    graph = network.graph
    warning_texts = []
    for port in source.outputs:
        if port.name in source.new_heads:
            _fit_new_head(file, source, network, options, port.name)
            continue
        stored = _stored_form(file, port)
        if port.name not in graph.outputs or not stored or is_always_within(graph, stored):
            continue
        if options.calibration is not None:
            bounds = _measure_range(network, graph.outputs[port.name], options)
        else:
            fitted = fitted_port(stored, graph, source)
            bounds = float_range(fitted.dtype, fitted.scale, fitted.zero_point)
        if is_within(bounds, stored):
            continue
        head = Head.of(file, port.name, RESCALING_LAYERS)
        require(not head.activations, f"{port.name!r} has outgrown its range")
        head.set_range(*bounds)
        if port.scale and options.calibration is None:
            warning_texts.append(describe_new_scale(fitted))
    return warning_texts


def _fit_new_head(file: EditableFile, source: SourceInterface, network: Network, options: Options, name: str) -> None:
    """Give the scores of that output's new head the range that they trained with, or else a measured one."""
    head = Head.of(file, name)
    y = network.graph.outputs[name]
    scores = next((x.inputs[0] for x in analyze_output(y).activations), y)
    if rounding := find_rounding(scores):
        head.set_range(rounding.attrs["low"], rounding.attrs["high"])
    elif head.quantized_scores:
        require(options.calibration is not None, f"its new head has no range without {calibration_options(source)}")
        head.set_range(*_measure_range(network, scores, options))


def _measure_range(network: Network, value: Value, options: Options) -> tuple[float, float]:
    """Return the least and the greatest number that the value has on the calibration data."""
    _, options = with_state(network, replace(options, source=None))
    graph = without_dropout(replace(network.graph, outputs={"value": value}))
    extremes = np.array([(y.min(), y.max()) for (y,) in CalibrationSamples(graph, options.calibration).run(graph)])
    require(np.isfinite(extremes).all(), "its outputs are not finite on the calibration data")
    return float(extremes.min()), float(extremes.max())


def _stored_form(file: EditableFile, port: Port) -> Port | None:
    """Return how the file quantizes an output, also if it dequantizes it at the end."""
    if port.scale:
        return port
    output = next(y for y in file.main["outputs"] if file.main["tensors"][y]["name"] == port.name)
    for operator in file.main["operators"]:
        if operator["outputs"] == [output] and file.kind_of(operator) == "DEQUANTIZE":
            tensor = file.main["tensors"][operator["inputs"][0]]
            if has_scales(tensor):
                dtype = next(dtype.name for dtype, code in TYPES.items() if code == tensor["type"])
                scales, zeros = tensor["quantization"]["scales"], tensor["quantization"]["zeros"] or (0,)
                return replace(port, dtype=dtype, scale=scales[0], zero_point=zeros[0])
    return None


def tuned_source(source: SourceInterface, weights: Mapping[str, Array]) -> list[Piece] | EditableFile:
    """Return the source's ONNX or TFLite file with the trained weights. An output with a new head keeps its old one."""
    with reporting_template_damage():
        weights = {name: data for name, data in weights.items() if name not in source.head_weights}
        if source.format == "onnx":
            return onnx_template.fill(source, weights, Metadata())
        file = read_editable(decompress_field(source.template))
        write_weights(file, source.operator_inputs, weights)
        return file
