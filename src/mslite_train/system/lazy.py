"""Arrays that are computed only when they are read, so that an export never holds all the weights that it changes.

A weight that is dequantized, merged with its adapter, transposed and rounded is a chain of `LazyArray`s over the
model's own memory. A writer lays its file out from their shapes, and then reads each in blocks, which it drops.
A small array is computed at once, so every function here takes and may return a plain one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

MIN_LAZY_SIZE = 2**14  # An array with fewer numbers is computed at once.
_BLOCK_SIZE = 2**16  # So many numbers stay in the CPU's cache from one step of a chain to the next.
_MIN_BLOCK_ROWS = 16  # A block of a transposed matrix then uses all of each cache line that it reads.
# An array of more steps is computed at once. A formula that reads each result twice would double its time at each step.
_MAX_STEPS = 32


class LazyArray(NDArrayOperatorsMixin):
    """`function(*operands)`, which is computed anew each time that it is read.

    It stands in for a read-only NumPy array, and has that type in annotations. Its shape and dtype, `transpose` and
    `astype` cost nothing. Any other use computes all of it, so code that reads it often calls `np.asarray` first.

    If it `is_elementwise`, the operands have its shape, and a block of it needs only the same block of each. If it
    `is_read_in_blocks`, as such an array is, a slice of its rows computes only those.
    """

    if TYPE_CHECKING:  # NumPy's stubs ask for it. Without it, a ufunc converts the array.
        __array_ufunc__: Any

    def __init__(
        self,
        function: Callable[..., Any],
        operands: Sequence[Array],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        *,
        is_elementwise: bool,
    ) -> None:
        self.function = function
        self.operands = operands
        self.is_elementwise = is_elementwise
        self.steps: int = 1 + sum(getattr(x, "steps", 0) for x in operands)
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.itemsize = self.dtype.itemsize
        self.nbytes = self.size * self.itemsize

    @property
    def is_read_in_blocks(self) -> bool:
        return self.is_elementwise

    def apply(self, arrays: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*arrays), self.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if not self.is_read_in_blocks or self.size < MIN_LAZY_SIZE:
            result = self.apply([np.asarray(x) for x in self.operands])
            return np.array(result, dtype) if copy else np.asarray(result, dtype)  # It may view an operand.
        result = np.empty(self.shape, self.dtype)
        read = _reader(cast(Array, self))
        for rows in _row_ranges(self.shape):
            result[rows] = read(rows)
        return np.asarray(result, dtype)

    def transpose(self, *axes: Any) -> Array:
        order = tuple(np.ravel(axes).tolist()) if axes else tuple(reversed(range(self.ndim)))
        if order == tuple(range(self.ndim)):
            return cast(Array, self)
        shape = tuple(self.shape[axis] for axis in order)
        if self.is_elementwise:
            return elementwise(self.function, *(x.transpose(order) for x in self.operands), dtype=self.dtype)
        function = self.function
        return computed(
            lambda *arrays: function(*arrays).transpose(order), *self.operands, shape=shape, dtype=self.dtype
        )

    @property
    def T(self) -> Array:
        return self.transpose()

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Array:
        array = cast(Array, self)
        return array if dtype == self.dtype else elementwise(lambda block: block, array, dtype=dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step is None and self.is_read_in_blocks:
            return _reader(cast(Array, self))(index)
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # NumPy would take the address of an array that is gone by then.
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


class _RowArray(LazyArray):
    """A lazy array without operands, such as one in a file. `read_rows` returns any range of its rows."""

    def __init__(self, read_rows: Callable[[slice], Array], shape: tuple[int, ...], dtype: DTypeLike) -> None:
        super().__init__(lambda: read_rows(slice(None)), (), shape, dtype, is_elementwise=False)
        self.read_rows = read_rows

    @property
    def is_read_in_blocks(self) -> bool:
        return True


def _unless_small(array: LazyArray) -> Array:
    return cast(Array, array) if array.size >= MIN_LAZY_SIZE and array.steps <= _MAX_STEPS else np.asarray(array)


def computed(function: Callable[..., Any], *operands: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return `function(*operands)` as `dtype`. Reading any part of it computes all of it."""
    return _unless_small(LazyArray(function, operands, shape, dtype, is_elementwise=False))


