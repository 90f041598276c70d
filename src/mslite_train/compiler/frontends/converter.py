"""Converts a MindIR file to a .ms graph with MindSpore Lite's converter, in a child process since it can abort."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

from mslite_train.errors import LoadError, ModelError
from mslite_train.formats import msfile
from mslite_train.system.children import run_child

# The build puts the program beside the native libraries that it links to.
PROGRAM = Path(__file__).parents[2] / "capi" / "bundled" / "mslite_convert"
_TIMEOUT_SECONDS = 600
_LOG_PREFIX = re.compile(r"^\[ERROR\].*?\] \w+\] ")
_MAX_REASONS = 3
_MAX_REASON_LENGTH = 200


def convert_mindir(data: bytes) -> msfile.Graph:
    """Return the converted graph, or raise a ModelError whose text is a clause with the converter's reasons."""
    if not PROGRAM.exists():
        raise LoadError(
            f"This model needs the bundled converter, and {PROGRAM} is missing. Convert it on x86-64 or aarch64 Linux "
            "with an installation that was not built with MSLITE_BUNDLE=0."
        )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GLOG_")}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.mindir")
        target = Path(folder, "result.ms")
        source.write_bytes(data)
        command = [str(PROGRAM), str(source), str(target.with_suffix(""))]
        try:
            process = run_child(
                "MindSpore Lite's converter", command, seconds=_TIMEOUT_SECONDS, environment=environment, folder=folder
            )
        except subprocess.TimeoutExpired:
            raise ModelError(f"MindSpore Lite's converter did not finish in {_TIMEOUT_SECONDS} seconds") from None
        if process.returncode == 0 and target.exists():
            return msfile.read(target.read_bytes())
    outcome = f"died of signal {-process.returncode}" if process.returncode < 0 else "refused it"
    raise ModelError(f"MindSpore Lite's converter {outcome} ({_summarize_log(process.stderr)})")


def _summarize_log(log: bytes) -> str:
    """Return the first errors in the converter's log, or its last line if it has none."""
    lines = log.decode(errors="replace").splitlines()
    errors = [_LOG_PREFIX.sub("", line).strip(" .") for line in lines if line.startswith("[ERROR]")]
    reasons = [error[:_MAX_REASON_LENGTH] for error in errors[:_MAX_REASONS]]
    return "; ".join(reasons or lines[-1:]) or "no reason"
