"""The options of one call of `fit`, checked before anything changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from mslite_train.arguments import non_negative, whole_number
from mslite_train.errors import InputError
from mslite_train.runtime.accumulation import check_can_accumulate
from mslite_train.runtime.arrays import Array, is_group
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.callbacks import Hooks
from mslite_train.training.data import Arrays, Data, Stream, data_of
from mslite_train.training.evaluation import Evaluation, RowLoss, loss_names
from mslite_train.training.feeds import blocks_of, rows_of
from mslite_train.training.metrics import Metrics
from mslite_train.training.progress import Verbosity
from mslite_train.training.schedules import Schedule
from mslite_train.training.trial import try_measures, try_schedule
from mslite_train.training.weighting import Weigher, check_can_be_weighed, class_weigher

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
    metrics: Metrics
    class_weight: object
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
        if self.is_weighted(trainer):
            check_can_be_weighed(trainer)
        if self.loss is not None and not self.validation:
            raise InputError(
                "loss= only measures the validation data, and there is none. The loss that is trained on is part of "
                "the model: to train on your own, pass it to mt.make_trainable(loss=)."
            )
        if (self.accumulate or 1) > 1:
            with trainer.locked():
                check_can_accumulate(trainer)
        self._check_monitor(trainer)
        if self.checkpoint:
            self.hooks.state()
        self.data.check(large_files=False)
        if self.validation:
            self.validation.check(large_files=True)
        try_measures(trainer, self.validation or self.data, self.metrics, self.loss)
        if self.schedule and self.epochs and isinstance(self.data, Arrays) and not self.hooks.early_stopping:
            # The schedule is asked only for the first step of each update.
            steps, size = self.data.steps, self.accumulate or trainer.state.virtual_batch_size
            try_schedule(self.schedule, (self.epochs - 1) * steps + (steps - 1) // size * size)

    def with_last_rows_held_out(self) -> Plan:
        """The plan of a run that an earlier release began, whose validation_split did not look at classes."""
        if not isinstance(self.data, Arrays) or isinstance(self.data.rows, range):
            return self
        training, validation = self.data.split_off_last_rows()
        return replace(self, data=training, validation=validation)

    def is_weighted(self, trainer: Trainer) -> bool:
        return self.class_weight is not None or len(self.data.feeds) > len(trainer.file.interface.inputs)

    def evaluation(self, trainer: Trainer) -> Evaluation | None:
        return Evaluation(trainer, self.validation, self.loss, self.metrics) if self.validation else None

    def weigher(self, trainer: Trainer) -> Weigher | None:
        if self.class_weight is None:
            return None
        return class_weigher(trainer, self.class_weight, self._labels if isinstance(self.data, Arrays) else None)

    def _labels(self) -> Iterator[list[Array]]:
        """The inputs of the training samples in parts. Only the labels are read."""
        data = self.data
        assert isinstance(data, Arrays)
        pairs = list(zip(data.feeds, data.arrays, strict=True))
        widest = max((array for feed, array in pairs if feed.is_label and feed.batched), key=lambda array: array.nbytes)
        for rows in blocks_of(widest, data.rows):
            yield [feed.convert(rows_of(array, rows), rows) if feed.is_label else array for feed, array in pairs]

    def _check_monitor(self, trainer: Trainer) -> None:
        figures = list(dict.fromkeys(["loss", *loss_names(trainer), *self.metrics.functions, "learning_rate"]))
        if evaluation := self.evaluation(trainer):
            figures += [f"val_{name}" for name in evaluation.names]
        # A callback may add figures of its own.
        if (stopping := self.hooks.early_stopping) and stopping.monitor not in figures and not self.hooks.epoch_end:
            raise InputError(unknown_monitor(stopping.monitor, figures))


def unknown_monitor(monitor: str, figures: list[str]) -> str:
    advice = "Choose one of those" if "val_loss" in figures else "Pass validation_data, or choose one of those"
    return f"EarlyStopping watches {monitor!r}, but this run measures {figures}. {advice} with monitor=."


def check_batch_size(trainer: Trainer, batch_size: int | None) -> None:
    if batch_size is not None and whole_number("batch_size", batch_size, 1) != trainer.file.interface.batch_size:
        raise InputError(
            f"This model has the fixed batch size {trainer.file.interface.batch_size}, got batch_size={batch_size}. "
            "Leave it out. For updates from a multiple of it, pass accumulate=."
        )


def with_validation(trainer: Trainer, data: Data, given: object, share: float) -> tuple[Data, Data | None]:
    if not non_negative("validation_split", share):
        return data, None if given is None else _validation_data(trainer, given)
    if given is not None or not isinstance(data, Arrays):
        raise InputError("validation_split works on arrays, and not together with validation_data.")
    return data.split(share)


def _validation_data(trainer: Trainer, given: object) -> Data:
    """As in Keras, (x, y) may be followed by sample weights."""
    if isinstance(given, tuple) and len(given) > 2 and (hasattr(given[-1], "shape") or isinstance(given[-1], Mapping)):
        count = sum(len(part) if is_group(part) or isinstance(part, Mapping) else 1 for part in given[:-1])
        if count == len(trainer.file.interface.inputs):
            return data_of(trainer, given[:-1], "validation_data", given[-1])
    return data_of(trainer, [given], "validation_data")
