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
from mslite_train.compiler.backends.tflite.template_outputs import Head
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.quantized_ranges import float_range, with_rounding
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.frontends.tflite.tensors import has_scales
from mslite_train.compiler.ir import Array, Graph, Role, Value, ancestors, bounds_of, evaluate, require
from mslite_train.compiler.ir.sizes import analysis, examples_of
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.compiler.passes.adapters import with_adapters_merged
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.compiler.passes.output_kinds import analyze_output
from mslite_train.compiler.passes.patterns import count_readers
from mslite_train.compiler.passes.rounding import find_rounding, rounds_activations, rounds_weights
from mslite_train.compiler.passes.state import state_inputs
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.errors import ModelError, Option
from mslite_train.export.calibration import CalibrationSamples, at_example_sizes
from mslite_train.export.onnx_heads import with_new_heads
from mslite_train.export.options import Options
from mslite_train.export.report import Comparison, Report
from mslite_train.export.streaming import with_state
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Metadata, decompress_field
from mslite_train.formats.source_interface import Port, SourceInterface
from mslite_train.formats.tflite_file import EditableFile, read_editable
from mslite_train.formats.tflite_schema import TYPES
from mslite_train.runtime.shape_probe import probe_output_shapes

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
) -> tuple[bytes, Report]:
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
            data = onnx_template.fill(source, weights, metadata)
            return with_new_heads(data, source, network.graph) if source.new_heads else data, Report()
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
        data = file.to_bytes()
    report = _measure_drift(data, network.graph, options)
    return data, replace(report, warnings=[*warning_texts, *report.warnings])


def _check_needs_no_rounding(file: EditableFile, source: SourceInterface, weights: Mapping[str, Array]) -> None:
    """Refuse to round what training did not, and nothing measures: that can undo all that the model has learned."""
    require(
        not source.activation_types,
        f"it trained in float32, and goes back into int8 only with {Option.QUANTIZE_FULL} and {Option.CALIBRATION}",
    )
    with reporting_template_damage():
        is_exact = holds_exactly(file, source.operator_inputs, weights)
    require(is_exact, f"it trained in float32, and has int8 weights again only with {Option.QUANTIZE_WEIGHTS}")


def _check_has_place(graph: Graph, weights: Mapping[str, Array], source_weights: Container[str]) -> None:
    trained = graph.constants(Role.PARAMETER, Role.STATISTIC)
    homeless = [name for name in trained if name in weights and name not in source_weights]
    require(not homeless, f"its source has no place for {format_items(homeless, 3)}")


def _measure_drift(data: bytes, graph: Graph, options: Options) -> Report:
    """Compare the written file, as its runtime rounds, with the trained graph. That takes calibration data."""
    if options.calibration is None or state_inputs(graph):
        return Report()
    graph = at_example_sizes(without_dropout(graph))
    samples = CalibrationSamples(graph, options.calibration)
    written = with_rounding(open_source(data, list(graph.outputs), probe=probe_output_shapes, augment=False))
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
    roles = Role.PARAMETER, Role.STATISTIC, Role.BUFFER
    weights = {name: np.asarray(x.data) for name, x in graph.constants(*roles).items()}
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
            weights[y.inputs[0].name] = evaluate([y], {})[0]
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
    """Give quantized results the ranges that they need now. Return a warning for each that may be clipped.

    Training clips each activation to its range in the source, but for the outputs and a new head's scores.
    """
    graph = network.graph
    free_scores: dict[str, Value] = {}
    for port in source.outputs:
        y = graph.outputs.get(port.name)
        if y and port.name in source.new_heads:
            head = Head.of(file, port.name)
            scores = next((x.inputs[0] for x in analyze_output(y).activations), y)
            if rounding := find_rounding(scores):
                head.set_range(rounding.attrs["low"], rounding.attrs["high"])
            elif head.quantized_scores:
                free_scores[port.name] = scores
        elif y and (stored := _stored_form(file, port)) and not _is_within(_bounds_of(graph, port.name), stored):
            free_scores[port.name] = y
    if not free_scores:
        return []
    calibrate = f"{Option.QUANTIZE_FULL} and {Option.CALIBRATION}"
    if options.calibration is None:
        require(source.new_heads.keys().isdisjoint(free_scores), f"its new head has no int8 range without {calibrate}")
        return [
            f"The output {name!r} keeps the source's range, and is clipped to it. If training has widened it, pass "
            f"{calibrate}."
            for name in free_scores
        ]
    ports = {port.name: port for port in source.outputs}
    for name, bounds in _measure_ranges(network, free_scores, options).items():
        stored = _stored_form(file, ports[name])
        if name in source.new_heads or not (stored and _is_within(bounds, stored)):
            head = Head.of(file, name)
            require(name in source.new_heads or not head.activations, f"{name!r} has outgrown its range")
            head.set_range(*bounds)
    return []


def _measure_ranges(network: Network, values: Mapping[str, Value], options: Options) -> dict[str, tuple[float, float]]:
    """Return the least and the greatest number that each value has on the calibration data."""
    _, options = with_state(network, replace(options, source=None))
    graph = without_dropout(replace(network.graph, outputs=values))
    batches = [
        [(y.min(), y.max()) for y in outputs] for outputs in CalibrationSamples(graph, options.calibration).run(graph)
    ]
    extremes = np.array(batches, float)
    require(np.isfinite(extremes).all(), "its outputs are not finite on the calibration data")
    return {name: (extremes[:, index].min(), extremes[:, index].max()) for index, name in enumerate(values)}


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


@analysis()
def _bounds_of(graph: Graph, output_name: str) -> tuple[float, float]:
    y = with_static_sizes(graph, graph.dimensions.examples).outputs[output_name]
    return bounds_of(ancestors([y]))[y][:2]


def _is_within(bounds: tuple[float, float], port: Port) -> bool:
    """Whether the port covers the bounds, to within a step: the int8 range of a probability ends at 255/256."""
    low, high = float_range(port.dtype, port.scale, port.zero_point)
    return low - port.scale <= bounds[0] and bounds[1] <= high + port.scale


def tuned_source(source: SourceInterface, weights: Mapping[str, Array]) -> bytes:
    """Return the source's file with the trained weights. Each output that has a new head keeps its old one here."""
    with reporting_template_damage():
        weights = {name: data for name, data in weights.items() if name not in source.head_weights}
        if source.format == "onnx":
            return onnx_template.fill(source, weights, Metadata())
        file = read_editable(decompress_field(source.template))
        write_weights(file, source.operator_inputs, weights)
        return file.to_bytes()
