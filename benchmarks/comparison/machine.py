"""What the figures were measured on."""

import json
import os
import platform
import subprocess
from pathlib import Path

from comparison.processes import PATIENCE, ROOT


def hardware():
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    vectors = [name for name in ("avx2", "avx512f", "asimd", "sve") if name in flags]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{cpu.get('model name', 'Unnamed CPU')} ({', '.join([platform.machine(), *vectors])}), "
        f"{len(os.sched_getaffinity(0))} cores, {memory / 2**30:.0f} GiB, "
        f"{platform.system()}, {' '.join(platform.libc_ver())}, Python {platform.python_version()}"
    )


def installs(setup, engines):
    """The version and size of each engine that is installed."""
    found = {}
    for engine in {engine.distribution: engine for engine in engines}.values():
        command = [setup.python(engine), "-m", "comparison.installed", engine.distribution]
        answer = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=PATIENCE, check=False)
        if not answer.returncode:
            found[engine.distribution] = json.loads(answer.stdout)
    return found
