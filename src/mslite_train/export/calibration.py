"""Runs graphs on the user's calibration samples, and measures their activations.

Those runs use static copies of the graph, so that they leave no guards on it. Samples that are read on demand, as a
dataset's are, never have to fit in memory together.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.ir import Array, Graph, Shape, Value, rebuild, rewrite
from mslite_train.compiler.ir.sizes import Binding, example_of
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.loops import with_loops_unrolled
from mslite_train.compiler.passes.ranges import Statistics, measured_value
from mslite_train.errors import InputError
from mslite_train.export.stages import run_in_stages
from mslite_train.formats.msfile.enums import DTYPES
from mslite_train.runtime.arrays import (
    InputSpec,
    TensorInfo,
    check_finite,
    match_to_inputs,
    to_input_dtype,
    to_input_shape,
)
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.system.lazy_samples import lazy_samples

_REDUCTIONS = {"lows": ops.reduce_min, "highs": ops.reduce_max, "means": ops.reduce_mean, "squares": ops.reduce_mean}
_BATCH_INPUT_SIZE = 2**19  # Large samples run in smaller batches than they train in, with about so many numbers.
_MAX_KEPT_INPUT_SIZE = 2**22  # Samples with more numbers than this in all are read and converted for each run.
_MAX_KEPT_EXTREMES = 2**23  # Beyond this many, several samples share their minima and their maxima.
# A glitch is this many times as large as the usual peak. Few samples have one, and few of those samples' readings.
_GLITCH_RATIO = 4
_MAX_GLITCH_SHARE_OF_READINGS = 0.05
_MAX_GLITCH_SHARE_OF_SAMPLES = 0.02
_MIN_SAMPLES_FOR_GLITCHES = 32
_CLIPPED_GLITCH_RATIO = 2  # A clipped glitch still stands out, in case it is an event that the net should detect.


def at_example_sizes(graph: Graph) -> Graph:
    """Return the graph in a form that the runtime can run: with static sizes, and without loops."""
    return with_loops_unrolled(with_static_sizes(graph, graph.dimensions.examples))


def _sizes_for_runs(graph: Graph) -> Binding:
    """Return the training sizes, with a smaller batch if samples are large. That takes less memory, and less time."""
    sizes = graph.dimensions.examples
    batch = str(batch_size_of(graph))
    if batch not in sizes or not graph.batch_independent:
        return sizes
    input_size = sum(example_of(x.size) for x in graph.inputs) // sizes[batch]
    smaller = sizes | {batch: min(max(_BATCH_INPUT_SIZE // max(input_size, 1), 2), sizes[batch])}
    return smaller if all(guard.holds(smaller) for guard in graph.dimensions.guards) else sizes


def _input_specs(graph: Graph) -> list[InputSpec]:
    file = lower(graph)

    def describe(indices: Sequence[int]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(x.name, x.shape, DTYPES[x.type]) for x in (file.tensors[index] for index in indices))

    inputs = describe(file.inputs)
    return Interface(file, manifest_of(file), inputs, describe(file.outputs), range(len(inputs))).input_specs


class CalibrationSamples:
    """The user's `calibration=`, checked against the inputs of `graph`."""

    def __init__(self, graph: Graph, calibration: object) -> None:
        self._sizes = _sizes_for_runs(graph)
        graph = self.runnable(graph)
        self._slots = _input_specs(graph)
        self.batch_size = batch_size_of(graph)
        self.arrays: list[Array] = []
        values = match_to_inputs(
            calibration if isinstance(calibration, tuple) else [calibration], self._slots, "calibration"
        )
        counts = set()
        for value, slot in zip(values, self._slots, strict=True):
            try:
                array = to_input_shape(as_array(value, slot), slot, any_batch_size=True)
                array = _checked_samples(array, slot)
            except InputError as error:
                raise InputError(f"calibration takes an array of samples for each input. {error}") from None
            self.arrays.append(array)
            if slot.batch_axis is not None:
                counts.add(len(array))
        if len(counts) > 1 or 0 in counts:
            raise InputError(f"calibration needs samples, and as many for each input. Got {sorted(counts)}.")
        self.count = counts.pop() if counts else self.batch_size

    def runnable(self, graph: Graph) -> Graph:
        """Return the graph as these samples run it: with static sizes, and without loops."""
        sizes = {name: self._sizes.get(name, size) for name, size in graph.dimensions.examples.items()}
        return with_loops_unrolled(with_static_sizes(graph, sizes))

    def run(self, graph: Graph, inputs: Iterable[Sequence[Array]] | None = None) -> Iterator[tuple[Array, ...]]:
        """Yield the outputs of `graph` for each batch of the samples, or for each of those `inputs`."""
        return run_in_stages(lower(self.runnable(graph)), self._batches() if inputs is None else inputs)

    def _batches(self) -> Iterator[list[Array]]:
        """The last batch is filled up with the first samples."""
        return map(self._batch_at, range(0, self.count, self.batch_size))

    def _batch_at(self, start: int) -> list[Array]:
        indices = np.arange(start, start + self.batch_size) % self.count
        return [
            array if slot.batch_axis is None else batch_restored(array[indices], slot.batch_axis)
            for array, slot in zip(self.arrays, self._slots, strict=True)
        ]

    def subset(self, count: int) -> CalibrationSamples:
        """Return at most `count` of the samples, evenly spaced."""
        subset = copy.copy(self)
        subset.count = min(count, self.count)
        indices = np.arange(subset.count) * self.count // subset.count
        subset.arrays = [
            array if slot.batch_axis is None else array[indices]
            for array, slot in zip(self.arrays, self._slots, strict=True)
        ]
        return subset

    def clip_glitches(self) -> list[str]:
        """Clip single readings that lie far beyond all others, and return a warning for each input that has some."""
        warning_texts = []
        for position, (array, slot) in enumerate(zip(self.arrays, self._slots, strict=True)):
            if array.dtype.kind != "f" or slot.batch_axis is None or not array.size:
                continue
            peaks = np.concatenate([np.abs(block).reshape(len(block), -1).max(1) for block in blocks_of(array)])
            if limit := _glitch_limit(array, peaks):
                self.arrays[position] = mapped_samples(array, partial(np.clip, a_min=-limit, a_max=limit))
                warning_texts.append(
                    f"{slot} reaches {peaks.max():g} in calibration sample {peaks.argmax()}, far beyond nearly all "
                    f"readings. That is taken for a glitch, so the export's ranges hold readings up to {limit:.3g}. "
                    "If such readings matter, calibrate with more samples that have them."
                )
        return warning_texts

    def measure(self, graph: Graph) -> dict[Value, Statistics]:
        """Return the statistics of each input and layer that has floats, over all samples and all steps of loops."""
        layers = {x: FusedLayer(x) for x in graph.inputs} | fuse_layers(graph)
        measured = {y: measured_value(y, layer) for y, layer in layers.items() if y.dtype.kind == "f"}
        if not measured:
            return {}
        wanted = [*measured.values(), *measured]
        graph = self.runnable(replace(graph, outputs={str(index): x for index, x in enumerate(wanted)}))
        static = list(graph.outputs.values())
        before_relu, results = static[: len(measured)], static[len(measured) :]
        outputs = self._reduced(
            graph, {"lows": before_relu, "highs": before_relu, "means": results, "squares": results}
        )
        input_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
        collected = self._collect(replace(graph, outputs=outputs, batch_axes=input_axes, batch_independent=False))
        statistics = {}
        for y, lows, highs, means, squares in zip(
            measured, *(_split(rows, map(self._block_shape, results)) for rows in collected), strict=True
        ):
            with np.errstate(invalid="ignore"):  # The quantizer names a value that is not finite.
                variances = np.maximum(squares.mean(0) - np.square(means.mean(0)), 0)
                statistics[y] = Statistics(lows, highs, means.mean(0), variances)
        return statistics

    def _block_shape(self, x: Value) -> Shape:
        """Return its samples, positions and channels. It counts as one sample if it does not start with the batch."""
        samples = self.batch_size if x.rank > 1 and x.shape[0] == self.batch_size else 1
        channels = x.shape[-1] if x.rank else 1
        return samples, x.size // (samples * channels), channels

    def _reduced(self, graph: Graph, wanted: Mapping[str, Sequence[Value]]) -> dict[str, Value]:
        """Return for each of `_REDUCTIONS` one vector, with the values that it is `wanted` for, reduced over positions.

        Nodes run in the order in which they are made. So the graph is built again with each reduction right after its
        value, whose memory can then be used again.
        """
        parts: dict[Value, dict[str, Value]] = {}
        wanted_sets = {name: set(values) for name, values in wanted.items()}

        def reduce(old: Value, new: Value) -> Value:
            parts[old] = {}
            for name in (name for name, values in wanted_sets.items() if old in values):
                block = ops.view(new, *self._block_shape(old))
                block = block * block if name == "squares" else block
                parts[old][name] = ops.view(_REDUCTIONS[name](block, axes=(1,)) if block.shape[1] > 1 else block, -1)
            return new

        for x in graph.values():
            if not x.op:
                reduce(x, x)
        rewrite(graph, lambda y, inputs: reduce(y, rebuild(y, inputs)))
        return {name: ops.join([parts[x][name] for x in values], 0) for name, values in wanted.items()}

    def _collect(self, graph: Graph) -> tuple[Array, ...]:
        """Run the graph of `measure`. Return its two extremes with a row for each batch, and its two means with one."""
        size = graph.outputs["lows"].size
        batch_count = -(-self.count // self.batch_size)
        row_count = min(batch_count, max(_MAX_KEPT_EXTREMES // size, 1))
        lows = np.full((row_count, size), np.inf, np.float32)
        highs = -lows
        means = np.zeros((2, 1, size))
        for index, (low, high, *batch_means) in enumerate(run_in_stages(lower(graph), self._batches())):
            row = index % row_count
            lows[row] = np.minimum(lows[row], low)
            highs[row] = np.maximum(highs[row], high)
            with np.errstate(invalid="ignore"):
                means[:, 0] += batch_means
        return lows, highs, *(means / batch_count)


def _split(rows: Array, block_shapes: Iterable[Shape]) -> Iterator[Array]:
    """Take apart the joined reductions of several blocks. Yield the results of each, by sample and channel."""
    start = 0
    for samples, _, channels in block_shapes:
        yield rows[:, start : start + samples * channels].reshape(-1, channels)
        start += samples * channels


def blocks_of(samples: Array) -> Iterator[Array]:
    """Yield the samples in parts that take little memory."""
    count = max(_BATCH_INPUT_SIZE * len(samples) // max(samples.size, 1), 1)
    return (samples[start : start + count] for start in range(0, len(samples), count))


def mapped_samples(samples: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function that treats each sample alone. For many samples, that waits until they are asked for."""
    if samples.size <= _MAX_KEPT_INPUT_SIZE:
        return function(np.asarray(samples))
    first = function(samples[:1])
    shape = (len(samples), *first.shape[1:])
    return lazy_samples(lambda positions: function(samples[positions]), shape, first.dtype, is_slow=False)


def _checked_samples(array: Array, slot: InputSpec) -> Array:
    """Return the samples in the input's type, with their batch axis first."""
    if slot.batch_axis != 0 or array.size <= _MAX_KEPT_INPUT_SIZE:
        array = to_input_dtype(batch_first(np.asarray(array), slot.batch_axis), slot)
        check_finite(array, slot)
        return array
    start = 0
    for block in blocks_of(array):
        positions = range(start, start + len(block))
        check_finite(to_input_dtype(block, slot, positions), slot, positions)
        start = positions.stop
    return mapped_samples(array, lambda samples: to_input_dtype(samples, slot))


def _glitch_limit(samples: Array, peaks: Array) -> float | None:
    """Return the magnitude to which the glitches are clipped, or None if there are none. `peaks` has each sample's."""
    if len(samples) < _MIN_SAMPLES_FOR_GLITCHES:
        return None
    usual_peak = float(np.sort(peaks)[-1 - max(int(len(peaks) * _MAX_GLITCH_SHARE_OF_SAMPLES), 1)])
    if not 0 < usual_peak < peaks.max() / _GLITCH_RATIO:
        return None
    suspects = samples[np.flatnonzero(peaks > usual_peak)]
    rows = suspects.reshape(len(suspects), -1)
    unusual_counts = np.count_nonzero(np.abs(rows) > usual_peak, axis=1)
    if unusual_counts.max() > max(rows.shape[1] * _MAX_GLITCH_SHARE_OF_READINGS, 1):  # That sample is simply loud.
        return None
    return _CLIPPED_GLITCH_RATIO * usual_peak
