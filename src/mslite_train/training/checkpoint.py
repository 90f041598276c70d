"""The checkpoint file. docs/reference/formats.md has the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mslite_train.errors import CheckpointError
from mslite_train.msfile.manifest import legend_from
from mslite_train.runtime import legends
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import identity, tensor_files
from mslite_train.training.history import Figures
from mslite_train.training.tensor_files import TensorFile

FORMAT, VERSION = "mslite-train checkpoint", 2


@dataclass
class Record:
    """Where a run stands."""

    data: str
    seed: int
    rate: float | None = None
    one_rate: bool = False  # Whether the rate was set, and so holds for every parameter.
    steps: int = 0
    batch_size: int | None = None
    masks: list[int] | None = None  # The seed of dropout, and the steps that it has counted.
    history: Figures = field(default_factory=Figures)
    # The epoch under way.
    position: int = 0
    order_seed: int | None = None
    loss_sum: float = 0.0
    term_sums: dict[str, float] = field(default_factory=dict)
    # What a loader gave in one epoch.
    sample_sum: int | None = None
    best_epoch: int | None = None
    monitor: str | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    legend: dict[str, Any] = field(default_factory=dict)


def _digest(text: str, shapes: Mapping[str, tuple[int, ...]], blocks: Callable[[str], Iterable[Any]]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(shapes):
        digest.update(f"{name}{list(shapes[name])}".encode())
        for block in blocks(name):
            digest.update(block)
    return digest.hexdigest()


def write(
    path: str, trainer: Trainer, model: str, record: Record, best: Mapping[str, Array], seen: Sequence[Array]
) -> None:
    """`model` is the trainer's `model_id`, `best` what early stopping keeps, and `seen` what the epoch's metrics need.

    The caller holds the lock.
    """
    record.legend = asdict(trainer.manifest.legend)
    record.one_rate, record.batch_size = trainer.chosen_rate is not None, trainer.interface.batch_size
    record.masks, state = [trainer.mask_key.seed, trainer.mask_key.steps], trainer.state()
    tensors = {f"state/{name}": state[name] for name in identity.state_names(trainer)}
    tensors |= {f"best/{name}": array for name, array in best.items()}
    tensors |= {f"seen/{at}": a if a.dtype.kind == "f" else a.astype(float) for at, a in enumerate(seen)}
    tensors |= {f"history/{name}": np.array(column) for name, column in record.history.columns.items()}
    run = json.dumps(vars(record) | {"history": list(record.history.columns)})
    shapes = {name: array.shape for name, array in tensors.items()}
    digest = _digest(model + run, shapes, lambda name: [tensor_files.raw(tensors[name])])
    tensor_files.write(
        path, tensors, {"format": FORMAT, "version": str(VERSION), "model": model, "run": run, "sha256": digest}
    )


def _version(metadata: dict[str, Any]) -> int:
    if metadata.get("format") != FORMAT:
        raise ValueError("it is a safetensors file but not a checkpoint. load_weights reads weights")
    version = str(metadata.get("version"))
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"it has the newer format version {version}, and this is {VERSION}. Upgrade mslite-train")
    if version not in ("1", "2"):
        raise ValueError(f"it is damaged: its version is {version!r}")
    return int(version)


class Checkpoint:
    """A file that is whole and belongs to the trainer's model. Its tensors are read when they are restored."""

    def __init__(self, file: TensorFile, trainer: Trainer) -> None:
        self._file, self._trainer, version = file, trainer, _version(file.metadata)
        model, run = str(file.metadata.get("model")), str(file.metadata.get("run"))
        if file.metadata.get("sha256") != _digest(model + run, file.shapes, file.blocks):
            raise ValueError("it is damaged: its checksum does not match")
        stored = {
            name.removeprefix("state/"): shape for name, shape in file.shapes.items() if name.startswith("state/")
        }
        with trainer.held():
            wanted = identity.state_names(trainer)
            sources = identity.stored_names(trainer, stored, wanted)
            if sources is None or (version > 1 and model != identity.model_id(trainer)):
                other = "another base, other adapters" if trainer.manifest.has_a_base else "other parameters"
                raise ValueError(f"it belongs to another model, with {other} or another kind of optimizer")
        self._sources, self.record = sources, Record(**(fields := json.loads(run)))
        self.record.history, self.legend = Figures(), legend_from(self.record.legend)
        if version == 1:
            for logs in fields["history"]:
                self.record.history.append(logs)
        else:
            self.record.history.adopt({name: file.read(f"history/{name}") for name in fields["history"]})

    def best(self) -> dict[str, Array]:
        """The weights that early stopping keeps, in the file's layout."""
        return {
            name: self._file.read(f"best/{old}")
            for name, old in self._sources.items()
            if f"best/{old}" in self._file.shapes
        }

    def seen(self) -> list[Array]:
        count = sum(name.startswith("seen/") for name in self._file.shapes)
        return [self._file.read(f"seen/{at}") for at in range(count)]

    def restore(self) -> None:
        """Take over the weights, the optimizer's state, the rate and dropout's state."""
        trainer, record = self._trainer, self.record
        with trainer.held():
            if record.rate is not None and (record.one_rate or record.rate != trainer.rate):
                trainer.set_rate(record.rate)
            legends.adopt(trainer, self.legend)
            trainer.seed_masks(MaskKey(*(record.masks or (record.seed, record.steps))))
            trainer.overwrite(
                self._sources, lambda name, target: self._file.read_into(f"state/{self._sources[name]}", target)
            )

    def restore_weights(self) -> None:
        """Take over only the weights that the run would end with."""

        def fill(name: str, target: Array) -> None:
            best, last = (f"{group}/{self._sources[name]}" for group in ("best", "state"))
            self._file.read_into(best if best in self._file.shapes else last, target)

        with self._trainer.held():
            legends.adopt(self._trainer, self.legend)
            self._trainer.overwrite((name for name in self._sources if name in self._trainer.manifest.constants), fill)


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
