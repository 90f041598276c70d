"""The rules for the custom operators of MediaPipe's models. `layers.py` says what a rule is.

The layers keep their options as the bytes of a C struct. The operators that crop an image around landmarks keep theirs
as a FlexBuffers map. MediaPipe runs those on one sample, and here each sample of a batch has a crop of its own.
"""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.tflite.file import MEDIAPIPE_TRANSPOSED_CONV, Operator
from mslite_train.compiler.frontends.tflite.layers import ACTIVATIONS, Rule
from mslite_train.compiler.frontends.tflite.parameters import filters_in_kernel_layout
from mslite_train.compiler.ir import FLOAT, INT, Shape, Value, literal, require
from mslite_train.compiler.ir.sizes import are_equal, larger
from mslite_train.formats import flexbuffer

_SAME_PADDING = 1  # In the C struct. The format's own options number the paddings differently.
_INDEX_MARGIN = 0.1  # A pool's indices are floats, with this added so that truncating them is safe.
_CROP_OPERATOR_VERSION = 2  # The first version had other layouts and formulas.
_CROP_OPTIONS = (
    "subset_idxs", "left_rotation_idx", "right_rotation_idx", "target_rotation_radians", "output_width",
    "output_height", "scale_x", "scale_y",
)  # fmt: skip


