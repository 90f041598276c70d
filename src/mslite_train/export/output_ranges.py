"""Decides without calibration which range an output needs that a source has in integers.

It keeps the source's range while its values fit. Otherwise that widens to what training saw.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mslite_train.compiler.frontends.quantized_ranges import float_range, params_for_range
from mslite_train.compiler.ir import Graph, ancestors, bounds_of
from mslite_train.compiler.ir.sizes import analysis
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.errors import InputError, Option
from mslite_train.formats.source_interface import Port, SourceInterface

_HEADROOM = 1.25  # No step has seen the last update, or the samples that the app will meet.


def fitted_port(port: Port, graph: Graph, source: SourceInterface) -> Port:
    """Return the quantized output `port`, with another scale and zero point if the graph's values need them."""
    if is_always_within(graph, port):
        return port
    is_new = port.name in source.new_heads
    if source.output_ranges is None or (is_new and port.name not in source.output_ranges):
        raise InputError(
            f"The output {port.name!r} is {port.dtype} in the source, and may have outgrown its range: no training "
            f"step has seen the present weights. Pass {calibration_options(source)}."
        )
    low, high = source.output_ranges.get(port.name, (0, 0))
    if not is_new and is_within((low, high), port):
        return port
    old_low, old_high = (0, 0) if is_new else float_range(port.dtype, port.scale, port.zero_point)
    bounds = min(old_low, _HEADROOM * low), max(old_high, _HEADROOM * high)
    scale, zero_point = params_for_range(np.dtype(port.dtype), *bounds)
    return replace(port, scale=scale, zero_point=zero_point)


def calibration_options(source: SourceInterface) -> str:
    """Return the options with which an export measures ranges, and keeps the type of the source's activations."""
    is_int16 = set(source.activation_types) == {"int16"}
    return f"{Option.QUANTIZE_INT16 if is_int16 else Option.QUANTIZE_FULL} and {Option.CALIBRATION}"


def describe_new_scale(port: Port) -> str:
    return (
        f"The output {port.name!r} has outgrown its range, and now has the scale {port.scale:.6g} and the zero point "
        f"{port.zero_point}. An app that does not read those from the file needs them."
    )


@analysis()
def is_always_within(graph: Graph, port: Port) -> bool:
    """Whether the port covers its output for any input, as after a softmax or a rounding."""
    y = with_static_sizes(graph, graph.dimensions.examples).outputs[port.name]
    return is_within(bounds_of(ancestors([y]))[y][:2], port)


def is_within(bounds: tuple[float, float], port: Port) -> bool:
    """Whether the port covers the bounds, to within a step: the int8 range of a probability ends at 255/256."""
    low, high = float_range(port.dtype, port.scale, port.zero_point)
    return low - port.scale <= bounds[0] and bounds[1] <= high + port.scale
