"""Quantizes the graph of an export, for every format.

For integer activations it equalizes the channels, chooses the ranges, and measures the error on the calibration
samples. If a few values cause most of that, it gives their layers more bits.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.frozen_weights import is_fixed_basis
from mslite_train.compiler.ir import Graph, QuantParams, Value
from mslite_train.compiler.ir.sizes import example_of
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.equalization import with_channels_equalized
from mslite_train.compiler.passes.fixed_quantization import with_fixed_quantization
from mslite_train.compiler.passes.folding import ConstantCache, is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.loops import loop_end
from mslite_train.compiler.passes.quantization import (
    FLOAT_BITS,
    Plan,
    Quantized,
    graph_of_mean_errors,
    keeps_params,
    with_integer_activations,
    with_simulated_quantization,
)
from mslite_train.compiler.passes.quantized_weights import with_int8_weights
from mslite_train.compiler.passes.ranges import Statistics, choose_ranges
from mslite_train.compiler.passes.rounding import is_int8_rounding
from mslite_train.errors import InputError, Option
from mslite_train.export import anomalies, widening
from mslite_train.export.calibration import CalibrationSamples
from mslite_train.export.options import Options
from mslite_train.export.report import Comparison, Drift, Report
from mslite_train.export.trials import Trials

_logger = logging.getLogger("mslite_train.export")
_WORST_LAYER_COUNT = 10
# A trial runs on as many samples as have this many activations in all, within these limits.
_ACTIVATIONS_PER_TRIAL = 10**8
_TRIAL_SAMPLES = (8, 128)
_SEARCH_FOR_THE_REPORT = widening.Search(max_trials=16)
_SEARCH_OF_LARGE_NETS = widening.Search(max_trials=200, serious_error=0.12, notable_error=0.012, notable_share=0.01)
_MEAN_ERROR_SAMPLES = 64
_INT16_TOLERANCE = 1.25  # Int16 is preferred to float32 if its error is at most this many times as large.
# A larger net is for LiteRT, whose int16 kernels are many times slower than its float ones. It gets float32 for less
# than `_FEW_LAYERS` of its layers with weights. Int16 is preferred more strongly for any others that need it.
_MAX_MICROCONTROLLER_ACTIVATIONS = 2 * 10**6
_FEW_LAYERS = 0.1
_INT16_TOLERANCE_OF_LARGE_NETS = 2
_USEFUL_WIDENING = 0.9  # Widening has to bring the error below this share.
_PIN_TOLERANCE = 2  # By so many of its steps may an output exceed the source's range, and still keep that.


def quantize_graph(source: Graph, cleaned: Graph, options: Options) -> tuple[Graph, Report]:
    """Return `cleaned` quantized as the options say, and how that compares with `source`, the graph before cleaning."""
    if options.threshold is None or not options.quantize:
        return _quantize(source, cleaned, options)
    quantized, report = _quantize(source, cleaned, anomalies.comparing_verdicts(source, options))
    anomalies.check_threshold_holds(quantized, report)
    return quantized, report


def _quantize(source: Graph, cleaned: Graph, options: Options) -> tuple[Graph, Report]:
    if any(map(is_int8_rounding, cleaned.values())):
        return _quantize_as_trained(source, cleaned, options)
    if not options.quantize:
        return cleaned, Report()
    if options.calibration is None:
        if options.activation_bits:
            option = Option.QUANTIZE_FULL if options.quantize == "full" else "Int16"
            raise InputError(f"{option} needs {Option.CALIBRATION} with typical inputs, such as 200 training samples.")
        return with_int8_weights(cleaned, is_fixed_basis), Report()
    if options.is_trial and options.activation_bits:
        return quantize_without_measuring(source, cleaned, options), Report()
    samples = CalibrationSamples(source, options.calibration)
    comparison = Comparison(source, samples, options.classifiers)
    if not options.activation_bits:
        quantized = with_int8_weights(cleaned, is_fixed_basis)
        return quantized, comparison.drift_of(with_simulated_quantization(quantized)).to_report("Measure its accuracy.")
    glitch_warnings = samples.clip_glitches()
    quantized, report = _ActivationQuantizer(cleaned, samples, comparison, options).run()
    return quantized, replace(report, warnings=[*glitch_warnings, *report.warnings])


def _quantize_as_trained(source: Graph, cleaned: Graph, options: Options) -> tuple[Graph, Report]:
    """Quantize a graph that rounds to int8 already. Samples then only serve the report."""
    if options.keep_float:
        raise InputError(
            f"The model has its own int8 ranges, and its layers count on them. Leave out {Option.KEEP_FLOAT}."
        )
    has_integer_ports = options.activation_bits or _replaces_quantized_source(options)
    quantized = with_fixed_quantization(cleaned, float_ports=not has_integer_ports)
    if options.calibration is None:
        return quantized, Report()
    comparison = Comparison(source, CalibrationSamples(source, options.calibration), options.classifiers)
    return quantized, comparison.drift_of(with_simulated_quantization(quantized)).to_report("Measure its accuracy.")


def quantize_without_measuring(source: Graph, cleaned: Graph, options: Options) -> Graph:
    """Return the graph of `quantize_graph`, but measure no error, since training is about to change that."""
    samples = CalibrationSamples(source, options.calibration)
    if options.is_trial:  # Its ranges are thrown away.
        samples = samples.subset(samples.batch_size)
    samples.clip_glitches()
    return _ActivationQuantizer(cleaned, samples, Comparison(source, samples, {}), options).without_widening()


def _pinned_ports(options: Options) -> dict[str, QuantParams]:
    """Return the parameters that inputs and outputs are to have, by name."""
    return {name: params for name, port in options.ports.items() if (params := port.signed_params)}


def _replaces_quantized_source(options: Options) -> bool:
    """Whether the export takes the place of an integer file, whose firmware may have only that file's operators."""
    return bool(options.source and options.source.quantized_ports)


