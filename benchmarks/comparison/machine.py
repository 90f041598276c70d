"""Describes the hardware and the installed engines that a benchmark ran on."""

import json
import os
import platform
import subprocess
from pathlib import Path

from comparison.processes import ROOT, TIMEOUT_SECONDS


def hardware():
    """Return one line that names the CPU, the memory and the system."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    simd_extensions = [name for name in ("avx2", "avx512f", "asimd", "sve") if name in flags]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{cpu.get('model name', 'Unnamed CPU')} ({', '.join([platform.machine(), *simd_extensions])}), "
        f"{len(os.sched_getaffinity(0))} cores, {memory / 2**30:.0f} GiB, "
        f"{platform.system()}, {' '.join(platform.libc_ver())}, Python {platform.python_version()}"
    )


def installs(setup, engines):
    """Return the version and size of each engine that is installed, by the name of its distribution."""
    installed = {}
    by_distribution = {engine.distribution: engine for engine in engines}
    for engine in by_distribution.values():
        command = [setup.python(engine), "-m", "comparison.installed", engine.distribution]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=TIMEOUT_SECONDS, check=False)
        if result.returncode == 0:
            installed[engine.distribution] = json.loads(result.stdout)
    return installed
