"""Makes an export take images as an app has them: raw pixels for `io="uint8"`, and channels last.

The calibration data comes as `predict` takes it, so it is converted along with the graph.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mslite_train.arguments import as_array, format_items
from mslite_train.compiler.backends.ports import PIXELS, UINT8, PortType
from mslite_train.compiler.frontends.quantized_ranges import dequantized_samples, float_range
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Array, Graph, QuantParams, Value
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.passes import image_inputs
from mslite_train.compiler.passes.state import own_inputs, own_outputs
from mslite_train.errors import InputError, Option
from mslite_train.export.calibration import blocks_of, mapped_samples
from mslite_train.export.options import Options
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.runtime.arrays import is_finite

_logger = logging.getLogger("mslite_train.export")
_WHITE = 255
_OVERSHOOT = 0.25 * _WHITE  # Resizing and augmenting can push a sample's pixels this far past black and white.
_DARKEST_PEAK = 8  # If no pixel of any sample is brighter than this, the samples have another scale.
# The centers and spreads that give values from 0 to 1, from -1 to 1, and from 0 to 255.
_USUAL_SCALINGS = ((0, _WHITE), (_WHITE / 2, _WHITE / 2), (0, 1))
_MARGIN = 0.05 * _WHITE  # Samples show such a scaling only if they end this near to black, or to white.
_PIXEL_TOLERANCE = 0.01


class Export(NamedTuple):
    """What an export is made from."""

    network: Network
    manifest: Manifest
    options: Options


class _Scaling(NamedTuple):
    """The model takes `(pixel - center) / spread`. Both broadcast against its input."""

    center: Array
    spread: Array


def with_raw_pixels(export: Export) -> tuple[Export, dict[str, PortType]]:
    """Return the export whose image inputs take pixels from 0 to 255, and the port type of each by name."""
    network, manifest, options = export
    graph = network.graph
    samples = _samples_by_input(graph, options.calibration)
    types = {x.name: PIXELS for x in own_inputs(graph) if x.dtype == UINT8}
    scalings = {}
    for x in _possible_images(graph):
        array = _in_layout_of(x, samples[x.name]) if x.name in samples else None
        if manifest.metadata.mean or manifest.metadata.std:
            scaling = _scaling_of(graph, x, manifest.metadata)
        elif usual_scaling := _find_usual_scaling(graph, x, array):
            scaling = usual_scaling
        elif array is not None and array.dtype != UINT8 and _channel_count(graph, x) == 1:
            continue  # It may be a spectrogram, or a sequence.
        else:
            raise _unknown_scaling_error(x, array)
        params = _as_quantization(scaling) if options.format == "tflite" else None
        if array is not None:
            if not _are_pixels(mapped_samples(array, partial(_as_pixels, x, scaling=scaling))):
                raise _other_scaling_error(x, array, scaling)
            samples[x.name] = mapped_samples(array, partial(_as_export_input, x, scaling, params))
        _logger.info(
            "The input %r takes pixels from 0 to 255. The model gets (pixel - %s) / %s.",
            x.name, *(_format_numbers(numbers) for numbers in scaling),
        )  # fmt: skip
        types[x.name] = PortType(UINT8, params) if params else PIXELS
        options = _with_conversion(options, x, partial(_as_export_input, x, scaling, params, as_bytes=True))
        if not params:
            scalings[x.name] = scaling
    if scalings:
        network = replace(network, graph=image_inputs.with_inputs_scaled(graph, scalings))
        # Where TFLite's input is read as a float again, that is the pixel's byte.
        std = (1 / _WHITE,) if options.format == "tflite" else ()
        manifest = replace(manifest, metadata=replace(manifest.metadata, mean=(), std=std))
    return Export(network, manifest, _with_samples(options, graph, samples)), types


def _possible_images(graph: Graph) -> list[Value]:
    """Return the float inputs that have one or three channels, or without any those that may be gray images."""
    floats = [x for x in own_inputs(graph) if x.dtype.kind == "f"]
    with_colors = [x for x in floats if x.rank == 4 and _channel_count(graph, x) in image_inputs.COLOR_CHANNELS]
    return with_colors or [x for x in floats if x.rank == 3]


def _channel_count(graph: Graph, x: Value) -> int:
    """Return 0 for an input that shows no channels."""
    if x.rank == 3:
        return 1
    axis = image_inputs.channel_axis_of(graph, x)
    return 0 if axis is None else examples_of(x.shape)[axis]


def _scaling_of(graph: Graph, x: Value, metadata: Metadata) -> _Scaling:
    channels = _channel_count(graph, x)
    if not {len(metadata.mean), len(metadata.std)} <= {0, 1, channels}:
        raise InputError(
            f"{Option.MEAN} and {Option.STD} take one number, or one for each of the {channels} channel(s) of "
            f"{x.name!r}. Got {list(metadata.mean)} and {list(metadata.std)}."
        )
    is_channels_first = x.rank == 4 and image_inputs.channel_axis_of(graph, x) == 1

    def in_pixels(numbers: tuple[float, ...]) -> Array:
        array = _WHITE * np.array(numbers, float)
        if len(set(numbers)) == 1:
            return np.asarray(array[0])
        return np.asarray(array.reshape(-1, 1, 1) if is_channels_first else array)

    return _Scaling(in_pixels(metadata.mean or (0,)), in_pixels(metadata.std or (1,)))


def _find_usual_scaling(graph: Graph, x: Value, samples: Array | None) -> _Scaling | None:
    """Return the scaling that gives pixels the range of the source's quantized input, or else that of the samples."""
    if quantized := x.attrs.get("quantized"):
        numbers = np.array(float_range(*quantized))
    elif samples is None or samples.dtype == UINT8:  # Bytes are pixels, and do not show what the model takes.
        return None
    else:
        numbers = samples
    extremes = _finite_range(numbers)
    for center, spread in _USUAL_SCALINGS:
        low, high = (bound * spread + center for bound in extremes)
        least_peak = _WHITE - _MARGIN if center else _WHITE / 2
        if not (abs(low) <= _MARGIN and least_peak <= high <= _WHITE + _MARGIN):
            continue
        # One channel may be a sound or a spectrogram. Those lie in the same ranges, but not at whole pixels.
        if spread != _WHITE and _channel_count(graph, x) == 1:
            pixels = (block[np.isfinite(block)] * spread + center for block in blocks_of(numbers))
            if any((np.abs(block - np.rint(block)) > _PIXEL_TOLERANCE).any() for block in pixels):
                continue
        return _Scaling(np.array(center, float), np.array(spread, float))
    return None


