"""Opens a model of any format."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from mslite_train.compiler.frontends.converter import run_converter
from mslite_train.compiler.frontends.keras.source import open_keras
from mslite_train.compiler.frontends.ms.source import source_of
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.tflite.source import open_tflite
from mslite_train.errors import ModelError, UnsupportedError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.schema import IDENTIFIER
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system.files import Bytes, PathLike, path_of
from mslite_train.system.mapped import Mappings


def open_source(
    source: PathLike | Bytes, outputs: Sequence[str] = (), fed: Container[str] | None = None, *, augment: bool = True
) -> Source:
    """Raises ModelError with a clause. A frontend may leave out what the `outputs` that are named do not need.

    For training, `fed` has the inputs that the user has spoken of. A decoder's cache is empty unless it is among them.
    Without `augment`, Keras's augmentation layers are left out.
    """
    path = None if isinstance(source, Bytes) else Path(path_of(source))
    if path and (path / "saved_model.pb").is_file():
        raise ModelError("it is a TensorFlow SavedModel. Save the Keras model as .keras, or convert it to TFLite")
    size = len(source) if isinstance(source, Bytes) else os.stat(path_of(source)).st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(f"it has {size} bytes, and the limit is {MAX_FILE_BYTES}")
    files = Mappings()
    data = bytes(source) if isinstance(source, Bytes) else files.read(path_of(source))
    kind = _kind(bytes(data[:32]))
    if kind in ("keras", "h5"):
        return open_keras(bytes(data), kind, augment=augment)
    if kind == "tflite":
        return open_tflite(bytes(data), outputs)
    if kind != "onnx":
        graph = msfile.read(data) if kind == "ms" else run_converter(bytes(data))
        return replace(source_of(graph, outputs), release=files.release)
    if not importlib.util.find_spec("onnx"):
        raise UnsupportedError("Reading ONNX files needs the onnx package: pip install onnx.")
    from mslite_train.compiler.frontends.onnx.source import open_onnx

    return open_onnx(memoryview(data), path, files, outputs, fed)


def _kind(data: bytes) -> str:
    if kind := {IDENTIFIER: "ms", b"TFL3": "tflite"}.get(data[4:8]):
        return kind
    # Both are protocol buffers that begin with a version: a number in ONNX, and text in MindIR.
    if kind := {b"\x08": "onnx", b"\x0a": "mindir"}.get(data[:1]):
        return kind
    if kind := {b"PK\x03\x04": "keras", b"\x89HDF": "h5"}.get(data[:4]):
        return kind
    if data.startswith(b"\x80"):
        raise ModelError("it looks like a pickled checkpoint, so export the model as ONNX first")
    raise ModelError(
        f"it is no Keras, ONNX, TFLite, MindIR or .ms file, but starts with {data[:24]!r}" if data else "it is empty"
    )
