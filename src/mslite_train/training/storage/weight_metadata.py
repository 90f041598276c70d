"""The metadata of a safetensors file of weights or adapters: its base, its class names and its input scaling.

Small buffers, such as the mean of a normalization, are stored as metadata too, so that the file's tensors stay those
that the source's framework expects. The caller holds the model's lock.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from mslite_train.formats.checkpoint.base_record import BASE_KEY
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, METADATA_KEY, Metadata, decode_metadata
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.normalizations import adaptable_names
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import frozen_base

_BUFFERS_KEY = "mslite-train buffers"
_MAX_BUFFER_BYTES = 1 << 18  # For all of them. The rest, such as masks and tables of positions, count as the base.


@dataclass(frozen=True)
class WeightMetadata:
    """A loader sets `buffers` together with the file's tensors, and then has the model adopt `metadata`."""

    metadata: Metadata
    buffers: dict[str, Array]


def encode_header(trainer: Trainer, stored_names: Collection[str]) -> dict[str, str]:
    """Return the safetensors metadata for a file whose tensors are the weights `stored_names`."""
    buffers = _small_buffers(trainer, stored_names)
    header = {BASE_KEY: frozen_base.describe_base(trainer, {*stored_names, *buffers})}
    if buffers:
        entries = {name: [array.shape, base64.b64encode(array.tobytes()).decode()] for name, array in buffers.items()}
        header[_BUFFERS_KEY] = json.dumps(entries)
    if trainer.file.manifest.metadata != Metadata():
        header[METADATA_KEY] = json.dumps(asdict(trainer.file.manifest.metadata))
    return header


def _small_buffers(trainer: Trainer, stored_names: Collection[str]) -> dict[str, Array]:
    """Return as many of the buffers that are not stored as tensors as fit, the smallest first, and all that adapt."""
    arrays = {name: weights.view_of(trainer, name) for name in weights.names_of(trainer, "buffer")}
    adaptable = adaptable_names(trainer)
    buffers = {}
    total_bytes = 0
    for name in sorted(arrays.keys() - set(stored_names), key=lambda name: (arrays[name].size, name)):
        total_bytes += arrays[name].nbytes
        if total_bytes <= _MAX_BUFFER_BYTES or name in adaptable:
            buffers[name] = arrays[name]
    return buffers


def decode_header(trainer: Trainer, header: Mapping[str, str]) -> WeightMetadata:
    """Return what a file's metadata has for the model. Raises ValueError if it is damaged or of another base."""
    frozen_base.check_base(trainer, header.get(BASE_KEY))
    metadata = decode_metadata(json.loads(header.get(METADATA_KEY, "{}")))
    try:
        entries = json.loads(header.get(_BUFFERS_KEY, "{}")).items()
        stored = {name: np.frombuffer(base64.b64decode(text), "<f4").reshape(shape) for name, (shape, text) in entries}
    except DAMAGE_ERRORS:
        raise ValueError("its buffers are damaged") from None
    common_names = stored.keys() & set(weights.names_of(trainer, "buffer"))
    buffers = {name: stored[name] for name in common_names if stored[name].shape == weights.shape_of(trainer, name)}
    return WeightMetadata(metadata, buffers)
