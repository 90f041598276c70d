"""Finds the values that int8 cannot hold, and gives the layers that write and read them more bits."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from mslite_train.arguments import suggest_names
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.frozen_weights import is_fixed_basis
from mslite_train.compiler.ir import Graph, Value, ancestors
from mslite_train.compiler.passes.folding import is_weighted_layer
from mslite_train.compiler.passes.fused_lstm import fused_lstm
from mslite_train.compiler.passes.layer_fusion import FusedLayer
from mslite_train.compiler.passes.loops import loop_begin, loop_end
from mslite_train.compiler.passes.patterns import ARITHMETIC_OPS, MOVEMENT_OPS, POOLING_OPS, skip_layout_changes
from mslite_train.compiler.passes.quantization import FLOAT_BITS, Plan, Quantized, keeps_params
from mslite_train.compiler.passes.ranges import Statistics
from mslite_train.errors import InputError

Layers = Mapping[Value, FusedLayer]

# Errors are shares of an output's spread. A value whose rounding alone causes more than this does not fit its type.
MAX_ERROR_OF_A_VALUE = 0.08
_MAX_RANGE_RATIO = 2  # Between the range that is rounded and the one that the net then uses. This is one bit.
_MAX_SPECTRUM_LAYERS = 3  # Cosines, sines and mel filters.
# What may lie between a squared difference and the output, for that to be a distance.
_DISTANCE_TAIL_OPS = (
    *(ops.reduce_sum, ops.sqrt, ops.log, ops.log1p, ops.negative, ops.concat, ops.add, ops.less, ops.less_equal),
    *MOVEMENT_OPS,
    *POOLING_OPS,
)


class Suspects(NamedTuple):
    """Rounded values that follow each other in the graph, and the error that they cause together."""

    error: float
    values: Sequence[Value]


class Search(NamedTuple):
    """How far `find_culprits` goes beyond the values that do not fit their type.

    If there is such a value, or all together cause a serious error, a value is a culprit too if it causes a notable
    error and a notable share of the remaining squared error.
    """

    max_trials: int = 100
    serious_error: float = 0.15
    notable_error: float = 0.025
    notable_share: float = 0.025


def find_culprits(
    values: Sequence[Value], total_error: float, error_of: Callable[[Sequence[Value]], float], search: Search
) -> tuple[list[Suspects], list[Suspects]]:
    """Return the values that do not fit their type, the worst first, and the others in parts with their errors.

    `error_of` measures the error if only those values are rounded. The part with the largest error is halved again and
    again, so an error that all layers share costs few trials, and has no culprit.
    """
    culprits: list[Suspects] = []
    heap = [(-total_error, 0, len(values))] if values else []
    trials = 0
    while heap:
        error = -heap[0][0]
        remaining = sum(part[0] ** 2 for part in heap)
        is_notable = error > search.notable_error and error**2 > search.notable_share * remaining
        if not (error > MAX_ERROR_OF_A_VALUE or (is_notable and (culprits or total_error > search.serious_error))):
            break
        _, start, stop = heapq.heappop(heap)
        if stop - start == 1 or (trials >= search.max_trials and error > 2 * MAX_ERROR_OF_A_VALUE):
            culprits.append(Suspects(error, values[start:stop]))
        elif trials >= search.max_trials:
            heapq.heappush(heap, (-error, start, stop))
            break
        else:
            middle = (start + stop) // 2
            heapq.heappush(heap, (-error_of(values[start:middle]), start, middle))
            heapq.heappush(heap, (-error_of(values[middle:stop]), middle, stop))
            trials += 2
    return culprits, [Suspects(-error, values[start:stop]) for error, start, stop in heap]


def layers_around(values: Collection[Value], layers: Layers) -> tuple[set[Value], list[Value]]:
    """Return the values with all that only pass their numbers on, and the layers that write or read any of those."""
    reached = set(values)
    touching = []
    for y, layer in layers.items():
        core = layer.core
        is_loop_bound = core.op in (loop_begin, loop_end)
        inputs = [core.inputs[core.attrs["of"]]] if is_loop_bound else core.inputs
        if y in reached or not reached.isdisjoint(inputs):
            touching.append(y)
            if is_loop_bound or keeps_params(core) or core.op is ops.clamp:
                reached.add(y)
    return reached, touching


def with_wider_values(
    plan: Plan, graph: Graph, layers: Layers, base: Quantized, values: Collection[Value], bits: int
) -> Plan:
    """Return the plan in which those values have `bits`. An input or an output among them becomes a float."""
    reached, touching = layers_around(values, layers)
    integer_layers = [y for y in touching if base.layer_bits.get(y, FLOAT_BITS) < bits]
    return _with_more(plan, graph, dict.fromkeys(integer_layers, bits), reached)


def _with_more(plan: Plan, graph: Graph, wider_layers: Mapping[Value, int], wide_values: set[Value]) -> Plan:
    """Add wider layers to the plan. The inputs and outputs among `wide_values` become floats, unless pinned."""
    ports = wide_values.intersection([*graph.inputs, *graph.outputs.values()]).difference(
        plan.pinned, plan.integer_ports
    )
    return replace(plan, wider_layers={**plan.wider_layers, **wider_layers}, float_ports=plan.float_ports | ports)


def with_distances_in_float(plan: Plan, graph: Graph, layers: Layers) -> Plan:
    """Keep in float each output that is a distance, from its subtraction on, and the features that it subtracts.

    Such an anomaly score is calibrated on normal samples. Any range would end below the faults that it has to show.
    """
    tails: dict[Value, set[Value]] = {}  # For each node, the nodes between it and the outputs.
    for y in graph.outputs.values():
        tails[y] = set()
    nodes: set[Value] = set()
    for y in reversed(graph.values()):
        if y not in tails:
            continue
        if difference := _match_distance(y):
            nodes |= tails[y].union(ancestors([y], stop=difference.inputs)).difference(difference.inputs)
            for x in difference.inputs:
                before = ancestors([x])
                is_reconstructed = any(x in ancestors(other.inputs) for other in difference.inputs)
                if not any(map(is_weighted_layer, before)) or (is_reconstructed and _is_spectrum(before, layers)):
                    nodes.update(before)
        elif y.op in _DISTANCE_TAIL_OPS or (y.op in ARITHMETIC_OPS and not all(x.depends_on_inputs for x in y.inputs)):
            for x in y.inputs:
                tails[x] = tails.get(x, set()) | tails[y] | {y}
    return _with_more(plan, graph, dict.fromkeys(nodes.intersection(layers), FLOAT_BITS), nodes)


def with_log_features_in_float(plan: Plan, graph: Graph, layers: Layers) -> Plan:
    """Keep in float all that leads up to a logarithm of the inputs or of their spectrum, which layers then read.

    It is there to tell quiet inputs apart, even if calibration has only loud ones.
    """
    nodes = _fronts_of(_logarithms_before_layers(layers), layers)
    return _with_more(plan, graph, dict.fromkeys(nodes.intersection(layers), FLOAT_BITS), nodes)


def with_spectrograms_in_float(plan: Plan, graph: Graph, layers: Layers) -> Plan:
    """Keep in float each spectrogram's signal, and all from there to the first layer whose weights are no fixed basis.

    The powers in a sound span 80 dB, and int8 holds 24. What follows the logarithm often takes the loudness out, so
    only after that does a calibrated range suit other recordings.
    """
    spectrograms = [y for y in layers if y.op is ops.spectrogram]
    if not spectrograms:
        return plan
    logarithms = [y for y in _logarithms_before_layers(layers) if not set(spectrograms).isdisjoint(ancestors([y]))]
    fronts = _fronts_of([*spectrograms, *logarithms], layers)
    features = {*spectrograms, *fronts.intersection(logarithms)}
    for y, layer in layers.items():
        core = layer.core
        computed = [x for x in core.inputs if x.depends_on_inputs]
        if computed and features.issuperset(computed) and not _has_learned_weights(core):
            features.add(y)
    nodes = fronts | features
    return _with_more(plan, graph, dict.fromkeys(nodes.intersection(layers), FLOAT_BITS), nodes)


def _has_learned_weights(core: Value) -> bool:
    if is_weighted_layer(core):
        return not is_fixed_basis(core.inputs[1])
    return core.op in (loop_begin, loop_end, ops.recurrent, fused_lstm)


def _logarithms_before_layers(layers: Layers) -> list[Value]:
    before_layers = ancestors(layer.core for layer in layers.values() if is_weighted_layer(layer.core))
    return [y for y in before_layers if y.op in (ops.log, ops.log1p) and y.depends_on_inputs]


def _fronts_of(values: Sequence[Value], layers: Layers) -> set[Value]:
    """Return each of the values with all that leads up to it, unless that is more than filters which make features."""
    nodes: set[Value] = set()
    for y in values:
        front = ancestors([y])
        if _is_spectrum(front, layers):
            nodes.update(front)
    return nodes


def _is_spectrum(nodes: Iterable[Value], layers: Layers) -> bool:
    """Whether the only weights among the nodes may be those of a Fourier transform and its bands."""
    weighted = [layers[x] for x in nodes if x in layers and is_weighted_layer(layers[x].core)]
    return len(weighted) <= _MAX_SPECTRUM_LAYERS and not any(layer.activation for layer in weighted)


def with_normalized_inputs_in_float(
    plan: Plan, graph: Graph, layers: Layers, statistics: Mapping[Value, Statistics]
) -> Plan:
    """Keep in float an input that the net shifts and scales first, if rounding it before that would lose a bit.

    The raw columns of a table or a sensor have offsets and scales of their own, and an integer input has one for all.
    """

    def range_of(x: Value) -> float:
        return float(statistics[x].highs.max(initial=0) - statistics[x].lows.min(initial=0))

    # For each value that only moves, shifts and scales an input: how large the input's whole range is in its units.
    spans = {x: range_of(x) for x in graph.inputs if x in statistics and x not in {*plan.pinned, *plan.integer_ports}}
    nodes: set[Value] = set()
    for y in graph.values():
        variables = [x for x in y.inputs if x.depends_on_inputs]
        if not variables or not all(x in spans for x in variables):
            continue
        span = max(spans[x] for x in variables)
        constant = next((x.data for x in y.inputs if x.data is not None), None)
        if y.op is ops.multiply and constant is not None:
            spans[y] = span * float(np.abs(constant).max())
        elif y.op in (*MOVEMENT_OPS, ops.concat) or (y.op in (ops.add, ops.subtract) and constant is not None):
            spans[y] = span
        if y in spans and y.op in ARITHMETIC_OPS and y in statistics and spans[y] > _MAX_RANGE_RATIO * range_of(y):
            nodes.update(ancestors([y]))
    return _with_more(plan, graph, dict.fromkeys(nodes.intersection(layers), FLOAT_BITS), nodes)


def _match_distance(y: Value) -> Value | None:
    """Return the difference of which `y` is the square or the absolute value."""
    is_square = y.op is ops.square or (y.op is ops.multiply and y.inputs[0] is y.inputs[1])
    if not (is_square or y.op is ops.absolute) or not y.depends_on_inputs:
        return None
    difference = skip_layout_changes(y.inputs[0])
    return difference if difference.op is ops.subtract else None


def with_named_layers_in_float(plan: Plan, graph: Graph, layers: Layers, patterns: Sequence[str]) -> Plan:
    """Keep the layers in float that the patterns of `keep_float` match, and the inputs and outputs of those."""
    candidates = {x: FusedLayer(x) for x in graph.inputs} | dict(layers)
    names = {y: _names_to_match(y, layer) for y, layer in candidates.items()}
    kept: set[Value] = set()
    for pattern in patterns:
        matches = [y for y in names if any(name == pattern or fnmatchcase(name, pattern) for name in names[y])]
        if not matches:
            known = dict.fromkeys(name_of(y, layer) for y, layer in candidates.items())
            raise InputError(
                f"keep_float has {pattern!r}, which matches no layer. {suggest_names(pattern, list(known))}"
            )
        kept.update(matches)
    # A node that only moves numbers takes the type of its neighbour, so that no rounding is left between the two.
    for y, layer in layers.items():
        if keeps_params(layer.core) and layer.core.inputs[0] in kept:
            kept.add(y)
    readers: dict[Value, list[Value]] = {}
    for y, layer in reversed(list(candidates.items())):
        is_passive = y in graph.inputs or keeps_params(layer.core)
        if is_passive and y in readers and kept.issuperset(readers[y]):
            kept.add(y)
        for x in layer.core.inputs:
            readers.setdefault(x, []).append(y)
    return _with_more(plan, graph, dict.fromkeys(kept.intersection(layers), FLOAT_BITS), kept)


def name_of(y: Value, layer: FusedLayer) -> str:
    """Return the name under which the report lists a layer or an input."""
    core = layer.core
    return (core.layer or y.name or core.op.name) if core.op else y.name


def _names_to_match(y: Value, layer: FusedLayer) -> set[str]:
    """Return the names of a layer, of its result and of its weights. A module also matches `module.*`."""
    constants = [x for x in (*layer.core.inputs, layer.bias) if x and x.data is not None]
    names = {name_of(y, layer), y.layer, y.name, *(x.name.removesuffix("_folded") for x in constants)} - {""}
    return names | {f"{name_of(y, layer)}."}


def rank_by_error(parts: Sequence[Suspects], noise_of: Callable[[Value], float]) -> list[Value]:
    """Return the values, the worst first. The error of a part is shared out by the noise of each value in itself."""
    squared_errors = {}
    for error, values in parts:
        noises = [noise_of(y) + 1e-12 for y in values]
        total = math.fsum(noises)
        squared_errors.update(
            {y: min(error, 1e6) ** 2 * noise / total for y, noise in zip(values, noises, strict=True)}
        )
    return sorted(squared_errors, key=squared_errors.__getitem__, reverse=True)
