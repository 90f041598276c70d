"""The report that `export` returns, and the comparison of a quantized graph with the float one that fills it."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mslite_train.compiler.ir import Array, Graph
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output
from mslite_train.compiler.passes.state import own_outputs
from mslite_train.export.calibration import CalibrationSamples
from mslite_train.formats.msfile.manifest import Classifier

_logger = logging.getLogger("mslite_train.export")
# The user is warned of an error above this share of an output's spread, or of more changed answers.
_MAX_RELATIVE_ERROR = 0.15
_MAX_CHANGED_SHARE = 0.05
_MAX_KEPT_OUTPUTS = 2**23
_MAX_PART_SIZE = 2**16  # Comparing takes some twenty times an output's memory, so a large one is compared in parts.
_MIN_COLUMN_SIZE = 16  # Fewer numbers do not tell a column's spread.
_MIN_NONZERO_SHARE = 0.25  # Nor do those of a column that is mostly zero, as after a ReLU.
_MIN_SPREAD = 0.01  # A nearly constant column is judged against this share of its size.


@dataclass(frozen=True)
class Report:
    """What quantizing did to an export, as measured on the calibration samples. It is empty without those.

    `changed_answers` is the share of a classifier's answers that differ from the float model's, and None for any other
    model. `errors` has each output's RMS error, as a share of its columns' standard deviations. `worst_layers` names
    the integer layers that lose the most, the worst first. `widened` names those that have more bits than was asked.
    """

    changed_answers: float | None = None
    errors: dict[str, float] = field(default_factory=dict)
    worst_layers: list[str] = field(default_factory=list)
    widened: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _Columns:
    """Sums for each index along some axes of an output, over all its other axes and over the batches."""

    def __init__(self, summed_axes: tuple[int, ...]) -> None:
        self._summed_axes = summed_axes
        self.count = 0
        self._sums: Array | float = 0.0

    def add(self, terms: Array) -> None:
        """Add a stack of arrays that have the output's shape."""
        sums = terms.sum(tuple(axis + 1 for axis in self._summed_axes))
        self.count += terms.size // sums.size
        self._sums = self._sums + sums.reshape(len(terms), -1)

    @property
    def means(self) -> Array:
        return np.asarray(self._sums / self.count)


class _OutputDrift:
    """Compares one output before and after quantizing. Its columns are the indices along any axis but the batch's."""

    def __init__(self, graph: Graph, name: str, classifier: Classifier | None) -> None:
        output = graph.outputs[name]
        info = analyze_output(output)
        has_probabilities = info.kind is OutputKind.PROBABILITIES
        if not classifier and has_probabilities and info.class_axis is not None:
            classifier = Classifier(info.class_axis, has_probabilities=True)
        if classifier and (classifier.axis or 0) >= output.rank:
            classifier = None
        self.classifier = classifier
        self.batch_axis = graph.batch_axes.get(name)
        self.changed_answers = 0
        self.answers = 0
        axes = tuple(range(output.rank))
        self.whole = _Columns(axes)
        # Probabilities share one scale. That of a class which hardly occurs may well be rounded to 0.
        column_axes = [] if has_probabilities else [axis for axis in axes if axis != self.batch_axis]
        if classifier and classifier.axis is not None:
            column_axes = [axis for axis in column_axes if axis == classifier.axis]
        self.by_axis = [_Columns(axes[:axis] + axes[axis + 1 :]) for axis in column_axes if output.shape[axis] > 1]
        self._divisible_axes = set(axes).difference(column_axes, [classifier and classifier.axis])

    def add(self, expected: Array, got: Array) -> None:
        if not expected.size:
            return
        longest = max(self._divisible_axes, key=expected.shape.__getitem__, default=None)
        if expected.size > _MAX_PART_SIZE and longest is not None and expected.shape[longest] > 1:
            for halves in zip(np.array_split(expected, 2, longest), np.array_split(got, 2, longest), strict=True):
                self.add(*halves)
            return
        expected = expected.astype(float)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(got == expected, 0, got - expected)
            finite = np.where(np.isinf(expected), 0, expected)  # A mask has no part in the spread.
            terms = np.stack([np.square(errors), finite, np.square(finite), finite != 0])
            for columns in (self.whole, *self.by_axis):
                columns.add(terms)
        if self.classifier:
            is_changed = _answers(expected, self.classifier) != _answers(got, self.classifier)
            self.changed_answers += int(np.count_nonzero(is_changed))
            self.answers += is_changed.size

    def relative_error(self, spreads_of: _OutputDrift) -> float:
        """Return the RMS error over the standard deviation: of the worst column, or of a classifier's typical one."""
        if not self.whole.count:
            return 0.0
        whole_variance = _variances(spreads_of.whole)
        squares = [self.whole.means[0] / whole_variance]
        for columns, reference in zip(self.by_axis, spreads_of.by_axis, strict=True):
            if reference.count >= _MIN_COLUMN_SIZE:
                variances = np.where(reference.means[3] < _MIN_NONZERO_SHARE, whole_variance, _variances(reference))
                ratios = columns.means[0] / variances
                squares.append(np.minimum(ratios, 1).mean(keepdims=True) if self.classifier else ratios)
        return float(np.sqrt(np.nan_to_num(np.concatenate(squares), nan=np.inf, posinf=np.inf).max()))


