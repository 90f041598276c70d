"""Unpacks a .keras or .h5 file into an `Archive`: the model's config, and its weights as arrays.

A training model keeps the archive in its manifest, as `pack_archive` text, so that it can be exported to Keras again.
"""

from __future__ import annotations

import base64
import importlib.util
import io
import json
import math
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mslite_train.compiler.ir import Array, require
from mslite_train.errors import ModelError, UnsupportedError
from mslite_train.formats.msfile.manifest import (
    METADATA_KEY,
    Metadata,
    compress_field,
    decode_metadata,
    decompress_field,
)
from mslite_train.limits import MAX_CONFIG_BYTES, MAX_FILE_BYTES
from mslite_train.system.children import run_child
from mslite_train.system.memory import is_out_of_memory

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
# An export has the arguments of `compile` under this key, since Keras would expect the optimizer's state with its own.
COMPILED_KEY = "mslite-train compiled"
VERSION = 1  # Of the packed form.
_HDF5_BASE_SECONDS = 30
_HDF5_BYTES_PER_SECOND = 2**22
_STORED_FIELDS = ("kind", "version", "config", "groups")


@dataclass
class Archive:
    """The contents of a Keras file."""

    kind: str  # "keras" or "h5".
    version: str  # Of the Keras that wrote it.
    config: Any
    groups: dict[str, dict[str, Any]]  # The attributes of each HDF5 group, by its path.
    arrays: dict[str, Array]  # Each HDF5 dataset, by its path.
    compiled: dict[str, Any] = field(default_factory=dict)  # The arguments of `model.compile`.
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def is_keras_2(self) -> bool:
        return self.version.startswith("2.")

    @property
    def is_standalone(self) -> bool:
        """Whether it is from the Keras 2 that was no part of TensorFlow."""
        return not (self.is_since(2, 4) or self.version.endswith("-tf"))

    def is_since(self, *version: int) -> bool:
        """Whether Keras had at least this major and minor version."""
        return tuple(map(int, re.findall(r"\d{1,9}", self.version)[:2])) >= version


def require_h5py() -> None:
    if not importlib.util.find_spec("h5py"):
        raise UnsupportedError("Keras files need the extra keras: pip install 'mslite-train[keras]'.")


def run_hdf5(program: str, argument: str, data: bytes) -> subprocess.CompletedProcess[bytes]:
    """Run hdf5_reader.py or hdf5_writer.py on `data`: `program` is "reader" or "writer". May raise TimeoutExpired."""
    require_h5py()
    command = [sys.executable, str(Path(__file__).with_name(f"hdf5_{program}.py")), argument]
    # A file cannot ask for a library to be loaded, and OpenBLAS's threads would only take memory.
    environment = os.environ | {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}
    seconds = _HDF5_BASE_SECONDS + len(data) // _HDF5_BYTES_PER_SECOND
    return run_child(f"the HDF5 {program}", command, seconds=seconds, environment=environment, stdin=data)


def _read_hdf5(data: bytes) -> tuple[dict[str, dict[str, Any]], dict[str, Array]]:
    """Return the groups' attributes and the arrays of an HDF5 file."""
    try:
        process = run_hdf5("reader", str(MAX_FILE_BYTES), data)
    except subprocess.TimeoutExpired as error:
        raise ModelError(f"it is damaged: its weights could not be read in {error.timeout:.0f} seconds") from None
    if process.returncode:
        *trace, reason = process.stderr.decode(errors="replace").splitlines() or ["the HDF5 library crashed"]
        has_crashed = trace or process.returncode < 0  # Otherwise the reader has refused the file, in one line.
        raise ModelError(f"it is cut short or damaged ({reason[:200]})" if has_crashed else reason)
    start = process.stdout.index(b"\n") + 1
    arrays = {}
    groups, layouts = json.loads(process.stdout[:start])
    for path, (dtype, shape) in layouts.items():
        arrays[path] = np.frombuffer(process.stdout, dtype, math.prod(shape), start).reshape(shape).copy()
        start += arrays[path].nbytes
    return groups, arrays


def _read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    size = archive.getinfo(name).file_size
    require(size <= limit, f"its {name} unpacks to {size} bytes, and the limit is {limit}")
    with archive.open(name) as file:
        return file.read(size)


def read_keras(data: bytes) -> Archive:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            require(
                CONFIG in archive.namelist(),
                "it is a zip file but no .keras model. If it is PyTorch's, export the model as ONNX first",
            )
            require(WEIGHTS in archive.namelist(), f"it has no {WEIGHTS}. Save it in one piece, with model.save")
            header, config = (json.loads(_read_member(archive, name, MAX_CONFIG_BYTES)) for name in (METADATA, CONFIG))
            version = str(header["keras_version"])
            weights = _read_member(archive, WEIGHTS, MAX_FILE_BYTES)
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if is_out_of_memory(error):
            raise
        raise ModelError(f"it is cut short or damaged ({error!r})") from None
    require(version.startswith("3."), f"it is a .keras file of Keras {version}. Save it as .h5, or with Keras 3")
    compiled = config.pop("compile_config", None) or header.get(COMPILED_KEY, {})
    metadata = decode_metadata(header.get(METADATA_KEY, {}))
    return Archive("keras", version, config, *_read_hdf5(weights), compiled, metadata)


def read_h5(data: bytes) -> Archive:
    groups, arrays = _read_hdf5(data)
    text = groups[""].pop("model_config", None)
    version = str(groups[""].get("keras_version"))
    require(text, "it has weights but no model. Save it with model.save, and not with save_weights")
    require(version.startswith(("2.", "3.")), f"it is from Keras {version}, and 2 or 3 is needed")
    keys = "training_config", COMPILED_KEY, METADATA_KEY
    compiled, exported, metadata = (json.loads(groups[""].pop(key, "{}")) for key in keys)
    return Archive("h5", version, json.loads(text), groups, arrays, compiled or exported, decode_metadata(metadata))


def pack_archive(archive: Archive, left_out: Collection[str]) -> str:
    """Return the archive as compressed text. The arrays at the paths `left_out` keep only their shapes."""
    arrays = {
        path: [x.dtype.str, x.shape, None if path in left_out else base64.b64encode(x.tobytes()).decode()]
        for path, x in archive.arrays.items()
    }
    table = {"version": VERSION, "archive": {key: getattr(archive, key) for key in _STORED_FIELDS} | {"arrays": arrays}}
    return compress_field(json.dumps(table | {"compiled": archive.compiled}).encode())


def unpack_archive(text: str) -> Archive:
    """Undo `pack_archive`. An array that was left out is filled with NaN, and takes no memory."""
    table = json.loads(decompress_field(text))
    require(
        table["version"] <= VERSION, f"its Keras model has the newer version {table['version']}. Upgrade mslite-train"
    )
    arrays: dict[str, Array] = {}
    for path, (dtype, shape, data) in table["archive"]["arrays"].items():
        if data is None:
            arrays[path] = np.broadcast_to(np.float32("nan"), shape)
        else:
            arrays[path] = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return Archive(**table["archive"] | {"arrays": arrays, "compiled": table.get("compiled", {})})
