"""Losses and metrics in eval mode, with each sample counted once."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.errors import InputError, InputTypeError, UnsupportedError
from mslite_train.runtime.activities import in_eval_mode
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.runtime.loss_function import LossFunction, LossNodes
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer
from mslite_train.runtime.weights import penalty_of
from mslite_train.training.data import Arrays, Batch, Data
from mslite_train.training.feeds import in_model_layout
from mslite_train.training.metrics import Metrics, Seen, pairs_of, together
from mslite_train.training.progress import Display, Verbosity
from mslite_train.training.weighting import check_can_be_weighed

RowLoss: TypeAlias = Callable[[Any, Any], Any]
Scores: TypeAlias = dict[str, float]
Sums: TypeAlias = dict[str, tuple[float, float]]  # For each figure, a sum and what it is to be divided by.


def own_loss(trainer: Trainer, given: RowLoss | None) -> LossNodes | None:
    """None if the graph's loss is unknown and `given` stands in for it."""
    if given is not None and not callable(given):
        raise InputTypeError(f"loss must be a function of (labels, outputs), got {given!r}.")
    with trainer.locked():
        about = trainer.snapshot(), trainer.file.manifest, trainer.file.roles, trainer.file.interface
        try:
            if trainer.file.manifest.terms:
                return LossNodes(*about)
            (function := LossFunction(*about)).check_is_a_sum_over_rows()
        except UnsupportedError:
            if given is None:
                raise
            return None
    return function


def loss_names(trainer: Trainer) -> list[str]:
    """The figure of each term. A single one is the loss itself."""
    terms = trainer.file.manifest.terms
    return [f"{term.outputs[0]}_loss" for term in terms] if len(terms) > 1 else ["loss"] * len(terms)


def outputs_of(trainer: Trainer, session: Session) -> list[Array]:
    """Views of those of the last run, with their rows first."""
    pairs = zip(session.predictions, trainer.file.interface.output_axes, strict=True)
    return [batch_first(y.view(allocate=False), axis) for y, axis in pairs]