def _finite_range(samples: Array) -> tuple[float, float]:
    """Return the least and the greatest finite number, or 0 if that is beyond them. Calibrating reports the others."""
    low = high = 0.0
    for block in blocks_of(samples):
        numbers = block if is_finite(block) else block[np.isfinite(block)]
        low, high = min(low, float(numbers.min(initial=0))), max(high, float(numbers.max(initial=0)))
    return low, high


def _describe_range(samples: Array) -> str:
    extremes = np.array([(block.min(), block.max()) for block in blocks_of(samples)])
    return f"from {extremes.min():g} to {extremes.max():g}"


def _unknown_scaling_error(x: Value, samples: Array | None) -> InputError:
    evidence = "Nothing says how they are scaled for it"
    if samples is not None and samples.size and samples.dtype != UINT8:
        evidence = f"Its calibration data, {_describe_range(samples)}, shows no usual scaling"
    return InputError(
        f"{Option.IO_UINT8} makes {x.name!r} take raw pixels. {evidence}. Pass {Option.MEAN} and {Option.STD}, such "
        "that the model takes (pixel / 255 - mean) / std: 0 and 1 for values from 0 to 1, 0.5 and 0.5 for -1 to 1, "
        "or 0 and 0.00392157 for 0 to 255."
    )


def _are_pixels(numbers: Array) -> bool:
    if not numbers.size:
        return True  # Calibrating reports that.
    low, high = _finite_range(numbers)
    return low >= -_OVERSHOOT and _DARKEST_PEAK < high <= _WHITE + _OVERSHOOT


def _other_scaling_error(x: Value, samples: Array, scaling: _Scaling) -> InputError:
    return InputError(
        f"{Option.IO_UINT8} makes {x.name!r} take raw pixels, from which the model would get (pixel - "
        f"{_format_numbers(scaling.center)}) / {_format_numbers(scaling.spread)}. But its calibration data is "
        f"{_describe_range(samples)}. Pass {Option.MEAN} and {Option.STD}, such that the model takes "
        "(pixel / 255 - mean) / std."
    )


def _as_pixels(x: Value, samples: Array, scaling: _Scaling) -> Array:
    """Samples of the type uint8 are pixels already."""
    if samples.dtype == UINT8:
        return samples.astype(np.float32)
    samples = dequantized_samples(x, samples)
    return np.asarray(samples * scaling.spread.astype(np.float32) + scaling.center.astype(np.float32), np.float32)


def _as_export_input(
    x: Value, scaling: _Scaling, params: QuantParams | None, samples: Array, *, as_bytes: bool = False
) -> Array:
    """Return the pixels, or what they stand for under `params`. With `as_bytes` they are rounded as an app has them."""
    pixels = _as_pixels(x, samples, scaling)
    if as_bytes:
        pixels = np.rint(pixels).clip(0, _WHITE)
    return (pixels - params.zero_point) * params.scale if params else pixels