def _transposed_convolution(op: Operator, x: Value, filters: Value, bias: Value) -> Value:
    padding, stride_w, stride_h = struct.unpack_from("<3i", op.custom_options)
    filters = filters_in_kernel_layout(op, filters)
    strides = (stride_h, stride_w)
    crops = []
    for length, size, stride in zip(x.shape[1:3], filters.shape[1:3], strides, strict=True):
        # Unlike the built-in operator, MediaPipe computes "same" padding from the size of the input.
        total = larger(size - (length - 1) % stride - 1, 0) if padding == _SAME_PADDING else 0
        crops.append((total // 2, total - total // 2))
    window = ops.Window(filters.shape[1:3], strides, (1, 1), tuple(crops))
    return ops.transposed_convolution(x, filters, window) + bias


def _pool_options(op: Operator) -> tuple[Shape, int]:
    """Return the height and width of a pool's window, and the code of its activation."""
    _, stride_w, stride_h, width, height, activation = struct.unpack_from("<6i", op.custom_options)
    require((stride_h, stride_w) == (height, width), "its windows overlap or have gaps, which is not supported")
    return (height, width), activation


def _max_pool_with_indices(op: Operator, x: Value) -> list[Value]:
    """An index counts the pixels of its window, row by row."""
    (window_h, window_w), activation = _pool_options(op)
    batch_size, height, width, channels = x.shape
    require(are_equal([height % window_h, width % window_w], [0, 0]), f"its windows do not tile its input {x.shape}")
    rows = height // window_h
    columns = width // window_w
    tiles = ops.view(x, batch_size, rows, window_h, columns, window_w * channels)
    windows = ops.view(ops.move_axis(tiles, 2, 3), batch_size, rows * columns, window_h * window_w, channels)
    indices = ops.view(ops.arg_extreme(windows, 2, largest=True), batch_size, rows, columns, channels)
    size = (window_h, window_w)
    maxima = ops.pool(ops.max_pool, x, ops.Window(size, size, (1, 1), ((0, 0), (0, 0))))
    return [ACTIVATIONS[activation](maxima), ops.cast(indices, dtype=FLOAT) + _INDEX_MARGIN]


def _max_unpool(op: Operator, x: Value, indices: Value) -> Value:
    """Put each value where its pool found it, and zeros in the rest of that window."""
    (window_h, window_w), _ = _pool_options(op)
    batch_size, rows, columns, channels = x.shape
    by_window = (batch_size, rows * columns, 1, channels)
    pixels = literal(np.arange(window_h * window_w)[:, None], FLOAT)
    windows = ops.where(ops.equal(ops.floor(ops.view(indices, *by_window)), pixels), ops.view(x, *by_window), 0)
    tiles = ops.view(windows, batch_size, rows, columns, window_h, window_w * channels)
    return ops.view(ops.move_axis(tiles, 3, 2), batch_size, rows * window_h, columns * window_w, channels)


def _resample(images: Value, points: Value) -> Value:
    """Interpolate the images at points of (x, y), where the pixels lie at integers, and have zeros around them."""
    height, width = images.shape[1:3]
    grid = (points * 2 + 1) / literal([width, height], FLOAT) - 1
    return ops.grid_sample(images, grid, "linear", "zeros", corners=False)


def _crop_options(op: Operator, *names: str) -> dict[str, Any]:
    """Return the options of an operator that works with a crop, which have to be exactly those that are named."""
    require(op.version == _CROP_OPERATOR_VERSION, f"it has version {op.version}, and only version 2 is supported")
    options = flexbuffer.read_map(op.custom_options) if names else {}
    require(options.keys() == set(names), f"it has the options {sorted(options)}, and needs {sorted(names)}")
    return options


def _landmarks_to_matrix(op: Operator, landmarks: Value) -> Value:
    """Return the 4x4 matrix that maps the pixels of a crop into the image.

    The crop is the bounding box of some landmarks, enlarged by a factor. It is turned so that, in the crop, the line
    between two given landmarks has the target angle.
    """
    options = _crop_options(op, *_CROP_OPTIONS)
    xs = ops.select(landmarks, 2, 0)
    ys = ops.select(landmarks, 2, 1)
    cos, sin = _crop_rotation(xs, ys, options)
    subset = np.array(options["subset_idxs"], INT)
    require(subset.size and 0 <= subset.min() <= subset.max() < xs.shape[1], "it reads landmarks that do not exist")
    xs = ops.gather_at(xs, 1, subset)
    ys = ops.gather_at(ys, 1, subset)
    corner_x, step_x = _span(cos * xs + sin * ys, options["scale_x"], options["output_width"])
    corner_y, step_y = _span(cos * ys - sin * xs, options["scale_y"], options["output_height"])
    first_row = [cos * step_x, -sin * step_y, cos * corner_x - sin * corner_y]
    second_row = [sin * step_x, cos * step_y, sin * corner_x + cos * corner_y]
    affine = ops.stack([ops.join(first_row, 1), ops.join(second_row, 1)], 1)
    # The third row and column are for the depth, which stays as it is.
    linear_part = ops.pad_or_crop(ops.narrow(affine, 2, 0, 2), {1: (0, 2), 2: (0, 2)})
    translation = ops.pad_or_crop(ops.narrow(affine, 2, 2, 1), {1: (0, 2), 2: (3, 0)})
    return linear_part + translation + literal(np.diag([0, 0, 1, 1]), FLOAT)


def _crop_rotation(xs: Value, ys: Value, options: dict[str, Any]) -> tuple[Value, Value]:
    """Return the cosine and the sine of the angle by which each sample's crop is turned."""
    left = options["left_rotation_idx"]
    right = options["right_rotation_idx"]
    dx = ops.narrow(xs, 1, right, 1) - ops.narrow(xs, 1, left, 1)
    dy = ops.narrow(ys, 1, right, 1) - ops.narrow(ys, 1, left, 1)
    dx = ops.where(ops.square(dx) + ops.square(dy) > 0, dx, 1)  # Two equal points have an angle of zero.
    length = ops.sqrt(ops.square(dx) + ops.square(dy))
    target_cos = math.cos(options["target_rotation_radians"])
    target_sin = math.sin(options["target_rotation_radians"])
    return (dx * target_cos + dy * target_sin) / length, (dy * target_cos - dx * target_sin) / length


def _span(coordinates: Value, factor: float, pixels: int) -> tuple[Value, Value]:
    """Return where a crop of so many pixels starts along one axis, and how long a pixel is."""
    low = ops.reduce(ops.reduce_min, coordinates, [1])
    high = ops.reduce(ops.reduce_max, coordinates, [1])
    length = (high - low) * factor
    return (low + high - length) * 0.5, length / pixels


def _transform_points(matrix: Value, xs: Value, ys: Value) -> Value:
    """Apply each sample's 4x4 matrix to points in a plane. `xs` and `ys` have the shape (samples or 1, points, 1)."""
    rows = ops.narrow(ops.view(matrix, -1, 4, 4), 1, 0, 2)
    per_x, per_y, translation = (ops.unsqueeze(ops.select(rows, 2, column), 1) for column in (0, 1, 3))
    return xs * per_x + ys * per_y + translation


def _crop_images(op: Operator, images: Value, matrix: Value) -> Value:
    """Interpolate the images at the centres of the crop's pixels. A point outside the outermost pixels gives zero."""
    options = _crop_options(op, "output_height", "output_width")
    size = (options["output_height"], options["output_width"])
    ys, xs = (literal(indices.reshape(1, -1, 1) + 0.5, FLOAT) for indices in np.indices(size))
    points = ops.view(_transform_points(matrix, xs, ys) - 0.5, -1, *size, 2)
    height, width = images.shape[1:3]
    distance_to_edge = ops.minimum(points, literal([width - 1, height - 1], FLOAT) - points)
    is_inside = ops.reduce(ops.reduce_min, distance_to_edge, [3]) >= 0
    return ops.where(is_inside, _resample(images, points), 0)


def _transform_landmarks(op: Operator, landmarks: Value, matrix: Value) -> Value:
    """Map landmarks from a crop into the image. A third coordinate stays as it is."""
    _crop_options(op)
    require(landmarks.rank == 3 and landmarks.shape[2] in (2, 3), f"{landmarks.shape} is no shape of landmarks")
    points = _transform_points(matrix, ops.narrow(landmarks, 2, 0, 1), ops.narrow(landmarks, 2, 1, 1))
    return points if landmarks.shape[2] == 2 else ops.join([points, ops.narrow(landmarks, 2, 2, 1)], 2)


RULES: dict[str, Rule] = {
    MEDIAPIPE_TRANSPOSED_CONV: _transposed_convolution,
    "custom MaxPoolingWithArgmax2D": _max_pool_with_indices,
    "custom MaxUnpooling2D": _max_unpool,
    "custom Resampler": lambda op, images, points: _resample(images, points),
    "custom Landmarks2TransformMatrix": _landmarks_to_matrix,
    "custom TransformTensorBilinear": _crop_images,
    "custom TransformLandmarks": _transform_landmarks,
}
