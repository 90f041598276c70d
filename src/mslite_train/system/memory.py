"""Recognises a lack of memory that Python or a library reports as something else."""

from __future__ import annotations

import errno
import re

# The words of Python, C++, the C library, the dynamic loader, OpenBLAS and HDF5.
_NO_MEMORY = re.compile(
    r"^[\w.]*MemoryError\b|std::bad_alloc|Cannot allocate memory|failed to map segment|cannot map zero-fill pages"
    r"|memory allocation (still )?failed|^Fatal Python error: .*memory",
    re.MULTILINE | re.IGNORECASE,
)


def says_out_of_memory(text: str) -> bool:
    return bool(_NO_MEMORY.search(text))


def means_out_of_memory(error: BaseException) -> bool:
    """For an error that is no MemoryError."""
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, OSError | ImportError) and says_out_of_memory(str(error))
