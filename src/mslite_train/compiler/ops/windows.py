"""Convolution, pooling and their gradients. Images are NHWC and filters OHWI."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler.ir import FLOAT, Array, DType, Op, Shape, Value, literal, require
from mslite_train.compiler.ops.movement import crop, padded

Pairs: TypeAlias = tuple[tuple[int, int], ...]
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis. `pads` has what is added before and after.

    With `same`, the pads follow from the image's size, by TensorFlow's rule.
    """

    size: Shape
    strides: Shape
    dilations: Shape
    pads: Pairs
    same: bool = False

    def __post_init__(self) -> None:
        fits = len(self.size) == len(self.strides) == len(self.dilations) == len(self.pads)
        require(fits and min(self.size + self.strides + self.dilations) > 0, f"it has the {self}")

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilations, strict=True))

    def padded(self, image: Shape) -> Shape:
        return tuple(length + sum(pair) for length, pair in zip(image, self.pads, strict=True))

    def output(self, image: Shape) -> Shape:
        rooms = [length - span for length, span in zip(self.padded(image), self.spans, strict=True)]
        require(min(rooms) >= 0, f"its window of {self.spans} is larger than its padded input of {self.padded(image)}")
        return tuple(room // stride + 1 for room, stride in zip(rooms, self.strides, strict=True))

    def as_same(self, image: Shape) -> Window:
        """With the pads that TensorFlow's rule gives for that image."""
        steps = zip(image, self.strides, self.spans, strict=True)
        totals = (max((length - 1) // stride * stride + span - length, 0) for length, stride, span in steps)
        return replace(self, pads=tuple((n // 2, n - n // 2) for n in totals), same=max(self.strides) > 1)

    def pads_as_same(self, image: Shape) -> bool:
        return self.pads == self.as_same(image).pads

    def pads_implied(self, image: Shape) -> bool:
        """Whether a format that knows only "same" and "valid" can state it."""
        return self.pads == self.unpadded().pads or self.pads_as_same(image)

    def unpadded(self) -> Window:
        return replace(self, pads=((0, 0),) * len(self.pads))

    def pad(self, x: Value, fill: float = 0) -> Value:
        return padded(x, dict(enumerate(self.pads, 1)), fill)

    def unpad(self, x: Value) -> Value:
        sizes = tuple(length - sum(pair) for length, pair in zip(x.shape[1:3], self.pads, strict=True))
        return crop(x, axes=(1, 2), starts=tuple(before for before, _ in self.pads), sizes=sizes)


def _taps(window: Window, output: Shape) -> Iterator[tuple[int, int, tuple[slice, ...]]]:
    """Each position in the window, with the part of the padded image that it meets."""
    for taps in itertools.product(*map(range, window.size)):
        steps = zip(taps, window.dilations, output, window.strides, strict=True)
        yield taps[0], taps[1], (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in steps))


def _pad(x: Array, window: Window, fill: float = 0) -> Array:
    return np.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=fill)


def _in_groups(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, -1)


def _conv(x: Array, filters: Array, window: Window, groups: int) -> Any:
    image, weights = _in_groups(_pad(x, window), groups), filters.reshape(groups, -1, *filters.shape[1:])
    taps = _taps(window, window.output(x.shape[1:3]))
    y: Any = sum(np.einsum("nhwgi,goi->nhwgo", image[at], weights[:, :, i, j], optimize=True) for i, j, at in taps)
    return y.reshape(*y.shape[:3], -1)


def _conv_transpose(dy: Array, filters: Array, window: Window, groups: int, image: Shape) -> Array:
    dx = np.zeros((len(dy), *window.padded(image), groups, filters.shape[3]), np.result_type(dy, filters))
    weights = filters.reshape(groups, -1, *filters.shape[1:])
    for i, j, at in _taps(window, dy.shape[1:3]):
        dx[at] += np.einsum("nhwgo,goi->nhwgi", _in_groups(dy, groups), weights[:, :, i, j], optimize=True)
    (top, _), (left, _) = window.pads
    return dx[:, top : top + image[0], left : left + image[1]].reshape(len(dy), *image, -1)


def _filter_gradient(dy: Array, x: Array, window: Window, groups: int) -> Array:
    image, taps = _in_groups(_pad(x, window), groups), _taps(window, dy.shape[1:3])
    parts = [np.einsum("nhwgo,nhwgi->goi", _in_groups(dy, groups), image[at]) for _, _, at in taps]
    return np.stack(parts, 2).reshape(dy.shape[3], *window.size, -1)


def _infer_conv(x: Value, filters: Value, window: Window, groups: int) -> tuple[Shape, DType]:
    fits = filters.shape[1:3] == window.size and x.dtype.kind == "f"
    require(fits, f"its filters {filters.shape} do not fit its window {window.size} or its {x.dtype} input")
    return (x.shape[0], *window.output(x.shape[1:3]), filters.shape[0]), x.dtype


def _infer_transpose(dy: Value, filters: Value, window: Window, groups: int, image: Shape) -> tuple[Shape, DType]:
    fits = dy.shape[1:] == (*window.output(image), filters.shape[0])
    require(fits, f"its filters {filters.shape} do not fit its input {dy.shape}")
    return (dy.shape[0], *image, groups * filters.shape[3]), dy.dtype


def _images(y: Value, position: int, axis: int) -> int | None:
    return 0 if position == axis == 0 else None


def _images_and_channels(y: Value, position: int, axis: int) -> int | None:
    return axis if axis in (0, 3) else None


conv = Op(
    "conv",
    _infer_conv,
    _conv,
    lambda dy, y, x, w, **attrs: (conv_transpose(dy, w, image=x.shape[1:3], **attrs), filter_gradient(dy, x, **attrs)),
    _images,
)
# The gradient of a convolution's input, whose height and width are `image`.
conv_transpose: Op = Op(
    "conv_transpose",
    _infer_transpose,
    _conv_transpose,
    lambda dy, y, x, w, image, **attrs: (conv(dy, w, **attrs), filter_gradient(x, dy, **attrs)),
    _images,
)
filter_gradient: Op = Op(
    "filter_gradient",
    lambda dy, x, window, groups: ((dy.shape[3], *window.size, x.shape[3] // groups), dy.dtype),
    _filter_gradient,
)


def _infer_pool(x: Value, window: Window) -> tuple[Shape, DType]:
    require(
        all(max(pair) < size for pair, size in zip(window.pads, window.size, strict=True)), "it pads past its window"
    )
    require(x.dtype.kind == "f", f"it needs real numbers, not {x.dtype}")
    return (x.shape[0], *window.output(x.shape[1:3]), x.shape[3]), x.dtype


def _stacked(x: Array, window: Window, fill: float) -> Array:
    image = _pad(x, window, fill)
    return np.stack([image[at] for _, _, at in _taps(window, window.output(x.shape[1:3]))])


def _coverage(image: Shape, window: Window) -> Array:
    """The share of each window that is not padding."""
    return np.asarray(_stacked(np.ones((1, *image, 1), FLOAT), window, 0).mean(0))


def _pool_gradient(x: Array, y: Array, dy: Array, window: Window, largest: bool) -> Array:
    dx, first = np.zeros(x.shape, dy.dtype), _stacked(x, window, 0).argmax(0)
    for tap, (_, _, at) in enumerate(_taps(window, dy.shape[1:3])):
        dx[at] += dy * (first == tap) if largest else dy / np.prod(window.size)
    return dx


def _through_pool(dy: Value, y: Value, x: Value, window: Window) -> list[Value]:
    largest = y.op is max_pool
    dy = dy if largest else dy / literal(_coverage(x.shape[1:3], window))
    image = window.pad(x, _LOWEST if largest else 0)
    return [window.unpad(pool_gradient(image, y, dy, window=window.unpadded(), largest=largest))]


# Their windows are not dilated, and padding does not count. Of equal maxima, the first gets the gradient.
max_pool = Op(
    "max_pool",
    _infer_pool,
    lambda x, window: _stacked(x, window, -np.inf).max(0),
    _through_pool,
    _images_and_channels,
    lambda y, x: x,
)
average_pool = Op(
    "average_pool",
    _infer_pool,
    lambda x, window: _stacked(x, window, 0).mean(0) / _coverage(x.shape[1:3], window),
    _through_pool,
    _images_and_channels,
    lambda y, x: x,
)
# Its window has no pads.
pool_gradient = Op("pool_gradient", lambda x, y, dy, window, largest: (x.shape, x.dtype), _pool_gradient)
