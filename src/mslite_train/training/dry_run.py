"""Calls the user's schedule, metrics and loss once before training, so that a mistake in one does not cost an epoch."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import warnings
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array, TensorInfo
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching import filling
from mslite_train.training.batching.data import Data, Stream
from mslite_train.training.epoch_outputs import without_padding
from mslite_train.training.evaluation import SampleLoss, sum_user_loss
from mslite_train.training.metrics import Metrics, as_user_argument
from mslite_train.training.schedules import Schedule, learning_rate_at


def try_schedule(schedule: Schedule, last_step: int) -> None:
    """Ask the schedule for its first and last learning rates.

    A call could advance a schedule's state. So only a function that refers to nothing but numbers and modules is
    tried, and as a copy with variables of its own.
    """
    if not isinstance(schedule, FunctionType) or schedule.__kwdefaults__:
        return
    try:
        variables = inspect.getclosurevars(schedule)
    except ValueError:  # It names a variable that has no value yet.
        return
    values = [*variables.nonlocals.values(), *variables.globals.values(), *(schedule.__defaults__ or ())]
    if all(isinstance(value, numbers.Number | ModuleType) for value in values):
        closure = tuple(CellType(cell.cell_contents) for cell in schedule.__closure__ or ())
        copy = FunctionType(schedule.__code__, dict(schedule.__globals__), None, schedule.__defaults__, closure)
        learning_rate_at(copy, 0)
        learning_rate_at(copy, last_step)


def try_metrics_and_loss(trainer: Trainer, data: Data, metrics: Metrics, loss: SampleLoss | None) -> None:
    """Call them on the labels of the first batch, with made-up outputs."""
    if not (metrics.functions or loss):
        return
    if isinstance(data, Stream) and data.is_loader:  # Reading it could use it up, or move its random state.
        return
    interface = trainer.file.interface
    batch = filling.for_evaluation(trainer, next(data.batches()))
    made_up = [
        _made_up_output(*output) for output in zip(batch.interface.outputs, interface.output_batch_axes, strict=True)
    ]
    labels, outputs = without_padding(batch.arrays, made_up, batch)
    with _only_certain_mistakes():
        metrics.measure(labels, outputs)
    if loss:
        sample_weights = batch.arrays[len(interface.inputs) :]
        with _only_certain_mistakes():
            losses = loss(as_user_argument([np.copy(array) for array in labels]), as_user_argument(outputs))
            sum_user_loss(losses, sample_weights, batch.sample_count)


def _made_up_output(info: TensorInfo, batch_axis: int) -> Array:
    output = np.full(info.shape, 0.5, info.dtype)
    return np.moveaxis(output, batch_axis, 0) if info.shape else output


@contextlib.contextmanager
def _only_certain_mistakes() -> Iterator[None]:
    """Hide warnings, and the errors of a function that may just need more samples than a batch has, or real outputs."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            yield
        except (InputError, TypeError, NameError, AttributeError, ImportError):
            raise
        except Exception:
            return
