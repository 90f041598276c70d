"""`TrainModel`, the public class for training.

Its methods check their arguments and take the model's lock, and leave the work to `runtime`, `training` and `export`.
The last two are imported on first use, so that a script that only steps starts sooner.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mslite_train import capi
from mslite_train.api import datasets
from mslite_train.api.exporting import ExportingModel
from mslite_train.api.sources import DescribedNet
from mslite_train.arguments import as_array, check_flag, check_integer, check_names, check_non_negative
from mslite_train.capi.callbacks import Callback
from mslite_train.errors import InputError, InputTypeError
from mslite_train.formats.msfile import chunks_of
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import LOSS_NAMES
from mslite_train.runtime import class_names, short_batches
from mslite_train.runtime import weights as named_weights
from mslite_train.runtime.accumulation import set_virtual_batch_size
from mslite_train.runtime.arrays import (
    Array,
    InputSpec,
    check_finite,
    check_range,
    is_finite,
    match_to_inputs,
    may_be_mapped,
    to_input_dtype,
    to_input_shape,
)
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.learning_rate import current_learning_rate, set_learning_rate
from mslite_train.runtime.memory_budget import MIB
from mslite_train.runtime.normalizations import adaptable_names
from mslite_train.runtime.prediction import Prediction, predict_in_batches
from mslite_train.runtime.session import BuildOptions
from mslite_train.runtime.trainer import Trainer
from mslite_train.system import mapped
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike, path_of, write_ms

if TYPE_CHECKING:
    from mslite_train.data.replay import Replay
    from mslite_train.export.models import Exportable
    from mslite_train.training.evaluation import SampleLoss
    from mslite_train.training.history import History
    from mslite_train.training.metrics import MetricsLike
    from mslite_train.training.plan import Resume
    from mslite_train.training.progress import Verbosity
    from mslite_train.training.schedules import Schedule


class TrainModel(ExportingModel):
    """A training model, from the path or the bytes of a .ms file such as `make_trainable` gives.

    `seed` fixes the dropout masks, and the order in which `fit` shuffles.

    With `tune`, the bundled runtime fuses the file's nodes into a faster plan. Without it, it runs them one by one.
    By default a tuned model has as many `threads` as the process may use cores, up to 8. Any other has one.

    `memory_mb` is how many MiB a step may add to the process, and by default what is free. To stay inside, a tuned
    model recomputes activations, with the same results. A call that cannot fit raises OutOfMemoryError before it runs.

    In a file that MindSpore wrote, a node with one of `loss_names` in its name is part of the loss.
    """

    def __init__(
        self,
        source: PathLike | Bytes,
        *,
        threads: int | None = None,
        tune: bool = True,
        loss_names: str | Iterable[str] = LOSS_NAMES,
        optimization_level: capi.OptimizationLevel = capi.OptimizationLevel.O0,
        seed: int | None = None,
        memory_mb: float | None = None,
    ) -> None:
        if isinstance(source, DescribedNet):
            raise InputTypeError("A net of mt.layers has no loss yet. Pass mt.make_trainable(net) to TrainModel.")
        memory_bytes = None if memory_mb is None else int(check_non_negative("memory_mb", memory_mb) * MIB)
        loss_names = check_names("loss_names", loss_names)
        options = BuildOptions(threads, bool(tune), loss_names, optimization_level, memory_bytes)
        seed = None if seed is None else check_integer("seed", seed, 0, 2**64 - 1)
        with PublicCall([source]):
            self._trainer = Trainer(source, options, seed)
        self._lock = self._trainer.lock
        self._interface = self._trainer.file.interface

    @property
    def _native(self) -> capi.Model:  # type: ignore[override]
        return self._trainer.native_model

    @property
    def _manifest(self) -> Manifest:  # type: ignore[override]
        return self._trainer.file.manifest

    def _check_open(self) -> None:
        self._trainer.check_open()

    def close(self) -> None:
        """Free the native memory now. Closing twice is fine."""
        super().close()
        self._trainer.release()

    def set_class_names(self, names: Sequence[str] | Mapping[str, Sequence[str]]) -> None:
        """Name the classes, in the order of their numbers, or those of several outputs in a dict.

        The names are kept by `save`, `export`, `save_weights` and checkpoints, and come back as `class_names`.
        """
        with self._trainer.locked():
            class_names.set_class_names(self._trainer, names)

    @property
    def batch_size(self) -> int:
        """The number of samples in a full batch, which is the most that `step` takes."""
        return self._interface.batch_size

    @property
    def memory_mb(self) -> float:
        """The MiB that a step on a full batch is expected to add to the process, even if the budget is less."""
        with self._trainer.locked():
            return self._trainer.expected_step_bytes() / MIB

    def step(
        self,
        *inputs: object,
        sample_weight: object = None,
        before: Callback | None = None,
        after: Callback | None = None,
    ) -> float:
        """Train on one batch, with an array for each of `inputs`, and return the loss before the update.

        Along a dynamic dimension, the arrays may be shorter than `inputs` says, here and in all other calls. The batch
        is such a dimension, unless MindSpore or an earlier release wrote the file, or its source fixes the batch size.
        `sample_weight` is as in `fit`. `before` and `after` are called with a NodeCall around each node. An exception
        in one is raised when the step has finished.
        """
        try:
            if sample_weight is None and before is None and after is None:
                with self._lock:
                    loss = self._trainer.try_direct_step(inputs)
                if loss is not None:
                    return loss
            # Without a mapped file to watch, PublicCall would only translate errors, which is not worth its time.
            if sample_weight is None and not self._trainer.file.frozen_base and not may_be_mapped(inputs):
                return self._step(inputs, None, before, after)
        except (OSError, ImportError):
            with PublicCall():
                raise
        with PublicCall(inputs):
            return self._step(inputs, sample_weight, before, after)

    def _step(
        self, inputs: Sequence[object], sample_weight: object, before: Callback | None, after: Callback | None
    ) -> float:
        batch, interface, sample_count = self._check_labelled_batch(inputs, "step")
        trainer = self._trainer
        with self._lock:
            trainer.check_open()
            if sample_weight is not None:
                batch += self._sample_weights(sample_weight, interface, sample_count)
            trainer.file.forget_threshold()
            if sample_count < interface.batch_size:
                with short_batches.ready_for_step(trainer, batch, interface, sample_count) as ready:
                    trainer.resize(ready.interface.sized)
                    return trainer.step(ready.arrays, before, after, weighed_count=ready.weighed_count)
            if interface.sized is not trainer.session.sized:
                trainer.resize(interface.sized)
            return trainer.step(batch, before, after)

    def gradients(self, *inputs: object, sample_weight: object = None) -> dict[str, Array]:
        """Return the gradient of one batch's loss for each trainable parameter, laid out as in `get_weights`.

        It takes what `step` takes, and changes nothing. The gradients are neither clipped nor decayed.
        The first call builds a second native model, with its own activations and a copy of the trainable weights.
        """
        with PublicCall(inputs):
            from mslite_train.runtime import gradients

            batch, interface, sample_count = self._check_labelled_batch(inputs, "gradients")
            trainer = self._trainer
            with trainer.locked():
                if sample_weight is not None:
                    batch += self._sample_weights(sample_weight, interface, sample_count)
                if sample_count < interface.batch_size:
                    with short_batches.ready_for_step(trainer, batch, interface, sample_count) as ready:
                        return gradients.compute_gradients(trainer, ready.arrays, ready.interface.sized)
                return gradients.compute_gradients(trainer, batch, interface.sized)

    def apply_gradients(self, gradients: Mapping[str, object]) -> None:
        """Make one update of the optimizer, with its clipping and decay, from a dict such as `gradients` returns.

        The first call builds a further native model, which holds a copy of the trainable weights and optimizer state.
        """
        from mslite_train.runtime.gradients import apply_gradients

        if not isinstance(gradients, Mapping):
            raise InputTypeError(f"apply_gradients takes a dict of arrays by name, got {type(gradients).__name__}.")
        with self._trainer.locked():
            apply_gradients(self._trainer, gradients)
            self._trainer.file.forget_threshold()

    def _sample_weights(self, sample_weight: object, interface: Interface, sample_count: int) -> list[Array]:
        from mslite_train.training.batching.weighting import prepare_sample_weights

        return prepare_sample_weights(self._trainer, sample_weight, interface, sample_count)

    def _check_labelled_batch(self, inputs: Sequence[object], call: str) -> tuple[list[Array], Interface, int]:
        """Like `_check_batch`, but the labels may be class names. Trying numbers first costs those nothing."""
        try:
            return self._check_batch(inputs, call)
        except InputTypeError:
            from mslite_train.training.batching.reading import DataReader
        values = match_to_inputs(inputs, self._interface.input_specs, call)
        return self._check_batch(DataReader(self._trainer).with_class_numbers(values), call)

    def _check_batch(self, inputs: Sequence[object], call: str) -> tuple[list[Array], Interface, int]:
        """Return a checked array for each input, the interface for a full batch of such samples, and their number."""
        interface = self._interface
        if len(inputs) != len(interface.input_specs) or isinstance(inputs[0], dict):
            inputs = match_to_inputs(inputs, interface.input_specs, call)
        if interface.has_lengths:
            interface = interface.for_data([inputs[position] for position in interface.feature_positions])
        batch = []
        for position, slot in enumerate(interface.input_specs):  # This is faster than a strict zip.
            value, info = inputs[position], slot.info
            # An array that needs no conversion takes as few calls as possible, since each counts in a small step.
            if type(value) is np.ndarray and value.shape == info.shape and value.dtype == info.dtype:
                array = value
                if array.base is not None:
                    mapped.watch_array(array)
                if slot.index_limit is not None or slot.bounds:
                    check_range(array, slot)
            else:
                array = as_array(value, slot)
                if position <= interface.counted_input and array.shape != info.shape:
                    sample_count = _count_step_samples(interface, inputs[interface.counted_input])
                    if sample_count < interface.batch_size:
                        slots = interface.for_samples(sample_count).input_specs_for(sample_count)
                        return list(map(_check_array, inputs, slots)), interface, sample_count
                array = to_input_dtype(to_input_shape(array, slot, any_batch_size=False), slot)
            if not is_finite(array):
                check_finite(array, slot)
            batch.append(array)
        return batch, interface, interface.batch_size

    def predict(
        self, *inputs: object, before: Callback | None = None, after: Callback | None = None
    ) -> Array | tuple[Array, ...]:
        """Return the output in eval mode for any number of samples, or a tuple if there are several outputs.

        It takes a dataset too, and no labels. A model that has only one batch size pads its batches, as does the
        official library.
        """
        with self._prediction(inputs, before, after) as prediction:
            return prediction.result()

    @contextlib.contextmanager
    def _prediction(
        self, inputs: Sequence[object], before: Callback | None = None, after: Callback | None = None
    ) -> Iterator[Prediction]:
        with PublicCall(inputs):
            interface, trainer = self._interface, self._trainer
            slots = [interface.input_specs[position] for position in interface.feature_positions]
            features = match_to_inputs(datasets.features_of(self, inputs), slots, "predict")
            if interface.has_lengths:
                interface = interface.for_data(features)
            if interface.counted_input >= 0:
                value = features[interface.feature_positions.index(interface.counted_input)]
                is_full = type(value) is np.ndarray and value.shape == interface.inputs[interface.counted_input].shape
                if not is_full and 0 < (sample_count := interface.count_samples(value)) < interface.batch_size:
                    interface = short_batches.interface_for_eval(trainer, interface, sample_count)
            with trainer.locked(), trainer.eval_session(interface.sized) as session:

                def run_batch(batch: list[Array]) -> list[Array]:
                    for position, array in zip(interface.feature_positions, batch, strict=True):
                        session.inputs[position][...] = array
                    session.compute_predictions(before, after)
                    return [tensor.read() for tensor in session.predictions]

                shorten = functools.partial(short_batches.shorten_last_prediction, trainer, interface)
                yield predict_in_batches(interface, features, run_batch, shorten)

    @property
    def learning_rate(self) -> float:
        """The nominal learning rate, with or without virtual batches.

        With several optimizers it is the first one's, and setting it scales the others' in proportion.
        """
        with self._trainer.locked():
            return current_learning_rate(self._trainer)

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        with self._trainer.locked():
            set_learning_rate(self._trainer, check_non_negative("learning_rate", learning_rate))

    def set_virtual_batch(self, steps: int) -> None:
        """Update once every `steps` steps, as one batch of all their samples would. 1, or 0, switches that off.

        The gradients of a virtual batch that is under way are applied first, as one batch of the steps taken.
        """
        with self._trainer.locked():
            set_virtual_batch_size(self._trainer, max(check_integer("steps", steps, 0), 1))

    def get_weights(self, *, trainable: bool = False) -> dict[str, Array]:
        """Return copies of the parameters and batch-norm statistics by name, or of the trainable parameters alone.

        Convolution weights are OIHW, or OIK in one dimension, as in PyTorch and MindSpore. The statistics include
        those of each Normalization layer that the source left for `fit` to adapt.
        """
        trainer = self._trainer
        with trainer.locked(reads_base=False):
            weight_names = named_weights.names_of(trainer)
            if trainable:
                weight_names = [name for name in weight_names if named_weights.is_trainable(trainer, name)]
            else:
                weight_names += adaptable_names(trainer)
            return {name: named_weights.view_of(trainer, name).copy() for name in weight_names}

    def set_weights(self, weights: Mapping[str, object], *, strict: bool = True) -> None:
        """Set any of the arrays that `get_weights` gives. If one does not fit, nothing changes.

        PyTorch's `num_batches_tracked` is ignored, and without `strict` so is every name that the model lacks.
        """
        if not isinstance(weights, Mapping):
            raise InputTypeError(f"set_weights takes a dict of arrays by name, got {type(weights).__name__}.")
        with self._trainer.locked(reads_weights=False):
            named_weights.set_weights(self._trainer, weights, strict=strict)
            self._trainer.file.forget_threshold()

    def save(self, path: PathLike) -> None:
        """Write the training graph with its weights, optimizer state and learning rate.

        The virtual batch setting is not part of the file. In the middle of a virtual batch, saving is refused.
        """
        with self._trainer.locked():
            self._trainer.state.check_no_steps_are_pending("save")
            named_weights.check_finite_weights(self._trainer)
            self._trainer.output_ranges.store()
            write_ms(path_of(path), chunks_of(self._trainer.snapshot()))

    @contextlib.contextmanager
    def _exportable(self) -> Iterator[Exportable]:
        from mslite_train.export.models import TrainedModel

        with self._trainer.locked():
            yield TrainedModel(self._trainer)

    def export_micro_weights(
        self, path: PathLike, *, float16: bool = False, changeable: str | Iterable[str] = ()
    ) -> None:
        """Write the constants of `export(optimize=False)` back to back, for code that Micro generated from that.

        Each weight in `changeable` is preceded by its shape, as int32.
        """
        with PublicCall():
            from mslite_train.export import export_micro_weights

            export_micro_weights(self._trainer, path, float16=float16, changeable=check_names("changeable", changeable))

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
        loss: SampleLoss | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: Resume = True,
        verbose: Verbosity = "auto",
        feature_cache_mb: float = 128,
        sample_weight: object = None,
        class_weight: Mapping[Any, Any] | Literal["balanced"] | None = None,
        metrics: MetricsLike | None = None,
        replay: Replay | None = None,
    ) -> History:
        """Train on an array for each input, a dataset of `mt.data` or an iterable of batches, up to `epochs` epochs.

        Labels may be class names. A model that has none takes them from arrays or a dataset, in sorted order.

        `schedule` maps the number of steps taken to a learning rate. `accumulate` steps make one update. A callback
        is a function of (epoch, logs), which may return True to stop, or an EarlyStopping. `loss` is for validation,
        as in `evaluate`.

        `sample_weight` has a factor for the loss of each sample, and `class_weight` one for each class. With batches,
        `sample_weight=True` says that each ends with its weights. `metrics` is a list of names such as "f1", or a
        dict of functions of all the labels and outputs. They measure each epoch's steps, and the validation data.

        `replay` mixes in the samples that it has kept of earlier calls, and then keeps some of these. An epoch repeats
        samples until all classes have equally many.

        `seed` fixes the order of the samples and the dropout masks.

        In an untrained net, a Normalization layer that was never adapted is first adapted to the training samples.
        With `epochs=0` that is all that happens.

        `checkpoint` is written after each epoch, every `checkpoint_every` steps, and on SIGTERM, SIGHUP and Ctrl-C.
        If the file exists, its run goes on, unless it has another model, loss or data, which is refused.
        With `resume="weights"`, a run of this model that is finished or differs is followed by a new one from its
        weights. With `resume=False` the file is replaced.

        If the network starts with frozen layers, their outputs for each sample are cached for later epochs, in at most
        `feature_cache_mb` MiB.
        """
        with PublicCall():
            from mslite_train.training import callbacks as hooks
            from mslite_train.training import loop, plan, schedules
            from mslite_train.training.batching import data
            from mslite_train.training.batching.reading import DataReader
            from mslite_train.training.metrics import Metrics

            self._check_open()
            plan.check_batch_size(self._trainer.file, batch_size)
            checkpoint = None if checkpoint is None else path_of(checkpoint)
            reader = DataReader(self._trainer, names_classes=True, checkpoint=checkpoint if resume else None)
            samples = data.data_of(self._trainer, _data_arguments(x, y, more), "fit", sample_weight, reader=reader)
            if validation_data is None and not validation_split and reader.has_validation_split(x):
                validation_data = x
            training, validation = plan.split_training_and_validation(
                self._trainer, reader, samples, validation_data, validation_split
            )
            options = plan.Plan(
                data=training,
                validation=validation,
                epochs=epochs,
                shuffle=shuffle,
                seed=seed,
                schedule=None if schedule is None else schedules.as_schedule("schedule", schedule),
                accumulate=accumulate,
                hooks=hooks.Hooks(callbacks, schedule),
                loss=loss,
                metrics=Metrics(self._trainer, metrics),
                class_weight=class_weight,
                checkpoint=checkpoint,
                checkpoint_every=checkpoint_every,
                resume=resume,
                verbose=verbose,
                feature_cache_mb=feature_cache_mb,
                replay=replay,
                metadata=reader.metadata,
            )
            return loop.fit(self._trainer, options)

    def evaluate(
        self,
        x: object,
        y: object = None,
        *more: object,
        loss: SampleLoss | None = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: object = None,
        metrics: MetricsLike | None = None,
    ) -> dict[str, Any]:
        """Return the model's "loss" in eval mode, and a classifier's "accuracy", on data in any form that `fit` takes.

        `loss(labels, outputs)` returns the loss of each sample. It is needed only if the graph's is not recognised.
        `sample_weight` and `metrics` are as in `fit`. The weights apply to the loss alone. The metric
        "confusion_matrix" is an array of counts, with a row for each true class and a column for each predicted one.

        A Keras model with activity regularizers is evaluated in a second native model, which lasts for the call.
        """
        with PublicCall():
            from mslite_train.data.splits import FOR_TESTING
            from mslite_train.training import evaluation, plan
            from mslite_train.training.batching import data
            from mslite_train.training.metrics import Metrics

            self._check_open()
            plan.check_batch_size(self._trainer.file, batch_size)
            samples = data.data_of(
                self._trainer, _data_arguments(x, y, more), "evaluate", sample_weight, purpose=FOR_TESTING
            )
            return evaluation.Evaluation(self._trainer, samples, loss, Metrics(self._trainer, metrics)).run(verbose)

    def save_weights(self, path: PathLike, *, trainable: bool = False) -> None:
        """Write what `get_weights` returns, as safetensors. With `trainable`, only what training changes."""
        with PublicCall():
            from mslite_train.training.storage import weights

            check_flag("trainable", trainable)
            weights.save_weights(self._trainer, path, trainable=trainable)

    def load_weights(self, path: PathLike) -> None:
        """Set every weight from safetensors or a checkpoint. If a name or a shape does not fit, nothing changes."""
        with PublicCall():
            from mslite_train.training.storage import weights

            weights.load_weights(self._trainer, path)

    def save_adapter(self, folder: PathLike) -> None:
        """Write the LoRA adapters, and any other weight that trains or was loaded with them, as a folder for peft."""
        with PublicCall():
            from mslite_train.training.peft import adapters

            adapters.save_adapter(self._trainer, folder)

    def load_adapter(self, folder: PathLike) -> None:
        """Load adapters from a peft folder.

        Their base, rank, alpha and layers have to be the model's, or nothing changes.
        """
        with PublicCall():
            from mslite_train.training.peft import adapters

            adapters.load_adapter(self._trainer, folder)


def trainer_of(model: TrainModel) -> Trainer:
    """Return the model's trainer, for the parts of this package that build on TrainModel."""
    return model._trainer  # noqa: SLF001


def _count_step_samples(interface: Interface, value: object) -> int:
    """Return the number of samples in the value for the interface's `counted_input`, if a step can take that many."""
    sample_count = interface.count_samples(value)
    if not 1 <= sample_count <= interface.batch_size:
        raise InputError(
            f"{interface.input_specs[interface.counted_input]} has {sample_count} samples, and a step takes from 1 to "
            f"{interface.batch_size}. For more, use fit, or make the model with a larger batch size."
        )
    return sample_count


def _check_array(value: object, slot: InputSpec) -> Array:
    array = to_input_dtype(to_input_shape(as_array(value, slot), slot, any_batch_size=False), slot)
    check_finite(array, slot)
    return array


def _data_arguments(x: object, y: object, more: tuple[object, ...]) -> tuple[object, ...]:
    """Return the data that `fit` or `evaluate` got. Without `y` it is `x` alone."""
    return (x,) if y is None and not more else (x, y, *more)
