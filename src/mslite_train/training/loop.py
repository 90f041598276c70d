"""The training loop behind `TrainModel.fit`.

A step trains on one batch. An update changes the weights, and takes several steps if gradients are accumulated.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from mslite_train.arguments import format_items
from mslite_train.errors import DivergenceError, Error, InputError, Option, python_only
from mslite_train.formats.checkpoint.file import StoredEpoch
from mslite_train.formats.checkpoint.records import START_EPOCH, EpochLog, RunRecord
from mslite_train.runtime import short_batches
from mslite_train.runtime.accumulation import set_virtual_batch_size
from mslite_train.runtime.arrays import is_finite
from mslite_train.runtime.divergence import check_has_not_diverged
from mslite_train.runtime.learning_rate import (
    current_learning_rate,
    end_schedule,
    set_scheduled_learning_rate,
    unscheduled_learning_rate,
)
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import anomalies
from mslite_train.training.adapting import adapt_normalizations
from mslite_train.training.batching import filling
from mslite_train.training.batching.data import Arrays, Batch, tokens_per_step_of
from mslite_train.training.batching.feeds import in_model_layout
from mslite_train.training.batching.weighting import weight_feeds
from mslite_train.training.best_weights import BestWeights
from mslite_train.training.callbacks import call_and_check_stop, checked_logs
from mslite_train.training.divergence.detection import DivergenceDetector, RunDivergedError, explain_divergence
from mslite_train.training.divergence.recovery import Recovery
from mslite_train.training.epoch_loss import EpochLoss
from mslite_train.training.epoch_outputs import EpochOutputs, output_views, without_padding
from mslite_train.training.history import History
from mslite_train.training.plan import Plan, unknown_monitor_error
from mslite_train.training.progress import Display
from mslite_train.training.resuming.signals import SaveOnSignal
from mslite_train.training.resuming.start import Start, prepare_run
from mslite_train.training.schedules import learning_rate_at
from mslite_train.training.storage.checkpoint import CheckpointWriter

_STEPS_BETWEEN_RECOVERY_POINTS = 100
_MAX_CACHE_BYTES = 2**62  # The bridge takes the size as a 64-bit integer.


def fit(trainer: Trainer, plan: Plan) -> History:
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as resources:
        if plan.metadata:  # The checks need the class names, but a call that is refused must change nothing.
            undo.callback(trainer.file.set_metadata, trainer.file.manifest.metadata)
            trainer.file.set_metadata(plan.metadata)
        anomalies.check_held_out_samples(trainer, plan.validation)
        plan.check(trainer)
        display = resources.enter_context(contextlib.closing(Display(plan.verbose, tokens_per_step_of(plan.data))))
        start = resources.enter_context(prepare_run(trainer, plan))
        replay = None
        if plan.replay is not None:  # A run is known by its own data, since the memory changes when it ends.
            from mslite_train.training.replay.run import open_replay

            replay = resources.enter_context(open_replay(plan.replay, trainer.file, plan.data, plan.validation))
            start = replace(start, plan=replace(start.plan, data=replay.mixed_data()))
            if not start.plan.is_finished(start.record):
                replay.check_classes_train()
        run = _Run(trainer, start, display)
        for on_data in plan.hooks.on_data:
            on_data(start.plan.data, start.plan.validation)
        undo.pop_all()
        with _model_settings(trainer, start.plan), anomalies.renewing_threshold(trainer, start.plan.validation):
            history = run.train()
        # Without a callback of the user's, only a signal to the command leaves a run unfinished.
        is_interrupted = not (start.plan.is_finished(start.record) or plan.hooks.may_change_model)
        if replay and not (history.kept_start or is_interrupted):
            replay.remember(trainer)
        return history


@contextlib.contextmanager
def _model_settings(trainer: Trainer, plan: Plan) -> Iterator[None]:
    """Set up gradient accumulation and the feature cache for one call, and undo those and the schedule afterwards."""
    virtual_batch_size = trainer.state.virtual_batch_size
    try:
        with trainer.locked():
            set_virtual_batch_size(trainer, plan.accumulate or virtual_batch_size)
            if plan.is_weighted(trainer.file) or filling.needs_weights_from_the_start(trainer, plan.data):
                trainer.enable_sample_weights()
            cache_bytes = min(int(plan.feature_cache_mb * 2**20), _MAX_CACHE_BYTES)
            is_augmented = isinstance(plan.data, Arrays) and plan.data.augmentation is not None
            trainer.set_feature_cache(cache_bytes if plan.epochs > 1 and not is_augmented else 0)
        yield
    finally:
        with trainer.lock:
            if not trainer.closed:
                trainer.set_feature_cache(0)
                try:
                    if not trainer.session.damaged_weights:
                        set_virtual_batch_size(trainer, virtual_batch_size)
                        trainer.set_sample_count(None)
                finally:
                    end_schedule(trainer)


class _Progress(NamedTuple):
    steps: int
    epochs: int


@dataclass(frozen=True)
class _RecoveryPoint:
    """Where a run stood when its state was copied. The record's history goes on growing, and had that many `epochs`."""

    record: RunRecord
    epochs: int
    mask_key: MaskKey