def _as_quantization(scaling: _Scaling) -> QuantParams | None:
    """Return the parameters under which a pixel stands for just what the model takes, if there are any."""
    if scaling.center.ndim or scaling.spread.ndim:
        return None
    zero_point = round(float(scaling.center))
    if abs(scaling.center - zero_point) > 1e-3 or not 0 <= zero_point <= _WHITE:
        return None
    return QuantParams((float(np.float32(1 / scaling.spread)),), zero_point)


def _format_numbers(numbers: Array) -> str:
    text = ", ".join(f"{number:g}" for number in numbers.flat)
    return f"[{text}]" if numbers.ndim else text


def channels_first_inputs(graph: Graph) -> list[Value]:
    """Return the inputs that `channels_last` changes. Raises InputError if no input has channels at all."""
    axes = {x: image_inputs.channel_axis_of(graph, x) for x in own_inputs(graph)}
    if not any(axes.values()):
        raise InputError(
            f"{Option.CHANNELS_LAST} is for an input with channels, such as an image, and "
            f"{format_items(x.name for x in axes)} shows none. Leave it out."
        )
    return [x for x, axis in axes.items() if axis == 1]


def with_channels_last(export: Export) -> Export:
    """Return the export whose inputs have their channels last, and so do the outputs of their rank."""
    network, manifest, options = export
    graph = network.graph
    inputs = channels_first_inputs(graph)
    own_graph = replace(graph, outputs=own_outputs(graph))
    output_names = image_inputs.channels_first_outputs(own_graph, {x.rank for x in inputs})
    samples = _samples_by_input(graph, options.calibration)
    dynamic_axes = dict(network.dynamic_axes)
    for x in inputs:
        move_channels = partial(np.moveaxis, source=1 - x.rank, destination=-1)
        options = _with_conversion(options, x, move_channels)
        if x.name in samples:
            samples[x.name] = mapped_samples(_in_layout_of(x, samples[x.name]), move_channels)
        if x.name in dynamic_axes:
            dynamic_axes[x.name] = tuple(dynamic_axes[x.name][i] for i in image_inputs.channels_last_order(x.rank))
    classifiers = dict(manifest.classifiers)
    for name in classifiers.keys() & output_names:
        if (axis := classifiers[name].axis) is not None:
            order = image_inputs.channels_last_order(graph.outputs[name].rank)
            classifiers[name] = replace(classifiers[name], axis=order.index(axis))
    moved = image_inputs.with_channels_last(graph, {*(x.name for x in inputs), *output_names})
    return Export(
        replace(network, graph=moved, dynamic_axes=dynamic_axes),
        replace(manifest, classifiers=classifiers),
        _with_samples(options, graph, samples),
    )


def _samples_by_input(graph: Graph, calibration: object) -> dict[str, object]:
    """Return the calibration data by the name of its input. It may leave out the state."""
    if calibration is None:
        return {}
    values = calibration if isinstance(calibration, tuple) else (calibration,)
    if len(values) == 1 and isinstance(values[0], Mapping):
        samples = dict(values[0])
    else:
        inputs = graph.inputs if len(values) == len(graph.inputs) else own_inputs(graph)
        samples = dict(zip((x.name for x in inputs), values, strict=False)) if len(values) == len(inputs) else {}
    if samples.keys() not in ({x.name for x in graph.inputs}, {x.name for x in own_inputs(graph)}):
        names = format_items(x.name for x in own_inputs(graph))
        raise InputError(f"calibration takes an array of samples for each of the inputs {names}.")
    return samples


def _with_samples(options: Options, graph: Graph, samples: Mapping[str, object]) -> Options:
    if not samples:
        return options
    return replace(options, calibration=tuple(samples[x.name] for x in graph.inputs if x.name in samples))


def _with_conversion(options: Options, x: Value, convert: Callable[[Array], Array]) -> Options:
    return replace(options, conversions=(*options.conversions, (x.name, convert)))


def _in_layout_of(x: Value, samples: object) -> Array:
    """Return the samples as an array with all the axes of `x`. A gray image may come without its channel axis."""
    array = as_array(samples, f"calibration for {x.name!r}")
    shape = examples_of(x.shape)
    if array.ndim == x.rank - 1 and 1 in shape[1:]:
        array = np.expand_dims(array, shape.index(1, 1))
    # A stream's samples are longer along one axis, or have an axis for the calls.
    other_sizes = sum(size != wanted for size, wanted in zip(array.shape[::-1], shape[:0:-1], strict=False))
    fits = array.ndim >= x.rank and other_sizes <= 1
    if array.dtype.kind not in "iuf" or not fits:
        raise InputError(
            f"calibration takes samples of {x.name!r} as `predict` does, in the shape {list(shape[1:])}. "
            f"Got {array.dtype}{list(array.shape)}."
        )
    return array
