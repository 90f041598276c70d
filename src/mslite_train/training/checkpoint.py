"""The checkpoint file. docs/checkpoints.md has the format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mslite_train.errors import CheckpointError
from mslite_train.msfile.roles import OPTIMIZERS
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import tensor_files

FORMAT, VERSION = "mslite-train checkpoint", 1


@dataclass
class Record:
    """Where a run stands."""

    data: str
    seed: int
    rate: float | None = None
    steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    # The epoch under way.
    position: int = 0
    order_seed: int | None = None
    loss_sum: float = 0.0
    # What a loader gave in one epoch.
    sample_sum: int | None = None
    best_epoch: int | None = None
    monitor: str | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """`state` is every float32 constant, and `best` the weights that early stopping keeps, in the file's layout."""

    record: Record
    state: dict[str, Array]
    best: dict[str, Array]


def model_id(trainer: Trainer) -> str:
    """The same for every file of one network, loss, optimizer and batch size, whatever its weights and rate."""
    graph = trainer.graph

    def operand(index: int) -> object:
        tensor = graph.tensors[index]
        return [index, tensor.name, tensor.shape] if tensor.constant or index in graph.inputs else index

    def is_rate(op: str, position: int) -> bool:
        return op in OPTIMIZERS and position == OPTIMIZERS[op].rate

    nodes = [
        [
            node.op,
            {name: value for name, value in node.attrs.items() if value},
            [operand(index) for position, index in enumerate(node.inputs) if not is_rate(node.op, position)],
        ]
        for node in graph.nodes
    ]
    return hashlib.sha256(json.dumps(nodes, sort_keys=True, default=list).encode()).hexdigest()


def current_state(trainer: Trainer) -> dict[str, Array]:
    """Like Trainer.state, with the present learning rate in the optimizers' constants."""
    graph, names = trainer.snapshot(), trainer.session.constant_names
    return {tensor.name: tensor.array() for tensor in graph.tensors if tensor.constant and tensor.name in names}


def _digest(run: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(run.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def write(path: str, identity: str, checkpoint: Checkpoint) -> None:
    tensors = {f"state/{name}": array for name, array in checkpoint.state.items()}
    tensors |= {f"best/{name}": array for name, array in checkpoint.best.items()}
    run = json.dumps(asdict(checkpoint.record))
    metadata = {"format": FORMAT, "version": str(VERSION), "model": identity, "run": run}
    tensor_files.write(path, tensors, metadata | {"sha256": _digest(identity + run, tensors)})


def _check_kind(metadata: dict[str, Any]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError("it is a safetensors file but not a checkpoint. load_weights reads weights")
    version = str(metadata.get("version"))
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"it has the newer format version {version}, and this is {VERSION}. Upgrade mslite-train")
    if version != str(VERSION):
        raise ValueError(f"it is damaged: its version is {version!r}")


def read(path: str, identity: str) -> Checkpoint:
    try:
        with open(path, "rb") as file:
            _, metadata = tensor_files.read_header(file)
            _check_kind(metadata)
            tensors = tensor_files.read_tensors(file)
        model, run = str(metadata.get("model")), str(metadata.get("run"))
        if metadata.get("sha256") != _digest(model + run, tensors):
            raise ValueError("it is damaged: its checksum does not match")
        if model != identity:
            raise ValueError("it belongs to another model, with other layers, loss, optimizer or batch size")
        record = Record(**json.loads(run))
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"The checkpoint {path} cannot be used: {error}. It is untouched. Move it away, or name another file."
        ) from None
    state, best = (
        {name.removeprefix(group): array for name, array in tensors.items() if name.startswith(group)}
        for group in ("state/", "best/")
    )
    return Checkpoint(record, state, best)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Take over the weights, the optimizer's state and the rate. The caller holds the lock."""
    if (rate := checkpoint.record.rate) is not None and rate != trainer.rate:
        trainer.set_rate(rate)
    trainer.restore(checkpoint.state)


def restore_weights(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Take over only the weights that the run would end with. The caller holds the lock."""
    weights = {name: array for name, array in checkpoint.state.items() if name in trainer.roles.weights}
    trainer.update(weights | checkpoint.best)
