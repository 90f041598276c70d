"""Decides how an export's inputs and outputs are stored, from the option `io` or else from its source."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mslite_train.compiler.backends.ports import FLOATS, PortType
from mslite_train.compiler.backends.program import Program
from mslite_train.compiler.ir import Graph, QuantParams
from mslite_train.compiler.passes.state import own_inputs, own_outputs
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.export import images
from mslite_train.export.images import Export
from mslite_train.export.options import Options
from mslite_train.export.output_ranges import describe_new_scale, fitted_port
from mslite_train.formats.source_interface import Port, SourceInterface


def changes_source_ports(graph: Graph, source: SourceInterface, options: Options) -> bool:
    """Whether `io` or `channels_last` asks for other inputs or outputs than the source's file has."""
    if options.channels_last and images.channels_first_inputs(graph):
        return True
    if options.io == "uint8" and (options.mean or options.std):
        return True
    float_names = _float_port_names(graph)
    dtypes = {port.dtype for port in (*source.inputs, *source.outputs) if port.name in float_names}
    return options.io is not None and not dtypes <= {options.io}


def with_ports(export: Export) -> Export:
    """Return the export with the graph for the inputs that the options ask for, and with `Options.ports`."""
    io = export.options.io
    names = _float_port_names(export.network.graph)
    source = export.options.source
    ports = {port.name: port for port in (*source.inputs, *source.outputs)} if source else {}
    types = {name: _type_of(ports[name]) for name in names if name in ports and io in (None, _type_name(ports[name]))}
    if source and not _calibrates_activations(export.options):
        for name in types.keys() & export.network.graph.outputs.keys() & source.quantized_ports.keys():
            types[name] = replace(_type_of(fitted_port(ports[name], export.network.graph, source)), covers_output=True)
    if io == "float32":
        types = dict.fromkeys(names, FLOATS)
    elif io:
        has_source_input = any(x.name in types for x in export.network.graph.inputs)
        pixel_types: dict[str, PortType] = {}
        if io == "uint8" and (not has_source_input or export.options.mean or export.options.std):
            export, pixel_types = images.with_raw_pixels(export)
        if _has_quantized_ports(export.options):
            types = dict.fromkeys(names, PortType(np.dtype(io))) | types
        elif not pixel_types and not has_source_input:
            raise _no_integer_ports_error(export.options)
        types |= pixel_types
    if export.options.channels_last:
        export = images.with_channels_last(export)
    options = replace(export.options, ports=types, classifiers=export.manifest.classifiers)
    return export._replace(options=options)


def _calibrates_activations(options: Options) -> bool:
    return bool(options.activation_bits) and options.calibration is not None


def describe_new_scales(program: Program, options: Options) -> list[str]:
    """Return a warning for each output that training has given another scale than its source's."""
    if not options.source or _calibrates_activations(options):
        return []
    ports = options.source.quantized_ports
    return [
        describe_new_scale(replace(ports[y.name], scale=params.scale, zero_point=params.zero_point))
        for y in program.outputs
        if y.name in ports and (params := y.quant_params) and params.scale > ports[y.name].scale
    ]


def _float_port_names(graph: Graph) -> list[str]:
    """The state is left out, since an app passes it back as it is."""
    values = {x.name: x for x in own_inputs(graph)} | own_outputs(graph)
    return [name for name, x in values.items() if x.dtype.kind == "f"]


def _type_name(port: Port) -> str:
    return _type_of(port).dtype.name


def _type_of(port: Port) -> PortType:
    dtype = np.dtype(port.dtype) if port.dtype in np.sctypeDict else FLOATS.dtype  # NumPy has no bfloat16.
    if port.scale:
        return PortType(dtype, QuantParams((port.scale,), port.zero_point, bits=8 * dtype.itemsize))
    return PortType(dtype) if dtype.kind == "f" else FLOATS


def _has_quantized_ports(options: Options) -> bool:
    """Whether the file can tell an app the scale and the zero point of an input or an output of the type `io`."""
    formats = ("tflite", "c") if options.io == "int8" else ("tflite",)
    return options.quantize == "full" and options.format in formats


def _no_integer_ports_error(options: Options) -> InputError:
    if options.io == "int8":
        return InputError(
            f"Int8 inputs and outputs need {Option.QUANTIZE_FULL}, and a .tflite or .c file, which states their scales."
        )
    return InputError(
        f"{Option.IO_UINT8} gives an image input raw pixels, and the model has no input whose shape and calibration "
        f"data are an image's. Other inputs can be uint8 only in a .tflite file with {Option.QUANTIZE_FULL}."
    )


def check_port_types(program: Program, options: Options) -> None:
    """Raise a ModelError clause if an input or an output lacks the integer type that `io` has asked for."""
    if options.io not in ("int8", "uint8") or not _has_quantized_ports(options):
        return
    for x in (*program.inputs, *program.outputs):
        if x.name in options.ports and x.dtype != options.ports[x.name].dtype:
            raise ModelError(f"its {x.name!r} is {x.dtype}, and has no range that {options.io} could stand for")
