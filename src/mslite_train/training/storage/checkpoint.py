"""Saves a model's state to a checkpoint, and restores it. `formats/checkpoint` has the file's format."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict

import numpy as np

from mslite_train.errors import CheckpointError
from mslite_train.formats.checkpoint.file import CheckpointFile, StoredEpoch, write_checkpoint
from mslite_train.formats.checkpoint.old_state import OldState, match_checkpoint
from mslite_train.formats.checkpoint.records import RunRecord
from mslite_train.formats.msfile.manifest import decode_metadata
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import class_names
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import frozen_base, identity, migration, state
from mslite_train.training.storage.checksums import digest_of


class CheckpointWriter:
    """Writes the checkpoints of one call of `fit`. The caller holds the model's lock."""

    def __init__(self, path: str, trainer: Trainer) -> None:
        self.path = path
        self._trainer = trainer

    @functools.cached_property
    def _layouts(self) -> state.Layouts:
        return state.Layouts(self._trainer)

    @functools.cached_property
    def _names(self) -> list[str]:
        return state.state_names(self._trainer)

    def write(self, record: RunRecord, best_weights: Mapping[str, Array], epoch: StoredEpoch) -> None:
        """Complete `record` with what the model knows, and write. `best_weights` are in the model file's layout."""
        trainer, to_user_layout = self._trainer, self._layouts.to_user_layout
        record.metadata = asdict(trainer.file.manifest.metadata)
        record.batch_size = trainer.file.interface.batch_size
        record.dropout_key = trainer.state.mask_key.seed, trainer.state.mask_key.steps
        values = trainer.constant_values()
        write_checkpoint(
            self.path,
            record,
            state={name: to_user_layout(name, values[name]) for name in self._names},
            best_weights={name: to_user_layout(name, array) for name, array in best_weights.items()},
            epoch=epoch,
        )


class Checkpoint:
    """An open checkpoint that is intact and has weights for this model. Its tensors are read when they are needed.

    Any other file raises ValueError, with a clause for the message of `open_checkpoint`. `present_base` is the model's
    record from `frozen_base.describe_base`, if the caller has one. It only spares reading the frozen weights again.

    Locking with `reads_weights=False` skips the check for damaged weights, so that a checkpoint can replace them.
    """

    def __init__(self, file: CheckpointFile, trainer: Trainer, present_base: str | None) -> None:
        self._file = file
        self._trainer = trainer
        self.record = file.record
        self.metadata = decode_metadata(self.record.metadata)
        # If the stored optimizer state does not fit the model, this has the words for why. The weights still do.
        self.optimizer_difference: str | None = None
        self._old_state: OldState | None = None
        with trainer.locked(reads_weights=False):
            # For each of the model's tensors that the file has: the name that it is stored under.
            self._stored_names = self._match_old_state() if file.is_old else self._match_state(present_base)

    def _match_state(self, present_base: str | None) -> dict[str, str]:
        trainer, stored, shapes = self._trainer, self.record.identity, self._file.state_shapes
        if difference := identity.first_difference(stored.network, identity.network_digests(trainer)):
            raise ValueError(f"it belongs to another model, with {difference}")
        frozen_base.check_base(trainer, stored.base, present_base)
        self.optimizer_difference = identity.first_difference(stored.training, identity.training_digests(trainer))
        mismatched = state.mismatched_names(trainer, shapes)
        if mismatched_weights := mismatched & trainer.file.manifest.constants.keys():
            raise ValueError(f"it belongs to another model, with other values in {min(mismatched_weights)!r}")
        if not self.optimizer_difference and not shapes.keys() >= set(state.optimizer_state_names(trainer)):
            self.optimizer_difference = "another kind of optimizer"
        return {name: name for name in shapes if name not in mismatched}

    def _match_old_state(self) -> dict[str, str]:
        trainer, file = self._trainer, self._file
        model = migration.describe_model(trainer)
        self._old_state = match_checkpoint(model, file, migration.version_2_model_hashes(trainer))
        if self._old_state.has_other_optimizer:
            self.optimizer_difference = "another kind of optimizer, or other frozen weights"
        return self._old_state.stored_names

    def _read_into(self, name: str, target: Array, *, prefer_best: bool = False) -> None:
        """Read the model's tensor `name` into `target`, which is in the user's layout."""
        tensors = self._file.tensors
        key = self._file.key_of(self._stored_names[name], prefer_best=prefer_best)
        if self._old_state:
            np.copyto(target, self._old_state.to_user_layout(name, tensors.read(key)))
        elif target.flags.c_contiguous:
            tensors.read_into(key, target)
        else:
            np.copyto(target, tensors.read(key))

    def _weight_names(self) -> list[str]:
        return [name for name in self._stored_names if name in self._trainer.file.manifest.constants]

    def weights_digest(self, *, prefer_best: bool) -> str:
        """Return what `identity.weights_digest` would for a model with the last weights, or with the best ones."""
        checksums = dict.fromkeys(self._weight_names(), 0)
        for name in checksums:
            key = self._file.key_of(self._stored_names[name], prefer_best=prefer_best)
            for block in self._file.tensors.blocks(key):
                checksums[name] = zlib.crc32(block, checksums[name])
        return digest_of(checksums)

    def read_best_weights(self) -> dict[str, Array]:
        """Return the weights that early stopping keeps, in the model file's layout."""
        trainer = self._trainer
        with trainer.locked(reads_weights=False):
            names = [name for name, stored in self._stored_names.items() if self._file.has_best(stored)]
            arrays = {name: np.empty_like(trainer.session.constant(name)) for name in names}
            layouts = state.Layouts(trainer)
            for name, array in arrays.items():
                self._read_into(name, layouts.to_user_layout(name, array), prefer_best=True)
        return arrays

    def read_epoch(self) -> StoredEpoch:
        return self._file.read_epoch()

    def restore(self) -> None:
        """Give the model the run's last weights, its optimizer's state and its position in dropout's masks."""
        trainer, record = self._trainer, self.record
        seed, steps = record.dropout_key or (record.shuffle_seed, record.steps)
        with trainer.locked(reads_weights=False):
            class_names.adopt_metadata(trainer, self.metadata)
            trainer.seed_dropout(MaskKey(seed, steps))
            state.write_state(trainer, self._stored_names, self._read_into)

    def restore_weights(self) -> None:
        """Give the model only the weights that the run would end with: the best ones if it kept any."""
        with self._trainer.locked(reads_weights=False):
            class_names.adopt_metadata(self._trainer, self.metadata)
            read_into = functools.partial(self._read_into, prefer_best=True)
            state.write_state(self._trainer, self._weight_names(), read_into)

    def close(self) -> None:
        """Close the file early. While it is open, it takes room on the disk even after it has been replaced."""
        self._file.tensors.close()


@contextlib.contextmanager
def open_checkpoint(path: str, trainer: Trainer, present_base: str | None = None) -> Iterator[Checkpoint]:
    """Open a checkpoint for that model, or raise CheckpointError."""
    with open(path, "rb") as stream:
        try:
            checkpoint = Checkpoint(CheckpointFile(TensorFile(stream)), trainer, present_base)
        except (ValueError, TypeError, LookupError) as error:
            trainer.check_open()  # If the fault is the model's own, the checkpoint is not to be blamed.
            raise CheckpointError(
                f"The checkpoint {path} cannot be used: {error}. It is untouched. Move it away, or name another file."
            ) from None
        yield checkpoint
