"""What a safetensors file of weights says beside them: their base, their class names and their input scaling.

Small buffers, such as the mean of a normalization, are metadata and not tensors, so that the tensors stay those that
the source's framework expects. The caller holds the lock.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, METADATA_KEY, Metadata, metadata_from
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import bases

_BUFFERS_KEY = "mslite-train buffers"
_BUFFER_BYTES = 1 << 18  # For all of them. The rest, such as masks and tables of positions, count as the base.


def metadata_for(trainer: Trainer, stored_names: Collection[str]) -> dict[str, str]:
    """For a file whose tensors are the weights `stored_names`."""
    buffers = _small_buffers(trainer, stored_names)
    header = {bases.KEY: bases.base_record(trainer, {*stored_names, *buffers})}
    if buffers:
        entries = {name: [array.shape, base64.b64encode(array.tobytes()).decode()] for name, array in buffers.items()}
        header[_BUFFERS_KEY] = json.dumps(entries)
    if trainer.file.manifest.metadata != Metadata():
        header[METADATA_KEY] = json.dumps(asdict(trainer.file.manifest.metadata))
    return header


def _small_buffers(trainer: Trainer, stored_names: Collection[str]) -> dict[str, Array]:
    arrays = {name: weights.view_of(trainer, name) for name in weights.names_of(trainer, "buffer")}
    chosen, room = {}, _BUFFER_BYTES
    for name in sorted(arrays.keys() - set(stored_names), key=lambda name: (arrays[name].size, name)):
        room -= arrays[name].nbytes
        if room >= 0:
            chosen[name] = arrays[name]
    return chosen


@dataclass(frozen=True)
class WeightMetadata:
    """Set `buffers` together with the file's tensors, and then adopt `metadata`."""

    metadata: Metadata
    buffers: dict[str, Array]


def checked_metadata(trainer: Trainer, header: Mapping[str, str]) -> WeightMetadata:
    """Raises ValueError with a clause if it is damaged or of another base. Nothing is changed."""
    bases.check_base(trainer, header.get(bases.KEY))
    metadata = metadata_from(json.loads(header.get(METADATA_KEY, "{}")))
    try:
        entries = json.loads(header.get(_BUFFERS_KEY, "{}")).items()
        stored = {name: np.frombuffer(base64.b64decode(text), "<f4").reshape(shape) for name, (shape, text) in entries}
    except DAMAGE_ERRORS:
        raise ValueError("its buffers are damaged") from None
    own = stored.keys() & set(weights.names_of(trainer, "buffer"))
    return WeightMetadata(
        metadata, {name: stored[name] for name in own if stored[name].shape == weights.shape_of(trainer, name)}
    )
