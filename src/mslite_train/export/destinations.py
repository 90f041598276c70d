"""The files that an export writes, and what can be checked of them beforehand."""

from __future__ import annotations

import contextlib
import os

from mslite_train.compiler.backends.c.file import BANNER
from mslite_train.errors import InputError
from mslite_train.system.files import MODEL_FORMATS, check_writable, format_of, suffix_of

_C_ADVICE = "For C or C++, export to a .c file, which also writes the header."
_ADVICE = {
    "safetensors": "For the weights alone, use save_weights.",
    **dict.fromkeys(("h", "hpp", "cc", "cpp"), _C_ADVICE),
}


def export_format(path: str) -> str:
    advice = _ADVICE.get(suffix_of(path), "Choose one of those, or name the format with format=.")
    return format_of(path, MODEL_FORMATS, "an export", advice)


def paths_of(path: str, kind: str) -> list[str]:
    """C has a header too, unless the file is itself named as one."""
    header = f"{os.path.splitext(path)[0]}.h"
    return [path, header] if kind == "c" and header != path else [path]


def check_destination(path: str, kind: str) -> None:
    paths = paths_of(path, kind)
    for name in paths:
        check_writable(name)
    for header in paths[1:]:
        _check_is_no_other_header(header)


def _check_is_no_other_header(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(len(BANNER)) not in (BANNER.encode(), b""):
            raise InputError(f"The export's header would replace {path}, which is no export's. Choose another name.")
