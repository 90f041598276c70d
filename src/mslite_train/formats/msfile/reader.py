"""From the bytes of a .ms file to a Graph."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from mslite_train.errors import InputTypeError, ModelError
from mslite_train.formats.flatbuffer import Reader, Table
from mslite_train.formats.msfile.checks import check
from mslite_train.formats.msfile.operators import OPERATORS
from mslite_train.formats.msfile.schema import IDENTIFIER, SCHEMA
from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system.files import Bytes, PathLike, path_of

_CONVERT = (
    "pass it through mt.make_trainable to train it, or mt.convert to predict (the commands are prepare and convert)"
)
# What people bring instead, by the bytes at an offset.
_OTHER_FORMATS = (
    (4, b"MSL1", "a model for MindSpore Lite 1.1 or older, which has to be converted again"),
    (4, b"TFL3", f"a TFLite model: {_CONVERT}"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch or Keras file. If it is Keras's, {_CONVERT}"),
    (0, b"\x89HDF", f"an HDF5 file. If it is a Keras model, {_CONVERT}"),
    (0, b"version https://git-lfs", "a Git LFS pointer: run `git lfs pull`"),
    (0, b"\x08", f"perhaps an ONNX model: {_CONVERT}"),
)


def _check_start(start: bytes, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ModelError(f"it has {size} bytes, and the limit is {MAX_FILE_BYTES}")
    if start[4:8] == IDENTIFIER:
        return
    if not start:
        raise ModelError("it is empty")
    kinds = (kind for at, magic, kind in _OTHER_FORMATS if start.startswith(magic, at))
    raise ModelError(f"it is not a .ms file, but {next(kinds, f'starts with {start[:8]!r}')}")


def _filled(table: Table, **empty: Any) -> Table:
    return table | {name: value for name, value in empty.items() if table[name] is None}


def _node(table: Table) -> Node:
    table = _filled(table, name="", inputs=(), outputs=(), primitive={"number": 0})
    if not 1 <= (number := table["primitive"]["number"]) <= len(OPERATORS):
        raise ModelError(f"node {table['name']!r} has no known operator")
    attrs = table["primitive"]["attrs"] or {}
    op = OPERATORS[number - 1]
    return Node(table["name"], op, table["inputs"], table["outputs"], attrs, table["quantization"], table["device"])


_MAKERS: dict[str, Callable[[Table], Any]] = {
    "Tensor": lambda table: Tensor(**_filled(table, name="", shape=())),
    "Node": _node,
    "Subgraph": lambda table: Subgraph(**_filled(table, name="", inputs=(), outputs=(), nodes=(), tensors=())),
}


def read(data: Bytes) -> Graph:
    """The graph as it is stored, with no check of its sense. Its constants are views of `data`."""
    view = memoryview(data).cast("B").toreadonly()
    _check_start(bytes(view[:32]), len(view))
    root = Reader(view, SCHEMA, _MAKERS).root("Graph")
    return Graph(**_filled(root, name="", version="", inputs=(), outputs=(), nodes=(), tensors=(), subgraphs=()))


def _file_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if file.seekable():
            _check_start(os.pread(file.fileno(), 32, 0), os.fstat(file.fileno()).st_size)
        return file.readall()


def load(source: PathLike | Bytes) -> tuple[Graph, bytes]:
    """The checked graph of a file or of bytes, and the bytes that it views."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputTypeError(f"Expected the path or the bytes of a .ms file, got {type(source).__name__}.")
    label = "The model" if isinstance(source, Bytes) else path_of(source)
    try:
        data = bytes(source) if isinstance(source, Bytes) else _file_bytes(label)
        graph = read(data)
        check(graph)
    except ModelError as error:
        raise ModelError(f"{label} cannot be used: {error}.") from None
    return graph, data
