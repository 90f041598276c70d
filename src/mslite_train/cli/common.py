"""What several subcommands share: common options, opening the model, and printing messages, tables and JSON."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mslite_train.api.model import Model
from mslite_train.api.sources import is_ms_file
from mslite_train.api.train_model import TrainModel
from mslite_train.errors import InputError
from mslite_train.formats.msfile import load
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.system.files import Bytes

Commands: TypeAlias = "argparse._SubParsersAction[Any]"
PROGRAM = "mslite-train"
NO_OUTPUT = ""  # The key of a per-output value for which the user has named no output.
SIGNAL_EXIT_BASE = 128  # A process that a signal ends reports this plus the number of the signal.


def print_diagnostic(kind: str, message: object) -> None:
    """Print an error, a warning or a note as one line on stderr. A closed stderr is no error."""
    line = " ".join(str(message).splitlines())
    with contextlib.suppress(OSError):
        print(f"{PROGRAM}: {kind}: {line}", file=sys.stderr)


def add_command(commands: Commands, name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
    """Add a subcommand that calls `run` with the parsed options. The docstring of `run` is its help text."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_model_arguments(
    parser: argparse.ArgumentParser,
    *,
    any_source: bool = False,
    weights: bool = False,
    threads: bool = False,
    model_help: str = "the model: a .ms, Keras, ONNX, TFLite or MindIR file",
) -> None:
    """Add the arguments that `open_model` reads. The flags say whether to offer other formats, --weights, --threads."""
    parser.set_defaults(any_source=any_source, input_shape=[], batch_axis=None, weights=None, threads=None)
    parser.set_defaults(memory_mb=None)
    add = parser.add_argument
    if any_source:
        add("model", metavar="MODEL", help=model_help)
        add_shape_arguments(parser)
    else:
        add("model", metavar="MODEL", help="the model, as a .ms file")
    add(
        "--loss-name", action="append", metavar="TEXT",
        help="text that marks the loss nodes by their names, for a file in which those are not the usual ones",
    )  # fmt: skip
    if weights:
        add("--weights", metavar="FILE", help="load the weights from a safetensors file or a checkpoint")
    if threads:
        add_threads_argument(parser)


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help="the number of threads (default: one for each usable core, up to 8)"
    )


def add_memory_argument(parser: argparse.ArgumentParser) -> None:
    """Add the memory budget, for a command that trains."""
    parser.add_argument(
        "--memory-mb", type=float, metavar="MIB",
        help="the memory that a step may add, to which end it recomputes activations (default: what is free)",
    )  # fmt: skip


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say what a source leaves open about its inputs."""
    add = parser.add_argument
    add(
        "--input-shape", type=_parse_named_shape, action="append", default=[], metavar="NAME=1,3,64,64",
        help="the shape of an input that has dynamic dimensions besides the batch",
    )  # fmt: skip
    add(
        "--batch-axis", type=int, metavar="AXIS",
        help="the batch axis of the first input, if it cannot be inferred from the graph",
    )  # fmt: skip


def _parse_named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = text.rpartition("=")
    sizes = shape.split(",")
    if not name or not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected a name and sizes, such as image=1,3,64,64, got {text!r}")
    return name, tuple(int(size) for size in sizes)


def add_output_argument(parser: argparse.ArgumentParser, help_text: str) -> None:
    """Add a required output file, which is given either as a positional argument or with -o."""
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("target", nargs="?", metavar="OUTPUT", help=help_text)
    group.add_argument("-o", "--output", metavar="OUTPUT", help="another way to give OUTPUT")


def output_path(options: argparse.Namespace) -> str:
    """Return the file that `add_output_argument` asked for."""
    return options.output or options.target or ""


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def flag_of(attribute: str) -> str:
    """Return the flag for an attribute of the parsed options, such as --skip-rows for skip_rows."""
    return "--" + attribute.replace("_", "-")


def unused_path(stem: str, suffix: str = "", reserved: Iterable[str] = ()) -> str:
    """Return the first of STEM, STEM-2, STEM-3 and so on, with the suffix, that neither exists nor is `reserved`."""
    taken = set(map(os.path.realpath, reserved))
    path = stem + suffix
    number = 1
    while os.path.lexists(path) or os.path.realpath(path) in taken:
        number += 1
        path = f"{stem}-{number}{suffix}"
    return path


def with_options(options: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    return argparse.Namespace(**vars(options) | changes)


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the options that are not None, so that the others keep the library's defaults."""
    return {name: value for name, value in options.items() if value is not None}


def parse_named_number(flag: str, text: str, example: str) -> tuple[str, float]:
    """Parse the NAME=NUMBER that was given for `flag`. `example` is for the error message."""
    name, equals_sign, number = text.rpartition("=")
    if equals_sign:
        with contextlib.suppress(ValueError):
            return name, float(number)
    raise InputError(f"{flag} takes a name and a number, such as {example}. Got {text!r}.")


def parse_per_output(flag: str, texts: Iterable[str]) -> dict[str, str]:
    """Parse the values of a repeated `flag`, which are [OUTPUT=]VALUE. A bare value gets the key NO_OUTPUT."""
    values = {}
    for text in texts:
        output, _, value = text.rpartition("=")
        values[output] = value
    if NO_OUTPUT in values and len(values) > 1:
        raise InputError(f"Each {flag} must name its output, as in {flag} OUTPUT={values[NO_OUTPUT]}.")
    return values


def open_train_model(options: argparse.Namespace, data: Bytes | None = None) -> TrainModel:
    """Open MODEL for training, and load --weights. `data` has the file's bytes, if they have been read already."""
    settings = drop_unset(threads=options.threads, loss_names=options.loss_name, memory_mb=options.memory_mb)
    model = TrainModel(data or options.model, **settings)
    if options.weights:
        model.load_weights(options.weights)
    return model


def open_model(options: argparse.Namespace) -> TrainModel | Model:
    """Open MODEL as what it is: a training model or an inference model. Only the first can take --weights."""
    sizes: dict[str, Any] = {"input_shapes": dict(options.input_shape), "batch_axis": options.batch_axis}
    if options.any_source and not is_ms_file(options.model):
        if options.weights:
            raise InputError("--weights is for a training model. Make one of this source with the prepare command.")
        return Model(options.model, **sizes, **drop_unset(threads=options.threads))
    if options.input_shape or options.batch_axis is not None:
        raise InputError("A .ms file has its sizes, so leave out --input-shape and --batch-axis.")
    graph, data = load(options.model)
    if is_training_graph(graph) or options.weights:
        return open_train_model(options, data)
    return Model(data, **drop_unset(threads=options.threads))


def check_distinct_paths(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Refuse an output file that is also an input or another output. None stands for a file that was not asked for."""
    seen = {os.path.realpath(path) for path in inputs if path}
    for path in outputs:
        if not path:
            continue
        real_path = os.path.realpath(path)
        if real_path in seen:
            raise InputError(
                f"{path} is named twice, and writing it would destroy the other file. Choose another name."
            )
        seen.add(real_path)


def json_safe(value: Any) -> Any:
    """Return the value with lists for arrays, and None for every NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return json_safe(value.tolist())
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(json_safe(report), indent=2))


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Print the rows in left-aligned columns."""
    texts = [[str(cell) for cell in row] for row in rows]
    widths = [max(len(text) for text in column) for column in zip(*texts, strict=True)]
    for row in texts:
        line = "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True))
        print(indent + line.rstrip())
