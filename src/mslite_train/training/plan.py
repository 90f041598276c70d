"""The options of one call of `fit`, checked before anything changes."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mslite_train.arguments import non_negative, whole_number
from mslite_train.errors import InputError
from mslite_train.files import PathLike, path_of
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.callbacks import Hooks
from mslite_train.training.data import Arrays, Data, Stream, data_of
from mslite_train.training.evaluation import RowLoss, own_loss
from mslite_train.training.progress import Verbosity
from mslite_train.training.schedules import Schedule

Resume: TypeAlias = bool | Literal["weights"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    data: Data
    validation: Data | None
    epochs: int
    shuffle: bool
    seed: int | None
    schedule: Schedule | None
    accumulate: int | None
    hooks: Hooks
    loss: RowLoss | None
    checkpoint: str | None
    checkpoint_every: int | None
    resume: Resume
    verbose: Verbosity
    feature_cache_mb: float

    def check(self, trainer: Trainer) -> None:
        whole_number("epochs", self.epochs, 0)
        non_negative("feature_cache_mb", self.feature_cache_mb)
        for name, low, high in (("seed", 0, 2**64 - 1), ("accumulate", 1, 2**31 - 1), ("checkpoint_every", 1, 2**63)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), low, high)
        if not isinstance(self.resume, bool) and self.resume != "weights":
            raise InputError(f"resume must be True, False or 'weights', got {self.resume!r}.")
        if self.checkpoint is None and (self.checkpoint_every or self.resume == "weights"):
            raise InputError("checkpoint_every and resume need a file: pass checkpoint= too.")
        for data in (self.data, self.validation):
            if isinstance(data, Stream) and data.one_shot and self.epochs > 1:
                raise InputError(
                    f"{data.name} got a {type(data.source).__name__}, which can be read only once, for {self.epochs} "
                    "epochs. Pass a list, a DataLoader, or a function that returns a new generator."
                )
        self._check_monitor(trainer)
        if self.checkpoint:
            self.hooks.state()

    def _check_monitor(self, trainer: Trainer) -> None:
        figures = ["loss", "learning_rate"]
        if self.validation:
            own = own_loss(trainer, self.loss)
            figures += ["val_loss", "val_accuracy"] if own and own.has_accuracy else ["val_loss"]
        # A callback may add figures of its own.
        if (stopping := self.hooks.early_stopping) and stopping.monitor not in figures and not self.hooks.epoch_end:
            raise unknown_monitor(stopping.monitor, figures)


def unknown_monitor(monitor: str, figures: list[str]) -> InputError:
    advice = "Choose one of those" if "val_loss" in figures else "Pass validation_data, or choose one of those"
    return InputError(f"EarlyStopping watches {monitor!r}, but this run measures {figures}. {advice} with monitor=.")


def check_batch_size(trainer: Trainer, batch_size: int | None) -> None:
    if batch_size is not None and whole_number("batch_size", batch_size, 1) != trainer.interface.batch_size:
        raise InputError(
            f"This model has the fixed batch size {trainer.interface.batch_size}, got batch_size={batch_size}. "
            "Leave it out. For updates from a multiple of it, pass accumulate=."
        )


def with_validation(trainer: Trainer, data: Data, given: object, share: float) -> tuple[Data, Data | None]:
    if not non_negative("validation_split", share):
        return data, None if given is None else data_of(trainer, [given], "validation_data")
    if given is not None or not isinstance(data, Arrays):
        raise InputError("validation_split works on arrays, and not together with validation_data.")
    return data.split(share)


def check_writable(path: PathLike) -> None:
    """Fail now, and not after an hour of training."""
    name = path_of(path)
    try:
        if os.path.isdir(name) or not os.path.basename(name):
            open(name, "ab").close()
        elif os.path.isfile(name) or not os.path.exists(name):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(name))).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