def _variances(columns: _Columns) -> Array:
    _, mean, mean_square, _ = columns.means
    return np.asarray(np.maximum(mean_square - np.square(mean), _MIN_SPREAD**2 * mean_square) + 1e-30)


def _answers(scores: Array, classifier: Classifier) -> Array:
    if classifier.axis is not None:
        return np.asarray(scores.argmax(classifier.axis))
    return scores > classifier.threshold


class Drift:
    """How far the outputs of one graph are from those of the float graph."""

    def __init__(self, outputs: Mapping[str, _OutputDrift], sample_count: int) -> None:
        self.outputs = outputs
        self._sample_count = sample_count

    def error(self, spreads_of: Drift | None = None) -> float:
        """Return the relative error of the worst output. A comparison on more samples may supply the spreads."""
        references = (spreads_of or self).outputs
        return max(output.relative_error(references[name]) for name, output in self.outputs.items())

    def to_report(self, advice: str) -> Report:
        """Log how far each output has moved. The report has a warning, with `advice`, for each that moved much."""
        errors = {name: output.relative_error(output) for name, output in self.outputs.items()}
        shares, warning_texts = [], []
        for name, output in self.outputs.items():
            text = (
                f"Quantizing moved the output {name!r} by {errors[name]:.1%} of its standard deviation "
                f"on {self._sample_count} samples"
            )
            if output.answers:
                shares.append(output.changed_answers / output.answers)
                text += f", and changed {shares[-1]:.1%} of its answers"
            _logger.info("%s.", text)
            if errors[name] > _MAX_RELATIVE_ERROR or output.changed_answers > _MAX_CHANGED_SHARE * output.answers + 1:
                warning_texts.append(f"{text}. {advice}")
        return Report(max(shares, default=None), errors, warnings=warning_texts)


class Comparison:
    """Compares graphs with a float graph, on some samples. `classifiers` names the outputs that are known as such."""

    def __init__(self, float_graph: Graph, samples: CalibrationSamples, classifiers: Mapping[str, Classifier]) -> None:
        self._graph = samples.runnable(float_graph)
        self._judged_outputs = list(own_outputs(float_graph))
        self.samples = samples
        self._classifiers = classifiers
        self._expected: list[tuple[Array, ...]] | None = None

    def on_subset(self, count: int) -> Comparison:
        """Return a comparison on fewer samples, for quick trials."""
        return Comparison(self._graph, self.samples.subset(count), self._classifiers)

    def _float_outputs(self) -> Iterable[tuple[Array, ...]]:
        """Return the outputs of each batch. They are computed only once, unless they are too large to keep."""
        batch_count = self.samples.count / self.samples.batch_size
        if batch_count * sum(y.size for y in self._graph.outputs.values()) > _MAX_KEPT_OUTPUTS:
            return self.samples.run(self._graph)
        if self._expected is None:
            self._expected = list(self.samples.run(self._graph))
        return self._expected

    def drift_of(self, graph: Graph, inputs: Iterable[Sequence[Array]] | None = None) -> Drift:
        """A graph that is only the end of the net needs its `inputs` for each batch of the samples."""
        outputs = {name: _OutputDrift(self._graph, name, self._classifiers.get(name)) for name in self._judged_outputs}
        samples_left = self.samples.count
        for batches in zip(self._float_outputs(), self.samples.run(graph, inputs), strict=True):
            for name, *pair in zip(self._graph.outputs, *batches, strict=True):
                if not (output := outputs.get(name)):
                    continue
                axis = output.batch_axis
                if axis is not None and samples_left < self.samples.batch_size:  # The rest only fills the batch.
                    pair = [array.take(range(min(samples_left, array.shape[axis])), axis) for array in pair]
                output.add(*pair)
            samples_left -= self.samples.batch_size
        return Drift(outputs, self.samples.count)
