"""`mslite-train info`: reports which MindSpore Lite library is in use, and the versions that a bug report needs."""

from __future__ import annotations

import argparse
import os
import platform

from mslite_train import __version__, runtime_info
from mslite_train.cli.common import Commands, add_command, add_json_flag, print_json, print_table


def register(commands: Commands) -> None:
    add_json_flag(add_command(commands, "info", _info))


def _info(options: argparse.Namespace) -> None:
    """Say which runtime is used, and why."""
    runtime = runtime_info()
    home = os.environ.get("MSLITE_HOME")
    report = {
        "mslite-train": __version__,
        "runtime": runtime.kind,
        "reason": f"MSLITE_HOME is {home}" if home else "MSLITE_HOME is not set",
        "version": runtime.version,
        "library": str(runtime.library),
        "python": platform.python_version(),
        "machine": platform.machine(),
    }
    if options.json:
        print_json(report)
    else:
        print_table(list(report.items()))
