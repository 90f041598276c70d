"""The net of `auto` for images: four convolutions, which fit a microcontroller and learn from a few hundred photos."""

from __future__ import annotations

import math

from mslite_train.api import layers
from mslite_train.cli.auto.design import Design, Task, conv_norm
from mslite_train.errors import InputError

_MAX_PIXELS = 64 * 64  # Larger images are scaled down to about so many.
_SIDE_STEP = 8  # Their sides are then multiples of this.
_MAX_FIRST_MAP = 40 * 40  # The first layer has a stride of 2 if its result would have more pixels than this.
_FILTERS = (16, 32, 48, 64)
_WHITE = 255


def _input_size(height: int, width: int) -> tuple[int, int]:
    factor = math.sqrt(_MAX_PIXELS / (height * width))
    if factor >= 1:
        return height, width
    new_height, new_width = (max(round(side * factor / _SIDE_STEP), 1) * _SIDE_STEP for side in (height, width))
    return new_height, new_width


def design(task: Task) -> Design:
    if not task.class_count:
        raise InputError("auto learns the classes of images. Put the images of each class in a subfolder named for it.")
    height, width, channels = task.sample_shape
    if not task.is_shape_chosen:
        height, width = _input_size(height, width)
    image = layers.Input((height, width, channels), name="image")
    x = layers.Rescaling(1 / _WHITE)(image)
    for position, filters in enumerate(_FILTERS):
        stride = 2 if position or height * width > _MAX_FIRST_MAP else 1
        x = layers.Conv2D(filters, 3, strides=stride, padding="same", use_bias=False)(x)
        x = layers.ReLU()(conv_norm()(x))
    x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
    net = layers.Model(image, task.head(x), seed=task.seed)
    return Design(net=net, learning_rate=0.005, weight_decay=0.05, steps=1000)
