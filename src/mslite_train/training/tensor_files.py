"""safetensors files, which hold both weights and checkpoints. A damaged one raises ValueError with a clause."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from mslite_train.files import PathLike, write_atomically
from mslite_train.runtime.arrays import Array

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def write(path: PathLike, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> None:
    # The library would write the memory of a transposed view as it lies.
    ordered = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    write_atomically(path, [safetensors.numpy.save(ordered, metadata)])


def read_header(file: BinaryIO) -> tuple[list[str], dict[str, Any]]:
    """The tensors' names and the metadata. The library reads those only from a file that it can map by name."""
    start = file.read(9)
    size = int.from_bytes(start[:8], "little")
    if not start:
        raise ValueError("it is empty")
    if start[8:] != b"{" or not 2 <= size <= _MAX_HEADER_BYTES:
        pickled = start.startswith((b"PK\x03\x04", b"\x80"))
        raise ValueError(
            "it is a zip or pickle file, which is never opened" if pickled else f"it starts with {start!r}"
        )
    try:
        header = json.loads(b"{" + file.read(size - 1))
        metadata = dict(header.pop("__metadata__", None) or {})
        expected = 8 + size + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise ValueError("its header is damaged") from None
    if (found := os.fstat(file.fileno()).st_size) != expected:
        raise ValueError(f"it is damaged, with {found} bytes where its header says {expected}")
    return list(header), metadata


def read_tensors(file: BinaryIO) -> dict[str, Array]:
    file.seek(0)
    try:
        entries = safetensors.deserialize(file.read())  # type: ignore[no-untyped-call, unused-ignore]
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged ({error})") from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"its tensor {name!r} is {entry['dtype']}, not floating point")
        array = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":  # NumPy has no such type. It is the upper half of a float32.
            array = (array.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = array.reshape(entry["shape"])
    return tensors
