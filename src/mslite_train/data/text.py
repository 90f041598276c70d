"""Reads the names and numbers that users have typed, in a table's cells or as the names of folders."""

from __future__ import annotations

import codecs
import math
import unicodedata

_INVISIBLE = "\ufeff\u200b"  # A byte order mark, and a space of zero width.


def normalize_name(text: str) -> str:
    """Remove the differences between names that cannot be seen: surrounding spaces, and how accents are encoded."""
    return unicodedata.normalize("NFC", text.strip(_INVISIBLE).strip())


def to_python_notation(number: str, decimal: str) -> str:
    """Return the text of a number with the decimal point and the minus sign that Python reads."""
    return normalize_name(number).replace(decimal, ".").replace("\N{MINUS SIGN}", "-")


def parse_number(cell: str, decimal: str = ".") -> float | None:
    """Return the finite number in a cell that has this decimal mark, or None if it holds anything else."""
    # Python would read 1_000 as a number. Beside a decimal comma, a point may separate thousands.
    if "_" in cell or (decimal != "." and "." in cell):
        return None
    try:
        value = float(to_python_notation(cell, decimal))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_text_encoding(name: str) -> bool:
    try:
        "".encode(codecs.lookup(name).name)  # This also refuses codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        return False
    return True