class _Run:
    """One call of `fit`. The model and the record agree only between updates, so only then is a checkpoint written."""

    def __init__(self, trainer: Trainer, start: Start, display: Display) -> None:
        plan, record = start.plan, start.record
        self._trainer, self._plan, self._record, self._display = trainer, plan, record, display
        self._class_weigher = plan.class_weigher(trainer)
        self._evaluation = plan.evaluation(trainer)
        if record.learning_rate == 0 and not (plan.schedule or plan.is_finished(record)):
            _report_zero_learning_rate(trainer.file, plan)
        with trainer.locked():
            trainer.finish_virtual_batch()
        restored = start.apply()
        if not start.saved:
            plan = self._plan = replace(plan, data=adapt_normalizations(trainer, plan.data))
        with trainer.locked():
            check_has_not_diverged(trainer, for_training=True)
            self._recovery = Recovery(trainer, self._recovery_point)

        self._feeds = plan.data.feeds
        if self._class_weigher:
            self._feeds = [*plan.data.feeds[: len(trainer.file.interface.inputs)], *weight_feeds(trainer.file)]
        self._moves_batch_axes = any(feed.axis for feed in self._feeds)
        self._epoch_loss = EpochLoss(trainer, record)
        self._epoch_outputs: EpochOutputs | None = None
        if plan.metrics.functions:
            self._epoch_outputs = EpochOutputs(trainer.file.interface, plan.metrics.functions)
            if record.epoch_steps:
                self._epoch_outputs.restore(restored.epoch)
            if not plan.is_finished(record):
                _report_unknown_metrics(self._epoch_outputs.unknown_metrics())
        self._best_weights = BestWeights(trainer, plan.hooks.early_stopping, restored.best_weights)
        self._detector = DivergenceDetector(trainer, record.history)
        self._writer = None if plan.checkpoint is None else CheckpointWriter(plan.checkpoint, trainer)
        self._signals = SaveOnSignal(self._save)

        self._last_epoch_step = plan.data.steps - 1 if isinstance(plan.data, Arrays) else None  # A loader may not tell.
        self._first_step = record.steps
        self._last_recovery_step = record.steps
        self._saved_progress = self._progress()
        self._is_between_updates = True
        self._is_in_step = False
        self._should_stop = False

    def train(self) -> History:
        signal_handlers = self._signals.installed() if self._writer else contextlib.nullcontext()
        with signal_handlers, contextlib.closing(self._recovery):
            try:
                self._train_epochs()
            except RunDivergedError as error:
                self._signals.is_deferring = True
                raise self._roll_back(str(error)) from None
            except BaseException as error:
                self._save_after(error)
                steps = self._record.steps - self._first_step
                if isinstance(error, InputError) and steps:
                    error.args = (f"{error} This showed only after {steps} step(s), whose training is kept.",)
                raise
        history = History({name: column.tolist() for name, column in self._record.history.columns.items()})
        history.kept_start = self._best_weights.restore() and self._record.best_epoch == START_EPOCH
        self._plan.hooks.call("train_end", {name: column[-1] for name, column in history.items() if column})
        return history

    def _train_epochs(self) -> None:
        self._plan.hooks.call("train_begin", {})
        if not self._plan.is_finished(self._record):
            self._best_weights.consider_start(self._record, self._evaluation)
            with self._trainer.locked():
                self._recovery.start()
        while not (self._should_stop or self._plan.is_finished(self._record)):
            self._train_epoch()

    def _train_epoch(self) -> None:
        plan, record = self._plan, self._record
        epoch = len(record.history)
        if not record.epoch_steps:
            record.epoch_shuffle_seed = record.shuffle_seed if plan.shuffle else None
        plan.hooks.call("epoch_begin", epoch, {})
        self._detector.start_epoch()
        self._display.start(f"Epoch {epoch + 1}/{plan.epochs}", record.epoch_steps, plan.data.steps)
        data = plan.data
        if isinstance(data, Arrays):
            seed = record.shuffle_seed if record.epoch_shuffle_seed is None else record.epoch_shuffle_seed
            data = data.augmented(seed, epoch)
        for batch in data.batches(epoch, record.epoch_shuffle_seed, skip=record.epoch_steps):
            self._train_step(batch)
            if self._should_stop and self._is_between_updates:
                self._save_uninterrupted()
                return
        if not self._is_between_updates:
            self._finish_update()
            self._after_update()
        self._end_epoch()

    def _train_step(self, batch: Batch) -> None:
        """Train on one batch. A small network's step takes microseconds, so this skips calls that would do nothing."""
        trainer, plan, record = self._trainer, self._plan, self._record
        if plan.schedule and self._is_between_updates:
            learning_rate = learning_rate_at(plan.schedule, record.steps)
            with trainer.lock:
                trainer.check_open()
                set_scheduled_learning_rate(trainer, learning_rate)
        if plan.hooks.batch_begin:
            plan.hooks.call("batch_begin", record.steps, {})
        if batch.pool:
            with trainer.lock:
                trainer.check_open()
                trainer.set_sample_count(batch.pool_size)
                batch = filling.for_training(trainer, batch)
        inputs = self._class_weigher(batch.arrays, batch.interface) if self._class_weigher else batch.arrays
        if self._moves_batch_axes:
            inputs = in_model_layout(self._feeds, inputs)
        keeps_outputs = self._epoch_outputs is not None
        read_outputs = functools.partial(self._read_outputs, batch) if keeps_outputs or self._epoch_loss.terms else None

        self._signals.is_deferring = self._is_in_step = True
        with trainer.lock:
            trainer.check_open()
            trainer.set_sample_count(batch.pool_size)
            weighed_count = None
            if batch.sample_count < batch.interface.batch_size and trainer.file.takes_sample_weights:
                weighed_count = batch.sample_count
                inputs = short_batches.with_weightless_filling(trainer, inputs, batch.interface, weighed_count)
            if batch.interface.sized is not trainer.session.sized:
                trainer.resize(batch.interface.sized)
            trainer.session.keep_predictions(keeps_outputs or bool(trainer.output_ranges.watched))
            label_counts = trainer.loss_counts.for_batch(inputs, batch.interface.sized, weighed_count)
            ends_epoch = record.epoch_steps == self._last_epoch_step
            try:
                loss = trainer.step(
                    inputs, read_outputs=read_outputs, weighed_count=weighed_count, ends_virtual_batch=ends_epoch
                )
            except DivergenceError:
                loss = math.nan
            except Error:
                # A step that is refused or fails leaves the model as it was, or one that cannot be saved.
                self._is_in_step = False
                raise
        record.steps += 1
        if not math.isfinite(loss):
            raise RunDivergedError("The loss became NaN or infinite")
        self._epoch_loss.add_step(loss, label_counts)
        if any(label_counts):  # Otherwise the loss is 0, and says nothing about the weights.
            self._recovery.observe(loss)
            self._detector.observe(loss)
        self._is_between_updates = not trainer.state.pending_steps
        self._is_in_step = False

        if self._display.follows_steps:
            self._display.step(record.loss_sum / record.epoch_steps)
        if plan.hooks.batch_end:
            self._should_stop |= call_and_check_stop(plan.hooks.batch_end, record.steps - 1, {"loss": loss})
        if self._is_between_updates:
            self._after_update()

    def _read_outputs(self, batch: Batch) -> None:
        """Keep what the epoch's logs need, while the session has the step's results."""
        trainer = self._trainer
        self._epoch_loss.read_terms()
        if self._epoch_outputs is not None:
            inputs = trainer.loss_counts.with_masked_labels_ignored(batch.arrays, batch.interface.sized)
            self._epoch_outputs.add_batch(*without_padding(inputs, output_views(trainer.file, trainer.session), batch))

    def _finish_update(self) -> None:
        """Apply the gradients that have been accumulated so far."""
        self._is_in_step = True
        with self._trainer.locked():
            self._trainer.finish_virtual_batch()
        self._is_between_updates = True
        self._is_in_step = False

    def _after_update(self) -> None:
        steps, every = self._record.steps, self._plan.checkpoint_every
        is_save_due = every is not None and steps // every > self._saved_progress.steps // every
        if is_save_due or steps - self._last_recovery_step >= _STEPS_BETWEEN_RECOVERY_POINTS:
            self._check_weights_are_finite()
            self._offer_recovery_point(ends_epoch=False, is_saved=is_save_due)
        if is_save_due:
            self._save()
        self._signals.stop_deferring()

    def _end_epoch(self) -> None:
        plan, record = self._plan, self._record
        logs = self._measure_epoch()
        self._display.finish(logs)
        self._signals.is_deferring = True
        recorded_logs = dict(logs)  # Callbacks may change `logs`, also to what cannot be recorded.
        record.history.append_epoch(recorded_logs)
        self._epoch_loss.reset()
        if plan.metrics.functions:
            self._epoch_outputs = EpochOutputs(self._trainer.file.interface, plan.metrics.functions)
        try:
            if plan.hooks.epoch_end:
                self._should_stop |= call_and_check_stop(plan.hooks.epoch_end, len(record.history) - 1, logs)
                recorded_logs |= checked_logs(logs)
                record.history.update_last_epoch(recorded_logs)
        finally:
            self._best_weights.update(record, recorded_logs)
        early_stopping = plan.hooks.early_stopping
        if early_stopping and early_stopping.monitor not in recorded_logs:
            raise unknown_monitor_error(early_stopping.monitor, list(recorded_logs))
        if not (self._should_stop or plan.is_finished(record)):
            self._offer_recovery_point(ends_epoch=True, is_saved=self._writer is not None)
        self._save_uninterrupted()

    def _measure_epoch(self) -> dict[str, float]:
        """Validate, and return the epoch's logs. Raises RunDivergedError if they show that the run has diverged."""
        plan = self._plan
        self._check_weights_are_finite()
        logs = self._epoch_loss.means()
        self._detector.check_epoch_loss("loss", logs["loss"])
        if self._epoch_outputs is not None:
            logs |= self._epoch_outputs.measure()
        if self._evaluation:
            plan.hooks.call("test_begin", {})
            scores = self._evaluation.run()
            logs |= {f"val_{name}": score for name, score in scores.items()}
            if plan.loss is None:  # A user's function may grow for reasons of its own.
                self._detector.check_epoch_loss("val_loss", logs["val_loss"])
            plan.hooks.call("test_end", scores)
        learning_rate = self._last_learning_rate()
        if learning_rate is not None:
            logs["learning_rate"] = learning_rate
        return logs

    def _learning_rate(self) -> float | None:
        with self._trainer.locked():
            return current_learning_rate(self._trainer) if self._trainer.file.roles.optimizers else None

    def _last_learning_rate(self) -> float | None:
        """Return that of the last update. Until this call has taken a step, its schedule has not set any."""
        has_stepped = self._record.steps > self._first_step
        if self._plan.schedule and not has_stepped and self._record.last_learning_rate is not None:
            return self._record.last_learning_rate
        return self._learning_rate()

    # Checkpoints

    def _progress(self) -> _Progress:
        return _Progress(self._record.steps, len(self._record.history))

    def _save(self) -> None:
        if self._writer is None or self._saved_progress == self._progress():
            return
        self._record_settings(self._record)
        with self._trainer.lock:
            self._check_weights_are_finite()
            epoch = StoredEpoch() if self._epoch_outputs is None else self._epoch_outputs.stored()
            self._writer.write(self._record, self._best_weights.arrays, epoch)
        self._saved_progress = self._progress()

    def _save_uninterrupted(self) -> None:
        self._signals.is_deferring = True
        self._save()
        self._signals.stop_deferring()

    def _save_after(self, error: BaseException) -> None:
        """Save if the state allows it. `error` ends the run, and is the failure to report.

        Cutting a virtual batch short makes the resumed run differ a little from an unbroken one. That is done only
        for a signal or a failed write, which is how a callback that prints meets a lost terminal.
        """
        can_save = self._is_between_updates or self._signals.has_pending_signal or isinstance(error, OSError)
        if not can_save or self._is_in_step or self._trainer.closed:
            return
        self._signals.is_deferring = True
        with contextlib.suppress(OSError, Error):
            self._finish_update()
            self._save()

    def _record_settings(self, record: RunRecord) -> None:
        """Put the callbacks' states and the learning rates into a record that is going to be saved."""
        trainer = self._trainer
        record.callback_states = self._plan.hooks.states()
        with trainer.locked():
            record.learning_rate = unscheduled_learning_rate(trainer) if trainer.file.roles.optimizers else None
        record.last_learning_rate = self._last_learning_rate()

    # Divergence

    def _check_weights_are_finite(self) -> None:
        """Raise if they are not. A step returns the loss before its update, so the last may have done harm unseen."""
        with self._trainer.locked():
            for name in self._recovery.names:
                if not is_finite(self._trainer.session.constant(name)):
                    raise RunDivergedError(f"{name!r} became NaN or infinite")

    def _offer_recovery_point(self, *, ends_epoch: bool, is_saved: bool) -> None:
        self._last_recovery_step = self._record.steps
        with self._trainer.locked():
            self._recovery.consider_copy(ends_epoch=ends_epoch, is_saved=is_saved)

    def _recovery_point(self) -> _RecoveryPoint:
        record = self._record
        copy = msgspec.structs.replace(record, term_sums=dict(record.term_sums), term_counts=dict(record.term_counts))
        if self._writer:
            self._record_settings(copy)
        return _RecoveryPoint(copy, len(record.history), replace(self._trainer.state.mask_key))

    def _roll_back(self, symptom: str) -> DivergenceError:
        """Put good weights back into the model and the checkpoint, and return the error that says so."""
        trainer, record = self._trainer, self._record
        learning_rate = self._learning_rate()
        with trainer.locked():
            point = self._recovery.restore()
            if point:
                trainer.seed_dropout(point.mask_key)
                self._roll_back_checkpoint(point)
            if self._best_weights.restore():
                origin = "its start" if record.best_epoch == START_EPOCH else f"epoch {(record.best_epoch or 0) + 1}"
                outcome = f"The model has its best weights, of {origin}."
            elif point:
                outcome = f"The model is back at its last good state, that of step {point.record.steps}."
            else:
                outcome = "There was no room for a copy, so the model's weights are spoilt: open it again."
        if self._writer and self._saved_progress.steps:
            outcome += (
                f" {self._writer.path} still holds step {self._saved_progress.steps}."
                f" Pass {Option.SCHEDULE} to resume it at another rate."
            )
        event = f"{symptom} at step {record.steps}, in epoch {len(record.history) + 1}."
        return DivergenceError(explain_divergence(trainer.file.manifest, event, outcome, learning_rate))

    def _roll_back_checkpoint(self, point: _RecoveryPoint) -> None:
        """Replace a checkpoint from after `point`, whose weights may be finite and yet have begun to diverge."""
        if self._writer is None or self._saved_progress.steps <= point.record.steps:
            return
        best_epoch = self._record.best_epoch
        if best_epoch is not None and best_epoch >= point.epochs:  # It holds better weights than the point's.
            return
        columns = {name: column[: point.epochs] for name, column in self._record.history.columns.items()}
        record = msgspec.structs.replace(point.record, history=EpochLog(columns))
        with contextlib.suppress(OSError):  # The divergence is the failure to report.
            self._writer.write(record, self._best_weights.arrays, StoredEpoch())
            self._saved_progress = _Progress(record.steps, point.epochs)


def _report_unknown_metrics(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"The run resumes within an epoch, and its checkpoint has too little of the earlier steps for "
            f"{format_items(names)}. That epoch logs NaN instead. Validation and later epochs are not affected.",
            stacklevel=5,  # That is the user's call of fit.
        )


def _report_zero_learning_rate(file: ModelFile, plan: Plan) -> None:
    """Raise, or only warn if a callback may raise the learning rate or batch norms learn their statistics anyway."""
    alternative = python_only(", or pass schedule=")
    problem = f"The learning rate is 0, so no parameter would learn. Set {Option.SET_LEARNING_RATE}{alternative}."
    if not (plan.hooks.may_change_model or file.running_statistic_names()):
        raise InputError(problem)
    warnings.warn(problem, stacklevel=5)  # That is the user's call of fit.
