"""The training loop."""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mslite_train.errors import DivergenceError, Error, InputError, InputTypeError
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
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import checkpoint
from mslite_train.training.blow_ups import BlowUps
from mslite_train.training.callbacks import asks_to_stop, scalar
from mslite_train.training.data import Batch
from mslite_train.training.epoch_loss import EpochLoss
from mslite_train.training.evaluation import outputs_of
from mslite_train.training.feeds import in_model_layout
from mslite_train.training.history import Figures, History
from mslite_train.training.metrics import Seen
from mslite_train.training.plan import Plan, unknown_monitor
from mslite_train.training.progress import Display
from mslite_train.training.record import Record
from mslite_train.training.recovery import Recovery
from mslite_train.training.resuming import Start, claimed, is_finished
from mslite_train.training.schedules import rate_at
from mslite_train.training.signals import Interrupts
from mslite_train.training.state import kept_names
from mslite_train.training.weighting import weight_feeds

_STEPS_BETWEEN_COPIES = 100


def fit(trainer: Trainer, plan: Plan) -> History:
    plan.check(trainer)
    with contextlib.closing(Display(plan.verbose)) as display, claimed(trainer, plan) as start:
        run = Run(trainer, start, display)
        with _set_up_for(trainer, start.plan):
            return run.to_the_end()


@contextlib.contextmanager
def _set_up_for(trainer: Trainer, plan: Plan) -> Iterator[None]:
    """The accumulation, the feature cache and the schedule belong to one call."""
    virtual_batch = trainer.state.virtual_batch_size
    try:
        with trainer.locked():
            set_virtual_batch_size(trainer, plan.accumulate or virtual_batch)
            if plan.is_weighted(trainer):
                trainer.enable_sample_weights()
            trainer.set_feature_cache(min(int(plan.feature_cache_mb * 2**20), 2**62) if plan.epochs > 1 else 0)
        yield
    finally:
        with trainer.lock:
            if not trainer.session.native.closed:
                trainer.set_feature_cache(0)
                try:
                    if not trainer.session.damaged_weights:
                        set_virtual_batch_size(trainer, virtual_batch)
                        trainer.set_sample_count(None)
                finally:
                    end_schedule(trainer)


@dataclass(frozen=True)
class _Place:
    """Where a run stood. The record's history goes on growing, and had that many `epochs`."""

    record: Record
    epochs: int
    masks: MaskKey


