"""The arguments of one call of `fit`, and their checks, which run before anything changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from mslite_train.arguments import check_integer, check_non_negative
from mslite_train.data.splits import FOR_VALIDATION
from mslite_train.errors import InputError, Option
from mslite_train.formats.checkpoint.records import RunRecord
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.runtime.accumulation import check_can_accumulate
from mslite_train.runtime.arrays import Array, is_array_list
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import dry_run
from mslite_train.training.batching.class_weights import ClassWeigher
from mslite_train.training.batching.data import Arrays, Data, Stream, data_of
from mslite_train.training.batching.feeds import blocks_of, take_samples
from mslite_train.training.batching.reading import DataReader
from mslite_train.training.batching.weighting import check_supports_sample_weights
from mslite_train.training.callbacks import Hooks
from mslite_train.training.epoch_loss import loss_names
from mslite_train.training.evaluation import Evaluation, SampleLoss
from mslite_train.training.metrics import BUILT_IN_METRICS, Metrics
from mslite_train.training.progress import Verbosity
from mslite_train.training.schedules import Schedule

Resume: TypeAlias = bool | Literal["weights"]

# The least and the greatest value of each integer argument that may also be None.
_OPTIONAL_INTEGERS = {"seed": (0, 2**64 - 1), "accumulate": (1, 2**31 - 1), "checkpoint_every": (1, 2**63)}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments of `TrainModel.fit`, which documents them. `hooks` has its callbacks."""

    data: Data
    validation: Data | None
    epochs: int
    shuffle: bool
    seed: int | None
    schedule: Schedule | None
    accumulate: int | None
    hooks: Hooks
    loss: SampleLoss | None
    metrics: Metrics
    class_weight: object
    checkpoint: str | None
    checkpoint_every: int | None
    resume: Resume
    verbose: Verbosity
    feature_cache_mb: float
    replay: object = None
    metadata: Metadata | None = None  # What the model gets, if its data has brought names or a scaling.

    def check(self, trainer: Trainer) -> None:
        """Raise for each mistake that can be found before the first step."""
        self._check_options()
        self.metrics.check_are_numbers()
        if self.is_weighted(trainer.file):
            check_supports_sample_weights(trainer.file.manifest)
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
            self.hooks.states()  # This raises if a state does not fit in JSON.
        self.data.check(reads_large_files=False)
        if self.validation:
            self.validation.check(reads_large_files=True)
        dry_run.try_metrics_and_loss(trainer, self.validation or self.data, self.metrics, self.loss)
        if self.schedule and self.epochs and isinstance(self.data, Arrays) and not self.hooks.early_stopping:
            # The schedule is asked only for the first step of each update.
            steps_per_update = self.accumulate or trainer.state.virtual_batch_size
            last_update_of_epoch = (self.data.steps - 1) // steps_per_update * steps_per_update
            dry_run.try_schedule(self.schedule, (self.epochs - 1) * self.data.steps + last_update_of_epoch)

    def _check_options(self) -> None:
        check_integer("epochs", self.epochs, 0)
        check_non_negative("feature_cache_mb", self.feature_cache_mb)
        for name, (least, greatest) in _OPTIONAL_INTEGERS.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least, greatest)
        if not isinstance(self.resume, bool) and self.resume != "weights":
            raise InputError(f"resume must be True, False or 'weights', got {self.resume!r}.")
        if self.checkpoint is None and (self.checkpoint_every or self.resume == "weights"):
            raise InputError("checkpoint_every and resume need a file: pass checkpoint= too.")
        for data in (self.data, self.validation):
            if isinstance(data, Stream) and data.is_one_shot and self.epochs > 1:
                raise InputError(
                    f"{data.argument} got a {type(data.source).__name__}, which can be read only once, for "
                    f"{self.epochs} epochs. Pass a list, a DataLoader, or a function that returns a new generator."
                )

    def _check_monitor(self, trainer: Trainer) -> None:
        log_names = list(
            dict.fromkeys(["loss", *loss_names(trainer.file.manifest), *self.metrics.functions, "learning_rate"])
        )
        if evaluation := self.evaluation(trainer):
            log_names += [f"val_{name}" for name in evaluation.score_names]
        early_stopping = self.hooks.early_stopping
        validated_names = [name for name in log_names if name.startswith("val_")]
        if early_stopping and early_stopping.include_start and early_stopping.monitor not in validated_names:
            advice = f"Choose one of {validated_names} with {Option.MONITOR}"
            raise InputError(
                f"{Option.INCLUDE_START} needs a metric that validation measures, and {early_stopping.monitor!r} is "
                f"none. {advice if validated_names else f'Pass {Option.VALIDATION_DATA}'}."
            )
        # A callback for the end of an epoch may add metrics of its own.
        if early_stopping and early_stopping.monitor not in log_names and not self.hooks.may_add_metrics:
            raise unknown_monitor_error(early_stopping.monitor, log_names)

    def is_finished(self, record: RunRecord) -> bool:
        """Whether that run has had this call's epochs, or has run out of patience."""
        return len(record.history) >= self._final_epoch_count(record)

    def is_surpassed(self, record: RunRecord) -> bool:
        """Whether that run has gone beyond this call's end, as for the first stage of a script that is run again."""
        return (len(record.history), record.epoch_steps) > (self._final_epoch_count(record), 0)

    def _final_epoch_count(self, record: RunRecord) -> int:
        """Return after how many epochs the run ends, unless the metric that early stopping watches improves."""
        early_stopping = self.hooks.early_stopping
        if early_stopping and record.best_epoch is not None and record.monitor == early_stopping.monitor:
            return min(self.epochs, record.best_epoch + 1 + max(early_stopping.patience, 1))
        return self.epochs

    def with_last_samples_held_out(self) -> Plan:
        """Return the plan with a `validation_split` that does not look at classes, as an earlier release made it."""
        if not isinstance(self.data, Arrays) or isinstance(self.data.indices, range):
            return self
        training, validation = self.data.split_off_last_samples()
        return replace(self, data=training, validation=validation)

    def as_read_earlier(self, trainer: Trainer) -> Plan:
        """Return the plan with its datasets read and split as earlier releases did."""
        assert isinstance(self.data, Arrays)
        data = self.data.as_read_earlier(trainer)
        validation = self.validation
        if self.data.validation_split:
            data, validation = data.split(self.data.validation_split)
        elif isinstance(validation, Arrays):
            validation = validation.as_read_earlier(trainer)
        return replace(self, data=data, validation=validation)

    def is_weighted(self, file: ModelFile) -> bool:
        has_sample_weights = len(self.data.feeds) > len(file.interface.inputs)
        return self.class_weight is not None or has_sample_weights

    def evaluation(self, trainer: Trainer) -> Evaluation | None:
        return Evaluation(trainer, self.validation, self.loss, self.metrics) if self.validation else None

    def class_weigher(self, trainer: Trainer) -> ClassWeigher | None:
        if self.class_weight is None:
            return None
        return ClassWeigher(trainer, self.class_weight, self._read_labels if isinstance(self.data, Arrays) else None)

    def _read_labels(self) -> Iterator[list[Array]]:
        """Yield the training labels in blocks, as a list by input. The other inputs' arrays are there whole, unread."""
        data = self.data
        assert isinstance(data, Arrays)
        inputs = list(zip(data.feeds, data.arrays, strict=True))
        labels = [array for feed, array in inputs if feed.is_label and feed.is_batched]
        for indices in blocks_of(max(labels, key=lambda array: array.nbytes), data.indices):
            yield [
                feed.convert(take_samples(array, indices), indices) if feed.is_label else array
                for feed, array in inputs
            ]


