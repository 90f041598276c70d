"""Weights under the names and in the layouts that users know. The caller holds the lock."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from mslite_train.arguments import as_array, listing, suggestion
from mslite_train.errors import DivergenceError, InputError
from mslite_train.formats.msfile.manifest import Constant
from mslite_train.runtime.arrays import Array, cast, check_finite, is_finite
from mslite_train.runtime.trainer import Trainer

_FLOAT32 = np.dtype(np.float32)
_LAYOUTS = {1: " (OIK)", 2: " (OIHW)", 3: " (OIDHW)"}
BASE_PREFIX = "mslite-train base "  # Of the empty array by which a federated round names its base.
MEAN, VARIANCE = 3, 4  # Among a batch norm's inputs.
_NUMBERED = re.compile(r"(.*)_(\d+)")


def is_batch_counter(name: object) -> bool:
    """PyTorch keeps one beside each batch norm's statistics. The format has no use for it."""
    return str(name).rpartition(".")[2] == "num_batches_tracked"


def names_of(trainer: Trainer, *roles: str) -> list[str]:
    """Of the constants with those roles, or of the weights."""
    constants, known = trainer.file.manifest.constants, trainer.session.constant_names
    chosen = (name for name in constants if constants[name].role in roles) if roles else trainer.file.manifest.weights
    return [name for name in chosen if name in known or name in trainer.file.manifest.scales]


def settable_names(trainer: Trainer) -> list[str]:
    """The weights and the buffers."""
    return names_of(trainer, "parameter", "statistic", "buffer")


def is_trainable(trainer: Trainer, name: str) -> bool:
    return trainer.file.roles.weights.get(name) in trainer.file.roles.trainable


def statistic_names(trainer: Trainer, positions: Iterable[int] = (MEAN, VARIANCE)) -> list[str]:
    """Those of a frozen batch norm never change, and count as frozen weights."""
    norms = [node for node in trainer.file.roles.forward if node.op == "FusedBatchNorm" and node.attrs.get("mode")]
    found = {node.inputs[position] for node in norms for position in positions}
    return [name for name in names_of(trainer) if trainer.file.roles.weights[name] in found]


def changing_names(trainer: Trainer, statistics: bool = True) -> list[str]:
    """The weights that train, and the running statistics that a step moves."""
    running = statistic_names(trainer) if statistics else []
    return [name for name in names_of(trainer) if is_trainable(trainer, name) or name in running]


def check_finite_weights(trainer: Trainer) -> None:
    """Call before weights are written, so that those of a run that has diverged replace no good file."""
    for name in changing_names(trainer):
        if not is_finite(trainer.session.constant(name)):
            raise DivergenceError(
                f"The weight {name!r} has become NaN or infinite, so nothing was written. "
                "Load good weights or open the model again, and train at a lower learning rate."
            )


def stored_parts(trainer: Trainer, name: str) -> list[Array]:
    """A weight's own memory, or that of its int8 codes and their scales."""
    trainer.check_open(reads_base=name in trainer.file.borrowed_weights, reads_weights=False)
    if name not in trainer.file.manifest.scales:
        return [trainer.session.constant(name)]
    return [
        trainer.file.graph.tensors[trainer.file.roles.weights[name]].array(),
        trainer.session.constant(trainer.file.manifest.scales[name]),
    ]


def shape_of(trainer: Trainer, name: str) -> tuple[int, ...]:
    return in_user_layout(stored_parts(trainer, name)[0], trainer.file.manifest.constants[name]).shape


def view_of(trainer: Trainer, name: str) -> Array:
    """Its own memory, unless it is int8. A convolution's has the layout of Keras if it is from there, or of PyTorch."""
    return in_user_layout(
        functools.reduce(np.multiply, stored_parts(trainer, name)), trainer.file.manifest.constants[name]
    )


def in_user_layout(array: Array, entry: Constant) -> Array:
    """A view."""
    if entry.layout:
        return array.reshape(entry.layout[0]).transpose(entry.layout[1])
    rank = entry.filter_rank
    return np.moveaxis(array[:, 0] if rank == 1 else array, -1, 1) if rank else array


def penalty_of(trainer: Trainer) -> float:
    """What the regularizers of the weights add to the loss."""
    total = 0.0
    for name, entry in trainer.file.manifest.constants.items():
        if entry.penalty and is_trainable(trainer, name):
            array = trainer.session.constant(name).astype(float)
            total += entry.penalty[0] * np.abs(array).sum() + entry.penalty[1] * np.vdot(array, array)
    return float(total)


def present_names(stored: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """What each stored name is called now.

    Where a converter merged equal weights, the copies have numbers. Those may differ, but their order does not.
    """
    renamed, stored = dict[str, str](), list(stored)

    def strays(names: Iterable[str], others: Collection[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for found in filter(None, (_NUMBERED.fullmatch(name) for name in names if name not in others)):
            groups.setdefault(found[1], []).append(found[0])
        return {stem: sorted(group, key=lambda name: (len(name), name)) for stem, group in groups.items()}

    new = strays(known, set(stored))
    for stem, old in strays(stored, known).items():
        if stem in known and len(old) == len(new.get(stem, ())):
            renamed.update(zip(old, new[stem], strict=True))
    return {name: renamed.get(name, name) for name in stored}


def shaped_like(trainer: Trainer, name: str, value: object, owner: str) -> Array:
    """`value` as float32, if it has the shape of that weight."""
    array, shape = cast(as_array(value, owner), _FLOAT32, owner), shape_of(trainer, name)
    if array.shape != shape:
        entry = trainer.file.manifest.constants[name]
        layout = "" if entry.layout else _LAYOUTS.get(entry.filter_rank, "")
        raise InputError(f"{owner} has the shape {shape}{layout}, got {array.shape}.")
    return array


def _check_is_unchanged(trainer: Trainer, name: str, array: Array) -> None:
    """The source's own numbers pass, and so do the rounded ones."""
    codes, scales = stored_parts(trainer, name)
    step = in_user_layout(np.broadcast_to(scales, codes.shape), trainer.file.manifest.constants[name])
    if not (np.abs(array - view_of(trainer, name)) <= 0.501 * step).all():
        raise InputError(
            f"Weight {name!r} is frozen as int8, and cannot change. Make the model again from the new base."
        )


def set_weights(trainer: Trainer, weights: Mapping[str, object], *, strict: bool) -> None:
    known, values = settable_names(trainer), {}
    others = weights.keys() - set(known)
    unknown = sorted((n for n in others if not (is_batch_counter(n) or str(n).startswith(BASE_PREFIX))), key=str)
    if unknown and (strict or weights.keys().isdisjoint(known)):
        raise InputError(f"The model has no weight {listing(unknown)}. {suggestion(unknown[0], known)}")
    for name in (name for name in known if name in weights):
        array = shaped_like(trainer, name, weights[name], owner := f"Weight {name!r}")
        if name in trainer.file.manifest.scales:
            _check_is_unchanged(trainer, name, array)
            continue
        # A frozen constant, such as a mask, may be infinite from the start.
        if is_trainable(trainer, name) or np.isfinite(view_of(trainer, name)).all():
            check_finite(array, owner)
        values[name] = array
    trainer.fill_constants(values, lambda name, _: np.copyto(view_of(trainer, name), values[name]))
