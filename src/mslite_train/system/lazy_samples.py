"""An array of samples that are read only when they are asked for, such as decoded images or windows over a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
# Returns the samples at those positions as a new array, with the batch axis first. Any thread may call it.
ReadSamples: TypeAlias = Callable[[Array], Array]


class LazySamples:
    """It stands in for a read-only NumPy array, and has that type in annotations.

    It offers what batching needs: a shape and a dtype, an index into its samples, and moving its batch axis.
    `np.asarray` reads all of it.
    """

    def __init__(
        self, read: ReadSamples, shape: tuple[int, ...], dtype: DTypeLike, *, is_slow: bool, batch_axis: int = 0
    ) -> None:
        self._read = read
        self.batch_axis = batch_axis
        self.is_slow = is_slow
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.itemsize = self.dtype.itemsize
        self.nbytes = self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | Array) -> Array:
        if self.batch_axis:
            return np.asarray(self)[index]
        positions = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index, np.int64)
        if not len(positions):
            return np.empty((0, *self.shape[1:]), self.dtype)
        return np.asarray(self._read(positions), self.dtype).reshape(len(positions), *self.shape[1:])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        samples = np.moveaxis(cast(Array, self), self.batch_axis, 0)[:]
        return np.asarray(np.moveaxis(samples, 0, self.batch_axis), dtype)

    def transpose(self, order: Sequence[int]) -> LazySamples:
        """Move the batch axis, as `np.moveaxis` asks. The other axes have to keep their order."""
        shape = tuple(self.shape[axis] for axis in order)
        batch_axis = list(order).index(self.batch_axis)
        return LazySamples(self._read, shape, self.dtype, is_slow=self.is_slow, batch_axis=batch_axis)


def lazy_samples(read: ReadSamples, shape: tuple[int, ...], dtype: DTypeLike, *, is_slow: bool) -> Array:
    """Return an array whose samples come from `read`. If that `is_slow`, batches are read ahead in a thread."""
    return cast(Array, LazySamples(read, shape, dtype, is_slow=is_slow))


def select_samples(array: Array, positions: Array) -> Array:
    """Return `array[positions]`, which is lazy if the array is."""
    if not isinstance(array, LazySamples):
        return np.asarray(array[positions])
    shape = (len(positions), *array.shape[1:])
    return lazy_samples(lambda rows: array[positions[rows]], shape, array.dtype, is_slow=array.is_slow)


def is_slow_to_read(array: object) -> bool:
    return isinstance(array, LazySamples) and array.is_slow
