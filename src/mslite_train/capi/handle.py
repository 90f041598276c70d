"""Ownership of native objects, and taking turns with them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, TypeVar

from mslite_train.arguments import names
from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import Status
from mslite_train.capi.runtime import libc
from mslite_train.capi.status import failure
from mslite_train.errors import ClosedError, UnsupportedError

H = TypeVar("H", bound="Handle")

# Stands for this process: a forked child gets a new one.
_process = object()


def _forked() -> None:
    global _process
    _process = object()


os.register_at_fork(after_in_child=_forked)


class ModelLock:
    """A lock that one thread may take several times, and that raises where waiting would never end."""

    __slots__ = ("_lock", "_process", "callback_thread")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process = _process
        self.callback_thread: int | None = None

    @property
    def inherited(self) -> bool:
        """Whether it comes from before a fork, which copies neither the library's threads nor a lock's owner."""
        return self._process is not _process

    def __enter__(self) -> None:
        if self._process is not _process:
            raise UnsupportedError("This model was opened before the process forked. Open it again in this process.")
        if self.callback_thread is not None and self.callback_thread == threading.get_ident():
            raise UnsupportedError("A node callback cannot use the model that is running it.")
        self._lock.acquire()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._lock.release()


class Handle:
    """A native object. It is destroyed once: by `close`, by garbage collection, or by whoever took it over."""

    def __init__(self, pointer: Any, destroy: Callable[[Any], None] | None, lock: ModelLock | None = None) -> None:
        if not pointer:
            raise failure(Status.NULLPTR, f"create a {type(self).__name__}")
        self.lock = lock = lock or ModelLock()
        self._closed_because = "is closed"
        self._owned = destroy is not None

        def finalize(address: Any) -> None:
            if destroy and not lock.inherited:
                destroy(ffi.new("void **", address))

        self._address = ffi.gc(pointer, finalize) if destroy else pointer

    @property
    def closed(self) -> bool:
        return self._address is None

    @property
    def pointer(self) -> Any:
        """The cffi handle, for a call of one's own. Hold `lock` while it is in use."""
        if self.closed:
            raise ClosedError(f"This {type(self).__name__} {self._closed_because}.")
        return self._address

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self.lock:
            return function(self.pointer, *arguments)

    def give_away(self, owner: str) -> Any:
        """The pointer, for a call that takes the object over."""
        with self.lock:
            pointer, self._address = self.pointer, None
            self._closed_because = f"now belongs to {owner}: make a new one"
            ffi.gc(pointer, None)
            return pointer

    def close(self) -> None:
        """Closing twice is fine."""
        if self.lock.inherited:
            self._address = None
            return
        with self.lock:
            address, self._address = self._address, None
            if address is not None and self._owned:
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
    return names("The name", text)[0].encode("utf-8", "surrogateescape")


def decode(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "surrogateescape") if pointer else ""


def take_string(pointer: Any) -> str:
    """Decode and free."""
    text = decode(pointer)
    libc.free(pointer)
    return text


def string_array(texts: Iterable[str]) -> list[Any]:
    """cffi passes it as `char **`."""
    return [ffi.new("char[]", encode(text)) for text in names("The names", texts)]
