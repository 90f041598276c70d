"""The base of every object of the C API: who frees it, and the lock that keeps threads from using it at once.

The functions at the end convert strings between Python and C.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, TypeVar

from mslite_train.arguments import check_names
from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import Status
from mslite_train.capi.runtime import libc
from mslite_train.capi.status import error_for_status
from mslite_train.errors import ClosedError, UnsupportedError

H = TypeVar("H", bound="Handle")

# This object stands for the process. A forked child gets a new one, which is faster to check than its id.
_process_token = object()


def _renew_process_token() -> None:
    global _process_token
    _process_token = object()


os.register_at_fork(after_in_child=_renew_process_token)


class ModelLock:
    """A reentrant lock that raises where waiting would never end: after a fork, and inside a node callback."""

    __slots__ = ("_lock", "_process_token", "callback_thread")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process_token = _process_token
        self.callback_thread: int | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether the lock comes from before a fork, which copies neither the library's threads nor a lock's owner."""
        return self._process_token is not _process_token

    def __enter__(self) -> None:
        if self._process_token is not _process_token:
            raise UnsupportedError("This model was opened before the process forked. Open it again in this process.")
        if self.callback_thread is not None and self.callback_thread == threading.get_ident():
            raise UnsupportedError("A node callback cannot use the model that is running it.")
        self._lock.acquire()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._lock.release()


class Handle:
    """A native object. It is destroyed once: by `close`, by garbage collection, or by whoever took it over.

    `destroy` is the C function that frees it, or None if it belongs to the library.
    """

    def __init__(self, pointer: Any, destroy: Callable[[Any], None] | None, lock: ModelLock | None = None) -> None:
        if not pointer:
            raise error_for_status(Status.NULLPTR, f"create a {type(self).__name__}")
        lock = lock or ModelLock()
        self.lock = lock
        self._closed_because = "is closed"
        self._is_owned = destroy is not None

        def finalize(address: Any) -> None:
            if destroy and not lock.is_inherited:
                destroy(ffi.new("void **", address))

        self._address = ffi.gc(pointer, finalize) if destroy else pointer

    @property
    def closed(self) -> bool:
        """Whether the object has been closed, or taken over by another."""
        return self._address is None

    @property
    def pointer(self) -> Any:
        """The cffi handle, for calling a C function directly. Hold `lock` while it is in use."""
        if self.closed:
            raise ClosedError(f"This {type(self).__name__} {self._closed_because}.")
        return self._address

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a C function whose first argument is this object, under the lock."""
        with self.lock:
            return function(self.pointer, *arguments)

    def transfer_ownership(self, owner: str) -> Any:
        """Return the pointer for a C function that takes the object over. `owner` names the new owner in errors."""
        with self.lock:
            pointer = self.pointer
            self._address = None
            self._closed_because = f"now belongs to {owner}: make a new one"
            ffi.gc(pointer, None)  # This removes the finalizer.
            return pointer

    def close(self) -> None:
        """Free the native object now. Closing twice is fine."""
        if self.lock.is_inherited:
            self._address = None
            return
        with self.lock:
            address = self._address
            self._address = None
            if address is not None and self._is_owned:
                ffi.release(address)

    def __enter__(self: H) -> H:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise UnsupportedError(f"A {type(self).__name__} holds native memory, and cannot be copied or pickled.")


def encode(text: str) -> bytes:
    """Return `text` as a C string, after checking that it is a valid name."""
    return check_names("The name", text)[0].encode("utf-8", "surrogateescape")


def decode(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "surrogateescape") if pointer else ""


def take_string(pointer: Any) -> str:
    """Decode a C string that the caller has to free, and free it."""
    text = decode(pointer)
    libc.free(pointer)
    return text


def string_array(texts: Iterable[str]) -> list[Any]:
    """Return a list of C strings, which cffi passes as `char **`."""
    return [ffi.new("char[]", encode(text)) for text in check_names("The names", texts)]
