"""Python functions as kernel callbacks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from mslite_train.capi._ffi import ffi
from mslite_train.capi.handle import Handle, ModelLock, decode
from mslite_train.capi.runtime import runtime
from mslite_train.capi.tensor import borrowed
from mslite_train.errors import ClosedError, InputTypeError, UnsupportedError


class NodeCall:
    """One run of one node. `name` and `type` last. `inputs` and `outputs` can be read only during the callback."""

    def __init__(self, name: str, type: str, inputs: Any, outputs: Any, visit: Handle) -> None:
        self.name, self.type = name, type
        self._inputs, self._outputs, self._visit = inputs, outputs, visit

    def _read(self, handles: Any) -> tuple[NDArray[Any] | None, ...]:
        if runtime().extensions.has_official_faults:
            raise UnsupportedError("The official library gives callbacks invalid tensors: only name and type are safe.")
        with self._visit.lock:
            if self._visit.closed:
                raise ClosedError("A node's tensors can be read only during its callback.")
            tensors = borrowed(handles, self._visit) if handles else []
            return tuple(t.read() if runtime().lib.MSTensorGetData(t.pointer) else None for t in tensors)

    @property
    def inputs(self) -> tuple[NDArray[Any] | None, ...]:
        """Copies, in the file's layout. An inference model gives None for a tensor that it has let go of."""
        return self._read(self._inputs)

    @property
    def outputs(self) -> tuple[NDArray[Any] | None, ...]:
        """Like `inputs`. There are none before the node has run."""
        return self._read(self._outputs)

    def __repr__(self) -> str:
        return f"<NodeCall {self.type} {self.name!r}>"


Callback: TypeAlias = Callable[[NodeCall], object]


def check_callback(function: object) -> None:
    if not callable(function):
        raise InputTypeError(f"A node callback must be a function, got {function!r}.")


class Callbacks:
    """The two C callbacks of one run. A run cannot be stopped, so the first exception waits for its end."""

    def __init__(self, lock: ModelLock, before: Callback | None, after: Callback | None) -> None:
        self.lock = lock
        self._errors: list[BaseException] = []
        self.pointers = self._wrap(before, ran=False), self._wrap(after, ran=True)

    def _wrap(self, function: Callback | None, *, ran: bool) -> Any:
        if function is None:
            return ffi.NULL
        check_callback(function)
        lock, errors = self.lock, self._errors

        def call(inputs: Any, outputs: Any, node: Any) -> bool:
            if not errors:
                # It may run on one of the library's threads, so it needs a lock of its own.
                with Handle(node.node_name, None) as visit:
                    try:
                        lock.callback_thread = threading.get_ident()
                        function(
                            NodeCall(
                                decode(node.node_name), decode(node.node_type), inputs, outputs if ran else None, visit
                            )
                        )
                    finally:
                        lock.callback_thread = None
            return True

        def failed(_kind: object, error: BaseException, _trace: object) -> None:
            errors.append(error)

        return ffi.callback("MSKernelCallBackC", call, error=True, onerror=failed)

    def reraise(self) -> None:
        if self._errors:
            raise self._errors.pop()
