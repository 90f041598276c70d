"""The records that a checkpoint stores as JSON: which run it belongs to, and how far that run has come.

`fit` keeps its progress in a `RunRecord` whether or not it writes a checkpoint. Where a field's stored key is not its
name, `field(name=...)` gives the key.
"""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct, field

# Some results of a network or a loss function for fixed inputs. Each key says for which shapes its results hold.
Probe: TypeAlias = dict[str, list[float]]

START_EPOCH = -1
_OLD_FINGERPRINT_BYTES = 256 << 20


class EpochLog:
    """The losses and metrics of each finished epoch: a column for each, with NaN where it was not measured.

    The columns are packed arrays, so that writing a checkpoint stays fast however many epochs there are.
    """

    def __init__(self, columns: Mapping[str, Iterable[float]] | None = None) -> None:
        self.columns: dict[str, array[float]] = {"loss": array("d")}
        for name, column in (columns or {}).items():
            self.columns[name] = array("d", column)

    def __len__(self) -> int:
        return len(self.columns["loss"])

    def append_epoch(self, logs: Mapping[str, float]) -> None:
        for column in self.columns.values():
            column.append(math.nan)
        self.update_last_epoch(logs)

    def update_last_epoch(self, logs: Mapping[str, float]) -> None:
        for name, value in logs.items():
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan]) * len(self)
            self.columns[name][-1] = value


class LoaderChecksum(Struct, forbid_unknown_fields=True):
    """Identifies the first `count` samples of a loader's first epoch, in whatever order they come."""

    count: int = 0
    # The sum of the CRC-32 of each sample.
    sample_sum: int = 0
    # The same for the labels alone. Versions 1 and 2 did not record it.
    label_sum: int | None = 0
    covers_epoch: bool = field(default=False, name="complete")


class LossTerm(Struct, array_like=True, forbid_unknown_fields=True):
    """One term of the loss. None stands for what the model's file, being of an earlier release, did not say."""

    kind: str | None
    factor: float | None
    options: str | None


class Objective(Struct, frozen=True, forbid_unknown_fields=True):
    """What a run minimizes. `terms` is empty if the model's file does not describe its loss."""

    terms: list[LossTerm]
    probe: Probe
    regularizers_digest: str = field(name="penalties")
    class_weight_digest: str = field(name="class_weight")


class RunIdentity(Struct, forbid_unknown_fields=True):
    """What tells one run from another. Versions 1 and 2 give only the first two fields, and the rest goes unchecked."""

    data_fingerprint: str = field(name="data")
    data_checksum: LoaderChecksum = field(default_factory=LoaderChecksum, name="tally")
    validation_fingerprint: str | None = field(default=None, name="validation")
    validation_checksum: LoaderChecksum = field(default_factory=LoaderChecksum, name="validation_tally")
    # Whether validation_split takes the last samples without regard to classes, as it did in versions 1 and 2.
    holds_out_last_samples: bool = field(default=False, name="holds_out_last_rows")
    # In these three, each digest is stored under the words with which a message says that it differs.
    network: dict[str, str] = {}
    training: dict[str, str] = {}
    settings: dict[str, str] = {}  # These may change while the run has steps left.
    # The JSON of `base_record.py`.
    base: str | None = None
    objective: Objective | None = None
    # For each call of fit that began or resumed the run: a digest of the model's weights, and its outputs with them.
    starts: dict[str, Probe] = {}

    @property
    def first_weights_digest(self) -> str | None:
        return next(iter(self.starts), None)

    @property
    def is_migrated(self) -> bool:
        """Whether it was read from a file of version 1 or 2."""
        return self.objective is None

    @property
    def knows_own_learning_rate(self) -> bool:
        """Whether the run's learning rate is kept apart from a schedule's. Versions 1 and 2 had only the last one."""
        return not self.is_migrated

    @property
    def fingerprint_limit(self) -> int | None:
        """How many bytes of each array `data_fingerprint` covers, or None if it covers all."""
        return _OLD_FINGERPRINT_BYTES if self.is_migrated else None


class RunRecord(Struct, forbid_unknown_fields=True):
    """Everything about a run but its tensors."""

    shuffle_seed: int = field(name="seed")
    identity: RunIdentity = field(default_factory=lambda: RunIdentity(""), name="origin")
    # The learning rate that the user's script gave the model.
    script_learning_rate: float | None = field(default=None, name="given_rate")
    # The same after callbacks have changed it. Neither is a schedule's.
    learning_rate: float | None = field(default=None, name="rate")
    # That of the last update, which may be a schedule's.
    last_learning_rate: float | None = field(default=None, name="last_rate")
    steps: int = 0
    batch_size: int | None = None
    # The seed of dropout's masks, and the steps that it has counted.
    dropout_key: tuple[int, int] | None = field(default=None, name="masks")
    # The JSON has only the names of its columns. Their values are tensors of the file.
    history: EpochLog = field(default_factory=EpochLog)

    # The next five describe the epoch under way.
    epoch_steps: int = field(default=0, name="position")
    epoch_shuffle_seed: int | None = field(default=None, name="order_seed")
    # The mean loss so far, and that of each term, multiplied by `epoch_steps`.
    loss_sum: float = 0.0
    term_sums: dict[str, float] = {}
    # How many labels of each term have counted.
    term_counts: dict[str, float] = {}

    # Early stopping's best epoch, and the metric that it watches.
    best_epoch: int | None = None
    monitor: str | None = None
    # That metric for the starting weights, if they are a candidate. While they are the best, the epoch is START_EPOCH.
    start_score: float | None = None
    callback_states: dict[str, Any] = field(default_factory=dict, name="callbacks")
    # The JSON of the model's `Metadata`, which has its class names and input scaling.
    metadata: dict[str, Any] = field(default_factory=dict, name="legend")


def encode_record(record: RunRecord) -> str:
    def to_builtin(value: object) -> object:
        if isinstance(value, EpochLog):
            return list(value.columns)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, str):  # msgspec refuses a subclass, which a user's class names or metric names may be.
            return str.__str__(value)
        raise NotImplementedError(type(value))

    fields = msgspec.to_builtins(record, enc_hook=to_builtin)
    if record.start_score is None:  # Earlier releases refuse a key that they do not know.
        del fields["start_score"]
    # msgspec's own encoder would write null for NaN and infinity, which a probe or a callback's state may hold.
    return json.dumps(fields)


def decode_record(fields: Mapping[str, Any], history: EpochLog) -> RunRecord:
    """Return the record for the parsed JSON of version 3, with `history` in place of its names."""
    try:
        return msgspec.convert({**fields, "history": history}, RunRecord)
    except msgspec.ValidationError as error:
        raise ValueError(f"its record of the run is damaged: {error}") from None
