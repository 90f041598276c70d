"""Loss and accuracy in eval mode, with each sample counted once."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from mslite_train.errors import InputError, InputTypeError, UnsupportedError
from mslite_train.runtime.arrays import Array, as_array
from mslite_train.runtime.interface import Interface, rows_back, rows_first
from mslite_train.runtime.loss_function import LossFunction
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.data import Arrays, Batch, Data
from mslite_train.training.feeds import in_model_layout
from mslite_train.training.progress import Display, Verbosity

RowLoss: TypeAlias = Callable[[Any, Any], Any]
Scores: TypeAlias = dict[str, float]


def own_loss(trainer: Trainer, given: RowLoss | None) -> LossFunction | None:
    """None if the graph's loss is unknown and `given` stands in for it."""
    if given is not None and not callable(given):
        raise InputTypeError(f"loss must be a function of (labels, outputs), got {given!r}.")
    with trainer.held():
        try:
            function = LossFunction(trainer.snapshot(), trainer.manifest, trainer.roles, trainer.interface)
            function.check_is_a_sum_over_rows()
        except UnsupportedError:
            if given is None:
                raise
            return None
    return function


def evaluate(trainer: Trainer, data: Data, loss: RowLoss | None, verbose: Verbosity = 0) -> Scores:
    with contextlib.closing(Display(verbose)) as display:
        display.start("Evaluation", 0, data.steps)
        scores = _scores(trainer, data, loss, display)
        display.finish(scores)
    return scores


def _scores(trainer: Trainer, data: Data, loss: RowLoss | None, display: Display) -> Scores:
    own, interface = own_loss(trainer, loss), trainer.interface
    totals, count = defaultdict[str, float](float), 0
    # A loader may use the model from a thread of its own, so it is never waited for under the lock.
    groups: Iterable[Iterable[Batch]] = [data.batches()] if isinstance(data, Arrays) else zip(data.batches())
    for group in groups:
        with trainer.held(), trainer.in_eval_mode(exporting=False) as session:
            for batch in group:
                for target, array in zip(session.inputs, in_model_layout(data.feeds, batch.arrays), strict=False):
                    target[...] = array
                session.native.run_step()
                outputs = [
                    rows_first(y.read(), axis)
                    for y, axis in zip(session.predictions, interface.output_axes, strict=True)
                ]
                sums = _own_sums(own, interface.batch_size, batch, outputs) if own else {}
                if loss:
                    sums["loss"] = _given_sum(interface, loss, batch, outputs)
                count += batch.count
                for name, value in sums.items():
                    totals[name] += value
                display.step(totals["loss"] / count)
    return {name: total / count for name, total in totals.items()}


def _own_sums(function: LossFunction, size: int, batch: Batch, outputs: list[Array]) -> Scores:
    """Each score, summed over the batch's real rows."""

    def means(count: int) -> Scores:
        rows = np.arange(size) * (np.arange(size) < count)
        return function.means([
            array if axis is None else rows_back(array.reshape(size, -1)[rows].reshape(array.shape), axis)
            for array, axis in zip([*batch.arrays, *outputs], function.axes, strict=True)
        ])  # fmt: skip

    # The nodes take full batches only. Copies of row 0 fill this one, and a batch of those alone gives their share.
    spare, filled = size - batch.count, means(batch.count)
    filling = means(0) if spare else filled
    return {name: mean * size - (filling[name] * spare if np.isfinite(mean) else 0) for name, mean in filled.items()}


def _given_sum(interface: Interface, function: RowLoss, batch: Batch, outputs: list[Array]) -> float:
    """A user's loss, summed over the batch's real rows."""

    def real(arrays: list[Array]) -> Array | tuple[Array, ...]:
        parts = tuple(a[: len(a) * batch.count // interface.batch_size] if a.ndim else a for a in arrays)
        return parts[0] if len(parts) == 1 else parts

    labels = [array for position, array in enumerate(batch.arrays) if position not in interface.features]
    losses = as_array(function(real(labels), real(outputs)), "The result of loss=")
    if losses.ndim and (not losses.size or len(losses) % batch.count):
        raise InputError(f"loss= must return one value for each of {batch.count} rows, got the shape {losses.shape}.")
    return float(losses.mean(dtype=np.float64)) * batch.count
