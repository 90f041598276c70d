"""The entry to the frontends: tells a model's format from its first bytes, and hands it to that format's frontend."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from pathlib import Path

from mslite_train.compiler.frontends.converter import convert_mindir
from mslite_train.compiler.frontends.huggingface.source import open_huggingface
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.source import open_keras, source_of
from mslite_train.compiler.frontends.ms.output_shapes import ShapeProbe
from mslite_train.compiler.frontends.ms.source import open_ms_graph
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.tflite.source import open_tflite
from mslite_train.errors import ModelError, UnsupportedError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.formats.msfile.schema import IDENTIFIER
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system.files import Bytes, PathLike, path_of
from mslite_train.system.mapped import MappedFileReader

_HEADER_BYTES = 24
# The offset and the bytes that mark each format, in the order in which they are tried.
_MAGIC_BYTES = {
    "ms": (4, IDENTIFIER),
    "tflite": (4, b"TFL3"),
    # These two are protocol buffers that begin with a version: a number in ONNX, and text in MindIR.
    "onnx": (0, b"\x08"),
    "mindir": (0, b"\x0a"),
    "keras": (0, b"PK\x03\x04"),
    "h5": (0, b"\x89HDF"),
}
_PICKLE_MAGIC = b"\x80"
_SAFETENSORS_MAGIC = b'\0\0\0\0{"'  # The upper half of the header's length, and the start of its JSON.


def open_source(
    source: PathLike | Bytes | Archive,
    outputs: Sequence[str] = (),
    fed: Container[str] | None = None,
    *,
    probe: ShapeProbe,
    augment: bool = True,
    open_training_model: Callable[[msfile.Graph], Source] | None = None,
) -> Source:
    """Open a model, given its file or folder, its bytes, or the archive of a net of `mt.layers`. Errors are clauses.

    A frontend may leave out whatever the named `outputs` do not need. `fed` is None for inference. For training it has
    the inputs that the user gave shapes for, and a decoder's key-value cache is empty unless it is among them. Without
    `augment`, Keras's augmentation layers are left out. Only a .ms or MindIR file may need the `probe`. A .ms training
    model is refused without `open_training_model`.
    """
    if isinstance(source, Archive):
        return source_of(source, augment=augment)
    path = None if isinstance(source, Bytes) else Path(path_of(source))
    if path and (path / "saved_model.pb").is_file():
        raise ModelError("it is a TensorFlow SavedModel. Save the Keras model as .keras, or convert it to TFLite")
    if path and path.is_dir():
        return open_huggingface(path, fed or ())
    size = len(source) if isinstance(source, Bytes) else os.stat(path_of(source)).st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(f"it has {size} bytes, and the limit is {MAX_FILE_BYTES}")
    files = MappedFileReader()
    data = bytes(source) if isinstance(source, Bytes) else files.read(path_of(source))

    file_format = _detect_format(bytes(data[:_HEADER_BYTES]))
    if file_format in ("keras", "h5"):
        return open_keras(bytes(data), file_format, augment=augment)
    if file_format == "tflite":
        return open_tflite(bytes(data), outputs)
    if file_format in ("ms", "mindir"):
        graph = msfile.read(data) if file_format == "ms" else convert_mindir(bytes(data))
        if open_training_model and is_training_graph(graph):
            return replace(open_training_model(graph), release=files.release)
        return replace(open_ms_graph(graph, outputs, probe=probe), release=files.release)
    if not importlib.util.find_spec("onnx"):
        raise UnsupportedError("Reading ONNX files needs the onnx package: pip install onnx.")
    from mslite_train.compiler.frontends.onnx.source import open_onnx

    return open_onnx(memoryview(data), path, files, outputs, fed)


def _detect_format(header: bytes) -> str:
    if header.startswith(_SAFETENSORS_MAGIC, 4):
        raise ModelError("it is a safetensors file, which has only weights. For a Hugging Face model, pass its folder")
    for file_format, (offset, magic) in _MAGIC_BYTES.items():
        if header.startswith(magic, offset):
            return file_format
    if header.startswith(_PICKLE_MAGIC):
        raise ModelError("it looks like a pickled checkpoint, so export the model as ONNX first")
    if not header:
        raise ModelError("it is empty")
    raise ModelError(f"it is no Keras, ONNX, TFLite, MindIR or .ms file, but starts with {header!r}")
