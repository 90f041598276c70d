"""Counts the cores that this process may use, and chooses a tuned plan's number of threads from that."""

from __future__ import annotations

import os

from mslite_train.system import cgroups

# A matmul is cut into at most 8 tasks, so further threads would mostly wait, and each has its own scratch memory.
_MAX_DEFAULT_THREADS = 8


def usable_cores() -> int:
    """Return the number of cores in the process's affinity mask, or fewer if a cgroup's CPU quota pays for fewer.

    A quota is rounded down, because Linux stops all threads for a while once they have used it up.
    """
    cores = len(os.sched_getaffinity(0))
    for folder in cgroups.folders("cpu"):
        words = cgroups.read_words(folder, "cpu.max")
        if not words:
            words = cgroups.read_words(folder, "cpu.cfs_quota_us") + cgroups.read_words(folder, "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() for word in words):  # Without a quota, the first is "max" or -1.
            quota, period = map(int, words)
            cores = min(cores, quota // period)
    return max(cores, 1)


def default_threads(*, is_tuned: bool) -> int:
    """A tuned plan uses its threads only where they pay. The library's own threads suffer when the cores are busy."""
    return min(usable_cores(), _MAX_DEFAULT_THREADS) if is_tuned else 1