class Evaluation:
    """`names` are those of the figures that it gives."""

    def __init__(self, trainer: Trainer, data: Data, loss: RowLoss | None, metrics: Metrics) -> None:
        self._trainer, self._data, self._loss, self._metrics = trainer, data, loss, metrics
        self._own, classifiers = own_loss(trainer, loss), trainer.file.manifest.classifiers
        if len(data.feeds) > len(trainer.file.interface.inputs) and not loss:
            check_can_be_weighed(trainer)
        outputs = trainer.file.interface.outputs
        self._judged = [pair for pair in pairs_of(trainer) if outputs[pair.output].name in classifiers]
        accuracies = [f"{pair.prefix}accuracy" for pair in self._judged]
        accuracies += ["accuracy"] * (isinstance(self._own, LossFunction) and self._own.has_accuracy)
        parts = loss_names(trainer) if self._own else []
        self.names = list(dict.fromkeys(["loss", *parts, *accuracies, *metrics.functions]))

    def run(self, verbose: Verbosity = 0) -> Scores:
        with contextlib.closing(Display(verbose)) as display:
            display.start("Evaluation", 0, self._data.steps)
            scores = self._scores(display)
            display.finish(scores)
        return scores

    def _scores(self, display: Display) -> Scores:
        trainer, data, seen = self._trainer, self._data, Seen(self._trainer)
        totals = defaultdict[str, Array](lambda: np.zeros(2))
        activity = np.zeros(2)  # The sum of the samples' activity penalties, and their number.
        # A loader may use the model from a thread of its own, so it is never waited for under the lock.
        groups: Iterable[tuple[Interface, Iterable[Batch]]] = (
            [(data.interface, data.batches())]
            if isinstance(data, Arrays)
            else ((batch.interface, [batch]) for batch in data.batches())
        )
        for interface, group in groups:
            with trainer.locked(), in_eval_mode(trainer, interface.sized) as (session, penalty_of_rows):
                for batch in group:
                    inputs = in_model_layout(data.feeds, batch.arrays)[: len(trainer.file.interface.inputs)]
                    for target, array in zip(session.inputs, inputs, strict=False):
                        target[...] = array
                    session.native.run_step()
                    activity += penalty_of_rows(batch.count), batch.count
                    outputs = outputs_of(trainer, session)
                    outputs = [*map(np.copy, outputs)] if self._loss else outputs
                    judged = trainer.loss_counts.with_masked_labels_ignored(batch.arrays, interface.sized)
                    for name, sums in self._sums(batch, inputs, judged, outputs, seen).items():
                        totals[name] += sums
                    if self._metrics.functions:
                        seen.add(judged, outputs, batch.count)
                    display.step(self._means(totals)["loss"])
        scores = self._means(totals) | seen.measured(self._metrics)
        with trainer.locked():
            scores["loss"] += 0 if self._loss else penalty_of(trainer) + float(activity[0] / max(activity[1], 1))
        return {name: scores[name] for name in self.names}

    def _means(self, totals: dict[str, Array]) -> Scores:
        """As in a step, the loss is 0 if no label counts."""
        empty = {name: 0.0 if name.endswith("loss") else math.nan for name in totals}
        means = {name: float(total / count) if count else empty[name] for name, (total, count) in totals.items()}
        if self._loss or not (terms := self._trainer.file.manifest.terms):
            return means
        return means | {"loss": sum(t.factor * means[n] for t, n in zip(terms, loss_names(self._trainer), strict=True))}

    def _sums(self, batch: Batch, inputs: list[Array], judged: list[Array], outputs: list[Array], seen: Seen) -> Sums:
        interface, weights = self._trainer.file.interface, batch.arrays[len(inputs) :]
        labels, real = seen.real(batch.arrays, outputs, batch.count)
        sums: Sums = {}
        if isinstance(self._own, LossFunction):
            sums = _by_operators(self._own, interface.batch_size, batch, [*batch.arrays[: len(inputs)], *outputs])
        elif self._own:
            parts = self._own.parts([*inputs, *map(batch_restored, outputs, interface.output_axes)], batch.interface)
            sums = self._by_terms(parts, weights, batch.count)
        counted, _ = seen.real(judged, outputs, batch.count)
        for pair in self._judged:
            assert pair.judge
            hits = np.equal(*pair.judge.classes(counted[pair.label], real[pair.output]))
            sums[f"{pair.prefix}accuracy"] = hits.sum(), hits.size
        if self._loss:
            sums["loss"] = given_sum(self._loss(together(labels), together(real)), weights, batch.count), batch.count
        return sums

    def _by_terms(self, parts: dict[str, Array], weights: list[Array], count: int) -> Sums:
        sums, size = {}, self._trainer.file.interface.batch_size

        def real(name: str, axis: int) -> Array:
            array = np.atleast_1d(batch_first(parts[name], axis))
            return array[: len(array) * count // size]

        for at, (term, name) in enumerate(
            zip(self._trainer.file.manifest.terms, loss_names(self._trainer), strict=True)
        ):
            if term.losses:
                each = real(term.losses, term.batch_axis) * (weights[at][:count] if weights else 1)
                sums[name] = each.sum(), real(term.counts, term.batch_axis).sum() if term.counts else each.size
            else:
                sums[name] = parts[term.value].item() * count, count
        return sums


def _by_operators(function: LossFunction, size: int, batch: Batch, arrays: list[Array]) -> Sums:
    def means(count: int) -> Scores:
        rows = np.arange(size) * (np.arange(size) < count)
        return function.means([
            array if axis is None else batch_restored(array.reshape(size, -1)[rows].reshape(array.shape), axis)
            for array, axis in zip(arrays, function.axes, strict=True)
        ])  # fmt: skip

    # The nodes take full batches only. Copies of row 0 fill this one, and a batch of those alone gives their share.
    spare, filled = size - batch.count, means(batch.count)
    filling = means(0) if spare else filled
    return {
        name: (mean * size - (filling[name] * spare if np.isfinite(mean) else 0), batch.count)
        for name, mean in filled.items()
    }


def given_sum(result: object, weights: list[Array], count: int) -> float:
    """What a user's loss returned, summed over the batch's real rows."""
    losses = as_array(result, "The result of loss=")
    if (losses.ndim or weights) and (not losses.size or len(np.atleast_1d(losses)) % count):
        raise InputError(f"loss= must return one value for each of {count} rows, got the shape {losses.shape}.")
    if not weights:
        return float(losses.mean(dtype=np.float64)) * count
    each, factors = losses.reshape(count, -1), weights[0][:count].reshape(count, -1)
    if (factors == factors[:, :1]).all():
        factors = factors[:, :1]
    if factors.shape[1] not in (1, each.shape[1]) or not all(np.array_equal(w, weights[0]) for w in weights):
        raise InputError(f"loss= returns the shape {losses.shape}, which sample_weight does not fit.")
    return float((each * factors).mean(dtype=np.float64)) * count
