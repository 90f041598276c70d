"""What a net of `auto` is designed for, what a design consists of, and the layers that the designs share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mslite_train.api import layers
from mslite_train.api.layers.layer import Layer, Tensor
from mslite_train.api.sources import DescribedNet
from mslite_train.data.dataset import Dataset
from mslite_train.runtime.arrays import Array

# Running statistics then follow the last ten steps or so. With Keras's 0.99 they would lag behind a whole short run.
NORM_MOMENTUM = 0.9


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a net is to learn. With neither classes nor `label_values`, the data has no labels."""

    data: Dataset
    sample_shape: tuple[int, ...]  # The dataset's, unless the user has asked for another.
    is_shape_chosen: bool = False  # Whether the user has, so that the net must take just that.
    class_count: int = 0
    label_values: Array | None = None  # For a regression: a row of numbers for each sample.
    seed: int = 0

    @property
    def has_labels(self) -> bool:
        return bool(self.class_count) or self.label_values is not None

    def head(self, features: Tensor) -> Any:
        """Return the net's output: the classes' probabilities, or the labels' numbers in their own units."""
        if self.label_values is None:
            return layers.Dense(self.class_count, activation="softmax", name="probabilities")(features)
        # The last layer learns standardized numbers, since an optimizer's steps would take too long to reach 100,000.
        values = self.label_values.astype(np.float64)
        spreads = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
        standardized = layers.Dense(values.shape[1], kernel_initializer="zeros", name="head")(features)
        return layers.Rescaling(spreads.tolist(), values.mean(0).tolist(), name="values")(standardized)


@dataclass(frozen=True, kw_only=True)
class Design:
    """A net, and how it trains unless flags say otherwise. The optimizer is AdamW, along a cosine."""

    net: DescribedNet
    loss: str | None = None  # By default a cross-entropy for classes, and else the mean squared error.
    learning_rate: float = 0.003
    weight_decay: float = 0.0
    batch_size: int = 32
    steps: int = 1500  # The run has about so many, in whole epochs.
    max_epochs: int = 200


def conv_norm() -> Layer:
    """Return a batch norm for a short run."""
    return layers.BatchNormalization(momentum=NORM_MOMENTUM)
