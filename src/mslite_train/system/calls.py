"""The context manager that wraps every call of the public API."""

from __future__ import annotations

from mslite_train.errors import OutOfMemoryError
from mslite_train.system import mapped
from mslite_train.system.memory import is_out_of_memory


class PublicCall(mapped.Scope):
    """A `with` block that watches memory-mapped files for changes, and reports every lack of memory in one way.

    An OSError or ImportError that was caused by a lack of memory leaves the block as an OutOfMemoryError.
    """

    __slots__ = ()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(error_type, error, traceback)
        if error and is_out_of_memory(error):
            raise OutOfMemoryError(f"There is not enough memory ({error}).") from None
