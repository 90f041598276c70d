"""The training loop."""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterator

from mslite_train.arguments import non_negative
from mslite_train.errors import DivergenceError, InputTypeError
from mslite_train.runtime.arrays import is_finite
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import checkpoint
from mslite_train.training.callbacks import asks_to_stop, scalar
from mslite_train.training.data import Batch, Stream
from mslite_train.training.evaluation import outputs_of
from mslite_train.training.feeds import in_model_layout
from mslite_train.training.fingerprint import batch_sum
from mslite_train.training.history import History
from mslite_train.training.identity import kept_names, model_id
from mslite_train.training.metrics import Seen
from mslite_train.training.plan import Plan, unknown_monitor
from mslite_train.training.progress import Display
from mslite_train.training.resuming import is_finished, may_be_new, starting_point
from mslite_train.training.signals import Interrupts
from mslite_train.training.weighting import Weigher, weight_feeds


def fit(trainer: Trainer, plan: Plan) -> History:
    plan.check(trainer)
    display, weigher = Display(plan.verbose), plan.weigher(trainer)
    if plan.is_weighted(trainer):
        with trainer.held():
            trainer.flush()
            trainer.take_sample_weights()
    with _accumulating(trainer, plan.accumulate), contextlib.closing(display):
        while True:
            run = Run(trainer, plan, display, weigher)
            with _caching_features(trainer, plan.feature_cache_mb if plan.epochs > 1 else 0):
                history = run.to_the_end()
            # The loader's batches were skipped unseen and may be new, so it meets the checkpoint as a finished one.
            if not run.skipped_everything():
                return history


@contextlib.contextmanager
def _caching_features(trainer: Trainer, megabytes: float) -> Iterator[None]:
    trainer.session.native.set_feature_cache(min(int(megabytes * 2**20), 2**62))
    try:
        yield
    finally:
        if not trainer.session.native.closed:
            trainer.session.native.set_feature_cache(0)


@contextlib.contextmanager
def _accumulating(trainer: Trainer, steps: int | None) -> Iterator[None]:
    before = trainer.virtual_batch
    with trainer.held():
        trainer.set_virtual_batch(steps or before)
    try:
        yield
    finally:
        if not trainer.session.native.closed:
            with trainer.held():
                trainer.set_virtual_batch(before)