class Run:
    """Only between updates do the model and the record agree, so only then is a checkpoint written."""

    def __init__(self, trainer: Trainer, start: Start, display: Display) -> None:
        plan = start.plan
        self._trainer, self._plan, self._display = trainer, plan, display
        self._weigher, self._evaluation = plan.weigher(trainer), plan.evaluation(trainer)
        if not (plan.schedule or is_finished(start.record, plan)) and start.record.rate == 0:
            _check_rate_of_zero(trainer, plan)
        with trainer.locked():
            trainer.finish_virtual_batch()
        self._record, self._best, seen = start.apply()
        with trainer.locked():
            check_has_not_diverged(trainer, for_training=True)
        self._feeds = plan.data.feeds
        if self._weigher:
            self._feeds = [*plan.data.feeds[: len(trainer.file.interface.inputs)], *weight_feeds(trainer)]
        self._loss = EpochLoss(trainer, self._record)
        # A run that had no metrics has not kept the outputs of its last epoch.
        self._seen = Seen(trainer) if plan.metrics.functions and (seen or not self._record.position) else None
        if self._seen:
            self._seen.adopt(seen)
        with trainer.locked():
            self._recovery = Recovery(trainer, self._place)
        self._blow_ups = BlowUps(trainer, self._record.history)
        self._interrupts = Interrupts(self._save)
        self._saved_at = self._began_at = self._moment
        self._offered_at = self._record.steps
        self._between_updates, self._in_step, self._stop_asked = True, False, False

    @property
    def _moment(self) -> tuple[int, int]:
        return self._record.steps, len(self._record.history)

    @property
    def _rate(self) -> float | None:
        with self._trainer.locked():
            return current_learning_rate(self._trainer) if self._trainer.file.roles.optimizers else None

    @property
    def _last_rate(self) -> float | None:
        """A run may be resumed after an epoch's last step, and the schedule has set no rate in this call then."""
        has_stepped = self._record.steps > self._began_at[0]
        if self._plan.schedule and not has_stepped and self._record.last_rate is not None:
            return self._record.last_rate
        return self._rate

    def to_the_end(self) -> History:
        plan = self._plan
        signals = self._interrupts.caught() if plan.checkpoint else contextlib.nullcontext()
        with signals, contextlib.closing(self._recovery):
            try:
                self._epochs()
            except _DivergedError as error:
                self._interrupts.held = True
                raise self._recovered_from(str(error)) from None
            except BaseException as error:
                self._save_after(error)
                if isinstance(error, InputError) and (steps := self._record.steps - self._began_at[0]):
                    error.args = (f"{error} This showed only after {steps} step(s), whose training is kept.",)
                raise
        self._take_best_weights()
        history = self._record.history.as_history()
        plan.hooks.call("train_end", {name: column[-1] for name, column in history.items() if column})
        return history

    def _epochs(self) -> None:
        self._plan.hooks.call("train_begin", {})
        if not is_finished(self._record, self._plan):
            with self._trainer.locked():
                self._recovery.start()
        while not (self._stop_asked or is_finished(self._record, self._plan)):
            self._epoch()

    def _epoch(self) -> None:
        plan, record, data = self._plan, self._record, self._plan.data
        if not record.position:
            record.order_seed = record.seed if plan.shuffle else None
        plan.hooks.call("epoch_begin", len(record.history), {})
        self._blow_ups.start_epoch()
        self._display.start(f"Epoch {len(record.history) + 1}/{plan.epochs}", record.position, data.steps)
        for batch in data.batches(len(record.history), record.order_seed, record.position):
            self._step(batch)
            if self._stop_asked and self._between_updates:
                self._save_in_full()
                return
        if not self._between_updates:
            self._finish_update()
            self._updated()
        self._end_epoch()

    def _step(self, batch: Batch) -> None:
        trainer, plan, record = self._trainer, self._plan, self._record
        if plan.schedule and self._between_updates:
            rate = rate_at(plan.schedule, record.steps)
            with trainer.lock:
                trainer.check_open()
                set_scheduled_learning_rate(trainer, rate)
        plan.hooks.call("batch_begin", record.steps, {})
        arrays = self._weigher(batch.arrays, batch.interface) if self._weigher else batch.arrays
        inputs = in_model_layout(self._feeds, arrays)

        def read() -> None:
            self._loss.read_terms()
            if self._seen:
                judged = trainer.loss_counts.with_masked_labels_ignored(batch.arrays, batch.interface.sized)
                self._seen.add(judged, outputs_of(trainer, trainer.session), batch.count)

        self._interrupts.held, self._in_step = True, True
        with trainer.lock:
            trainer.check_open()
            trainer.set_sample_count(batch.pool)
            trainer.resize(batch.interface.sized)
            trainer.session.keep_predictions(bool(self._seen))
            counts = trainer.loss_counts.for_batch(inputs, batch.interface.sized)
            try:
                loss = trainer.step(inputs, read_outputs=read)
            except DivergenceError:
                loss = math.nan
            except Error:
                # A step that is refused or fails leaves the model as it was, or one that cannot be saved.
                self._in_step = False
                raise
        record.steps += 1
        if not math.isfinite(loss):
            raise _DivergedError("The loss became NaN or infinite")
        self._loss.add(loss, counts)
        if any(counts):
            self._recovery.observe(loss)
            self._blow_ups.observe(loss)
        record.position += 1
        self._between_updates, self._in_step = not trainer.state.pending_steps, False
        self._display.step(record.loss_sum / record.position)
        if plan.hooks.batch_end:
            self._stop_asked |= asks_to_stop(plan.hooks.batch_end, record.steps - 1, {"loss": loss})
        if self._between_updates:
            self._updated()

    def _finish_update(self) -> None:
        self._in_step = True
        with self._trainer.locked():
            self._trainer.finish_virtual_batch()
        self._between_updates, self._in_step = True, False

    def _updated(self) -> None:
        steps, every = self._record.steps, self._plan.checkpoint_every
        is_due = bool(every and steps // every > self._saved_at[0] // every)
        if is_due or steps - self._offered_at >= _STEPS_BETWEEN_COPIES:
            self._offer(ends_epoch=False, is_saved=is_due)
        if is_due:
            self._save()
        self._interrupts.release()

    def _end_epoch(self) -> None:
        plan, record = self._plan, self._record
        self._check_weights()
        logs = self._loss.means()
        self._check_has_not_blown_up("loss", logs)
        logs |= self._seen.measured(plan.metrics) if self._seen else dict.fromkeys(plan.metrics.functions, math.nan)
        if self._evaluation:
            plan.hooks.call("test_begin", {})
            scores = self._evaluation.run()
            logs |= {f"val_{name}": score for name, score in scores.items()}
            if plan.loss is None:
                self._check_has_not_blown_up("val_loss", logs)
            plan.hooks.call("test_end", scores)
        if (rate := self._last_rate) is not None:
            logs["learning_rate"] = rate
        self._display.finish(logs)
        self._interrupts.held = True
        record.history.append(measured := dict(logs))
        self._loss.reset()
        self._seen = Seen(self._trainer) if plan.metrics.functions else None
        try:
            self._stop_asked |= asks_to_stop(plan.hooks.epoch_end, len(record.history) - 1, logs)
            measured |= _figures(logs)
            record.history.amend(measured)
        finally:
            self._keep_if_best(measured)
        if (stopping := plan.hooks.early_stopping) and stopping.monitor not in measured:
            raise InputError(unknown_monitor(stopping.monitor, list(measured)))
        if not (self._stop_asked or is_finished(record, plan)):
            self._offer(ends_epoch=True, is_saved=plan.checkpoint is not None)
        self._save_in_full()

    def _keep_if_best(self, logs: dict[str, float]) -> None:
        stopping, record = self._plan.hooks.early_stopping, self._record
        if stopping is None or stopping.monitor not in logs:
            return
        best = None if record.best_epoch is None else record.history.columns[stopping.monitor][record.best_epoch]
        if stopping.improves(logs[stopping.monitor], best):
            record.best_epoch, record.monitor = len(record.history) - 1, stopping.monitor
            with self._trainer.lock:
                names = kept_names(self._trainer) if stopping.restore_best_weights else []
                self._best = {name: self._trainer.session.constant(name).copy() for name in names}

    def _take_best_weights(self) -> bool:
        stopping = self._plan.hooks.early_stopping
        if not (self._best and stopping and stopping.restore_best_weights):
            return False
        with self._trainer.lock:
            self._trainer.set_constants(self._best)
        return True

    def _save_in_full(self) -> None:
        self._interrupts.held = True
        self._save()
        self._interrupts.release()

    def _save_after(self, error: BaseException) -> None:
        """`error` is the failure to report.

        Cutting a virtual batch short makes the resumed run differ a little from an unbroken one. That is done only
        for a signal or a failed write, which is how a callback that prints meets a lost terminal.
        """
        can_save = self._between_updates or self._interrupts.is_waiting or isinstance(error, OSError)
        if not can_save or self._in_step or self._trainer.session.native.closed:
            return
        self._interrupts.held = True
        with contextlib.suppress(OSError, Error):
            self._finish_update()
            self._save()

    def _save(self) -> None:
        if self._plan.checkpoint is None or self._saved_at == self._moment:
            return
        self._note_settings(self._record)
        with self._trainer.lock:
            self._check_weights()
            seen = self._seen.arrays() if self._seen else []
            checkpoint.write(self._plan.checkpoint, self._trainer, self._record, self._best, seen)
        self._saved_at = self._moment

    def _note_settings(self, record: Record) -> None:
        if self._plan.checkpoint:
            record.callbacks = self._plan.hooks.state()
            with self._trainer.locked():
                record.rate = unscheduled_learning_rate(self._trainer) if self._trainer.file.roles.optimizers else None
            record.last_rate = self._last_rate

    def _check_weights(self) -> None:
        """A step returns the loss before its update, so the last one may have done harm unseen."""
        with self._trainer.locked():
            for name in self._recovery.names:
                if not is_finite(self._trainer.session.constant(name)):
                    raise _DivergedError(f"{name!r} became NaN or infinite")

    def _check_has_not_blown_up(self, name: str, logs: dict[str, float]) -> None:
        if complaint := self._blow_ups.complaint(name, logs[name]):
            raise _DivergedError(complaint)

    def _offer(self, *, ends_epoch: bool, is_saved: bool) -> None:
        self._offered_at = self._record.steps
        with self._trainer.locked():
            if not ends_epoch:
                self._check_weights()
            self._recovery.offer(ends_epoch=ends_epoch, is_saved=is_saved)

    def _place(self) -> _Place:
        record = self._record
        copy = replace(record, term_sums=dict(record.term_sums), term_counts=dict(record.term_counts))
        self._note_settings(copy)
        return _Place(copy, len(record.history), replace(self._trainer.state.mask_key))

    def _recovered_from(self, what: str) -> DivergenceError:
        """Puts good weights back into the model and the checkpoint."""
        trainer, record, rate, path = self._trainer, self._record, self._rate, self._plan.checkpoint
        lower = "Lower the learning rate" + (f" (now {rate:g})" if rate is not None else "")
        parts = [
            f"{what} at step {record.steps}, in epoch {len(record.history) + 1}.",
            f"{lower}, warm it up, or scale the inputs and targets to about 1.",
        ]
        with trainer.locked():
            place = self._recovery.go_back()
            if place:
                trainer.seed_dropout(place.masks)
                self._take_checkpoint_back(place)
            if self._take_best_weights():
                parts.append(f"The model has its best weights, of epoch {(record.best_epoch or 0) + 1}.")
            elif place:
                parts.append(f"The model is back at its last good state, that of step {place.record.steps}.")
            else:
                parts.append("There was no room for a copy, so the model's weights are spoilt: open it again.")
        if path and self._saved_at[0]:
            parts.append(f"{path} still holds step {self._saved_at[0]}. Pass schedule= to resume it at another rate.")
        if any(term.kind == "function" for term in trainer.file.manifest.terms):
            parts.append("In your own loss, np.sqrt and np.log have no slope at 0: add 1e-12, or use np.linalg.norm.")
        return DivergenceError(" ".join(parts))

    def _take_checkpoint_back(self, place: _Place) -> None:
        """A later one may hold weights that were finite and already blown up. One with later best weights stays."""
        path, now = self._plan.checkpoint, self._record
        is_later = self._saved_at[0] > place.record.steps
        if not (path and is_later) or (now.best_epoch is not None and now.best_epoch >= place.epochs):
            return
        history = Figures()
        history.adopt({name: column[: place.epochs] for name, column in now.history.columns.items()})
        record = replace(place.record, history=history)
        with contextlib.suppress(OSError):  # The divergence is the failure to report.
            checkpoint.write(path, self._trainer, record, self._best, [])
            self._saved_at = record.steps, place.epochs


class _DivergedError(DivergenceError):
    """From this run itself, and not from a callback that trains another model."""


def _check_rate_of_zero(trainer: Trainer, plan: Plan) -> None:
    """A callback may raise it, and batch norms learn their statistics at any rate."""
    problem = "The learning rate is 0, so no parameter would learn. Set model.learning_rate, or pass schedule=."
    if not (any(plan.hooks.at.values()) or trainer.file.running_statistic_names()):
        raise InputError(problem)
    warnings.warn(problem, stacklevel=5)


def _figures(logs: dict[str, float]) -> dict[str, float]:
    for name, value in logs.items():
        if not isinstance(name, str) or not isinstance(scalar(value), numbers.Real):
            raise InputTypeError(f"A callback may add numbers to logs, by name. Got {name!r}: {value!r}.")
    return {name: float(scalar(value)) for name, value in logs.items()}