def by_rows(read_rows: Callable[[slice], Array], *, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return the array of which `read_rows` gives any range of rows."""
    return _unless_small(_RowArray(read_rows, shape, dtype))


def elementwise(function: Callable[..., Any], *operands: Array, dtype: DTypeLike) -> Array:
    """Return `function(*operands)` as `dtype`, for a function of single numbers that broadcasts as NumPy's do."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if math.prod(shape) >= MIN_LAZY_SIZE:
        operands = tuple(broadcast_to(x, shape) for x in operands)
    return _unless_small(LazyArray(function, operands, shape, dtype, is_elementwise=True))


def broadcast_to(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    if isinstance(array, LazyArray):
        np.broadcast_to(np.broadcast_to(0, array.shape), shape)  # This raises for shapes that do not fit.
        return computed(lambda x: np.broadcast_to(x, shape), array, shape=shape, dtype=array.dtype)
    return np.broadcast_to(array, shape)


def reshape(array: Array, shape: tuple[int, ...]) -> Array:
    """Return a view of the array in that shape, or else a lazy copy."""
    if array.size < MIN_LAZY_SIZE:
        return array.reshape(shape)
    shape = np.broadcast_to(0, array.shape).reshape(shape).shape  # This checks it, and replaces a -1.
    if array.shape == shape:
        return array
    if not isinstance(array, LazyArray) and (array.flags.c_contiguous or _long_axes(array.shape) == _long_axes(shape)):
        return array.reshape(shape)
    return computed(lambda x: x.reshape(shape), array, shape=shape, dtype=array.dtype)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _row_ranges(shape: tuple[int, ...]) -> Iterator[slice]:
    count = max(_BLOCK_SIZE // math.prod(shape[1:]), _MIN_BLOCK_ROWS)
    return (slice(start, start + count) for start in range(0, shape[0], count))


def _reader(array: Array) -> Callable[[slice], Array]:
    """Return a function that computes some rows. It holds the results of the steps that cannot be computed in parts."""
    if isinstance(array, _RowArray):
        return array.read_rows
    if isinstance(array, LazyArray) and array.is_elementwise:
        readers = [_reader(x) for x in array.operands]
        return lambda rows: array.apply([read(rows) for read in readers])
    whole = np.asarray(array)
    if 0 in whole.strides:  # It is broadcast, and is fastest as it is.
        return whole.__getitem__
    return lambda rows: np.ascontiguousarray(whole[rows])


def blocks(array: Array) -> Iterator[Array]:
    """Yield the numbers of any array, some rows at a time."""
    if array.size < MIN_LAZY_SIZE or not array.size or not array.ndim:
        return iter([np.asarray(array)])
    return map(_reader(array), _row_ranges(array.shape))


def extremes(array: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Return the least and the greatest number, or those of each entry along `axis`. They are NaN if any number is."""
    if not isinstance(array, LazyArray):
        others = tuple(other for other in range(array.ndim) if other != axis)
        return array.min(others), array.max(others)
    order = _memory_order(array)
    axis = None if axis is None else order.index(axis)
    lows, highs = zip(*(extremes(block, axis) for block in blocks(array.transpose(order))), strict=True)
    return (np.concatenate(lows), np.concatenate(highs)) if axis == 0 else (np.min(lows, 0), np.max(highs, 0))


def _memory_order(array: Array) -> list[int]:
    """Return the order of the axes in which reading is fastest."""
    if isinstance(array, LazyArray):
        return _memory_order(array.operands[0]) if array.is_elementwise else list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def array_equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and all(map(np.array_equal, blocks(a), blocks(b)))
