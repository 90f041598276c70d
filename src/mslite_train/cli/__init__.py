"""The `mslite-train` command. Each module's `register` adds its commands, with the function to call as `run`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from mslite_train import __version__
from mslite_train.cli import authoring, export, info, inspection, prediction, profile, training
from mslite_train.cli.common import PROGRAM, say
from mslite_train.errors import Error
from mslite_train.system.calls import PublicCall

_MODULES = (info, inspection, authoring, training, prediction, export, profile)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Train, inspect and export MindSpore Lite models.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _MODULES:
        module.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args([*export.spelled_out(sys.argv[1:] if arguments is None else arguments)])
    try:
        with PublicCall(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            options.run(options)
        print(end="", flush=True)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 128 + signal.SIGINT
    except OSError as error:
        say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except (Error, MemoryError) as error:
        say("error", str(error) or "out of memory")
        return 1
    return 0
