"""The `mslite-train` command: parses the arguments, runs a subcommand, and turns errors into one line on stderr.

Each module in `_COMMAND_MODULES` has a `register` function that adds its subcommands to the parser. Slow imports stand
inside the functions that need them, so that every subcommand starts quickly.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from mslite_train import __version__
from mslite_train.cli import (
    authoring,
    benchmark,
    evaluate,
    export,
    export_options,
    fit,
    info,
    inspection,
    lora,
    prediction,
    profile,
)
from mslite_train.cli.common import PROGRAM, SIGNAL_EXIT_BASE, print_diagnostic
from mslite_train.errors import Error, Option, spelling_options
from mslite_train.system.calls import PublicCall

_COMMAND_MODULES = (info, inspection, authoring, fit, lora, evaluate, prediction, export, profile, benchmark)
# How the library's errors and warnings name an option when this command is their caller.
OPTION_FLAGS = {
    Option.ACCUMULATE: "--accumulate",
    Option.BATCH_AXIS: "--batch-axis",
    Option.BATCH_SIZE: "--batch-size ",
    Option.CALIBRATION: "--calibration",
    Option.CALLS: "prepare's --calls",
    Option.CHANNELS_LAST: "--channels-last",
    Option.CLASS_AXIS: "--class-axis",
    Option.CLASS_NAMES: "--class-names",
    Option.CLASS_WEIGHT: "--class-weight",
    Option.DECIMAL: "--decimal {0}",
    Option.DELIMITER: "--delimiter",
    Option.ENCODING: "--encoding",
    Option.FORMAT: "export --format",
    Option.FREEZE_STATISTICS: "--freeze-statistics",
    Option.HEADER: "--header",
    Option.IGNORE: "--ignore",
    Option.INCLUDE_START: "--include-start",
    Option.INPUT_SHAPES: "--input-shape",
    Option.INPUT_SHAPE_OF: "--input-shape {0}=...",
    Option.IO_UINT8: "--io uint8",
    Option.KEEP_FLOAT: "--keep-float",
    Option.KEEP_HEAD: "--keep-head",
    Option.LABEL: "--label",
    Option.LOAD_WEIGHTS: "--weights",
    Option.LONG_CLIPS: "--long-clips {0}",
    Option.LORA: "--lora",
    Option.LORA_TARGETS: "--lora",
    Option.LOSS: "--loss",
    Option.LOSS_CALLED: "--loss {0}",
    Option.LOSS_NAMES: "--loss-name",
    Option.LOSS_PER_OUTPUT: "--loss {0}=... --loss {1}=...",
    Option.LOSS_WEIGHTS: "--loss-weight",
    Option.MAKE_TRAINABLE: "the prepare command",
    Option.MAX_GAP: "--max-gap",
    Option.MAX_LENGTH: "--max-length",
    Option.MEAN: "--mean",
    Option.MEMORY_MB: "--memory-mb",
    Option.METRIC_CALLED: "--metrics {0}",
    Option.MONITOR: "--monitor",
    Option.NESTEROV: "--nesterov",
    Option.NOT_IN_PLACE: "--no-in-place",
    Option.NO_AUGMENT: "--no-augment",
    Option.NO_HEADER: "--no-header",
    Option.NO_OPTIMIZE: "--no-optimize",
    Option.NUM_CLASSES: "--num-classes",
    Option.NUM_CLASSES_OF: "--num-classes {0}={1}",
    Option.OPTIMIZER: "--optimizer",
    Option.PER_CLASS: "--replay-per-class",
    Option.POS_WEIGHT: "prepare's --pos-weight",
    Option.PREDICT: "the predict command",
    Option.QUANTIZE_AWARE: "--quantize-aware",
    Option.QUANTIZE_FROZEN: "--quantize-frozen",
    Option.QUANTIZE_FULL: "--quantize full",
    Option.QUANTIZE_INT16: "--quantize int16",
    Option.QUANTIZE_WEIGHTS: "--quantize",
    Option.REMAKE_WITH_CLASSES: "prepare it with --num-classes {0}",
    Option.REMAKE_WITH_MORE_CLASSES: "prepare the model with --num-classes {0} --keep-head",
    Option.REPLAY: "--replay",
    Option.RESUME_NEVER: "--resume never",
    Option.RESUME_WEIGHTS: "--resume weights",
    Option.SAMPLE_RATE: "--sample-rate",
    Option.SAMPLE_WEIGHT: "--sample-weight",
    Option.SAVE_WEIGHTS: "export, to a .safetensors file",
    Option.SCHEDULE: "--learning-rate",
    Option.SECONDS: "--seconds",
    Option.SET_LEARNING_RATE: "--learning-rate",
    Option.SHEET: "--sheet",
    Option.SKIP_ROWS: "--skip-rows",
    Option.STATE: "--state",
    Option.STREAMING: "--streaming",
    Option.STD: "--std",
    Option.STRIDE: "--stride",
    Option.TIME: "--time",
    Option.TRAINABLE: "--trainable",
    Option.TRAINABLE_ALL: "--trainable '*'",
    Option.TRAINABLE_PATTERNS: "--trainable {1}",
    Option.TRAIN_OUTPUT: "--train-output",
    Option.VALIDATION_DATA: "--validation",
    Option.VALIDATION_SPLIT: "--validation-split",
    Option.WINDOW: "--window",
}


class _Parser(argparse.ArgumentParser):
    """A parser that reports wrong arguments in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        print_diagnostic("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Train, inspect and export MindSpore Lite models.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        module.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else the process's own, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    options = _parser().parse_args(export_options.expand_bare_quantize(arguments))
    try:
        with PublicCall(), spelling_options(OPTION_FLAGS), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", message)
            options.run(options)
        print(end="", flush=True)  # A closed pipe then fails here, where it is handled.
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNAL_EXIT_BASE + signal.SIGPIPE
    except KeyboardInterrupt:
        print_diagnostic("error", "interrupted")
        return SIGNAL_EXIT_BASE + signal.SIGINT
    except OSError as error:
        print_diagnostic("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except (Error, MemoryError) as error:
        print_diagnostic("error", str(error) or "out of memory")
        return 1
    return 0
