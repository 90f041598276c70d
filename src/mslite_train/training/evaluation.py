"""Computes losses and metrics in eval mode, for `TrainModel.evaluate` and for the validation in `fit`.

The losses are computed in NumPy from the model's outputs, so that each sample counts exactly once, even where a short
batch has to be padded with other samples.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.errors import InputError, InputTypeError, UnsupportedError
from mslite_train.runtime.activity_penalties import eval_session_with_penalties
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.runtime.loss_function import LossFunction, LossNodes
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer
from mslite_train.runtime.weights import weight_penalty
from mslite_train.training.batching import filling
from mslite_train.training.batching.data import Arrays, Batch, Data, tokens_per_step_of
from mslite_train.training.batching.feeds import in_model_layout
from mslite_train.training.batching.weighting import check_supports_sample_weights
from mslite_train.training.epoch_loss import loss_names
from mslite_train.training.epoch_outputs import EpochOutputs, output_views, without_padding
from mslite_train.training.metrics import Metrics, as_user_argument, labelled_outputs_of
from mslite_train.training.progress import Display, Verbosity

# The user's `loss=`: a function of (labels, outputs) that returns the loss of each sample.
SampleLoss: TypeAlias = Callable[[Any, Any], Any]
Scores: TypeAlias = dict[str, Any]  # Each is a float, but for a confusion matrix.
# For each score: a sum over one batch, and the count that the sum is to be divided by.
_Sums: TypeAlias = dict[str, tuple[float, float]]


def model_loss_of(trainer: Trainer, user_loss: SampleLoss | None) -> LossNodes | None:
    """Return the model's own loss as NumPy code. If it has no such form, return None where `user_loss` replaces it."""
    if user_loss is not None and not callable(user_loss):
        raise InputTypeError(f"loss must be a function of (labels, outputs), got {user_loss!r}.")
    with trainer.locked():
        graph, file = trainer.snapshot(), trainer.file
        try:
            if file.manifest.terms:
                return LossNodes(graph, file.manifest, file.roles, file.interface)
            # The file is from elsewhere, and does not describe its loss.
            function = LossFunction(graph, file.manifest, file.roles, file.interface)
            function.check_is_a_sum_over_samples()
        except UnsupportedError:
            if user_loss is None:
                raise
            return None
    return function


