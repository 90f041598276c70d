"""The arguments by which a subcommand is given data files, and told how to read them. `samples.py` does the reading."""

from __future__ import annotations

import argparse

DATA_KINDS = "a .csv, .tsv or .xlsx table, a folder of images or sounds, one .npz file, or a .npy file for each input"
# The options that apply to only one kind of data, by their attributes in the parsed options.
TABLE_OPTIONS = (
    "label", "window", "stride", "time", "max_gap", "ignore", "sheet", "delimiter", "decimal", "encoding", "header",
    "skip_rows",
)  # fmt: skip
IMAGE_OPTIONS = ("mean", "std")
SOUND_OPTIONS = ("sample_rate", "seconds", "long_clips", "noise")


def add_arguments(
    parser: argparse.ArgumentParser, *, labelled: bool, flag: str = "", purpose: str = "the data"
) -> None:
    """Add the data files, as `options.data`, and their options. The files are positional unless there is a `flag`."""
    files_help = f"{purpose}: {DATA_KINDS}"
    if flag:
        parser.add_argument(flag, dest="data", nargs="+", metavar="DATA", help=files_help)
    else:
        parser.add_argument("data", nargs="+", metavar="DATA", help=files_help)
    parser.set_defaults(label=None, sample_weight=None)
    add = parser.add_argument_group("data").add_argument
    parser.set_defaults(augment=False, augment_with=None, noise=None)
    if labelled:
        add("--label", action="append", metavar="COLUMN", help="the table's label column. Repeat it for several")
        add(
            "--sample-weight", metavar="NAME",
            help="where each sample's weight is: a column of the table, an array of the .npz file, or a .npy file",
        )  # fmt: skip
    add(
        "--class-names", nargs="+", metavar="NAME",
        help="the names of the classes, in the order of the data's class numbers (default: those in the model)",
    )  # fmt: skip
    add("--window", type=int, metavar="ROWS", help="make each sample this many rows of a log (default: the model's)")
    add("--stride", type=int, metavar="ROWS", help="start a window every so many rows (default: the window's length)")
    add("--time", metavar="COLUMN", help="the log's column of times, if it is not found. No window crosses a gap in it")
    add(
        "--max-gap", type=float, metavar="X",
        help="the longest step in time that is no gap, in seconds or the column's own unit (default: 1.5 usual steps)",
    )  # fmt: skip
    add("--sheet", metavar="NAME", help="the workbook's sheet, if it has several")
    add("--ignore", action="append", metavar="COLUMN", help="a column that is not a feature, such as an id")
    add(
        "--delimiter", type=_parse_delimiter, metavar="CHARACTER",
        help="the character between a table's cells (default: found from the file, and a tab for .tsv)",
    )  # fmt: skip
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, if the numbers do not show it")
    add("--encoding", type=_parse_encoding, metavar="NAME", help="the table's encoding, if not UTF-8 or UTF-16")
    add(
        "--header", action=argparse.BooleanOptionalAction,
        help="whether the table's first row names its columns. If not, they are called 1, 2, ...",
    )  # fmt: skip
    add("--skip-rows", type=int, metavar="N", help="the number of rows to skip above the header")
    add(
        "--mean", type=float, nargs="+", metavar="X",
        help="subtract this from images, whose values are from 0 to 1. Give one number, or one for each channel",
    )  # fmt: skip
    add("--std", type=float, nargs="+", metavar="X", help="divide images by this, after --mean is subtracted")
    add(
        "--sample-rate", type=int, metavar="HZ",
        help="resample sound to this rate (default: the model's, or else 16000)",
    )  # fmt: skip
    add(
        "--seconds", type=float, metavar="X",
        help="the length of the sound that auto's net takes (default: enough for the longest word, and at least 1)",
    )  # fmt: skip
    add(
        "--long-clips", choices=("refuse", "loudest", "split"),
        help="if a recording's sound is longer than the model's input: refuse it (the default), keep its loudest "
        "part, or split it into several samples",
    )  # fmt: skip


def add_augment_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that change the samples which train."""
    add = parser.add_argument_group("augmentation").add_argument
    add("--augment", action="store_true", help="change the images or sounds that train at random, anew in each epoch")
    add(
        "--augment-with", action="append", metavar="NAME=AMOUNT",
        help="augment images, with another amount of flip, vertical_flip, shift, zoom, rotation, brightness or "
        "contrast, as in flip=0. Repeat it for several",
    )  # fmt: skip
    add(
        "--noise", metavar="PATH",
        help="augment sounds, with the noise in this file or folder (default: the folder _background_noise_ of DATA)",
    )  # fmt: skip


def _parse_delimiter(text: str) -> str:
    if text in ("\\t", "tab"):
        return "\t"
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, or 'tab', got {text!r}")
    return text


def _parse_encoding(name: str) -> str:
    from mslite_train.data.text import is_text_encoding

    if not is_text_encoding(name):
        raise argparse.ArgumentTypeError(f"there is no text encoding {name!r}")
    return name
