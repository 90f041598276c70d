"""Sample weights, as Keras has them: each sample's loss is multiplied by its weight before the mean is taken.

Each term of a model's loss has a tensor of weights, which becomes one more input of the model when weights are given.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mslite_train.arguments import as_array, suggest_names
from mslite_train.errors import InputError, Option, UnsupportedError
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.arrays import Array, InputSpec, TensorInfo, cast_checked, check_finite
from mslite_train.runtime.interface import Interface, batch_first
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.feeds import Feed, Indices, in_model_layout

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class WeightFeed(Feed):
    """Takes a weight for each sample, or one for each of a sample's positions, such as its time steps or pixels."""

    def accept(self, value: object) -> Array:
        array = as_array(value, "sample_weight")
        position_shape = self.slot.info.shape[1:]
        if array.ndim == len(self.slot.info.shape):
            array = batch_first(array, self.axis)
        # The weights may have only the first axes of the positions, and a last axis of size 1.
        sizes = array.shape[1:]
        if sizes[-1:] == (1,):
            sizes = sizes[:-1]
        if not array.ndim or sizes != position_shape[: len(sizes)]:
            alternative = f", or the shape (N, {', '.join(map(str, position_shape))})" if position_shape else ""
            raise InputError(
                f"sample_weight takes one number for each sample{alternative}. Got the shape {array.shape}."
            )
        broadcast_axes = [1] * (len(position_shape) - len(sizes))
        return array.reshape(len(array), *sizes, *broadcast_axes)

    def convert(self, array: Array, indices: Indices | None) -> Array:
        check_finite(array, "sample_weight", indices)
        weights = cast_checked(array, _FLOAT32, "sample_weight", indices)
        if weights.min(initial=0) < 0:
            raise InputError(f"sample_weight has {weights.min():g}, and a weight cannot be negative.")
        return np.broadcast_to(weights, (len(weights), *self.slot.info.shape[1:])).copy()


def weight_feeds(file: ModelFile, interface: Interface | None = None) -> list[Feed]:
    """Return a feed for each term of the loss. A model that describes no terms gets one, for the user's `loss=`."""
    batch_size = (interface or file.interface).batch_size
    shapes = {tensor.name: tensor.shape for tensor in file.graph.tensors}
    if interface and interface.sized:
        shapes |= interface.sized.shapes

    def make_feed(shape: tuple[int, ...] = (batch_size,), batch_axis: int = 0) -> Feed:
        batch_first_shape = batch_first(np.broadcast_to(0, shape), batch_axis).shape
        if batch_first_shape[:1] != (batch_size,):
            raise UnsupportedError(f"This model's losses have the shape {shape}, so they cannot be weighed by sample.")
        return WeightFeed(
            InputSpec(TensorInfo("sample_weight", batch_first_shape, _FLOAT32)), batch_axis, is_label=False
        )

    terms = file.manifest.terms
    if not terms:
        return [make_feed()]
    return [make_feed(shapes[term.weights], term.batch_axis) if term.weights else make_feed() for term in terms]


def sample_weights_by_term(manifest: Manifest, sample_weight: object) -> list[object]:
    """Return the user's weights for each of `weight_feeds`. They are the same for all, or a dict by output name."""
    terms = manifest.terms
    if not isinstance(sample_weight, Mapping):
        return [sample_weight] * max(len(terms), 1)
    outputs = [term.outputs[0] for term in terms]
    unknown = [name for name in sample_weight if name not in outputs]
    if unknown or not sample_weight:
        name = unknown[0] if unknown else None
        raise InputError(f"sample_weight names {name!r}, which has no loss. {suggest_names(name, outputs)}")
    first_weights = as_array(next(iter(sample_weight.values())), "sample_weight")
    ones = np.ones(len(np.atleast_1d(first_weights)), _FLOAT32)
    return [sample_weight.get(name, ones) for name in outputs]


def check_supports_sample_weights(manifest: Manifest) -> None:
    terms = manifest.terms
    if not terms:
        raise UnsupportedError(
            "This model's loss has no place for sample or class weights: MindSpore or an earlier release wrote it. "
            f"Export it with {Option.NO_OPTIMIZE}, and give that to {Option.MAKE_TRAINABLE}."
        )
    if not all(term.weights for term in terms):
        raise UnsupportedError(
            "This model's loss is one number for the whole batch. To be weighed, it needs one a row."
        )


def prepare_sample_weights(
    trainer: Trainer, sample_weight: object, interface: Interface, sample_count: int
) -> list[Array]:
    """Make the model take sample weights, and return one batch's as its extra inputs. The caller holds the lock."""
    check_supports_sample_weights(trainer.file.manifest)
    feeds = weight_feeds(trainer.file, interface)
    values = sample_weights_by_term(trainer.file.manifest, sample_weight)
    arrays = [feed.convert(feed.accept(value), None) for feed, value in zip(feeds, values, strict=True)]
    for array in arrays:
        if len(array) != sample_count:
            raise InputError(f"sample_weight needs {sample_count} samples, as the batch has. Got {len(array)}.")
    trainer.enable_sample_weights()
    return in_model_layout(feeds, arrays)
