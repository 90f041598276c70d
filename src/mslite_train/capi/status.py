"""Turns the status that a C function returns into an exception, with the reasons that the library gave."""

from __future__ import annotations

import re

from mslite_train.capi import log
from mslite_train.capi.enums import Status
from mslite_train.capi.runtime import runtime
from mslite_train.errors import InputError, ModelError, NativeError, OutOfMemoryError, UnsupportedError


class NativeUnsupportedError(NativeError, UnsupportedError):
    """The library does not support what it was asked to do."""


class NativeModelError(NativeError, ModelError):
    """The library cannot use the model."""


class NativeInputError(NativeError, InputError):
    """The library refused an argument or an input."""


_EXCEPTIONS: dict[int, type[NativeError]] = {
    Status.NOT_SUPPORT: NativeUnsupportedError,
    Status.MEMORY_FAILED: OutOfMemoryError,
    Status.GRAPH_FILE_ERROR: NativeModelError,
    Status.NOT_FIND_OP: NativeModelError,
    Status.INVALID_OP_ATTR: NativeModelError,
    Status.INFER_ERROR: NativeModelError,
    Status.PARAM_INVALID: NativeInputError,
    Status.INPUT_PARAM_INVALID: NativeInputError,
    Status.INPUT_TENSOR_ERROR: NativeInputError,
}
_MAX_LOGGED_REASONS = 4
_NO_MEMORY = re.compile(
    r"(\bmalloc|\ballocat(e|ion)|\bposix_memalign)\w* [^;]*(fail|error|nullptr)|(cannot|failed to) (allocate|malloc)",
    re.IGNORECASE,
)


def error_for_status(status: int, action: str) -> NativeError:
    """Return the exception for a call that has just failed on this thread. `action` follows "Could not"."""
    logged = log.take_errors()
    reasons = [*runtime().extensions.last_errors(), *logged[:_MAX_LOGGED_REASONS]]
    name = Status(status).name if status in tuple(Status) else f"{status:#x}"
    reason = "; ".join(reason.rstrip(".! ") for reason in reasons) or "MindSpore Lite gave no reason"
    error_type = _EXCEPTIONS.get(status, NativeError)
    if any(_NO_MEMORY.search(line) for line in logged):  # A kernel that cannot allocate says so in the log alone.
        error_type = OutOfMemoryError
    error = error_type(f"Could not {action}: {reason} (status {name}).")
    error.status = status
    return error


def check_status(status: int, action: str) -> None:
    if status:
        raise error_for_status(status, action)
