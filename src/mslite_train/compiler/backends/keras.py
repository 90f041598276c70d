"""Writes trained weights back into the .keras or .h5 file that a model came from.

The file is held as an `Archive`, its config and arrays, which is edited in place. A new head is added to the config.
"""

from __future__ import annotations

import io
import json
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from mslite_train.compiler.frontends.keras.archive import COMPILED_KEY, CONFIG, METADATA, WEIGHTS, Archive, run_hdf5
from mslite_train.compiler.frontends.keras.layer_tree import model_of, weights_of
from mslite_train.compiler.frontends.keras.references import flatten, references
from mslite_train.compiler.ir import Array, require
from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata
from mslite_train.formats.pieces import Piece, piece_of, zip_archive

_HEAD_WEIGHTS = {"head.weight": "kernel", "head.bias": "bias"}  # Our names, and Keras's.


def set_archive_weights(archive: Archive, arrays: Mapping[str, Array], rank: int) -> bool:
    """Put `arrays`, by weight name, into the archive. Return whether a head was resized or added.

    `rank` is that of the features that an added head reads.
    """
    has_resized_layer = False
    for layer in model_of(archive).walk():
        for weight in layer.weights.values():
            if weight.name not in arrays:
                continue
            trained = arrays[weight.name]
            if archive.arrays[weight.path].shape != trained.shape:
                layer.config["units" if "units" in layer.config else "filters"] = trained.shape[-1]
                has_resized_layer = True
            archive.arrays[weight.path] = trained
    has_added_head = _HEAD_WEIGHTS.keys() <= arrays.keys()
    if has_added_head:
        _add_head(archive, arrays, rank)
    return has_resized_layer or has_added_head


def swap_last_activation(archive: Archive) -> bool:
    """Exchange the last softmax for a sigmoid or the reverse, as a new head may need. Return whether there was one."""
    for layer in reversed([*model_of(archive).walk()]):
        if layer.config.get("activation") in ("sigmoid", "softmax"):
            layer.config["activation"] = "softmax" if layer.config["activation"] == "sigmoid" else "sigmoid"
            return True
    return False


def _add_head(archive: Archive, arrays: Mapping[str, Array], rank: int) -> None:
    if rank > 2:
        _append_layer(archive, f"GlobalAveragePooling{rank - 2}D", "head_pool", {})
    name = _append_layer(archive, "Dense", "head", {"units": len(arrays["head.bias"]), "use_bias": True})
    # The output now has the head's name.
    if class_names := list(archive.metadata.class_names.values()):
        archive.metadata = replace(archive.metadata, class_names={name: class_names[0]})
    if archive.kind == "h5":
        archive.groups[f"model_weights/{name}"] = {
            "weight_names": [f"{name}/{weight}" for weight in _HEAD_WEIGHTS.values()]
        }
        archive.groups["model_weights"]["layer_names"].append(name)
    for weight, key in zip(weights_of(model_of(archive))[-2:], _HEAD_WEIGHTS, strict=True):
        archive.arrays[weight.path] = arrays[key].T


def _append_layer(archive: Archive, kind: str, name: str, options: Mapping[str, Any]) -> str:
    """Append a layer to the model's output, and return the unique name that it got."""
    config = archive.config["config"]
    while any(entry["config"]["name"] == name for entry in config["layers"]):
        name += "_"
    entry: dict[str, Any] = {"class_name": kind, "config": {"name": name, **options}}
    if archive.kind == "keras":
        entry |= {"module": "keras.layers", "registered_name": None}
    if "output_layers" in config:  # A functional model says what each layer reads. A Sequential has only an order.
        (last, call, position), *others = flatten(references(config["output_layers"]))
        require(not others, "it has a new head, and several outputs. Put the head on in Keras, before training")
        if archive.is_keras_2:
            node: Any = [[last, call, position, {}]]
        else:
            # Keras 3 may count the calls of a nested model from 1 in `output_layers`, but never here.
            call_counts = [len(other["inbound_nodes"]) for other in config["layers"] if other["name"] == last]
            call = min(call, min(call_counts) - 1)
            tensor = {"shape": [], "dtype": "float32", "keras_history": [last, call, position]}
            node = {"args": [{"class_name": "__keras_tensor__", "config": tensor}], "kwargs": {}}
        entry |= {"name": name, "inbound_nodes": [node]}
        config["output_layers"] = [[name, 0, 0]]
    config["layers"].append(entry)
    return name


def write(archive: Archive) -> list[Piece]:
    """Return the file's pieces. Keras will load it uncompiled, since the optimizer's state would no longer fit."""
    config = json.dumps({key: item for key, item in archive.config.items() if key != "compile_config"})
    extra = {METADATA_KEY: asdict(archive.metadata)} if archive.metadata != Metadata() else {}
    if archive.compiled:
        extra[COMPILED_KEY] = archive.compiled
    groups = dict(archive.groups)
    texts = {}  # The zip members of a .keras file, beside its weights.
    if archive.kind == "h5":
        groups[""] = groups[""] | {"model_config": config} | {key: json.dumps(item) for key, item in extra.items()}
    else:
        texts = {METADATA: json.dumps({"keras_version": archive.version} | extra), CONFIG: config}
    weights = _hdf5_file(groups, archive.arrays)
    if not texts:
        return weights
    return zip_archive({**{name: [text.encode()] for name, text in texts.items()}, WEIGHTS: weights})


def _hdf5_file(groups: Mapping[str, Any], arrays: Mapping[str, Array]) -> list[Piece]:
    """Have hdf5_writer.py lay the file out, and put the arrays between the bytes that it returns."""
    layouts = {path: (array.dtype.str, array.shape) for path, array in arrays.items()}
    try:
        process = run_hdf5("writer", "", json.dumps([groups, layouts]).encode())
    except subprocess.TimeoutExpired as error:
        raise ModelError(f"h5py could not write its weights in {error.timeout:.0f} seconds") from None
    reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "the HDF5 library crashed"
    require(not process.returncode, f"h5py could not write its weights ({reason[:200]})")
    output = io.BytesIO(process.stdout)
    pieces: list[Piece] = []
    for bytes_before, path in json.loads(output.readline()):
        pieces += [output.read(bytes_before), piece_of(arrays[path])]
    return [*pieces, output.read()]
