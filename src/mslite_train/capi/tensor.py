"""The C API's tensors, MSTensorHandle, and their conversion to and from NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mslite_train.arguments import check_integer
from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import DataType, Format, as_enum
from mslite_train.capi.handle import Handle, ModelLock, decode, encode
from mslite_train.capi.runtime import libc, runtime
from mslite_train.errors import InputError, InputTypeError, UnsupportedError

_DTYPES: dict[int, np.dtype[Any]] = {
    data_type: np.dtype(data_type.name.lower())
    for data_type in DataType
    if DataType.NUMBER_BEGIN < data_type < DataType.NUMBER_END
}
_DATA_TYPES = {dtype: data_type for data_type, dtype in _DTYPES.items()}
_MAX_RANK = 8


def checked_shape(shape: Iterable[int]) -> list[int]:
    """Return `shape` as a list, if the library can hold a tensor of it."""
    sizes = [check_integer("A size", size, 0) for size in shape]
    if len(sizes) > _MAX_RANK or math.prod(sizes) >= 2**31:
        raise InputError(f"A tensor has at most 8 axes and fewer than 2**31 elements, got the shape {tuple(sizes)}.")
    return sizes


def _c_shape(shape: Iterable[int]) -> tuple[Any, int]:
    """Return the two arguments by which C takes a shape: the array of sizes, and the rank."""
    sizes = checked_shape(shape)
    return ffi.new(f"int64_t[{_MAX_RANK}]", sizes), len(sizes)


class Tensor(Handle):
    """A named tensor that holds a copy of `value`.

    A tensor that a model or a callback hands out is closed when that model is, or when that callback returns.
    """

    _owner: Handle | None = None

    def __init__(self, name: str, value: ArrayLike) -> None:
        array = np.asarray(value)
        if array.dtype not in _DATA_TYPES:
            raise InputTypeError(f"MindSpore Lite has no tensors of {array.dtype}.")
        self._lib = runtime().lib
        pointer = self._lib.MSTensorCreate(encode(name), _DATA_TYPES[array.dtype], *_c_shape(array.shape), ffi.NULL, 0)
        super().__init__(pointer, self._lib.MSTensorDestroy)
        self._reallocate(array)

    def _reallocate(self, value: NDArray[Any] | None = None) -> None:
        """Give the tensor new memory that holds `value` or zeros. The library frees it, so NumPy's would not do."""
        memory = libc.malloc(self.nbytes + 1)  # For no bytes, malloc may give NULL.
        if not memory:
            raise MemoryError
        old_memory = self._lib.MSTensorGetData(self.pointer)
        self._lib.MSTensorSetData(self.pointer, memory)
        libc.free(old_memory)
        self.view()[...] = 0 if value is None else value

    def _set_attribute(self, setter: Callable[..., None], *arguments: object) -> None:
        """Call a C function that changes the name, type, shape or format, and keep the memory large enough."""
        if self._owner:
            raise UnsupportedError("The tensor belongs to a model, so only its values can change.")
        with self.lock:
            old_size = self.nbytes
            setter(self.pointer, *arguments)
            if self.nbytes != old_size:
                self._reallocate()

    @property
    def closed(self) -> bool:
        return self._address is None or (self._owner is not None and self._owner.closed)

    @property
    def name(self) -> str:
        with self.lock:
            return decode(self._lib.MSTensorGetName(self.pointer))

    @name.setter
    def name(self, name: str) -> None:
        self._set_attribute(self._lib.MSTensorSetName, encode(name))

    @property
    def data_type(self) -> DataType:
        """The elements' type. Setting it, or `shape`, keeps the bytes if their number stays, and else zeroes them."""
        return DataType(self._call(self._lib.MSTensorGetDataType))

    @data_type.setter
    def data_type(self, data_type: DataType) -> None:
        if as_enum(DataType, data_type) not in _DTYPES:
            raise InputError(f"A tensor holds numbers, not {data_type!r}.")
        self._set_attribute(self._lib.MSTensorSetDataType, data_type)

    @property
    def dtype(self) -> np.dtype[Any]:
        data_type = self._call(self._lib.MSTensorGetDataType)
        if data_type not in _DTYPES:
            raise UnsupportedError(f"Tensor {self.name!r} has data type {data_type}, which NumPy cannot hold.")
        return _DTYPES[data_type]

    @property
    def shape(self) -> tuple[int, ...]:
        rank = ffi.new("size_t *")
        with self.lock:
            sizes = self._lib.MSTensorGetShape(self.pointer, rank)
            return tuple(sizes[axis] for axis in range(rank[0]))

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        self._set_attribute(self._lib.MSTensorSetShape, *_c_shape(shape))

    @property
    def format(self) -> Format:
        return Format(self._call(self._lib.MSTensorGetFormat))

    @format.setter
    def format(self, format: Format) -> None:
        self._set_attribute(self._lib.MSTensorSetFormat, as_enum(Format, format))

    @property
    def size(self) -> int:
        return int(self._call(self._lib.MSTensorGetElementNum))

    @property
    def nbytes(self) -> int:
        return int(self._call(self._lib.MSTensorGetDataSize))

    def view(self, *, allocate: bool = True) -> NDArray[Any]:
        """Return the native memory itself, to be used only while holding the lock of the open tensor.

        Without `allocate`, a tensor that has no memory yet is an error.
        """
        shape, dtype = self.shape, self.dtype
        if 0 in shape:
            return np.empty(shape, dtype)
        getter = self._lib.MSTensorGetMutableData if allocate else self._lib.MSTensorGetData
        data = None if -1 in shape else getter(self.pointer)
        if not data:
            raise UnsupportedError(f"Tensor {self.name!r}, of shape {shape}, has no data at the moment.")
        return np.frombuffer(ffi.buffer(data, self.nbytes), dtype).reshape(shape)

    def scalar_reader(self) -> Callable[[], float] | None:
        """Return a function that quickly reads this tensor, or None unless it is a single float32.

        The number may move between runs, so a view would not do. The function needs the lock, as a view does.
        """
        if self.data_type != DataType.FLOAT32 or any(size != 1 for size in self.shape):
            return None
        get_data = self._lib.MSTensorGetData
        pointer = self.pointer
        float_pointer = ffi.typeof("float *")
        return lambda: ffi.cast(float_pointer, get_data(pointer))[0]

    def read(self) -> NDArray[Any]:
        """Return a copy of the values."""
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
        """Return an independent copy, whose name ends in `_duplicate`."""
        return LibraryTensor(self._call(self._lib.MSTensorClone), self._lib.MSTensorDestroy, owner=None)

    def __repr__(self) -> str:
        return "<closed Tensor>" if self.closed else f"<Tensor {self.name!r} {self.data_type.name} {self.shape}>"


class LibraryTensor(Tensor):
    """A tensor that the library made. `destroy` frees its handle, and it is closed when `owner` is."""

    def __init__(self, pointer: Any, destroy: Callable[[Any], None] | None, owner: Handle | None) -> None:
        self._lib = runtime().lib
        self._owner = owner
        Handle.__init__(self, pointer, destroy, owner.lock if owner else ModelLock())
        if owner:
            self._closed_because = "is closed, or the model or callback that it came from has ended"


def handle_array(tensors: Sequence[Tensor]) -> tuple[int, Any]:
    """Return the fields of an MSTensorHandleArray, which cffi passes as that struct."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputTypeError("Expected a list of capi.Tensor.")
    return len(tensors), ffi.new("void *[]", [tensor.pointer for tensor in tensors])


def borrow_tensors(handles: Any, owner: Handle) -> list[Tensor]:
    """Return the tensors of an MSTensorHandleArray that `owner` owns."""
    return [LibraryTensor(handles.handle_list[index], None, owner) for index in range(handles.handle_num)]
