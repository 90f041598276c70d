"""Reads a whole .tflite file into tables that can be edited and written again, with nothing lost.

`tflite_schema.SCHEMA` has only the fields that the compiler understands. Here each field is kept, and an operator's
options are copied unread. Apps find their labels in a zip archive behind the flatbuffer, which is kept too.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import OPAQUE, Reader, Schema, Table, Writer
from mslite_train.formats.pieces import Piece, joined, zip_archive
from mslite_train.formats.tflite_schema import IDENTIFIER, OPERATORS, OPTIONS, SCHEMA
from mslite_train.limits import MAX_FILE_BYTES

_OPERATOR_KINDS = list(OPERATORS)
_NEWEST_OPTIONS_KIND = 126
# These options hold an offset, and so cannot be copied as bytes, or they hold the number of a subgraph.
_DECODED_OPTIONS = {
    **dict(OPTIONS[kind] for kind in ("FULLY_CONNECTED", "RESHAPE", "SQUEEZE", "VAR_HANDLE")),
    **dict(OPTIONS[kind] for kind in ("IF", "WHILE", "CALL_ONCE")),
    3: "channels:i32 columns:i32[] widths:i32[]",
    115: "boundaries:f32[]",
}
_COMPLETE_SCHEMA = Schema(
    {
        **SCHEMA.tables,
        "Subgraph": "tensors:Tensor[] inputs:i32[] outputs:i32[] operators:Operator[] name:str debug_index:i32=-1",
        "Tensor": SCHEMA.tables["Tensor"].replace("variants:Empty[]", "variants:Variant[]"),
        "Variant": "shape:i32[] type:i8 has_rank:bool",
        "Operator": (
            "code:u32 inputs:i32[] outputs:i32[] options_kind:u8 options:union custom_options:bytes custom_format:i8 "
            "mutated_inputs:bool[] intermediates:i32[] large_offset:i64 large_size:i64 "
            "stablehlo_kind:u8 stablehlo_options:Empty debug_index:i32=-1"
        ),
        **{str(number): fields for number, fields in _DECODED_OPTIONS.items()},
    },
    [str(number) if number in _DECODED_OPTIONS else OPAQUE for number in range(1, _NEWEST_OPTIONS_KIND + 1)],
    is_complete=True,
)
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError
_MAX_APPENDED_BYTES = 2**28
_ENTRY_MARK = b"PK\x03\x04"  # Each file in a zip archive starts with it.
DAMAGED_ARCHIVE = "the zip archive of label files at its source's end is damaged"


@dataclass
class EditableFile:
    """`model` is the root table. Its vectors of tables are lists, and no two tensors share a table."""

    model: Table
    appended: dict[str, bytes]  # The files of the zip archive, by name.

    @property
    def main(self) -> Table:
        """The first subgraph, which an interpreter runs unless it is asked for a signature."""
        subgraph: Table = self.model["subgraphs"][0]
        return subgraph

    def kind_of(self, operator: Table) -> str:
        return operator_kind(self.model["codes"][operator["code"]])

    def operator_versions(self) -> dict[str, int]:
        """Return the newest version of each operator that a subgraph uses."""
        versions: dict[str, int] = {}
        for subgraph in self.model["subgraphs"]:
            for operator in subgraph["operators"]:
                kind = self.kind_of(operator)
                versions[kind] = max(versions.get(kind, 1), self.model["codes"][operator["code"]]["version"])
        return versions

    def data_of(self, tensor: Table) -> Any:
        """Return the bytes of a constant, or None."""
        return (self.model["buffers"][tensor["buffer"]].get("data") or None) if tensor["buffer"] else None

    def add_buffer(self, data: Any) -> int:
        self.model["buffers"].append({"data": data})
        return len(self.model["buffers"]) - 1

    def metadata(self) -> dict[str, bytes]:
        return {entry["name"] or "": bytes(self.data_of(entry) or b"") for entry in self.model["metadata"]}

    def set_metadata(self, name: str, data: bytes | None) -> None:
        """Replace or add the entry of that name, or remove it if `data` is None."""
        self.model["metadata"] = [entry for entry in self.model["metadata"] if entry["name"] != name]
        if data is not None:
            self.model["metadata"].append({"name": name, "buffer": self.add_buffer(data)})

    def to_bytes(self) -> bytes:
        return joined(self.pieces())

    def pieces(self) -> list[Piece]:
        """Return the file. A buffer that nothing refers to is left empty, so that the others keep their numbers."""
        model = self.model
        used = {tensor["buffer"] for subgraph in model["subgraphs"] for tensor in subgraph["tensors"]}
        used.update((entry["buffer"] for entry in model["metadata"]), model["unused"] or ())
        buffers: list[Table] = [buffer if index in used else {} for index, buffer in enumerate(model["buffers"])]
        size = sum(len(buffer.get("data") or b"") for buffer in buffers)
        if size > MAX_FILE_BYTES:
            raise ModelError(f"it takes {size} bytes, and a .tflite file holds {MAX_FILE_BYTES}")
        optional = {field: model[field] or None for field in ("metadata", "signatures")}
        pieces = Writer(_COMPLETE_SCHEMA).pieces("Model", model | optional | {"buffers": buffers}, IDENTIFIER)
        if self.appended:  # They are uncompressed, since MediaPipe reads them in place.
            pieces += zip_archive({name: [data] for name, data in self.appended.items()}, start=sum(map(len, pieces)))
        return pieces


def operator_kind(code: Table) -> str:
    """Return the name of the operator that a `Code` table stands for, such as "CONV_2D"."""
    number = max(code["short_number"], code["number"])  # Old files have only the field of one byte.
    kind = _OPERATOR_KINDS[number] if 0 <= number < len(_OPERATOR_KINDS) else f"number {number}"
    return f"custom {code['custom']}" if kind == "CUSTOM" else kind


def read_editable(data: bytes) -> EditableFile:
    """Raises ModelError with a clause if the file is damaged, or has a part that could not be written again."""
    view = memoryview(data)
    model = Reader(view, _COMPLETE_SCHEMA).root("Model")
    for field in ("codes", "subgraphs", "buffers", "metadata", "signatures"):
        model[field] = list(model[field] or ())
    for subgraph in model["subgraphs"]:
        for field in ("tensors", "operators", "inputs", "outputs"):
            subgraph[field] = list(subgraph[field] or ())
        for operator in subgraph["operators"]:
            if operator["large_offset"] > 1:
                raise ModelError("an operator has its options outside the flatbuffer")
            operator["inputs"] = list(operator["inputs"] or ())
            operator["outputs"] = list(operator["outputs"] or ())
    for index, buffer in enumerate(model["buffers"]):
        if buffer["offset"] > 1:  # A large file has the bytes behind the flatbuffer.
            model["buffers"][index] = {"data": view[buffer["offset"] : buffer["offset"] + buffer["size"]]}
    model["buffers"] = model["buffers"] or [{}]
    appended = _read_appended(data)
    if _has_lost_entries(data, model, appended):
        raise ModelError(DAMAGED_ARCHIVE)
    return EditableFile(model, appended)


def _has_lost_entries(data: bytes, model: Table, appended: dict[str, bytes]) -> bool:
    """Whether the file has more zip entries than could be read, as it does if the archive's directory is cut off."""
    unexplained = data.count(_ENTRY_MARK) - len(appended)
    if unexplained <= 0:
        return False
    operators = [operator for subgraph in model["subgraphs"] for operator in subgraph["operators"]]
    contents = [buffer.get("data") for buffer in model["buffers"]]
    contents += [*appended.values(), *(operator["custom_options"] for operator in operators)]
    return unexplained > sum(bytes(content or b"").count(_ENTRY_MARK) for content in contents)


def _read_appended(data: bytes) -> dict[str, bytes]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except _ZIP_ERRORS:
        return {}
    with archive:
        if sum(entry.file_size for entry in archive.infolist()) > _MAX_APPENDED_BYTES:
            raise ModelError(f"its appended files take more than {_MAX_APPENDED_BYTES} bytes")
        try:
            return {entry.filename: archive.read(entry) for entry in archive.infolist()}
        except _ZIP_ERRORS:
            raise ModelError(DAMAGED_ARCHIVE) from None