class _ActivationQuantizer:
    """The steps for one export. Its values are those of the equalized float graph."""

    def __init__(self, graph: Graph, samples: CalibrationSamples, comparison: Comparison, options: Options) -> None:
        self._options = options
        self._comparison = comparison
        self._samples = samples
        self._cache: ConstantCache = {}
        self._statistics: Mapping[Value, Statistics] = samples.measure(graph)
        may_add_operators = options.activation_bits == 8 and not _replaces_quantized_source(options)
        for of_gates in (True, False):
            graph, statistics = with_channels_equalized(
                graph, self._statistics, samples.count, of_gates=of_gates, may_add_operators=may_add_operators
            )
            self._statistics = samples.measure(graph) if statistics is None else statistics
        self._graph = graph
        self._layers = fuse_layers(self._graph)
        self._has_loops = any(y.op is loop_end for y in self._layers)
        self._may_widen = options.keep_float is None and not _replaces_quantized_source(options)

    def run(self) -> tuple[Graph, Report]:
        """Quantize all layers. If the error is large, try wider layers and corrected biases, and keep the better."""
        plan = self._first_plan()
        quantized = self._quantize(plan)
        drift = self._comparison.drift_of(with_simulated_quantization(quantized.graph))
        rounded = [y for y in (*self._graph.inputs, *self._layers) if y in quantized.roundings and y not in plan.pinned]
        culprits: list[widening.Suspects] = []
        others = [widening.Suspects(1, rounded)]
        if drift.error() > widening.MAX_ERROR_OF_A_VALUE:
            trials = Trials(self._graph, self._comparison.on_subset(self._trial_size()), drift)
            culprits, others = self._find_culprits(rounded, quantized, trials)
            better_plan = self._widen(plan, quantized, culprits, trials) if culprits and self._may_widen else plan
            better = self._quantize(self._with_mean_errors(better_plan))
            better_drift = self._comparison.drift_of(with_simulated_quantization(better.graph))
            if better_drift.error() < (1 if better_plan is plan else _USEFUL_WIDENING) * drift.error():
                quantized, drift = better, better_drift
        ranking = widening.rank_by_error([*culprits, *others], lambda y: self._own_noise(y, plan))
        return quantized.graph, self._report(quantized, drift, ranking)

    def without_widening(self) -> Graph:
        return self._quantize(self._first_plan()).graph

    def _quantize(self, plan: Plan) -> Quantized:
        return with_integer_activations(self._graph, plan, self._cache)

    def _first_plan(self) -> Plan:
        options, graph = self._options, self._graph
        plan = Plan(
            ranges={},
            bits=options.activation_bits,
            pinned=self._pinned_values(),
            input_means={x: seen.means for x, seen in self._statistics.items()},
            per_tensor_dense=options.plain_scales,
        )
        plan = self._with_port_types(plan)
        if plan.bits == 16 and options.format == "c":  # Its only integer entry is for int8.
            plan = replace(plan, float_ports={*graph.inputs, *graph.outputs.values()})
        plan = widening.with_spectrograms_in_float(plan, graph, self._layers)
        if options.keep_float:
            plan = widening.with_named_layers_in_float(plan, graph, self._layers, options.keep_float)
        if self._may_widen or (options.keep_float and options.threshold is not None):
            plan = widening.with_distances_in_float(plan, graph, self._layers)
        if self._may_widen:
            plan = widening.with_normalized_inputs_in_float(plan, graph, self._layers, self._statistics)
            plan = widening.with_log_features_in_float(plan, graph, self._layers)
        return replace(plan, ranges=choose_ranges(graph, self._statistics, float_nodes=plan.wider_layers))

    def _with_port_types(self, plan: Plan) -> Plan:
        """A port whose integers have other bits than the activations is a float within the graph."""
        types = self._options.ports
        values = {x.name: x for x in self._graph.inputs} | dict(self._graph.outputs)
        ports = {x: types[name] for name, x in values.items() if name in types and x.dtype.kind == "f"}
        integer_ports = {
            x for x, port in ports.items() if 8 * port.dtype.itemsize == plan.bits and port.dtype.kind != "f"
        }
        return replace(plan, float_ports=ports.keys() - integer_ports, integer_ports=integer_ports)

    def _pinned_values(self) -> dict[Value, QuantParams]:
        """Return the prescribed parameters of the inputs, and of each output whose numbers fit them."""
        ports = _pinned_ports(self._options)
        ports = {name: params for name, params in ports.items() if params.bits == self._options.activation_bits}
        pinned = {x: ports[x.name] for x in self._graph.inputs if x.name in ports}
        for name, y in self._graph.outputs.items():
            if name in ports and y in self._statistics and self._fits(y, ports[name]):
                while y in self._layers and keeps_params(y):  # Its layer then writes it with those parameters.
                    pinned[y] = ports[name]
                    y = y.inputs[0]
                pinned.setdefault(y, ports[name])
        return pinned

    def _fits(self, y: Value, params: QuantParams) -> bool:
        extremes = np.array([self._statistics[y].lows.min(), self._statistics[y].highs.max()])
        activation = self._layers.get(y, FusedLayer(y)).activation
        if activation and activation.compute:
            extremes = activation.compute(extremes)
        low, high = extremes / params.scale
        least, greatest = params.centred_limits
        return bool(least - _PIN_TOLERANCE <= low and high <= greatest + _PIN_TOLERANCE)

    def _activation_count(self) -> int:
        """Return how many numbers the layers compute for one sample."""
        return max(sum(example_of(y.size) for y in self._statistics) // example_of(batch_size_of(self._graph)), 1)

    def _is_large(self) -> bool:
        return self._activation_count() > _MAX_MICROCONTROLLER_ACTIVATIONS

    def _trial_size(self) -> int:
        return int(np.clip(_ACTIVATIONS_PER_TRIAL // self._activation_count(), *_TRIAL_SAMPLES))

    def _find_culprits(
        self, rounded: Sequence[Value], quantized: Quantized, trials: Trials
    ) -> tuple[list[widening.Suspects], list[widening.Suspects]]:
        def error_of(values: Sequence[Value]) -> float:
            return trials.error_with({y: quantized.roundings[y] for y in values})

        if not self._may_widen:
            search = _SEARCH_FOR_THE_REPORT
        elif self._is_large():
            search = _SEARCH_OF_LARGE_NETS
        else:
            search = widening.Search()
        return widening.find_culprits(rounded, error_of(rounded), error_of, search)

    def _widen(self, plan: Plan, base: Quantized, culprits: Sequence[widening.Suspects], trials: Trials) -> Plan:
        """Give the culprits more bits: int16 if that is about as good as float32, and suits the format and the net."""
        tolerance = _INT16_TOLERANCE
        floats: list[widening.Suspects] = []
        if self._is_large():
            floats = self._few_for_float(plan, base, culprits)
            culprits = [part for part in culprits if part not in floats and part.error > widening.MAX_ERROR_OF_A_VALUE]
            tolerance = _INT16_TOLERANCE_OF_LARGE_NETS
        in_float = self._widened(plan, base, [*culprits, *floats], FLOAT_BITS)
        if not culprits or plan.bits == 16 or self._options.format not in ("tflite", "c") or self._has_loops:
            return in_float
        in_int16 = self._widened(self._widened(plan, base, culprits, 16), base, floats, FLOAT_BITS)
        int16_error, float_error = (
            trials.error_of(with_simulated_quantization(self._quantize(each).graph)) for each in (in_int16, in_float)
        )
        return in_int16 if int16_error <= tolerance * float_error else in_float

    def _few_for_float(
        self, plan: Plan, base: Quantized, culprits: Sequence[widening.Suspects]
    ) -> list[widening.Suspects]:
        """Return the worst culprits that leave nearly all layers with weights in integers.

        A small error is no reason to change the type of an input or an output.
        """
        weighted = {y for y, layer in self._layers.items() if is_weighted_layer(layer.core)}
        chosen: list[widening.Suspects] = []
        for part in sorted(culprits, key=lambda part: -part.error):
            changes_ports = self._widened(plan, base, [part], FLOAT_BITS).float_ports != plan.float_ports
            if changes_ports and part.error <= widening.MAX_ERROR_OF_A_VALUE:
                continue
            float_layers = self._widened(plan, base, [*chosen, part], FLOAT_BITS).wider_layers
            if len(weighted.intersection(float_layers)) < _FEW_LAYERS * len(weighted):
                chosen.append(part)
        return chosen

    def _widened(self, plan: Plan, base: Quantized, parts: Sequence[widening.Suspects], bits: int) -> Plan:
        values = [y for part in parts for y in part.values]
        return widening.with_wider_values(plan, self._graph, self._layers, base, values, bits)

    def _with_mean_errors(self, plan: Plan) -> Plan:
        """Measure how rounding the activations shifts each layer's channels, so that its bias can undo that."""
        if self._has_loops:
            return plan
        graph, layers = graph_of_mean_errors(self._graph, self._quantize(plan).roundings)
        if not layers:
            return plan
        batch_means = [
            [error.reshape(-1, error.shape[-1]).mean(0) for error in errors]
            for errors in self._samples.subset(_MEAN_ERROR_SAMPLES).run(graph)
        ]
        means = (np.mean(each, 0) for each in zip(*batch_means, strict=True))
        return replace(plan, mean_errors={y: x for y, x in zip(layers, means, strict=True) if np.isfinite(x).all()})

    def _own_noise(self, y: Value, plan: Plan) -> float:
        """Return the mean square of the step of `y`, measured in the ranges of its channels."""
        seen = self._statistics[y]
        low, high = plan.ranges[8][y]
        with np.errstate(invalid="ignore"):
            spans = seen.highs.max(0).clip(low, high) - seen.lows.min(0).clip(low, high)
        live_spans = spans[spans > 0].astype(float)
        return float(np.minimum(np.square((high - low) / 255 / live_spans), 1).mean()) if live_spans.size else 0.0

    def _name(self, y: Value) -> str:
        return widening.name_of(y, self._layers.get(y, FusedLayer(y)))

    def _report(self, quantized: Quantized, drift: Drift, ranking: Sequence[Value]) -> Report:
        """A value's rounding is listed under the layer that writes it and those that read it, since all must widen."""
        asked_bits = self._options.activation_bits
        wider = {self._name(y): bits for y, bits in quantized.layer_bits.items() if bits > asked_bits}
        worst: dict[str, None] = {}
        for value in ranking:
            if len(worst) >= _WORST_LAYER_COUNT:
                break
            _, touching = widening.layers_around([value], self._layers)
            worst |= dict.fromkeys(self._name(y) for y in touching if quantized.layer_bits.get(y) == asked_bits)
        worst_layers = list(worst)[:_WORST_LAYER_COUNT]
        advice = f"Measure its accuracy. Typical samples help, and {Option.QUANTIZE_WEIGHTS} moves it less."
        if worst_layers:
            advice += (
                f" So does {Option.KEEP_FLOAT} for the layers that lose the most: {format_items(worst_layers[:4])}."
            )
        report = drift.to_report(advice)
        for bits, kind in ((16, "int16"), (FLOAT_BITS, "float32")):
            if names := [name for name in wider if wider[name] == bits]:
                _logger.info("These layers compute in %s: %s.", kind, format_items(names))
        return replace(report, worst_layers=worst_layers, widened=list(wider))
