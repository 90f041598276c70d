"""The nets of `auto` for a table: dense layers for rows, convolutions for windows, or without labels an autoencoder.

Each starts with a `Normalization`, so it takes the table's numbers as they stand.
"""

from __future__ import annotations

from mslite_train.api import autoencoders, layers
from mslite_train.api.layers.layer import Tensor
from mslite_train.cli.auto.design import Design, Task, conv_norm
from mslite_train.formats.msfile.manifest import ANOMALY_LOSS

_UNITS = (128, 64)
_DROPOUT = 0.2  # Only for classes: it would make a predicted number less exact.
_FILTERS = (16, 32)  # Of the first convolution, and of all later ones.
_KERNEL = 5
_MIN_CONVOLUTIONS = 3
_MAX_LAST_LENGTH = 8  # Convolutions halve a window until it is no longer, so that their last sees most of it.
_MIN_WINDOW = 8  # A shorter window is treated as one row.


def design(task: Task) -> Design:
    if not task.has_labels:
        net = autoencoders.autoencoder(task.sample_shape, task.seed)
        return Design(net=net, loss=ANOMALY_LOSS, learning_rate=autoencoders.LEARNING_RATE)
    readings = layers.Input(task.sample_shape, name="readings")
    x = layers.Normalization()(readings)
    has_windows = len(task.sample_shape) == 2 and task.sample_shape[0] >= _MIN_WINDOW
    features = _window_features(x, task) if has_windows else _row_features(x, task)
    net = layers.Model(readings, task.head(features), seed=task.seed)
    return Design(net=net, weight_decay=0.05)


def _row_features(x: Tensor, task: Task) -> Tensor:
    features: Tensor = layers.Flatten()(x)
    for units in _UNITS:
        features = layers.Dense(units, "relu")(features)
        if task.class_count:
            features = layers.Dropout(_DROPOUT)(features)
    return features


def _window_features(x: Tensor, task: Task) -> Tensor:
    """A state may show anywhere in a window, but a number often depends on where, as a forecast does on its end."""
    length = task.sample_shape[0]
    count = 0
    while count < _MIN_CONVOLUTIONS or length > _MAX_LAST_LENGTH:
        stride = 2 if length > _MAX_LAST_LENGTH else 1
        x = layers.Conv1D(_FILTERS[min(count, 1)], _KERNEL, strides=stride, padding="same", use_bias=False)(x)
        x = layers.ReLU()(conv_norm()(x))
        length = -(-length // stride)
        count += 1
    features: Tensor = layers.Flatten()(x)
    if task.class_count:
        features = layers.Dropout(_DROPOUT)(layers.GlobalAveragePooling1D()(x))
    return features
