"""`Dataset`, which stands for some files, and `Samples`, which it gives once it is bound to a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mslite_train.runtime.arrays import Array

if TYPE_CHECKING:
    from mslite_train.data.binding import Binding
    from mslite_train.data.splits import Purpose


class Augmentation(NamedTuple):
    """Random changes to the samples that train."""

    # Returns the features of the samples at those positions, with the batch axis first. It draws each sample's changes
    # from that sample's generator alone, so that they depend on neither the batch nor the steps before. Any thread may
    # call it.
    read: Callable[[Array, Sequence[np.random.Generator]], Array]
    # Returns the same kind of changes to the features that it is given, for samples that have no file any more.
    change: Callable[[Array, Sequence[np.random.Generator]], Array]
    settings: str  # A checkpoint stores this, and resumes only a run that has the same.


@dataclass
class Samples:
    """A dataset's samples, as one model takes them."""

    arrays: list[Array]  # One for each of the model's inputs, in their order. Features may be `LazySamples`.
    # Where the features are stored: each file's path, or one entry for the table or for all arrays. Validation data
    # must not share any with the training data.
    sources: set[str]
    weights: Array | None = None
    # Named columns with a text for each sample, which `predict` repeats: file names, or a table's unused columns.
    # They are only read in slices.
    extra_columns: list[tuple[str, Sequence[str]]] = field(default_factory=list)
    # Returns the ascending positions of the samples to train on, and of the given share to validate on. Some samples
    # may be in neither. Without it, the samples are split as arrays are.
    split: Callable[[float], tuple[Array, Array]] | None = None
    augmentation: Augmentation | None = None
    # The same files as earlier releases read and split them, if that differs. Their checkpoints go on with these.
    as_read_earlier: Samples | None = None


class Dataset(ABC):
    """Samples in files. `fit`, `evaluate`, `predict` and `calibration=` read them as their model's input needs them."""

    @property
    @abstractmethod
    def class_names(self) -> list[str] | None:
        """The classes of the training samples, in the order that a new model gives them, or None without any."""

    @property
    @abstractmethod
    def sample_shape(self) -> tuple[int, ...]:
        """The shape that a sample has in the files, with channels or columns last."""

    @abstractmethod
    def _read(self, binding: Binding, purpose: Purpose) -> Samples:
        """Return the samples for that purpose, with labels if `binding` has targets, and add to its metadata."""

    def _has_validation_split(self, binding: Binding) -> bool:
        """Whether the files set samples aside for validation, as a folder called val does."""
        return False


def read_samples(dataset: Dataset, binding: Binding, purpose: Purpose) -> Samples:
    """Bind the dataset to a model, for the parts of this package that build on a dataset."""
    return dataset._read(binding, purpose)  # noqa: SLF001


def has_validation_split(dataset: Dataset, binding: Binding) -> bool:
    return dataset._has_validation_split(binding)  # noqa: SLF001
