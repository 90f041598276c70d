"""Writes and reads a checkpoint: a safetensors file whose metadata has the run's record and a checksum of it all."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats import tensor_files
from mslite_train.formats.checkpoint.records import EpochLog, RunRecord, decode_record, encode_record
from mslite_train.formats.msfile.structure import Shape
from mslite_train.formats.pieces import array_bytes
from mslite_train.formats.tensor_files import TensorFile

_FORMAT = "mslite-train checkpoint"
_VERSION = 3


@dataclass(frozen=True)
class StoredEpoch:
    """What the metrics of the epoch under way need: tallies, and the labels and outputs that are in none of those."""

    arrays: Sequence[NDArray[Any]] = ()
    tallies: Mapping[str, NDArray[Any]] = field(default_factory=dict)


def _arrays_prefix(tallies: Mapping[str, object]) -> str:
    """A reader that knows no tallies must not take the epoch's last batches for all of them."""
    return "untallied/" if tallies else "seen/"


def write_checkpoint(
    path: str,
    record: RunRecord,
    state: Mapping[str, NDArray[Any]],
    best_weights: Mapping[str, NDArray[Any]],
    epoch: StoredEpoch,
) -> None:
    """Replace the file at `path` in one step.

    `state` has the weights and the optimizer's state, and `best_weights` what early stopping keeps.
    """
    tensors = {f"state/{name}": array for name, array in state.items()}
    tensors |= {f"best/{name}": array for name, array in best_weights.items()}
    of_epoch = {f"{_arrays_prefix(epoch.tallies)}{index}": array for index, array in enumerate(epoch.arrays)}
    of_epoch |= {f"tally/{key}": tally for key, tally in epoch.tallies.items()}
    tensors |= {name: array if array.dtype.kind == "f" else array.astype(float) for name, array in of_epoch.items()}
    tensors |= {f"history/{name}": np.array(column) for name, column in record.history.columns.items()}
    run_json = encode_record(record)
    shapes = {name: array.shape for name, array in tensors.items()}
    checksum = _checksum(run_json, shapes, lambda name: [array_bytes(tensors[name])])
    metadata = {"format": _FORMAT, "version": str(_VERSION), "run": run_json, "sha256": checksum}
    tensor_files.write(path, tensors, metadata)


def is_checkpoint(tensors: TensorFile) -> bool:
    return tensors.metadata.get("format") == _FORMAT


class CheckpointFile:
    """A checkpoint whose checksum is right. Its record is in today's form, whichever version wrote it.

    The state of an older version still has its old names and layouts, which `old_state.py` translates.
    """

    def __init__(self, tensors: TensorFile) -> None:
        self.tensors = tensors
        self.version = _checked_version(tensors)
        # Only versions 1 and 2 have this hash of their model.
        self.model_hash = str(tensors.metadata.get("model", ""))
        run_json = str(tensors.metadata.get("run"))
        if tensors.metadata.get("sha256") != _checksum(self.model_hash + run_json, tensors.shapes, tensors.blocks):
            raise ValueError("it is damaged: its checksum does not match")
        fields = json.loads(run_json)
        history = self._read_history(fields["history"])
        self.record = decode_record(_migrate_fields(fields, history) if self.is_old else fields, history)
        self.state_shapes = {
            key.removeprefix("state/"): shape for key, shape in tensors.shapes.items() if key.startswith("state/")
        }

    @property
    def is_old(self) -> bool:
        return self.version < _VERSION

    def _read_history(self, stored: list[Any]) -> EpochLog:
        """Return the history. `stored` has the names of its columns, or in version 1 the logs of each epoch."""
        if self.version > 1:
            return EpochLog({name: self.tensors.read(f"history/{name}") for name in stored})
        history = EpochLog()
        for logs in stored:
            history.append_epoch(logs)
        return history

    def has_best(self, name: str) -> bool:
        return f"best/{name}" in self.tensors.shapes

    def key_of(self, name: str, *, prefer_best: bool) -> str:
        """Return the key in `tensors` of a tensor of the state, or of early stopping's copy of it."""
        return f"best/{name}" if prefer_best and self.has_best(name) else f"state/{name}"

    def read_state(self, name: str) -> NDArray[Any]:
        return self.tensors.read(f"state/{name}")

    def read_epoch(self) -> StoredEpoch:
        keys, read = self.tensors.shapes, self.tensors.read
        tallies = {key.removeprefix("tally/"): read(key) for key in keys if key.startswith("tally/")}
        prefix = _arrays_prefix(tallies)
        count = sum(key.startswith(prefix) for key in keys)
        return StoredEpoch([read(f"{prefix}{index}") for index in range(count)], tallies)


def _checksum(text: str, shapes: Mapping[str, Shape], read_blocks: Callable[[str], Iterable[Any]]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(shapes):
        digest.update(f"{name}{list(shapes[name])}".encode())
        for block in read_blocks(name):
            digest.update(block)
    return digest.hexdigest()


def _checked_version(tensors: TensorFile) -> int:
    if not is_checkpoint(tensors):
        raise ValueError("it is a safetensors file but not a checkpoint. load_weights reads weights")
    version = str(tensors.metadata.get("version"))
    if version.isdecimal() and int(version) > _VERSION:
        raise ValueError(f"it has the newer format version {version}, and this is {_VERSION}. Upgrade mslite-train")
    if version not in ("1", "2", "3"):
        raise ValueError(f"it is damaged: its version is {version!r}")
    return int(version)


def _migrate_fields(old_fields: Mapping[str, Any], history: EpochLog) -> dict[str, Any]:
    """Return the JSON of a record of version 1 or 2 with the keys of version 3."""
    fields = dict(old_fields)
    fields.pop("one_rate", None)
    fields["origin"] = {"data": fields.pop("data"), "holds_out_last_rows": True}
    sample_sum = fields.pop("sample_sum")
    if sample_sum is not None:
        fields["origin"]["tally"] = {"sample_sum": sample_sum, "label_sum": None, "complete": True}
    # The script's own learning rate was not recorded. That of the first epoch is the nearest to it.
    learning_rates = history.columns.get("learning_rate")
    fields["given_rate"] = learning_rates[0] if learning_rates else fields["rate"]
    fields["last_rate"] = fields["rate"]
    return fields
