"""The checkpoint file. docs/reference/formats.md has the format."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mslite_train.errors import CheckpointError
from mslite_train.formats import tensor_files
from mslite_train.formats.msfile.manifest import metadata_from
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import class_names
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import bases, identity, old_state, state
from mslite_train.training.history import Figures
from mslite_train.training.record import Record, record_from

FORMAT, VERSION = "mslite-train checkpoint", 3


def _digest(text: str, shapes: Mapping[str, tuple[int, ...]], blocks: Callable[[str], Iterable[Any]]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(shapes):
        digest.update(f"{name}{list(shapes[name])}".encode())
        for block in blocks(name):
            digest.update(block)
    return digest.hexdigest()


def write(path: str, trainer: Trainer, record: Record, best: Mapping[str, Array], seen: Sequence[Array]) -> None:
    """`best` is what early stopping keeps, in the model file's layout, and `seen` what the epoch's metrics need.

    The caller holds the lock.
    """
    record.legend, record.batch_size = asdict(trainer.file.manifest.metadata), trainer.file.interface.batch_size
    record.masks, layouts = [trainer.state.mask_key.seed, trainer.state.mask_key.steps], state.Layouts(trainer)
    tensors = {f"state/{name}": array for name, array in state.state_of(trainer, state.state_names(trainer)).items()}
    tensors |= {f"best/{name}": layouts.user_view(name, array) for name, array in best.items()}
    tensors |= {f"seen/{at}": a if a.dtype.kind == "f" else a.astype(float) for at, a in enumerate(seen)}
    tensors |= {f"history/{name}": np.array(column) for name, column in record.history.columns.items()}
    run = json.dumps(record.as_json())
    shapes = {name: array.shape for name, array in tensors.items()}
    digest = _digest(run, shapes, lambda name: [tensor_files.raw(tensors[name])])
    tensor_files.write(path, tensors, {"format": FORMAT, "version": str(VERSION), "run": run, "sha256": digest})


def _version(metadata: dict[str, Any]) -> int:
    if metadata.get("format") != FORMAT:
        raise ValueError("it is a safetensors file but not a checkpoint. load_weights reads weights")
    version = str(metadata.get("version"))
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"it has the newer format version {version}, and this is {VERSION}. Upgrade mslite-train")
    if version not in ("1", "2", "3"):
        raise ValueError(f"it is damaged: its version is {version!r}")
    return int(version)


class Checkpoint:
    """A file that is whole and has the weights of the trainer's network. Its tensors are read when they are needed.

    `other_training` has the words for why its optimizer's state is not the model's, if it is not.
    """

    def __init__(self, file: TensorFile, trainer: Trainer) -> None:
        self._file, self._trainer, version = file, trainer, _version(file.metadata)
        model, run = str(file.metadata.get("model", "")), str(file.metadata.get("run"))
        if file.metadata.get("sha256") != _digest(model + run, file.shapes, file.blocks):
            raise ValueError("it is damaged: its checksum does not match")
        fields = json.loads(run)
        read_record = record_from if version == VERSION else old_state.record_from
        self.record = read_record(fields, self._history(fields["history"], version))
        self.metadata = metadata_from(self.record.legend)
        shapes = {n.removeprefix("state/"): shape for n, shape in file.shapes.items() if n.startswith("state/")}
        self._old: old_state.OldState | None = None
        self.other_training: str | None = None
        with trainer.locked(reads_weights=False):
            if version == VERSION:
                self._names = self._checked_names(shapes)
            else:
                self._old = old_state.OldState(trainer, version, shapes, self._read_state, state.state_names(trainer))
                self._names = list(self._old.sources)
                if self._old.has_other_optimizer:
                    self.other_training = "another kind of optimizer, or other frozen weights"
                if trainer.file.manifest.has_frozen_base and model not in old_state.model_ids(trainer):
                    raise ValueError("it belongs to another model, with another base or other adapters")

    def _history(self, stored: list[Any], version: int) -> Figures:
        history = Figures()
        if version == 1:
            for logs in stored:
                history.append(logs)
        else:
            history.adopt({name: self._file.read(f"history/{name}") for name in stored})
        return history

    def _checked_names(self, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        trainer, origin = self._trainer, self.record.origin
        if difference := identity.first_difference(origin.network, identity.network_identity(trainer)):
            raise ValueError(f"it belongs to another model, with {difference}")
        bases.check_base(trainer, origin.base)
        self.other_training = identity.first_difference(origin.training, identity.training_identity(trainer))
        misfits = set(state.misfits(trainer, shapes))
        if unfit := sorted(misfits & trainer.file.manifest.constants.keys()):
            raise ValueError(f"it belongs to another model, with other values in {unfit[0]!r}")
        if not shapes.keys() >= set(state.optimizer_names(trainer)):
            self.other_training = self.other_training or "another kind of optimizer"
        return [name for name in shapes if name not in misfits]

    def _read_state(self, stored_name: str) -> Array:
        return self._file.read(f"state/{stored_name}")

    def _key(self, group: str, name: str) -> str:
        return f"{group}/{self._old.sources[name] if self._old else name}"

    def _stored_key(self, name: str, *, best: bool) -> str:
        """With `best`, that of the best epoch if there is one."""
        has_best = best and self._key("best", name) in self._file.shapes
        return self._key("best" if has_best else "state", name)

    def _fill(self, name: str, target: Array, *, best: bool = False) -> None:
        """`target` is in the user's layout."""
        key = self._stored_key(name, best=best)
        if self._old:
            np.copyto(target, self._old.user_array(name, self._file.read(key)))
        elif target.flags.c_contiguous:
            self._file.read_into(key, target)
        else:
            np.copyto(target, self._file.read(key))

    def _weight_names(self) -> list[str]:
        return [name for name in self._names if name in self._trainer.file.manifest.constants]

    def weights_digest(self, *, best: bool) -> str:
        """As `identity.weights_digest` would give it for a model with these weights."""
        checksums = dict.fromkeys(self._weight_names(), 0)
        for name in checksums:
            for block in self._file.blocks(self._stored_key(name, best=best)):
                checksums[name] = zlib.crc32(block, checksums[name])
        return identity.digest_of(checksums)

    def best(self) -> dict[str, Array]:
        """The weights that early stopping keeps, in the model file's layout."""
        with self._trainer.locked(reads_weights=False):
            names = (name for name in self._names if self._key("best", name) in self._file.shapes)
            arrays = {name: np.empty_like(self._trainer.session.constant(name)) for name in names}
            layouts = state.Layouts(self._trainer)
            for name, array in arrays.items():
                self._fill(name, layouts.user_view(name, array), best=True)
        return arrays

    def seen(self) -> list[Array]:
        count = sum(name.startswith("seen/") for name in self._file.shapes)
        return [self._file.read(f"seen/{at}") for at in range(count)]

    def restore(self) -> None:
        """Take over the weights, the optimizer's state and dropout's state."""
        trainer, record = self._trainer, self.record
        with trainer.locked(reads_weights=False):
            class_names.adopt(trainer, self.metadata)
            trainer.seed_dropout(MaskKey(*(record.masks or (record.seed, record.steps))))
            state.restore(trainer, self._names, self._fill)

    def restore_weights(self) -> None:
        """Take over only the weights that the run would end with."""
        with self._trainer.locked(reads_weights=False):
            class_names.adopt(self._trainer, self.metadata)
            state.restore(self._trainer, self._weight_names(), functools.partial(self._fill, best=True))

    def close(self) -> None:
        """An open file keeps its room on the disk after it has been replaced."""
        self._file.close()


@contextlib.contextmanager
def opened(path: str, trainer: Trainer) -> Iterator[Checkpoint]:
    with open(path, "rb") as file:
        try:
            checkpoint = Checkpoint(TensorFile(file), trainer)
        except (ValueError, TypeError, LookupError) as error:
            trainer.check_open()
            raise CheckpointError(
                f"The checkpoint {path} cannot be used: {error}. It is untouched. Move it away, or name another file."
            ) from None
        yield checkpoint
