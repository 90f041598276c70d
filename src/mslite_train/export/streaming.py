"""Decides what state an export has, and turns the calibration's sequences into samples of single calls."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.quantized_ranges import dequantized_samples
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Array, Graph, Value, evaluate, require
from mslite_train.compiler.ir.sizes import Binding, examples_of, is_dynamic
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.composites import with_composites_expanded
from mslite_train.compiler.passes.state import NEXT, own_inputs, state_inputs, with_zeros_for
from mslite_train.compiler.passes.streaming import streaming_graph
from mslite_train.errors import InputError, Option
from mslite_train.export.options import Options

_logger = logging.getLogger("mslite_train.export")
_MAX_CALIBRATION_CALLS = 2048  # Neighbouring calls are much alike, so a random choice of them will do.


def with_state(network: Network, options: Options) -> tuple[Network, Options]:
    """Return the network of one call of the export, and the options with a calibration for all its inputs."""
    if options.streaming and not state_inputs(network.graph):
        network = _streaming_network(network, options)
    if options.calibration is not None and state_inputs(network.graph):
        options = replace(options, calibration=_calibration_by_call(network, options.calibration))
    if options.source and options.format == "tflite" and not options.streaming:
        return _with_state_inside(network, options)
    return network, options


def variables_of(graph: Graph, options: Options) -> dict[str, str]:
    """Return each state that is to stay inside the file, as in its source: its name, with that of its next value."""
    if not options.source or options.format != "tflite" or options.streaming:
        return {}
    ports = {port.name for port in options.source.inputs}
    return {x.name: x.attrs[NEXT] for x in state_inputs(graph) if x.name not in ports}


def _with_state_inside(network: Network, options: Options) -> tuple[Network, Options]:
    """Leave the states of fused LSTMs to the operator. What remains of `variables_of` is for the backend."""
    graph = network.graph
    variables = variables_of(graph, options)
    require(
        options.keep_state_inside or not variables,
        f"its source keeps its state in variables, which need static shapes. Pass {Option.BATCH_SIZE}1, or "
        f"{Option.STREAMING} to get the state as inputs and outputs",
    )
    of_layers = {x for y in graph.values() if y.op is ops.recurrent for x in y.inputs[1:] if x.name in variables}
    if isinstance(options.calibration, tuple):
        arrays = zip(graph.inputs, options.calibration, strict=False)
        options = replace(options, calibration=tuple(array for x, array in arrays if x not in of_layers))
    return replace(network, graph=with_zeros_for(graph, of_layers)), options


def _streaming_network(network: Network, options: Options) -> Network:
    is_for_microcontroller = options.format == "c" or (options.format == "tflite" and options.batch_size is not None)
    # A .ms file has the nodes of each step of a recurrent layer, and would run them all for a single frame.
    is_unrolled = options.format == "ms" and any(y.op is ops.recurrent for y in network.graph.values())
    any_frames = not is_for_microcontroller and not is_unrolled
    graph, time_axes, warm_up_frames = streaming_graph(network.graph, network.batch, any_frames=any_frames)
    if warm_up_frames:
        _logger.info("The outputs of the first %d frames come before the whole sequence has any.", warm_up_frames)
    if is_for_microcontroller and options.quantize in (False, None, True):
        # One step needs no loop. With quantized activations the loop stays, since it keeps its states in floats.
        graph = with_composites_expanded(graph, lambda y: y.op is not ops.recurrent or y.inputs[0].shape[0] != 1)
    dynamic_axes = dict(network.dynamic_axes)
    why_static = dict.fromkeys(network.graph.dimensions.examples, "its state has one shape") | dict(network.why_static)
    for x in graph.inputs:
        if (time_axis := time_axes.get(x.name)) is not None:
            names = list(dynamic_axes.get(x.name, (None,) * x.rank))
            names[time_axis] = str(x.shape[time_axis]) if is_dynamic(x.shape[time_axis]) else None
            dynamic_axes[x.name] = tuple(names)
    return replace(network, graph=graph, dynamic_axes=dynamic_axes, why_static=why_static)


def _calibration_by_call(network: Network, calibration: object) -> object:
    """Run the float graph along the user's sequences, and return what its inputs and its state held in some calls."""
    graph = network.graph
    state = state_inputs(graph)
    inputs = own_inputs(graph)
    arrays = calibration if isinstance(calibration, tuple) else (calibration,)
    if len(arrays) == len(graph.inputs):  # It has the state already.
        return calibration
    if len(arrays) != len(inputs):
        raise InputError(f"calibration takes an array for each of {len(inputs)} inputs, got {len(arrays)}.")
    sequences = {x: _split_into_calls(graph, x, array) for x, array in zip(inputs, arrays, strict=True)}
    axes = {x: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
    counts = {calls[0].shape[axes[x]] for x, calls in sequences.items() if x in axes}
    call_counts = {len(calls) for calls in sequences.values()} - {1} or {1}
    if len(counts) != 1 or 0 in counts or len(call_counts) > 1:
        raise InputError("calibration needs sequences, as many and as long for each input.")
    count, call_count = counts.pop(), call_counts.pop()

    random = np.random.default_rng(0)
    share = _MAX_CALIBRATION_CALLS / (count * call_count)
    batch_size = count if is_dynamic(batch_size_of(graph)) else batch_size_of(graph)
    sizes: Binding = graph.dimensions.examples | {str(network.batch): batch_size}
    kept: dict[Value, list[Array]] = {x: [] for x in axes}
    for first in range(0, count, batch_size):
        samples = np.arange(first, first + batch_size) % count
        feeds = {x: np.zeros(ops.with_sizes(examples_of(x.shape), [axes[x]], [batch_size]), x.dtype) for x in state}
        for index in range(call_count):
            for x, calls in sequences.items():
                frames = calls[index % len(calls)]
                feeds[x] = frames.take(samples, axes[x]) if x in axes else frames
            is_kept = random.random(batch_size) < share
            for x, axis in axes.items():
                kept[x].append(feeds[x].compress(is_kept, axis))
            next_state = evaluate([graph.outputs[x.attrs[NEXT]] for x in state], feeds, sizes)
            feeds |= dict(zip(state, next_state, strict=True))
    return tuple(np.concatenate(kept[x], axes[x]) if x in axes else sequences[x][0] for x in graph.inputs)


def _split_into_calls(graph: Graph, x: Value, samples: object) -> Sequence[Array]:
    """Return the input `x` of each call. The samples are longer along one axis, or have an axis for the calls."""
    array = np.asarray(samples)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"calibration takes an array of finite numbers for the input {x.name!r}.")
    array = dequantized_samples(x, array).astype(x.dtype, copy=False)
    shape = examples_of(x.shape)
    batch_axis = graph.batch_axes.get(x.name)
    if batch_axis is not None and array.ndim == x.rank + 1:
        calls = list(np.moveaxis(array, batch_axis + 1, 0))
    else:
        calls = [array]
        for axis, (size, frames) in enumerate(zip(array.shape, shape, strict=False)):
            if axis != batch_axis and size > frames:
                calls = [array.take(range(end - frames, end), axis) for end in range(frames, size + 1, frames)]
                break
    sizes = zip(calls[0].shape, shape, strict=False) if calls else ()
    if not calls or calls[0].ndim != x.rank or any(a != b and i != batch_axis for i, (a, b) in enumerate(sizes)):
        raise InputError(
            f"calibration takes sequences as `predict` does. A call takes {x.name!r} in the shape {x.shape}, "
            f"and the samples have {array.shape}."
        )
    return calls
