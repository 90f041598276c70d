"""Tries the user's functions before the first step, so that a mistake in one does not cost an epoch."""

from __future__ import annotations

import inspect
import numbers
import warnings
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.data import Arrays, Data
from mslite_train.training.evaluation import RowLoss, given_sum
from mslite_train.training.metrics import Metrics, Seen, together
from mslite_train.training.schedules import Schedule, rate_at


def try_schedule(schedule: Schedule, last_step: int) -> None:
    """A call could move a schedule's state on. So only a function of plain numbers is tried, and as a copy."""
    if not isinstance(schedule, FunctionType) or schedule.__kwdefaults__:
        return
    try:
        used = inspect.getclosurevars(schedule)
    except ValueError:  # It names a variable that has no value yet.
        return
    values = [*used.nonlocals.values(), *used.globals.values(), *(schedule.__defaults__ or ())]
    if all(isinstance(value, numbers.Number | ModuleType) for value in values):
        cells = tuple(CellType(cell.cell_contents) for cell in schedule.__closure__ or ())
        copy = FunctionType(schedule.__code__, dict(schedule.__globals__), None, schedule.__defaults__, cells)
        rate_at(copy, 0)
        rate_at(copy, last_step)


def try_measures(trainer: Trainer, data: Data, metrics: Metrics, loss: RowLoss | None) -> None:
    """On the labels of the first batch, with made-up outputs."""
    if not (metrics.functions or loss):
        return
    if not isinstance(data, Arrays) and not isinstance(data.source, list | tuple):
        return
    batch = next(data.batches())
    outputs = [
        np.moveaxis(np.full(info.shape, 0.5, info.dtype), axis, 0) if info.shape else np.array(0.5, info.dtype)
        for info, axis in zip(batch.interface.outputs, trainer.file.interface.output_axes, strict=True)
    ]
    labels, outputs = Seen(trainer).real(batch.arrays, outputs, batch.count)
    weights = batch.arrays[len(trainer.file.interface.inputs) :]
    _try(lambda: metrics.measure(labels, outputs))
    if loss:
        _try(lambda: given_sum(loss(together([*map(np.copy, labels)]), together(outputs)), weights, batch.count))


def _try(call: Callable[[], object]) -> None:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            call()
        except (InputError, TypeError, NameError, AttributeError, ImportError):
            raise
        except Exception:  # It may need more samples than a batch has, or real outputs.
            return
