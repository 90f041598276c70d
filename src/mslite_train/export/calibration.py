"""Quantizes the graph of an export.

It runs the model on the user's calibration samples, to find the range of each activation and to measure how far
quantizing moves the outputs. Those runs have the training sizes, and use static copies of the graph, so that they leave
no guards on it.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import Array, Graph, Op, Value
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.passes import quantization
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.loops import with_loops_unrolled
from mslite_train.errors import InputError, Option
from mslite_train.export.options import Options
from mslite_train.formats import msfile
from mslite_train.runtime.arrays import check_finite, match_to_inputs, to_input_dtype, to_input_shape
from mslite_train.runtime.interface import batch_first, batch_restored
from mslite_train.runtime.model import Model
from mslite_train.runtime.open_model import manifest_and_interface_of

_logger = logging.getLogger("mslite_train.export")
# The user is warned of an error above this share of an output's standard deviation, or of more changed answers.
_MAX_RELATIVE_ERROR = 0.15
_MAX_CHANGED_SHARE = 0.05


def quantize_graph(source: Graph, cleaned: Graph, options: Options) -> tuple[Graph, list[str]]:
    """Return `cleaned` quantized as the options say, and the texts that the user should be warned of.

    `source` is the graph before cleaning, with which the result is compared.
    """
    if not options.quantize:
        return cleaned, []
    if options.calibration is None:
        return quantization.with_int8_weights(cleaned), []
    source = _at_example_sizes(source)
    samples = _CalibrationSamples(source, options.calibration)
    if options.quantize == "full":
        ranges = samples.measure_ranges(cleaned)
        quantized = quantization.with_int8_activations(cleaned, ranges, plain_scales=options.plain_scales)
    else:
        quantized = quantization.with_int8_weights(cleaned)
    simulated = _at_example_sizes(quantization.with_simulated_quantization(quantized))
    return quantized, _report_errors(source, simulated, samples)


def _at_example_sizes(graph: Graph) -> Graph:
    """Return the graph in a form that the runtime can run: with static sizes, and without loops."""
    return with_loops_unrolled(with_static_sizes(graph, graph.dimensions.examples))


def _open_model(graph: Graph) -> Model:
    return Model(msfile.write(lower(graph)))


class _CalibrationSamples:
    """The user's `calibration=`, checked against the inputs of `graph`."""

    def __init__(self, graph: Graph, calibration: object) -> None:
        with _open_model(graph) as model:
            _, interface = manifest_and_interface_of(model)
        self._slots = interface.input_specs
        self._batch_size = batch_size_of(graph)
        self._arrays: list[Array] = []
        values = match_to_inputs(
            calibration if isinstance(calibration, tuple) else [calibration], self._slots, "calibration"
        )
        counts = set()
        for value, slot in zip(values, self._slots, strict=True):
            try:
                array = to_input_shape(as_array(value, slot), slot, any_batch_size=True)
                array = to_input_dtype(batch_first(array, slot.batch_axis), slot)
                check_finite(array, slot)
            except InputError as error:
                raise InputError(f"calibration takes an array of samples for each input. {error}") from None
            self._arrays.append(array)
            if slot.batch_axis is not None:
                counts.add(len(array))
        if len(counts) > 1 or 0 in counts:
            raise InputError(f"calibration needs samples, and as many for each input. Got {sorted(counts)}.")
        self.count = counts.pop() if counts else self._batch_size

    def run(self, graph: Graph) -> Iterator[tuple[Array, ...]]:
        """Yield the outputs of `graph` for each batch. The last batch is filled up with the first samples."""
        with _open_model(graph) as model:
            for start in range(0, self.count, self._batch_size):
                indices = np.arange(start, start + self._batch_size) % self.count
                batch = [
                    array if slot.batch_axis is None else batch_restored(array[indices], slot.batch_axis)
                    for array, slot in zip(self._arrays, self._slots, strict=True)
                ]
                outputs = model.predict(*batch)
                yield outputs if isinstance(outputs, tuple) else (outputs,)

    def measure_ranges(self, graph: Graph) -> quantization.Ranges:
        """Return the minimum and the maximum of each activation that gets quantized, over all samples and steps."""
        activations = quantization.values_to_calibrate(graph)
        graph = _at_example_sizes(replace(graph, outputs={str(index): x for index, x in enumerate(activations)}))

        def reduce_each(op: Op) -> Value:
            return ops.join([op(ops.view(x, -1), axes=(0,)) for x in graph.outputs.values()], 0)

        outputs = {"least": reduce_each(ops.reduce_min), "greatest": reduce_each(ops.reduce_max)}
        input_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
        range_graph = replace(graph, outputs=outputs, batch_axes=input_axes, batch_independent=False)
        minima, maxima = zip(*self.run(range_graph), strict=True)
        ranges = zip(np.min(minima, axis=0).tolist(), np.max(maxima, axis=0).tolist(), strict=True)
        return dict(zip(activations, ranges, strict=True))


@dataclass
class _OutputError:
    """Sums over the batches that compare one output before and after quantizing."""

    squared_error: float = 0.0
    sum_of_squares: float = 0.0
    total: float = 0.0
    value_count: int = 0
    # These count samples, and stay 0 unless the output has a score for each of several classes.
    changed_answers: int = 0
    answers: int = 0

    def add(self, expected: Array, got: Array) -> None:
        self.squared_error += np.square(got - expected).sum()
        self.sum_of_squares += np.square(expected).sum()
        self.total += expected.sum()
        self.value_count += expected.size
        if expected.ndim == 2 and expected.shape[1] > 1:
            self.changed_answers += int(np.count_nonzero(expected.argmax(1) != got.argmax(1)))
            self.answers += len(expected)

    @property
    def relative_error(self) -> float:
        """The root mean square error over the standard deviation, which has a floor for a nearly constant output."""
        squared_deviations = self.sum_of_squares - self.total**2 / self.value_count
        return float((self.squared_error / max(squared_deviations, 1e-4 * self.sum_of_squares, 1e-30)) ** 0.5)


def _report_errors(float_graph: Graph, simulated_graph: Graph, samples: _CalibrationSamples) -> list[str]:
    """Log how far quantizing has moved each output, and return a warning for each that moved much."""
    errors = {name: _OutputError() for name in float_graph.outputs}
    batches = zip(samples.run(float_graph), samples.run(simulated_graph), strict=True)
    for float_outputs, quantized_outputs in batches:
        for name, expected, got in zip(errors, float_outputs, quantized_outputs, strict=True):
            axis = float_graph.batch_axes.get(name)
            errors[name].add(_as_float_samples(expected, axis), _as_float_samples(got, axis))
    warning_texts = []
    for name, error in errors.items():
        text = (
            f"Quantizing moved the output {name!r} by {error.relative_error:.1%} of its standard deviation "
            f"on {samples.count} samples"
        )
        if error.answers:
            text += f", and changed which score is highest for {error.changed_answers / error.answers:.1%} of them"
        _logger.info("%s.", text)
        is_close = error.relative_error <= _MAX_RELATIVE_ERROR  # This is false for NaN.
        if not is_close or error.changed_answers > _MAX_CHANGED_SHARE * error.answers + 1:
            warning_texts.append(
                f"{text}. Measure its accuracy. "
                f"Typical samples help, and {Option.QUANTIZE_WEIGHTS} moves it less than 'full'."
            )
    return warning_texts


def _as_float_samples(output: Array, batch_axis: int | None) -> Array:
    return np.atleast_1d(batch_first(output, batch_axis)).astype(float)
