"""The paths that an export writes to, and the checks of them that come before the export's work."""

from __future__ import annotations

import contextlib
import os

from mslite_train.compiler.backends.c.file import BANNER
from mslite_train.errors import InputError, Option
from mslite_train.system.files import MODEL_FORMATS, check_writable, format_of, suffix_of


def export_format(path: str) -> str:
    """Return the format that the suffix of `path` names, or raise an error with advice for that suffix."""
    suffix = suffix_of(path)
    if suffix == "safetensors":
        advice = f"For the weights alone, use {Option.SAVE_WEIGHTS}."
    elif suffix in ("h", "hpp", "cc", "cpp"):
        advice = "For C or C++, export to a .c file, which also writes the header."
    else:
        advice = f"Choose one of those, or name the format with {Option.FORMAT}."
    return format_of(path, MODEL_FORMATS, "an export", advice)


def paths_of(path: str, format: str) -> list[str]:
    """Return the paths that an export writes. C has a header too, unless the file is itself named as one."""
    header = f"{os.path.splitext(path)[0]}.h"
    return [path, header] if format == "c" and header != path else [path]


def check_destination(path: str, format: str) -> None:
    """Raise unless the export's files can be written, without replacing a header that is not an export's."""
    paths = paths_of(path, format)
    for name in paths:
        check_writable(name)
    for header in paths[1:]:
        _check_header_is_replaceable(header)


def _check_header_is_replaceable(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(len(BANNER)) not in (BANNER.encode(), b""):
            raise InputError(f"The export's header would replace {path}, which is no export's. Choose another name.")
