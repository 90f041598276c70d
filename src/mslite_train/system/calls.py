"""What holds for every call that a user makes."""

from __future__ import annotations

from mslite_train.errors import OutOfMemoryError
from mslite_train.system import mapped
from mslite_train.system.memory import means_out_of_memory


class PublicCall(mapped.Scope):
    """A `with` block in which mapped files are watched, and from which a lack of memory comes as a MemoryError."""

    __slots__ = ()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        super().__exit__(kind, error, trace)
        if error and means_out_of_memory(error):
            raise OutOfMemoryError(f"There is not enough memory ({error}).") from None
