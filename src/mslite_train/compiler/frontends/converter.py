"""Runs MindSpore Lite's converter, which can abort, in a child process."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

from mslite_train.capi.runtime import BUNDLED
from mslite_train.errors import LoadError, ModelError
from mslite_train.formats.msfile import Graph, read
from mslite_train.system.children import run_child

PROGRAM = BUNDLED / "mslite_convert"
_SECONDS = 600
_LOG_PREFIX = re.compile(r"^\[ERROR\].*?\] \w+\] ")


def run_converter(data: bytes) -> Graph:
    """For a MindIR file. A ModelError holds a clause that gives the converter's reasons."""
    if not PROGRAM.exists():
        raise LoadError(
            f"This model needs the bundled converter, and {PROGRAM} is missing. Convert it on x86-64 or aarch64 Linux "
            "with an installation that was not built with MSLITE_BUNDLE=0."
        )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GLOG_")}
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source.mindir"), Path(folder, "result.ms")
        source.write_bytes(data)
        command = [str(PROGRAM), str(source), str(target.with_suffix(""))]
        try:
            done = run_child(
                "MindSpore Lite's converter", command, seconds=_SECONDS, environment=environment, folder=folder
            )
        except subprocess.TimeoutExpired:
            raise ModelError(f"MindSpore Lite's converter did not finish in {_SECONDS} seconds") from None
        if done.returncode == 0 and target.exists():
            return read(target.read_bytes())
    lines = done.stderr.decode(errors="replace").splitlines()
    reasons = [_LOG_PREFIX.sub("", line).strip(" .")[:200] for line in lines if line.startswith("[ERROR]")]
    outcome = f"died of signal {-done.returncode}" if done.returncode < 0 else "refused it"
    raise ModelError(f"MindSpore Lite's converter {outcome} ({'; '.join(reasons[:3] or lines[-1:]) or 'no reason'})")
