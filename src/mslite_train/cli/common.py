"""Options and output that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from mslite_train.api.train_model import TrainModel
from mslite_train.errors import InputError
from mslite_train.formats.msfile import load
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.runtime.model import Model
from mslite_train.system.files import Bytes, PathLike

Commands: TypeAlias = "argparse._SubParsersAction[Any]"
PROGRAM = "mslite-train"
# The library's advice names Python's options.
_SPELLINGS = {
    'resume="weights"': "--resume weights",
    "resume=False": "--resume never",
    "schedule=": "--learning-rate",
    "batch_axis=": "--batch-axis",
    "quantize='full'": "--quantize full",
    "quantize=True": "--quantize",
    "calibration=": "--calibration",
    "optimize=False": "--no-optimize",
    "batch_size=": "--batch-size ",
    "monitor=": "--monitor",
    "augment=False": "--no-augment",
    "format=": "export --format",
    "use save_weights": "use export, to a .safetensors file",
    "keep_head": "--keep-head",
    "num_classes": "--num-classes",
    "loss=mt.losses.CrossEntropy(axis=...)": "--class-axis",
}


def say(kind: str, message: object) -> None:
    line = " ".join(str(message).splitlines())
    for python, option in _SPELLINGS.items():
        line = line.replace(python, option)
    with contextlib.suppress(OSError):
        print(f"{PROGRAM}: {kind}: {line}", file=sys.stderr)


def add_command(commands: Commands, name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
    """The docstring of `run` is its help."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_model(parser: argparse.ArgumentParser, *, weights: bool = False, threads: bool = False) -> None:
    parser.set_defaults(weights=None, threads=None)
    parser.add_argument("model", metavar="MODEL", help="a .ms file")
    parser.add_argument(
        "--loss-name", action="append", metavar="TEXT", help="part of the loss nodes' names, if those are unusual"
    )
    if weights:
        parser.add_argument("--weights", metavar="FILE", help="take the weights from safetensors or a checkpoint")
    if threads:
        parser.add_argument("--threads", type=int, metavar="N", help="the number of threads")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def given(**options: Any) -> dict[str, Any]:
    """The options that the user has set, so that the others keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def named_number(flag: str, text: str, example: str) -> tuple[str, float]:
    name, sign, number = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if sign:
            return name, float(number)
    raise InputError(f"{flag} takes a name and a number, such as {example}. Got {text!r}.")


def open_for_training(options: argparse.Namespace, source: PathLike | Bytes | None = None) -> TrainModel:
    model = TrainModel(source or options.model, **given(threads=options.threads, loss_names=options.loss_name))
    if options.weights:
        model.load_weights(options.weights)
    return model


def open_either(options: argparse.Namespace) -> TrainModel | Model:
    graph, data = load(options.model)
    if is_training_graph(graph) or options.weights:
        return open_for_training(options, data)
    return Model(data, **given(threads=options.threads))


def check_distinct(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise InputError(
                f"{path} is named twice, and writing it would destroy the other file. Choose another name."
            )
        taken.add(os.path.realpath(path))


def strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(strict(report), indent=2))


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