class Run:
    """Only between updates do the model and the record agree, so only then is a checkpoint written."""

    def __init__(self, trainer: Trainer, plan: Plan, display: Display, weigher: Weigher | None) -> None:
        self._trainer, self._plan, self._display, self._weigher = trainer, plan, display, weigher
        self._record, self._best, seen = starting_point(trainer, plan)
        self._feeds = (
            [*plan.data.feeds[: len(trainer.interface.inputs)], *weight_feeds(trainer)] if weigher else plan.data.feeds
        )
        self._evaluation = plan.evaluation(trainer)
        self._terms = trainer.manifest.terms if len(trainer.manifest.terms) > 1 else ()
        # A run that had no metrics has not kept the outputs of its last epoch.
        self._seen = Seen(trainer) if plan.metrics.functions and (seen or not self._record.position) else None
        if self._seen:
            self._seen.adopt(seen)
        with trainer.held():
            self._model_id = model_id(trainer) if plan.checkpoint else ""
            # A constant such as a mask may be infinite from the start.
            trained = {self._trainer.graph.tensors[index].name for index in self._trainer.roles.trainable}
            self._exempt = self._not_finite() - trained
        if self._rate == 0 and not (plan.schedule or is_finished(self._record, plan)):
            warnings.warn(
                "The learning rate is 0, as a finished cosine leaves it, so nothing will be learnt. Pass schedule=.",
                stacklevel=4,
            )
        self._interrupts = Interrupts(self._save)
        self._saved_at = self._began_at = self._moment
        self._between_updates, self._stop_asked = True, False

    @property
    def _moment(self) -> tuple[int, int]:
        return self._record.steps, len(self._record.history)

    @property
    def _rate(self) -> float | None:
        with self._trainer.held():
            return self._trainer.rate if self._trainer.roles.optimizers else None

    def skipped_everything(self) -> bool:
        """Whether a resumed run came to its end without a step, on data that may be new."""
        plan, (steps, epochs) = self._plan, self._began_at
        idle = self._record.steps == steps and len(self._record.history) > epochs
        return idle and is_finished(self._record, plan) and may_be_new(plan, self._record)

    def to_the_end(self) -> History:
        plan = self._plan
        with self._interrupts.caught() if plan.checkpoint else contextlib.nullcontext():
            try:
                while not (self._stop_asked or is_finished(self._record, plan)):
                    self._epoch()
            except DivergenceError:
                raise
            except BaseException:
                if self._between_updates and not self._trainer.session.native.closed:
                    self._interrupts.held = True
                    with contextlib.suppress(OSError, DivergenceError):  # The first failure is the one to report.
                        self._save()
                raise
        if self._best and plan.hooks.early_stopping and plan.hooks.early_stopping.restore_best_weights:
            with self._trainer.lock:
                self._trainer.update(self._best)
        return self._record.history.as_history()

    def _epoch(self) -> None:
        plan, record, data = self._plan, self._record, self._plan.data
        if not record.position:
            record.order_seed = record.seed if plan.shuffle else None
        summing = plan.checkpoint and record.sample_sum is None and not record.position and isinstance(data, Stream)
        sample_sum = 0
        self._display.start(f"Epoch {len(record.history) + 1}/{plan.epochs}", record.position, data.steps)
        for batch in data.batches(len(record.history), record.order_seed, record.position):
            if summing and isinstance(data, Stream):
                sample_sum += batch_sum(data, batch)
            self._step(batch)
            if self._stop_asked and self._between_updates:
                self._save_in_full()
                return
        if summing:
            record.sample_sum = sample_sum
        if not self._between_updates:
            with self._trainer.held():
                self._trainer.set_virtual_batch(self._trainer.virtual_batch)
            self._updated()
        self._end_epoch()

    def _step(self, batch: Batch) -> None:
        trainer, plan, record = self._trainer, self._plan, self._record
        if plan.schedule and self._between_updates:
            rate = scalar(plan.schedule(record.steps))
            with trainer.held():
                trainer.set_rate(non_negative(f"The schedule's rate at step {record.steps}", rate))
        arrays = self._weigher(batch.arrays, batch.interface) if self._weigher else batch.arrays
        self._interrupts.held, self._between_updates = True, False
        with trainer.lock:
            trainer.check_open()
            trainer.resize(batch.interface.sized)
            trainer.session.keep_predictions(bool(self._seen))
            loss = trainer.step(in_model_layout(self._feeds, arrays))
            for term in self._terms:
                name, value = f"{term.outputs[0]}_loss", trainer.session.results[term.value].read().item()
                record.term_sums[name] = record.term_sums.get(name, 0) + value
            if self._seen:
                self._seen.add(batch.arrays, outputs_of(trainer, trainer.session), batch.count)
        record.steps += 1
        if not math.isfinite(loss):
            raise self._diverged(f"The loss became {loss}")
        record.position += 1
        record.loss_sum += loss
        self._display.step(record.loss_sum / record.position)
        self._between_updates = not self._trainer.pending
        if plan.hooks.batch_end:
            self._stop_asked |= asks_to_stop(plan.hooks.batch_end, record.steps - 1, {"loss": loss})
        if self._between_updates:
            self._updated()

    def _updated(self) -> None:
        self._between_updates = True
        if (every := self._plan.checkpoint_every) and self._record.steps // every > self._saved_at[0] // every:
            self._save()
        self._interrupts.release()

    def _end_epoch(self) -> None:
        plan, record = self._plan, self._record
        self._check_weights()
        logs = {name: total / record.position for name, total in {"loss": record.loss_sum, **record.term_sums}.items()}
        logs |= self._seen.measured(plan.metrics) if self._seen else dict.fromkeys(plan.metrics.functions, math.nan)
        if self._evaluation:
            logs |= {f"val_{name}": score for name, score in self._evaluation.run().items()}
        if (rate := self._rate) is not None:
            logs["learning_rate"] = rate
        self._display.finish(logs)
        self._interrupts.held = True
        record.history.append(measured := dict(logs))
        record.position, record.loss_sum, record.term_sums = 0, 0.0, {}
        self._seen = Seen(self._trainer) if plan.metrics.functions else None
        try:
            self._stop_asked |= asks_to_stop(plan.hooks.epoch_end, len(record.history) - 1, logs)
            measured |= _figures(logs)
            record.history.amend(measured)
        finally:
            self._keep_if_best(measured)
        if (stopping := plan.hooks.early_stopping) and stopping.monitor not in measured:
            raise unknown_monitor(stopping.monitor, list(measured))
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

    def _save_in_full(self) -> None:
        self._interrupts.held = True
        self._save()
        self._interrupts.release()

    def _save(self) -> None:
        if self._plan.checkpoint is None or self._saved_at == self._moment:
            return
        record = self._record
        record.rate, record.callbacks = self._rate, self._plan.hooks.state()
        with self._trainer.lock:
            self._check_weights()
            seen = self._seen.arrays() if self._seen else []
            checkpoint.write(self._plan.checkpoint, self._trainer, self._model_id, record, self._best, seen)
        self._saved_at = self._moment

    def _not_finite(self) -> set[str]:
        return {name for name, array in self._trainer.state().items() if not is_finite(array)}

    def _check_weights(self) -> None:
        """A step returns the loss before its update, so the last one may have done harm unseen."""
        with self._trainer.held():
            if ruined := self._not_finite() - self._exempt:
                raise self._diverged(f"{min(ruined)!r} became NaN or infinite")

    def _diverged(self, what: str) -> DivergenceError:
        rate, path = self._rate, self._plan.checkpoint
        lower = "Lower the learning rate" + (f" (now {rate:g})" if rate is not None else "")
        after = "The model's weights are spoilt: open it again."
        if path and self._saved_at[0]:
            after = f"{path} still holds step {self._saved_at[0]}. Pass schedule= to resume it at another rate."
        if any(term.kind == "function" for term in self._trainer.manifest.terms):
            after += " In your own loss, np.sqrt and np.log have no slope at 0: add 1e-12, or use np.linalg.norm."
        return DivergenceError(
            f"{what} at step {self._record.steps}, in epoch {len(self._record.history) + 1}. "
            f"{lower}, warm it up, or scale the inputs and targets to about 1. {after}"
        )


def _figures(logs: dict[str, float]) -> dict[str, float]:
    for name, value in logs.items():
        if not isinstance(name, str) or not isinstance(scalar(value), numbers.Real):
            raise InputTypeError(f"A callback may add numbers to logs, by name. Got {name!r}: {value!r}.")
    return {name: float(scalar(value)) for name, value in logs.items()}
