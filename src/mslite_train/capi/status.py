"""The one place where a status becomes an exception."""

from __future__ import annotations

import re

from mslite_train.capi import log
from mslite_train.capi.enums import Status
from mslite_train.capi.runtime import runtime
from mslite_train.errors import InputError, ModelError, NativeError, OutOfMemoryError, UnsupportedError


class NativeUnsupportedError(NativeError, UnsupportedError):
    pass


class NativeModelError(NativeError, ModelError):
    pass


class NativeInputError(NativeError, InputError):
    pass


_EXCEPTIONS: dict[int, type[NativeError]] = {
    Status.NOT_SUPPORT: NativeUnsupportedError,
    Status.MEMORY_FAILED: OutOfMemoryError,
    **dict.fromkeys(
        (Status.GRAPH_FILE_ERROR, Status.NOT_FIND_OP, Status.INVALID_OP_ATTR, Status.INFER_ERROR), NativeModelError
    ),
    **dict.fromkeys((Status.PARAM_INVALID, Status.INPUT_PARAM_INVALID, Status.INPUT_TENSOR_ERROR), NativeInputError),
}
_NO_MEMORY = re.compile(
    r"(\bmalloc|\ballocat(e|ion)|\bposix_memalign)\w* [^;]*(fail|error|nullptr)|(cannot|failed to) (allocate|malloc)",
    re.IGNORECASE,
)


def failure(status: int, action: str) -> NativeError:
    """The exception for a call that has just failed on this thread."""
    logged = log.take_errors()
    reasons = [*runtime().extensions.last_errors(), *logged[:4]]
    name = Status(status).name if status in tuple(Status) else f"{status:#x}"
    reason = "; ".join(reason.rstrip(".! ") for reason in reasons) or "MindSpore Lite gave no reason"
    # A kernel that cannot allocate says so in the log alone.
    kind = OutOfMemoryError if any(map(_NO_MEMORY.search, logged)) else _EXCEPTIONS.get(status, NativeError)
    error = kind(f"Could not {action}: {reason} (status {name}).")
    error.status = status
    return error


def check(status: int, action: str) -> None:
    if status:
        raise failure(status, action)
