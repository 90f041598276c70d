"""Runs a model on the user's samples, to find its ranges and to see what quantizing does to its outputs."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.compiler import ops
from mslite_train.compiler.backends.dynamic_sizes import StaticSizeError
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import Array, Graph, Op, Value
from mslite_train.compiler.passes import quantization
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.folding import Memo
from mslite_train.errors import InputError
from mslite_train.export.options import Options
from mslite_train.formats import msfile
from mslite_train.runtime.arrays import check_finite, converted, shaped, spread
from mslite_train.runtime.base import facts_of
from mslite_train.runtime.interface import batch_first, batch_restored
from mslite_train.runtime.model import Model

LOG = logging.getLogger("mslite_train.export")
_MOST_DRIFT, _MOST_CHANGED = 0.15, 0.05


def quantized(
    source: Graph, graphs: Sequence[Graph], memo: Memo, options: Options
) -> tuple[Sequence[Graph], list[str]]:
    """The `graphs`, of which the first is what `source` was cleaned to. Also gives what to warn of."""
    if not options.quantize:
        return graphs, []
    samples = None if options.calibration is None else _Samples(source, options.calibration)
    if samples and options.quantize == "full":
        ends, measured = samples.ranges(graphs[0]), [quantization.measured(graph) for graph in graphs]
        if any([x.op for x in values] != [x.op for x in measured[0]] for values in measured):
            raise StaticSizeError("its layers are not the same at every size")
        graphs = [
            quantization.in_int8(graph, dict(zip(values, ends, strict=True)), memo, plain_scales=options.plain_scales)
            for graph, values in zip(graphs, measured, strict=True)
        ]
    else:
        graphs = [quantization.with_int8_weights(graph, memo) for graph in graphs]
    return graphs, [*_drift(source, graphs[0], samples)] if samples else []


def _opened(graph: Graph) -> Model:
    return Model(msfile.write(lower(graph)))


class _Samples:
    def __init__(self, graph: Graph, given: object) -> None:
        with _opened(graph) as model:
            self._slots = slots = facts_of(model)[1].slots
        listed = spread(given if isinstance(given, tuple) else [given], slots, "calibration")
        self._arrays, self._rows = list[Array](), batch_size_of(graph)
        for item, slot in zip(listed, slots, strict=True):
            try:
                array = batch_first(shaped(as_array(item, slot), slot, any_rows=True), slot.axis)
                self._arrays.append(array := converted(array, slot))
                check_finite(array, slot)
            except InputError as error:
                raise InputError(f"calibration takes an array of samples for each input. {error}") from None
        counts = {len(a) for a, slot in zip(self._arrays, slots, strict=True) if slot.axis is not None} or {self._rows}
        if len(counts) > 1 or 0 in counts:
            raise InputError(f"calibration needs samples, and as many for each input. Got {sorted(counts)}.")
        self.count = counts.pop()

    def results(self, graph: Graph) -> Iterator[tuple[Array, ...]]:
        """For each batch. The last is filled from the start."""
        with _opened(graph) as model:
            for start in range(0, self.count, self._rows):
                rows = np.arange(start, start + self._rows) % self.count
                pairs = zip(self._arrays, self._slots, strict=True)
                found = model.predict(*(a if s.axis is None else batch_restored(a[rows], s.axis) for a, s in pairs))
                yield found if isinstance(found, tuple) else (found,)

    def ranges(self, graph: Graph) -> list[tuple[float, float]]:
        """The least and the greatest number of each value that is measured."""

        def extremes(op: Op) -> Value:
            return ops.join([op(ops.view(x, -1), axes=(0,)) for x in quantization.measured(graph)], 0)

        outputs = {"least": extremes(ops.reduce_min), "greatest": extremes(ops.reduce_max)}
        axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
        found = np.array([*self.results(replace(graph, outputs=outputs, batch_axes=axes, batch_independent=False))])
        return list(zip(found[:, 0].min(0).tolist(), found[:, 1].max(0).tolist(), strict=True))


def _drift(before: Graph, after: Graph, samples: _Samples) -> Iterator[str]:
    """Logs it for each output, and gives a warning for each that moved much."""
    sums = {name: np.zeros(6) for name in before.outputs}
    for wanted, got in zip(samples.results(before), samples.results(quantization.simulated(after)), strict=True):
        for name, a, b in zip(sums, wanted, got, strict=True):
            old, new = (np.atleast_1d(batch_first(x, before.batch_axes.get(name))).astype(float) for x in (a, b))
            changed = old.argmax(1) != new.argmax(1) if old.ndim == 2 and old.shape[1] > 1 else np.zeros(0)
            sums[name] += (
                np.square(new - old).sum(),
                np.square(old).sum(),
                old.sum(),
                old.size,
                changed.sum(),
                changed.size,
            )
    for name, (error, squares, total, count, changes, answers) in sums.items():
        drift = (error / max(squares - total**2 / count, 1e-4 * squares, 1e-30)) ** 0.5
        text = f"Quantizing moved the output {name!r} by {drift:.1%} of its spread on {samples.count} samples"
        text += f", and changed which score is highest for {changes / answers:.1%} of them." if answers else "."
        LOG.info(text)
        if not (drift <= _MOST_DRIFT and changes <= _MOST_CHANGED * answers + 1):
            yield f"{text} Measure its accuracy. Typical samples help, and quantize=True moves it less than 'full'."
