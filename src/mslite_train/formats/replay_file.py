"""The file of a replay memory: an .npz archive with samples, their classes, and a record in JSON.

docs/reference/formats.md describes it.
"""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.pieces import Piece, array_bytes, chunks_of, zip_archive
from mslite_train.limits import MAX_REPLAY_BYTES
from mslite_train.system.files import write_atomically

_FORMAT = "mslite-train replay"
_VERSION = 1
_MAX_RECORD_BYTES = 2**26  # For all but the features.
_DAMAGE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    RuntimeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class StoredClass:
    name: str | None  # None if the model had no name for it.
    number: Annotated[int, msgspec.Meta(ge=0)]  # The one that it had in the model.


@dataclass(frozen=True)
class Record:
    per_class: Annotated[int, msgspec.Meta(ge=1)]
    classes: tuple[StoredClass, ...]
    input_count: Annotated[int, msgspec.Meta(ge=1)]
    metadata: dict[str, Any]  # What the model's metadata says of its inputs, such as their scaling.


@dataclass(frozen=True)
class Memory:
    record: Record
    labels: NDArray[Any]  # For each sample, a position in `record.classes`.
    features: list[NDArray[Any]]  # An array for each input, with the samples along its first axis.


def write_memory(path: str, memory: Memory) -> None:
    """Replace the file at `path` in one step."""
    text = json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(memory.record)})
    arrays: dict[str, NDArray[Any]] = {"record": np.frombuffer(text.encode(), np.uint8)}
    arrays["labels"] = memory.labels.astype(np.int32)
    arrays |= {f"input_{position}": array for position, array in enumerate(memory.features)}
    write_atomically(path, chunks_of(zip_archive({f"{name}.npy": _npy_file(array) for name, array in arrays.items()})))


def _npy_file(array: NDArray[Any]) -> list[Piece]:
    header = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return [header.getvalue(), array_bytes(array)]


class ReplayFileError(Exception):
    """Its text is a clause that says why the file cannot be used."""


def read_memory(path: str) -> Memory:
    with open(path, "rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                return _read(archive)
        except (*_DAMAGE_ERRORS, OSError, msgspec.ValidationError):  # A damaged offset makes a seek fail.
            raise ReplayFileError("it is damaged, or no replay memory") from None


def _read(archive: zipfile.ZipFile) -> Memory:
    def read_array(name: str) -> NDArray[Any]:
        with archive.open(f"{name}.npy") as member:
            return np.asarray(np.lib.format.read_array(member, allow_pickle=False))

    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_REPLAY_BYTES + _MAX_RECORD_BYTES:
        raise ReplayFileError(f"it has {size} bytes, and the limit of a replay memory is {MAX_REPLAY_BYTES}")
    fields = json.loads(read_array("record").tobytes())
    if fields["format"] != _FORMAT:
        raise ValueError
    if fields["version"] > _VERSION:
        raise ReplayFileError(f"it has the newer version {fields['version']}. Upgrade mslite-train")
    record = msgspec.convert(fields, Record)
    labels = read_array("labels")
    features = [read_array(f"input_{position}") for position in range(record.input_count)]
    if labels.dtype.kind != "i" or any(array.shape[:1] != labels.shape for array in features):
        raise ValueError
    if ((labels < 0) | (labels >= len(record.classes))).any():
        raise ValueError
    return Memory(record, labels, features)
