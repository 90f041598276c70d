"""Writes a Keras file again, with other weights."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from mslite_train.compiler.frontends.keras.archive import COMPILED_KEY, CONFIG, METADATA, WEIGHTS, Archive, run_hdf5
from mslite_train.compiler.frontends.keras.importer import flat, references
from mslite_train.compiler.frontends.keras.tree import model_of, weights_of
from mslite_train.compiler.ir import Array, require
from mslite_train.errors import ModelError
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata

_HEAD = {"head.weight": "kernel", "head.bias": "bias"}


def with_weights(archive: Archive, arrays: Mapping[str, Array], rank: int) -> bool:
    """Changes the archive, and says whether it has a new head. One that is added reads an output of that rank."""
    resized = False
    for layer in model_of(archive).family():
        for weight in (weight for weight in layer.weights.values() if weight.name in arrays):
            old, archive.arrays[weight.path] = archive.arrays[weight.path], arrays[weight.name]
            if old.shape != arrays[weight.name].shape:
                layer.config["units" if "units" in layer.config else "filters"] = arrays[weight.name].shape[-1]
                resized = True
    if added := _HEAD.keys() <= arrays.keys():
        _add_head(archive, arrays, rank)
    return resized or added


def swap_last_activation(archive: Archive) -> bool:
    """A new head may have a softmax where the old one had sigmoids, or the reverse. Says whether there was either."""
    for layer in reversed([*model_of(archive).family()]):
        if layer.config.get("activation") in ("sigmoid", "softmax"):
            layer.config["activation"] = "softmax" if layer.config["activation"] == "sigmoid" else "sigmoid"
            return True
    return False


def _add_head(archive: Archive, arrays: Mapping[str, Array], rank: int) -> None:
    if rank > 2:
        _append(archive, f"GlobalAveragePooling{rank - 2}D", "head_pool", {})
    name = _append(archive, "Dense", "head", {"units": len(arrays["head.bias"]), "use_bias": True})
    # The output now has the head's name.
    if class_names := list(archive.metadata.class_names.values()):
        archive.metadata = replace(archive.metadata, class_names={name: class_names[0]})
    if archive.kind == "h5":
        archive.groups[f"model_weights/{name}"] = {"weight_names": [f"{name}/{own}" for own in _HEAD.values()]}
        archive.groups["model_weights"]["layer_names"].append(name)
    for weight, key in zip(weights_of(model_of(archive))[-2:], _HEAD, strict=True):
        archive.arrays[weight.path] = arrays[key].T


def _append(archive: Archive, kind: str, name: str, options: Mapping[str, Any]) -> str:
    """Puts a layer on the model's output, and gives its name."""
    config = archive.config["config"]
    while any(entry["config"]["name"] == name for entry in config["layers"]):
        name += "_"
    entry: dict[str, Any] = {"class_name": kind, "config": {"name": name, **options}}
    entry |= {"module": "keras.layers", "registered_name": None} if archive.kind == "keras" else {}
    if "output_layers" in config:
        (last, call, position), *others = flat(references(config["output_layers"]))
        require(not others, "it has a new head, and several outputs. Put the head on in Keras, before training")
        if archive.is_keras_2:
            node: Any = [[last, call, position, {}]]
        else:
            call = min(call, *(len(e["inbound_nodes"]) - 1 for e in config["layers"] if e["name"] == last))
            tensor = {"shape": [], "dtype": "float32", "keras_history": [last, call, position]}
            node = {"args": [{"class_name": "__keras_tensor__", "config": tensor}], "kwargs": {}}
        entry |= {"name": name, "inbound_nodes": [node]}
        config["output_layers"] = [[name, 0, 0]]
    config["layers"].append(entry)
    return name


def write(archive: Archive) -> bytes:
    """Keras loads it uncompiled, since the optimizer's state would no longer fit."""
    config = json.dumps({key: item for key, item in archive.config.items() if key != "compile_config"})
    own = {METADATA_KEY: asdict(archive.metadata)} if archive.metadata != Metadata() else {}
    if archive.compiled:
        own[COMPILED_KEY] = archive.compiled
    groups, texts = dict(archive.groups), {}
    if archive.kind == "h5":
        groups[""] = groups[""] | {"model_config": config} | {key: json.dumps(item) for key, item in own.items()}
    else:
        texts = {METADATA: json.dumps({"keras_version": archive.version} | own), CONFIG: config}
    listed = {path: (array.dtype.str, array.shape) for path, array in archive.arrays.items()}
    head = json.dumps([groups, listed, texts]).encode() + b"\n"
    data = b"".join([head, *(np.ascontiguousarray(array).data for array in archive.arrays.values())])
    try:
        done = run_hdf5("writer", WEIGHTS, data)
    except subprocess.TimeoutExpired as error:
        raise ModelError(f"h5py could not write its weights in {error.timeout:.0f} seconds") from None
    reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "the HDF5 library crashed"
    require(not done.returncode, f"h5py could not write its weights ({reason[:200]})")
    return done.stdout
