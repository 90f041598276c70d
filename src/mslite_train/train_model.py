"""Training. The loop is imported on first use, so that a script that only steps starts sooner."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mslite_train.files import PathLike, path_of
from mslite_train.runtime.stepper import Stepper

if TYPE_CHECKING:
    from mslite_train.training.history import History
    from mslite_train.training.losses import LossFunction
    from mslite_train.training.plan import Resume
    from mslite_train.training.progress import Verbosity
    from mslite_train.training.schedules import Schedule


class TrainModel(Stepper):
    """A training model, from the path or the bytes of a .ms file.

    A node with one of `loss_names` in its name is part of the loss. The default suits the files that MindSpore
    and this package write. Without `tune`, the bundled runtime runs the file's nodes one by one. By default a tuned
    model has two threads where there are two cores, and any other has one.
    """

    def fit(
        self,
        x: object,
        y: object = None,
        *more: object,
        epochs: int = 1,
        batch_size: int | None = None,
        validation_data: object = None,
        validation_split: float = 0.0,
        shuffle: bool = True,
        seed: int | None = None,
        schedule: Schedule | float | None = None,
        accumulate: int | None = None,
        callbacks: Iterable[object] | None = None,
        loss: LossFunction | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: Resume = True,
        verbose: Verbosity = "auto",
        feature_cache_mb: float = 128,
    ) -> History:
        """Train on an array for each input, or on an iterable of batches, until the run has `epochs` epochs.

        `schedule` maps the number of steps taken to a learning rate. `accumulate` steps make one update. A callback
        is a function of (epoch, logs), which may return True to stop, or an EarlyStopping. `loss` is for validation,
        as in `evaluate`.

        `checkpoint` is written after each epoch, every `checkpoint_every` steps, and on SIGTERM and Ctrl-C. If it
        exists, its run goes on. With `resume="weights"`, a run that is finished or had other data is followed by a
        new one from its weights. With `resume=False` the file is replaced.

        What a frozen front of the network computes for each sample is kept for later epochs, in at most
        `feature_cache_mb` MiB.
        """
        from mslite_train.training import callbacks as hooks
        from mslite_train.training import data, loop, plan, schedules

        self._check_open()
        plan.check_batch_size(self, batch_size)
        everything = data.data_of(self, _given(x, y, more), "fit")
        training, validation = plan.with_validation(self, everything, validation_data, validation_split)
        options = plan.Plan(
            data=training,
            validation=validation,
            epochs=epochs,
            shuffle=shuffle,
            seed=seed,
            schedule=None if schedule is None else schedules._as_schedule("schedule", schedule),
            accumulate=accumulate,
            hooks=hooks.Hooks(callbacks, schedule),
            loss=loss,
            checkpoint=None if checkpoint is None else path_of(checkpoint),
            checkpoint_every=checkpoint_every,
            resume=resume,
            verbose=verbose,
            feature_cache_mb=feature_cache_mb,
        )
        return loop.fit(self, options)

    def evaluate(
        self,
        x: object,
        y: object = None,
        *more: object,
        loss: LossFunction | None = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
    ) -> dict[str, float]:
        """The model's own "loss" in eval mode, and a classifier's "accuracy", on data in any form that `fit` takes.

        `loss(labels, outputs)` returns the loss of each row. It is needed only if the graph's is not recognised.
        """
        from mslite_train.training import data, evaluation, plan

        self._check_open()
        plan.check_batch_size(self, batch_size)
        return evaluation.evaluate(self, data.data_of(self, _given(x, y, more), "evaluate"), loss, verbose)

    def save_weights(self, path: PathLike) -> None:
        """Write what `get_weights` returns, as safetensors."""
        from mslite_train.training import weights

        weights.save_weights(self, path)

    def load_weights(self, path: PathLike) -> None:
        """Set every weight from safetensors or a checkpoint. If a name or a shape does not fit, nothing changes."""
        from mslite_train.training import weights

        weights.load_weights(self, path)


def _given(x: object, y: object, more: tuple[object, ...]) -> tuple[object, ...]:
    return (x,) if y is None and not more else (x, y, *more)