class Evaluation:
    """Scores a model on some data, at the weights that it has each time that `run` is called."""

    def __init__(self, trainer: Trainer, data: Data, user_loss: SampleLoss | None, metrics: Metrics) -> None:
        self._trainer, self._data, self._user_loss, self._metrics = trainer, data, user_loss, metrics
        self._model_loss = model_loss_of(trainer, user_loss)
        interface, manifest = trainer.file.interface, trainer.file.manifest
        has_sample_weights = len(data.feeds) > len(interface.inputs)
        if has_sample_weights and not user_loss:
            check_supports_sample_weights(trainer.file.manifest)
        self._classifier_pairs = [
            pair
            for pair in labelled_outputs_of(trainer.file)
            if interface.outputs[pair.output].name in manifest.classifiers
        ]
        names = ["loss"]
        if self._model_loss:
            names += loss_names(trainer.file.manifest)
        names += [f"{pair.prefix}accuracy" for pair in self._classifier_pairs]
        if isinstance(self._model_loss, LossFunction) and self._model_loss.has_accuracy:
            names.append("accuracy")
        self.score_names = list(dict.fromkeys([*names, *metrics.functions]))

    def run(self, verbose: Verbosity = 0) -> Scores:
        with contextlib.closing(Display(verbose, tokens_per_step_of(self._data))) as display:
            display.start("Evaluation", 0, self._data.steps)
            scores = self._compute_scores(display)
            display.finish(scores)
        return scores

    def _compute_scores(self, display: Display) -> Scores:
        trainer = self._trainer
        collected = EpochOutputs(trainer.file.interface, self._metrics.functions)
        totals = defaultdict[str, Array](lambda: np.zeros(2))  # These add up each batch's `_Sums`.
        activity_penalty = 0.0
        sample_count = 0
        for interface, batches in self._batch_groups():
            with (
                trainer.locked(),
                eval_session_with_penalties(trainer, interface.sized) as (session, activity_penalty_of),
            ):
                for batch in batches:
                    inputs = self._run_batch(session, batch)
                    activity_penalty += float(activity_penalty_of(batch.sample_count))
                    sample_count += batch.sample_count
                    for name, sums in self._score_batch(session, batch, inputs, collected).items():
                        totals[name] += sums
                    if display.bar is not None:
                        display.step(self._means(totals)["loss"])
        scores = self._means(totals) | collected.measure()
        with trainer.locked():
            if not self._user_loss:
                scores["loss"] += weight_penalty(trainer) + activity_penalty / max(sample_count, 1)
        return {name: scores[name] for name in self.score_names}

    def _batch_groups(self) -> Iterator[tuple[Interface, Iterable[Batch]]]:
        """Yield the batches in groups that can be read while the model is locked, each with its shapes."""
        batches = map(functools.partial(filling.for_evaluation, self._trainer), self._data.batches())
        if isinstance(self._data, Arrays):
            yield from itertools.groupby(batches, key=operator.attrgetter("interface"))
            return
        # A loader may use the model from a thread of its own, so it is never waited for under the lock.
        for batch in batches:
            yield batch.interface, [batch]

    def _run_batch(self, session: Session, batch: Batch) -> list[Array]:
        """Compute the outputs, and return the model's inputs in its own layout, without the sample weights."""
        inputs = in_model_layout(self._data.feeds, batch.arrays)[: len(self._trainer.file.interface.inputs)]
        for target, array in zip(session.inputs, inputs, strict=False):
            target[...] = array
        session.compute_predictions()
        return inputs

    def _score_batch(self, session: Session, batch: Batch, inputs: list[Array], collected: EpochOutputs) -> _Sums:
        """Return the sums of the batch that has just been run, and add to `collected` what the metrics need."""
        trainer, count = self._trainer, batch.sample_count
        sample_weights = batch.arrays[len(inputs) :]
        outputs = output_views(trainer.file, session)
        if self._user_loss:  # It may write to its arguments.
            outputs = [np.copy(output) for output in outputs]
        masked_inputs = trainer.loss_counts.with_masked_labels_ignored(batch.arrays, batch.interface.sized)

        sums: _Sums = {}
        if isinstance(self._model_loss, LossFunction):
            arrays = [*batch.arrays[: len(inputs)], *outputs]
            sums = _sum_foreign_loss(self._model_loss, arrays, batch.interface.batch_size, count)
        elif self._model_loss:
            outputs_in_model_layout = map(batch_restored, outputs, trainer.file.interface.output_batch_axes)
            tensors = self._model_loss.compute_terms([*inputs, *outputs_in_model_layout], batch.interface)
            sums = self._sum_terms(tensors, sample_weights, batch)

        masked_labels, real_outputs = without_padding(masked_inputs, outputs, batch)
        for pair in self._classifier_pairs:
            assert pair.class_reader
            is_correct = np.equal(*pair.class_reader.classes(masked_labels[pair.label], real_outputs[pair.output]))
            sums[f"{pair.prefix}accuracy"] = is_correct.sum(), is_correct.size
        if self._metrics.functions:
            collected.add_batch(masked_labels, real_outputs)
        if self._user_loss:
            labels, _ = without_padding(batch.arrays, outputs, batch)
            losses = self._user_loss(as_user_argument(labels), as_user_argument(real_outputs))
            sums["loss"] = sum_user_loss(losses, sample_weights, count), count
        return sums

    def _sum_terms(self, tensors: dict[str, Array], sample_weights: list[Array], batch: Batch) -> _Sums:
        """Return the sums of each term of the loss. `tensors` has the values that the manifest's terms name."""
        file, sample_count = self._trainer.file, batch.sample_count

        def trimmed(tensor_name: str, batch_axis: int) -> Array:
            array = np.atleast_1d(batch_first(tensors[tensor_name], batch_axis))
            return array[: len(array) * sample_count // batch.interface.batch_size]

        sums: _Sums = {}
        for index, (term, name) in enumerate(
            zip(file.manifest.terms, loss_names(self._trainer.file.manifest), strict=True)
        ):
            if not term.losses:  # It is one number for the whole batch.
                sums[name] = tensors[term.value].item() * sample_count, sample_count
                continue
            losses = trimmed(term.losses, term.batch_axis)
            losses = losses * (sample_weights[index][:sample_count] if sample_weights else 1)
            label_count = trimmed(term.counts, term.batch_axis).sum() if term.counts else losses.size
            sums[name] = losses.sum(), label_count
        return sums

    def _means(self, totals: dict[str, Array]) -> Scores:
        means = {}
        for name, (total, count) in totals.items():
            if count:
                means[name] = float(total / count)
            else:  # No label has counted. A step's loss is 0 then, too.
                means[name] = 0.0 if name.endswith("loss") else math.nan
        terms = self._trainer.file.manifest.terms
        if terms and not self._user_loss:
            names = loss_names(self._trainer.file.manifest)
            means["loss"] = sum(term.factor * means[name] for term, name in zip(terms, names, strict=True))
        return means


def _sum_foreign_loss(function: LossFunction, arrays: list[Array], batch_size: int, sample_count: int) -> _Sums:
    """Return the sums of a loss that the file does not describe. `arrays` are a batch's inputs and then its outputs.

    Its nodes give only the mean of a full batch. So the padding is replaced by copies of the first sample, whose share
    a batch of such copies alone tells.
    """

    def means_of_first(count: int) -> Scores:
        indices = np.arange(batch_size)
        indices[count:] = 0
        batch = []
        for array, axis in zip(arrays, function.batch_axes, strict=True):
            if axis is not None:
                array = batch_restored(array.reshape(batch_size, -1)[indices].reshape(array.shape), axis)
            batch.append(array)
        return function.compute_metrics(batch)

    padding_count = batch_size - sample_count
    means = means_of_first(sample_count)
    padding_means = means_of_first(0) if padding_count else means
    sums: _Sums = {}
    for name, mean in means.items():
        padding_sum = padding_means[name] * padding_count if np.isfinite(mean) else 0
        sums[name] = mean * batch_size - padding_sum, sample_count
    return sums


def sum_user_loss(result: object, sample_weights: list[Array], sample_count: int) -> float:
    """Return the weighted sum over a batch's samples of what the user's `loss=` returned for it."""
    losses = as_array(result, "The result of loss=")
    needs_value_per_sample = losses.ndim > 0 or bool(sample_weights)
    if needs_value_per_sample and (not losses.size or len(np.atleast_1d(losses)) % sample_count):
        raise InputError(f"loss= must return one value for each of {sample_count} rows, got the shape {losses.shape}.")
    if not sample_weights:
        return float(losses.mean(dtype=np.float64)) * sample_count
    losses_by_sample = losses.reshape(sample_count, -1)
    factors = sample_weights[0][:sample_count].reshape(sample_count, -1)
    if (factors == factors[:, :1]).all():  # One weight for each sample has been repeated for its positions.
        factors = factors[:, :1]
    is_same_for_all_terms = all(np.array_equal(weights, sample_weights[0]) for weights in sample_weights)
    if factors.shape[1] not in (1, losses_by_sample.shape[1]) or not is_same_for_all_terms:
        raise InputError(f"loss= returns the shape {losses.shape}, which sample_weight does not fit.")
    return float((losses_by_sample * factors).mean(dtype=np.float64)) * sample_count
