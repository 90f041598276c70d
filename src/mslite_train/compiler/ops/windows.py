"""The primitive 2-D convolution and pooling operators, and their gradients. Images are NHWC and filters OHWI.

The NumPy definitions loop over the window's taps (its positions), each of which meets a strided slice of the image.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler.ir import FLOAT, Array, DType, Op, Shape, Value, literal, require
from mslite_train.compiler.ir.sizes import HasSizes, are_equal, ceil_divide, is_dynamic, larger
from mslite_train.compiler.ops.movement import crop, full, pad_or_crop

Pairs: TypeAlias = tuple[tuple[int, int], ...]
_LOWEST_FLOAT = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Window(HasSizes):
    """The geometry of a sliding window. Each tuple has an entry for each spatial axis."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads: Pairs  # The padding before and after.
    same: bool = False  # Whether the pads came from TensorFlow's "same" rule, and so change with the image's size.

    def __post_init__(self) -> None:
        ranks_agree = len(self.size) == len(self.strides) == len(self.dilations) == len(self.pads)
        ranks_agree = ranks_agree and all(len(pair) == 2 for pair in self.pads)
        require(ranks_agree and all(n > 0 for n in self.size + self.strides + self.dilations), f"it has the {self}")

    @property
    def spans(self) -> Shape:
        """The window's extent with its dilation."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))

    def padded_size(self, image: Shape) -> Shape:
        """Return the spatial size of an image of that size after padding."""
        return tuple(length + sum(pair) for length, pair in zip(image, self.pads, strict=True))

    def output_size(self, image: Shape) -> Shape:
        """Return the spatial size of the result for an image of that size, and check that the window fits."""
        if is_dynamic(image) and self.has_same_pads(image):
            return tuple(map(ceil_divide, image, self.strides))
        slack = [length - span for length, span in zip(self.padded_size(image), self.spans, strict=True)]
        require(
            all(distance >= 0 for distance in slack),
            f"its window of {self.spans} is larger than its padded input of {self.padded_size(image)}",
        )
        return tuple(distance // stride + 1 for distance, stride in zip(slack, self.strides, strict=True))

    def with_same_pads(self, image: Shape) -> Window:
        """Return the window with TensorFlow's "same" padding for an image of that size."""
        pads = []
        for length, stride, span in zip(image, self.strides, self.spans, strict=True):
            total = larger(span - 1 - (length - 1) % stride, 0)
            pads.append((total // 2, total - total // 2))
        # With strides of one, the pads are the same for every image.
        return replace(self, pads=tuple(pads), same=max(self.strides) > 1)

    def has_same_pads(self, image: Shape) -> bool:
        return self.pads == self.with_same_pads(image).pads

    def has_same_or_valid_pads(self, image: Shape) -> bool:
        """Whether the padding is "same" or "valid", which is all that some formats can state."""
        return self.pads == self.unpadded().pads or self.has_same_pads(image)

    def unpadded(self) -> Window:
        return replace(self, pads=((0, 0),) * len(self.pads), same=self.same and not is_dynamic(self.pads))

    def pad(self, x: Value, fill: float = 0) -> Value:
        """Apply the window's padding to images, as an explicit operator.

        Where "same" pads depend on a dynamic size, the far side gets a few more entries, which no window reaches. The
        result is then longer by a fixed number, which keeps the expressions of all later sizes short.
        """
        pads = dict(enumerate(self.pads, 1))
        if is_dynamic(self.pads) and self.has_same_pads(x.shape[1:-1]):
            for axis, ((before, after), span) in enumerate(zip(self.pads, self.spans, strict=True), 1):
                if is_dynamic([before, after]):
                    pads[axis] = before, span - 1 - before
        return pad_or_crop(x, pads, fill)

    def unpad(self, x: Value, image: Shape) -> Value:
        """Crop padded images to the size `image` that they had before."""
        return crop(x, axes=(1, 2), starts=tuple(before for before, _ in self.pads), sizes=image)


def _taps(window: Window, output: Shape) -> Iterator[tuple[int, int, tuple[slice, ...]]]:
    """Yield the row and column of each tap, with the slice of the padded NHWC images that it meets."""

    def spatial_slice(axis: int, tap: int) -> slice:
        first = tap * window.dilations[axis]
        last = first + (output[axis] - 1) * window.strides[axis]
        return slice(first, last + 1, window.strides[axis])

    for row, column in itertools.product(*map(range, window.size)):
        yield row, column, (slice(None), spatial_slice(0, row), spatial_slice(1, column))


def _pad(x: Array, window: Window, fill: float = 0) -> Array:
    return np.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=fill)


def _group_channels(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, -1)


def _conv(x: Array, filters: Array, window: Window, groups: int) -> Any:
    images = _group_channels(_pad(x, window), groups)
    weights = filters.reshape(groups, -1, *filters.shape[1:])
    y: Any = sum(
        np.einsum("nhwgi,goi->nhwgo", images[pixels], weights[:, :, row, column], optimize=True)
        for row, column, pixels in _taps(window, window.output_size(x.shape[1:3]))
    )
    return y.reshape(*y.shape[:3], -1)


def _conv_transpose(dy: Array, filters: Array, window: Window, groups: int, image: Shape) -> Array:
    dx = np.zeros((len(dy), *window.padded_size(image), groups, filters.shape[3]), np.result_type(dy, filters))
    grouped_dy = _group_channels(dy, groups)
    weights = filters.reshape(groups, -1, *filters.shape[1:])
    for row, column, pixels in _taps(window, dy.shape[1:3]):
        dx[pixels] += np.einsum("nhwgo,goi->nhwgi", grouped_dy, weights[:, :, row, column], optimize=True)
    (top, _), (left, _) = window.pads
    return dx[:, top : top + image[0], left : left + image[1]].reshape(len(dy), *image, -1)


def _filter_gradient(dy: Array, x: Array, window: Window, groups: int) -> Array:
    images = _group_channels(_pad(x, window), groups)
    grouped_dy = _group_channels(dy, groups)
    by_tap = [np.einsum("nhwgo,nhwgi->goi", grouped_dy, images[pixels]) for *_, pixels in _taps(window, dy.shape[1:3])]
    return np.stack(by_tap, 2).reshape(dy.shape[3], *window.size, -1)


def _infer_conv(x: Value, filters: Value, window: Window, groups: int) -> tuple[Shape, DType]:
    fits = filters.shape[1:3] == window.size and x.dtype.kind == "f"
    require(fits, f"its filters {filters.shape} do not fit its window {window.size} or its {x.dtype} input")
    return (x.shape[0], *window.output_size(x.shape[1:3]), filters.shape[0]), x.dtype


def _infer_conv_transpose(dy: Value, filters: Value, window: Window, groups: int, image: Shape) -> tuple[Shape, DType]:
    fits = are_equal(dy.shape[1:], (*window.output_size(image), filters.shape[0]))
    require(fits, f"its filters {filters.shape} do not fit its input {dy.shape}")
    return (dy.shape[0], *image, groups * filters.shape[3]), dy.dtype


def _conv_axis(y: Value, position: int, axis: int) -> int | None:
    """Only the images' batch axis passes through a convolution unmixed."""
    return 0 if position == 0 and axis == 0 else None


def _conv_gradient(dy: Value, y: Value, x: Value, filters: Value, **attrs: Any) -> tuple[Value, Value]:
    return conv_transpose(dy, filters, image=x.shape[1:3], **attrs), filter_gradient(dy, x, **attrs)


def _conv_transpose_gradient(
    dy: Value, y: Value, x: Value, filters: Value, image: Shape, **attrs: Any
) -> tuple[Value, Value]:
    return conv(dy, filters, **attrs), filter_gradient(x, dy, **attrs)


conv = Op("conv", _infer_conv, compute=_conv, gradient=_conv_gradient, axis=_conv_axis)
# The gradient of a convolution's input. The attribute `image` is that input's height and width.
conv_transpose: Op = Op(
    "conv_transpose", _infer_conv_transpose, compute=_conv_transpose, gradient=_conv_transpose_gradient, axis=_conv_axis
)
# The gradient of a convolution's filters.
filter_gradient: Op = Op(
    "filter_gradient",
    lambda dy, x, window, groups: ((dy.shape[3], *window.size, x.shape[3] // groups), dy.dtype),
    compute=_filter_gradient,
)


def _infer_pool(x: Value, window: Window) -> tuple[Shape, DType]:
    pads_fit = all(larger(*pair) < size for pair, size in zip(window.pads, window.size, strict=True))
    require(pads_fit, "it pads past its window")
    require(x.dtype.kind == "f", f"it needs real numbers, not {x.dtype}")
    return (x.shape[0], *window.output_size(x.shape[1:3]), x.shape[3]), x.dtype


def _pool_axis(y: Value, position: int, axis: int) -> int | None:
    """The batch axis and the channel axis pass through a pool unmixed."""
    return axis if axis in (0, 3) else None


def _stack_taps(x: Array, window: Window, fill: float) -> Array:
    """Return what each tap meets, stacked along a new first axis."""
    images = _pad(x, window, fill)
    return np.stack([images[pixels] for *_, pixels in _taps(window, window.output_size(x.shape[1:3]))])


def _unpadded_fraction(image: Shape, window: Window) -> Array:
    """Return, for each output pixel, the fraction of its window that is not padding."""
    return np.asarray(_stack_taps(np.ones((1, *image, 1), FLOAT), window, 0).mean(0))


def unpadded_fraction(image: Shape, window: Window) -> Value:
    """Return `_unpadded_fraction` as a constant of the graph, for an image whose size may be dynamic."""
    if not is_dynamic([image, window]):
        return literal(_unpadded_fraction(image, window))
    if window.pads == window.unpadded().pads:
        return literal(1, FLOAT)
    return average_pool(window.pad(full((1, *image, 1), 1, FLOAT)), window=window.unpadded())


def _pool_gradient(x: Array, y: Array, dy: Array, window: Window, largest: bool) -> Array:
    dx = np.zeros(x.shape, dy.dtype)
    winning_tap = _stack_taps(x, window, 0).argmax(0)
    for tap, (*_, pixels) in enumerate(_taps(window, dy.shape[1:3])):
        dx[pixels] += dy * (winning_tap == tap) if largest else dy / np.prod(window.size)
    return dx


def _differentiate_pool(dy: Value, y: Value, x: Value, window: Window) -> list[Value]:
    """`pool_gradient` takes no padding, so the input is padded explicitly and the gradient is cropped."""
    is_max_pool = y.op is max_pool
    if not is_max_pool:
        dy = dy / unpadded_fraction(x.shape[1:3], window)
    images = window.pad(x, _LOWEST_FLOAT if is_max_pool else 0)
    return [window.unpad(pool_gradient(images, y, dy, window=window.unpadded(), largest=is_max_pool), x.shape[1:3])]


# A pool's window is not dilated, and its padding does not count. Of equal maxima, the first gets the gradient.
max_pool = Op(
    "max_pool",
    _infer_pool,
    compute=lambda x, window: _stack_taps(x, window, -np.inf).max(0),
    gradient=_differentiate_pool,
    axis=_pool_axis,
    bounds=lambda y, x: x,
)
average_pool: Op = Op(
    "average_pool",
    _infer_pool,
    compute=lambda x, window: _stack_taps(x, window, 0).mean(0) / _unpadded_fraction(x.shape[1:3], window),
    gradient=_differentiate_pool,
    axis=_pool_axis,
    bounds=lambda y, x: x,
)
# The gradient of an unpadded pool's input: of a max pool if `largest` is set, and otherwise of an average pool.
pool_gradient = Op("pool_gradient", lambda x, y, dy, window, largest: (x.shape, x.dtype), compute=_pool_gradient)
