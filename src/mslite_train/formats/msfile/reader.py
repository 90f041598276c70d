"""Reads a .ms file into a `Graph`. `read` only decodes it, and `load` also checks that the runtime can use it safely.

The functions here raise ModelError with a clause, such as "it is empty", which `load` makes into a sentence.
"""

from __future__ import annotations

import os
from dataclasses import fields
from typing import Any

from mslite_train.errors import InputTypeError, ModelError
from mslite_train.formats.flatbuffer import ColumnReader, Columns, Table
from mslite_train.formats.msfile.checks import check
from mslite_train.formats.msfile.operators import OPERATORS
from mslite_train.formats.msfile.schema import IDENTIFIER, SCHEMA
from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system.files import Bytes, PathLike, path_of

_OPERATORS_BY_NUMBER = dict(enumerate(OPERATORS, 1))
_HOW_TO_CONVERT = (
    "pass it through mt.make_trainable to train it, or mt.convert to predict (the commands are prepare and convert)"
)
_SIGNATURE_BYTES = 32  # This much of a file's start is enough to tell its format.
# The formats that users pass by mistake, as (offset, the signature at that offset, what the message calls the file).
_OTHER_FORMATS = (
    (4, b"MSL1", "a model for MindSpore Lite 1.1 or older, which has to be converted again"),
    (4, b"TFL3", f"a TFLite model: {_HOW_TO_CONVERT}"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch or Keras file. If it is Keras's, {_HOW_TO_CONVERT}"),
    (0, b"\x89HDF", f"an HDF5 file. If it is a Keras model, {_HOW_TO_CONVERT}"),
    (0, b"version https://git-lfs", "a Git LFS pointer: run `git lfs pull`"),
    (0, b"\x08", f"perhaps an ONNX model: {_HOW_TO_CONVERT}"),
)


def _check_signature_and_size(start: bytes, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ModelError(f"it has {size} bytes, and the limit is {MAX_FILE_BYTES}")
    if start[4:8] == IDENTIFIER:
        return
    if not start:
        raise ModelError("it is empty")
    raise ModelError(f"it is not a .ms file, but {_describe_other_format(start)}")


def _describe_other_format(start: bytes) -> str:
    for offset, signature, description in _OTHER_FORMATS:
        if start.startswith(signature, offset):
            return description
    return f"starts with {start[:8]!r}"


def _with_defaults(table: Table, **defaults: Any) -> Table:
    """Fill in the fields that the file leaves out, which the FlatBuffers reader gives as None."""
    return table | {name: value for name, value in defaults.items() if table[name] is None}


def _fill_columns(columns: Columns, **defaults: Any) -> None:
    for name, default in defaults.items():
        columns[name] = [value or default for value in columns[name]]


def _to_tensors(columns: Columns) -> tuple[Tensor, ...]:
    _fill_columns(columns, name="", shape=())
    arguments = [columns[field.name] for field in fields(Tensor) if field.name != "deferred"]
    return tuple(map(Tensor, *arguments))


def _to_nodes(columns: Columns) -> tuple[Node, ...]:
    _fill_columns(columns, name="", inputs=(), outputs=(), primitive={"number": 0})
    columns["op"] = [_OPERATORS_BY_NUMBER.get(primitive["number"]) for primitive in columns["primitive"]]
    if None in columns["op"]:
        raise ModelError(f"node {columns['name'][columns['op'].index(None)]!r} has no known operator")
    columns["attrs"] = [primitive["attrs"] for primitive in columns["primitive"]]
    _fill_columns(columns, attrs={})
    return tuple(map(Node, *(columns[field.name] for field in fields(Node))))


def _to_subgraph(table: Table) -> Subgraph:
    return Subgraph(**_with_defaults(table, name="", inputs=(), outputs=(), nodes=(), tensors=()))


def read(data: Bytes) -> Graph:
    """Decode the graph as it is stored, without checking that it makes sense. Its constants are views of `data`."""
    view = memoryview(data).cast("B").toreadonly()
    _check_signature_and_size(bytes(view[:_SIGNATURE_BYTES]), len(view))
    root = ColumnReader(view, SCHEMA, {"Node[]", "Tensor[]"}).root("Graph")
    root["nodes"] = _to_nodes(root["nodes"]) if root["nodes"] else ()
    root["tensors"] = _to_tensors(root["tensors"]) if root["tensors"] else ()
    root["subgraphs"] = tuple(_to_subgraph(table) for table in root["subgraphs"] or ())
    return Graph(**_with_defaults(root, name="", version="", inputs=(), outputs=()))


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if file.seekable():  # A wrong file is refused before all of it is in memory.
            start = os.pread(file.fileno(), _SIGNATURE_BYTES, 0)
            _check_signature_and_size(start, os.fstat(file.fileno()).st_size)
        return file.readall()


def load(source: PathLike | Bytes) -> tuple[Graph, bytes]:
    """Read and check a model, given as a path or as bytes. Return its graph, and the bytes that its constants view."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputTypeError(f"Expected the path or the bytes of a .ms file, got {type(source).__name__}.")
    source_name = "The model" if isinstance(source, Bytes) else path_of(source)
    try:
        data = bytes(source) if isinstance(source, Bytes) else _read_file(source_name)
        graph = read(data)
        check(graph)
    except ModelError as error:
        raise ModelError(f"{source_name} cannot be used: {error}.") from None
    return graph, data
