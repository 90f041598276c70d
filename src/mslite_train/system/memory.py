"""Finds out how much memory is free, gives some back, and recognises a lack of it that is no MemoryError."""

from __future__ import annotations

import ctypes
import errno
import mmap
import re
import resource
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mslite_train.system import cgroups

_PROC = Path("/proc")
_UNLIMITED = 2**62

# What Python, C++, the C library, the dynamic loader, OpenBLAS and HDF5 print when an allocation fails.
_OUT_OF_MEMORY_MESSAGES = re.compile(
    r"^[\w.]*MemoryError\b|std::bad_alloc|Cannot allocate memory|failed to map segment|cannot map zero-fill pages"
    r"|memory allocation (still |of \d+ bytes )?failed|^Fatal Python error: .*memory",
    re.MULTILINE | re.IGNORECASE,
)


class FreeMemory(NamedTuple):
    """The bytes that the process can still get. A limit that is not set, or cannot be read, gives a huge number."""

    resident: int  # Without swapping. Page cache counts as free.
    at_most: int  # With swapping, and with every cached page dropped.
    address_space: int


def free_memory() -> FreeMemory:
    """Return the least of what the machine, the process's cgroups and its limit on address space have free."""
    words = [word for word in cgroups.read_words(_PROC, "meminfo") if word != "kB"]
    machine = {name.rstrip(":"): 1024 * number for name, number in _named_numbers(words).items()}
    resident = machine.get("MemAvailable", _UNLIMITED)
    swap = machine.get("SwapFree", 0)
    reclaimable = sum(machine.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable"))
    at_most = max(resident, reclaimable) + swap
    for folder in cgroups.folders("memory"):
        group_resident, group_swap = _free_in_cgroup(folder)
        resident = min(resident, group_resident)
        at_most = min(at_most, group_resident + min(swap, group_swap))
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return FreeMemory(resident, at_most, _UNLIMITED)
    mapped_pages = _read_number(_PROC, "self/statm", default=0)
    return FreeMemory(resident, at_most, max(limit - mapped_pages * resource.getpagesize(), 0))


def _free_in_cgroup(folder: Path) -> tuple[int, int]:
    """Return the free bytes of a group's memory and of its swap space."""
    statistics = _named_numbers(cgroups.read_words(folder, "memory.stat"))
    if (folder / "memory.limit_in_bytes").exists():  # This is version 1, whose second limit is on both together.
        cache = statistics.get("total_active_file", 0) + statistics.get("total_inactive_file", 0)
        unused = _unused(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")
        swap = _unused(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes") - unused
    else:
        cache = sum(statistics.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
        unused = _unused(folder, "memory.max", "memory.current")
        swap = _unused(folder, "memory.swap.max", "memory.swap.current")
    return max(unused + cache, 0), max(swap, 0)


def _unused(folder: Path, limit_name: str, usage_name: str) -> int:
    return _read_number(folder, limit_name, default=_UNLIMITED) - _read_number(folder, usage_name, default=0)


def _read_number(folder: Path, name: str, *, default: int) -> int:
    words = cgroups.read_words(folder, name)
    return int(words[0]) if words and words[0].isdecimal() else default


def _named_numbers(words: list[str]) -> dict[str, int]:
    return {name: int(number) for name, number in zip(words[::2], words[1::2], strict=False) if number.isdecimal()}


def can_allocate(size: int) -> bool:
    """Whether malloc grants that many bytes. They are not touched, so a grant does not show that they are free."""
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True


def discard_pages(array: NDArray[Any]) -> None:
    """Give the whole pages of a contiguous array back to the system. Its values are lost, and it stays usable."""
    skipped = -array.ctypes.data % mmap.PAGESIZE
    size = (array.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        start = ctypes.c_void_p(array.ctypes.data + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def reports_out_of_memory(text: str) -> bool:
    """Whether `text`, an error message or a process's stderr, reports a failed allocation."""
    return bool(_OUT_OF_MEMORY_MESSAGES.search(text))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is an OSError or an ImportError that was caused by a lack of memory."""
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, OSError | ImportError) and reports_out_of_memory(str(error))
