"""Lets the library call Python functions before and after each node of a run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from mslite_train.capi._ffi import ffi
from mslite_train.capi.handle import Handle, ModelLock, decode
from mslite_train.capi.runtime import runtime
from mslite_train.capi.tensor import borrow_tensors
from mslite_train.errors import ClosedError, InputTypeError, UnsupportedError


class NodeCall:
    """What a `before` or `after` callback gets: one run of one node.

    Its `name` and its operator's `type` stay valid. `inputs` and `outputs` can be read only during the callback.
    """

    def __init__(self, name: str, type: str, inputs: Any, outputs: Any, lifetime: Handle) -> None:
        self.name, self.type = name, type
        self._inputs, self._outputs = inputs, outputs
        self._lifetime = lifetime  # It is closed when the callback returns.

    def _read(self, handles: Any) -> tuple[NDArray[Any] | None, ...]:
        if runtime().extensions.has_official_faults:
            raise UnsupportedError("The official library gives callbacks invalid tensors: only name and type are safe.")
        with self._lifetime.lock:
            if self._lifetime.closed:
                raise ClosedError("A node's tensors can be read only during its callback.")
            tensors = borrow_tensors(handles, self._lifetime) if handles else []
            get_data = runtime().lib.MSTensorGetData
            return tuple(tensor.read() if get_data(tensor.pointer) else None for tensor in tensors)

    @property
    def inputs(self) -> tuple[NDArray[Any] | None, ...]:
        """Copies of the node's inputs, in the file's layout. An inference model gives None for a freed one."""
        return self._read(self._inputs)

    @property
    def outputs(self) -> tuple[NDArray[Any] | None, ...]:
        """Copies of the node's outputs, as for `inputs`. There are none before the node has run."""
        return self._read(self._outputs)

    def __repr__(self) -> str:
        return f"<NodeCall {self.type} {self.name!r}>"


Callback: TypeAlias = Callable[[NodeCall], object]


def check_callback(function: object) -> None:
    if not callable(function):
        raise InputTypeError(f"A node callback must be a function, got {function!r}.")


class NativeCallbacks:
    """The two C callbacks of one run. A run cannot be stopped, so the first exception waits for its end."""

    def __init__(self, lock: ModelLock, before: Callback | None, after: Callback | None) -> None:
        self._lock = lock
        self._errors: list[BaseException] = []
        self.before = self._wrap(before, has_outputs=False)
        self.after = self._wrap(after, has_outputs=True)

    def _wrap(self, function: Callback | None, *, has_outputs: bool) -> Any:
        if function is None:
            return ffi.NULL
        check_callback(function)
        lock, errors = self._lock, self._errors  # The closures do not refer to self, which would make a cycle.

        def call(inputs: Any, outputs: Any, node: Any) -> bool:
            if errors:
                return True
            # It may run on one of the library's threads, so its tensors need a lock other than the model's.
            with Handle(node.node_name, destroy=None) as lifetime:
                name, operator = decode(node.node_name), decode(node.node_type)
                try:
                    lock.callback_thread = threading.get_ident()
                    function(NodeCall(name, operator, inputs, outputs if has_outputs else None, lifetime))
                finally:
                    lock.callback_thread = None
            return True

        def keep_error(_kind: object, error: BaseException, _trace: object) -> None:
            errors.append(error)

        return ffi.callback("MSKernelCallBackC", call, error=True, onerror=keep_error)

    def reraise(self) -> None:
        """Raise the exception of a callback, if there was one."""
        if self._errors:
            raise self._errors.pop()
