"""MSTensorHandle."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mslite_train.arguments import whole_number
from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import DataType, Format, member
from mslite_train.capi.handle import Handle, ModelLock, decode, encode
from mslite_train.capi.runtime import libc, runtime
from mslite_train.errors import InputError, InputTypeError, UnsupportedError

_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(code.name.lower()) for code in DataType if DataType.NUMBER_BEGIN < code < DataType.NUMBER_END
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def checked_shape(shape: Iterable[int]) -> list[int]:
    sizes = [whole_number("A size", size, 0) for size in shape]
    if len(sizes) > 8 or math.prod(sizes) >= 2**31:
        raise InputError(f"A tensor has at most 8 axes and fewer than 2**31 elements, got the shape {tuple(sizes)}.")
    return sizes


def _c_shape(shape: Iterable[int]) -> tuple[Any, int]:
    sizes = checked_shape(shape)
    return ffi.new("int64_t[8]", sizes), len(sizes)


class Tensor(Handle):
    """A tensor with a copy of `value`. One that a model or a callback hands out lasts as long as its source."""

    _source: Handle | None = None

    def __init__(self, name: str, value: ArrayLike) -> None:
        array = np.asarray(value)
        if array.dtype not in _CODES:
            raise InputTypeError(f"MindSpore Lite has no tensors of {array.dtype}.")
        self._lib = runtime().lib
        pointer = self._lib.MSTensorCreate(encode(name), _CODES[array.dtype], *_c_shape(array.shape), ffi.NULL, 0)
        super().__init__(pointer, self._lib.MSTensorDestroy)
        self._renew(array)

    def _renew(self, value: NDArray[Any] | None = None) -> None:
        """Give it memory of its size, with `value` or zeros. The tensor frees it, so NumPy's own would not do."""
        memory = libc.malloc(self.nbytes + 1)
        if not memory:
            raise MemoryError
        old = self._lib.MSTensorGetData(self.pointer)
        self._lib.MSTensorSetData(self.pointer, memory)
        libc.free(old)
        self.view()[...] = 0 if value is None else value

    def _reform(self, change: Callable[..., None], *arguments: object) -> None:
        if self._source:
            raise UnsupportedError("The tensor belongs to a model, so only its values can change.")
        with self.lock:
            size = self.nbytes
            change(self.pointer, *arguments)
            if self.nbytes != size:
                self._renew()

    @property
    def closed(self) -> bool:
        return self._address is None or (self._source is not None and self._source.closed)

    @property
    def name(self) -> str:
        with self.lock:
            return decode(self._lib.MSTensorGetName(self.pointer))

    @name.setter
    def name(self, name: str) -> None:
        self._reform(self._lib.MSTensorSetName, encode(name))

    @property
    def data_type(self) -> DataType:
        return DataType(self._call(self._lib.MSTensorGetDataType))

    @data_type.setter
    def data_type(self, code: DataType) -> None:
        """Bytes are kept if the size stays the same, and zeroed otherwise. So too for `shape`."""
        if member(DataType, code) not in _DTYPES:
            raise InputError(f"A tensor holds numbers, not {code!r}.")
        self._reform(self._lib.MSTensorSetDataType, code)

    @property
    def dtype(self) -> np.dtype[Any]:
        if (code := self._call(self._lib.MSTensorGetDataType)) not in _DTYPES:
            raise UnsupportedError(f"Tensor {self.name!r} has data type {code}, which NumPy cannot hold.")
        return _DTYPES[code]

    @property
    def shape(self) -> tuple[int, ...]:
        rank = ffi.new("size_t *")
        with self.lock:
            sizes = self._lib.MSTensorGetShape(self.pointer, rank)
            return tuple(sizes[axis] for axis in range(rank[0]))

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        self._reform(self._lib.MSTensorSetShape, *_c_shape(shape))

    @property
    def format(self) -> Format:
        return Format(self._call(self._lib.MSTensorGetFormat))

    @format.setter
    def format(self, format: Format) -> None:
        self._reform(self._lib.MSTensorSetFormat, member(Format, format))

    @property
    def size(self) -> int:
        return int(self._call(self._lib.MSTensorGetElementNum))

    @property
    def nbytes(self) -> int:
        return int(self._call(self._lib.MSTensorGetDataSize))

    def view(self, *, allocate: bool = True) -> NDArray[Any]:
        """The native memory itself. Use it only while holding the lock of an open tensor."""
        shape, dtype = self.shape, self.dtype
        if 0 in shape:
            return np.empty(shape, dtype)
        getter = self._lib.MSTensorGetMutableData if allocate else self._lib.MSTensorGetData
        if -1 in shape or not (data := getter(self.pointer)):
            raise UnsupportedError(f"Tensor {self.name!r}, of shape {shape}, has no data at the moment.")
        return np.frombuffer(ffi.buffer(data, self.nbytes), dtype).reshape(shape)

    def scalar_reader(self) -> Callable[[], float] | None:
        """The fastest way to a single float32, which may move between runs. The rule of `view` holds."""
        if self.data_type != DataType.FLOAT32 or any(size != 1 for size in self.shape):
            return None
        get, pointer, kind = self._lib.MSTensorGetData, self.pointer, ffi.typeof("float *")
        return lambda: ffi.cast(kind, get(pointer))[0]

    def read(self) -> NDArray[Any]:
        """A copy of the values."""
        with self.lock:
            return self.view(allocate=False).copy()

    def write(self, value: ArrayLike) -> None:
        """Copy in an array of exactly this shape and dtype."""
        array = np.asarray(value)
        with self.lock:
            if (array.shape, array.dtype) != (self.shape, self.dtype):
                raise InputError(
                    f"Tensor {self.name!r} is {self.dtype}{list(self.shape)}, got {array.dtype}{list(array.shape)}."
                )
            self.view()[...] = array

    def clone(self) -> Tensor:
        """An independent copy. Its name ends in `_duplicate`."""
        return Borrowed(self._call(self._lib.MSTensorClone), self._lib.MSTensorDestroy, None)

    def __repr__(self) -> str:
        return "<closed Tensor>" if self.closed else f"<Tensor {self.name!r} {self.data_type.name} {self.shape}>"


class Borrowed(Tensor):
    """A tensor that the library made. `destroy` frees its handle, and it ends with `source`."""

    def __init__(self, pointer: Any, destroy: Callable[[Any], None] | None, source: Handle | None) -> None:
        self._lib, self._source = runtime().lib, source
        Handle.__init__(self, pointer, destroy, source.lock if source else ModelLock())
        if source:
            self._closed_because = "is closed, or the model or callback that it came from has ended"


def handle_array(tensors: Sequence[Tensor]) -> tuple[int, Any]:
    """An MSTensorHandleArray for a call."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputTypeError("Expected a list of capi.Tensor.")
    return len(tensors), ffi.new("void *[]", [tensor.pointer for tensor in tensors])


def borrowed(handles: Any, source: Handle) -> list[Tensor]:
    """The tensors of an MSTensorHandleArray that `source` owns."""
    return [Borrowed(handles.handle_list[index], None, source) for index in range(handles.handle_num)]