def unknown_monitor_error(monitor: str, log_names: list[str]) -> InputError:
    missing_options = []
    if monitor.startswith("val_") and "val_loss" not in log_names:
        missing_options.append(str(Option.VALIDATION_DATA))
    metric = monitor.removeprefix("val_")
    if metric in BUILT_IN_METRICS and metric not in log_names:
        missing_options.append(Option.METRIC_CALLED.spell(metric))
    advice = f"Pass {' and '.join(missing_options)}, or choose" if missing_options else "Choose"
    return InputError(
        f"Early stopping watches {monitor!r}, but this run measures {log_names}. "
        f"{advice} one of those with {Option.MONITOR}."
    )


def check_batch_size(file: ModelFile, batch_size: int | None) -> None:
    """Raise unless the `batch_size` argument, which exists for code written for Keras, is the model's."""
    fixed_size = file.interface.batch_size
    if batch_size is not None and check_integer("batch_size", batch_size, 1) != fixed_size:
        raise InputError(
            f"This model has the fixed batch size {fixed_size}, got {Option.BATCH_SIZE}{batch_size}. "
            f"Leave it out. For updates from a multiple of it, pass {Option.ACCUMULATE}."
        )


def split_training_and_validation(
    trainer: Trainer, reader: DataReader, data: Data, validation_data: object, validation_split: float
) -> tuple[Data, Data | None]:
    """Return the data to train on and the data to validate on, for those arguments of `fit`."""
    if check_non_negative(str(Option.VALIDATION_SPLIT), validation_split) >= 1:
        raise InputError(
            f"{Option.VALIDATION_SPLIT} is the share of the samples to validate on, and must be less than 1. "
            f"Got {validation_split:g}."
        )
    if not validation_split:
        return data, None if validation_data is None else _validation_data(trainer, reader, validation_data)
    if validation_data is not None or not isinstance(data, Arrays):
        raise InputError(f"{Option.VALIDATION_SPLIT} works on arrays, and not together with {Option.VALIDATION_DATA}.")
    return data.split(validation_split)


def _validation_data(trainer: Trainer, reader: DataReader, argument: object) -> Data:
    """Return the `validation_data` argument as data. As in Keras, (x, y) may be followed by sample weights."""
    if isinstance(argument, tuple) and len(argument) > 2:
        *inputs, last = argument
        input_count = sum(len(part) if is_array_list(part) or isinstance(part, Mapping) else 1 for part in inputs)
        may_be_weights = hasattr(last, "shape") or isinstance(last, Mapping)
        if may_be_weights and input_count == len(trainer.file.interface.inputs):
            return data_of(trainer, inputs, "validation_data", sample_weight=last, reader=reader)
    return data_of(trainer, [argument], "validation_data", reader=reader, purpose=FOR_VALIDATION)
