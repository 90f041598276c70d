"""Recognises out-of-memory failures that Python or a library reports as something other than a MemoryError."""

from __future__ import annotations

import errno
import re

# What Python, C++, the C library, the dynamic loader, OpenBLAS and HDF5 print when an allocation fails.
_OUT_OF_MEMORY_MESSAGES = re.compile(
    r"^[\w.]*MemoryError\b|std::bad_alloc|Cannot allocate memory|failed to map segment|cannot map zero-fill pages"
    r"|memory allocation (still )?failed|^Fatal Python error: .*memory",
    re.MULTILINE | re.IGNORECASE,
)


def reports_out_of_memory(text: str) -> bool:
    """Whether `text`, an error message or a process's stderr, reports a failed allocation."""
    return bool(_OUT_OF_MEMORY_MESSAGES.search(text))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is an OSError or an ImportError that was caused by a lack of memory."""
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, OSError | ImportError) and reports_out_of_memory(str(error))
