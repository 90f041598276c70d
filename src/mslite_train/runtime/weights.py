"""Reads and sets a model's weights under the names and in the layouts that users know.

A weight is a parameter or a batch norm's running statistic, and a buffer is any other named constant. A frozen weight
may be stored as int8, with its scales in another constant. The caller holds the model's lock.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from mslite_train.arguments import as_array, format_items, suggest_names
from mslite_train.errors import DivergenceError, InputError
from mslite_train.formats.msfile.manifest import Constant
from mslite_train.runtime.arrays import Array, cast_checked, check_finite, is_finite
from mslite_train.runtime.batch_norms import MEAN_INPUT, VARIANCE_INPUT
from mslite_train.runtime.trainer import Trainer
from mslite_train.system import lazy

# A federated round names its frozen base by an empty array whose name starts with this.
BASE_PREFIX = "mslite-train base "
# These select running statistics in `statistic_names`.
MEAN, VARIANCE = MEAN_INPUT, VARIANCE_INPUT

_FLOAT32 = np.dtype(np.float32)
_FILTER_LAYOUTS = {1: " (OIK)", 2: " (OIHW)", 3: " (OIDHW)"}
_NUMBERED_NAME = re.compile(r"(.*)_(\d+)")


def is_batch_counter(name: object) -> bool:
    """Whether it names the counter that PyTorch keeps beside a batch norm's statistics, which .ms has no use for."""
    return str(name).rpartition(".")[2] == "num_batches_tracked"


def names_of(trainer: Trainer, *roles: str) -> list[str]:
    """Return the names of the constants that have one of those roles, or without any those of the weights."""
    manifest = trainer.file.manifest
    names = [name for name, entry in manifest.constants.items() if entry.role in roles] if roles else manifest.weights
    float_names = trainer.session.constant_names
    return [name for name in names if name in float_names or name in manifest.scales]


def settable_names(trainer: Trainer) -> list[str]:
    """Return the names of the weights and the buffers."""
    return names_of(trainer, "parameter", "statistic", "buffer")


def is_trainable(trainer: Trainer, name: str) -> bool:
    return trainer.file.roles.weights.get(name) in trainer.file.roles.trainable


def statistic_names(trainer: Trainer, positions: Iterable[int] = (MEAN, VARIANCE)) -> list[str]:
    """Return the names of the running statistics that steps update. A frozen batch norm's count as frozen weights."""
    roles = trainer.file.roles
    norms = [node for node in roles.forward if node.op == "FusedBatchNorm" and node.attrs.get("mode")]
    indices = {node.inputs[position] for node in norms for position in positions}
    return [name for name in names_of(trainer) if roles.weights[name] in indices]


def changing_names(trainer: Trainer, statistics: bool = True) -> list[str]:
    """Return the names of the weights that train, and with `statistics` of the running statistics that steps update."""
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
    """Return the memory of a weight in the file's layout: one float32 array, or its int8 values and their scales."""
    file = trainer.file
    trainer.check_open(reads_base=name in file.borrowed_weights, reads_weights=False)
    if name not in file.manifest.scales:
        return [trainer.session.constant(name)]
    quantized = file.graph.tensors[file.roles.weights[name]].array()
    return [quantized, trainer.session.constant(file.manifest.scales[name])]


def shape_of(trainer: Trainer, name: str) -> tuple[int, ...]:
    """Return the shape of a weight in the user's layout."""
    return in_user_layout(stored_parts(trainer, name)[0], trainer.file.manifest.constants[name]).shape


def view_of(trainer: Trainer, name: str) -> Array:
    """Return a weight in the user's layout: a view of its memory, or a dequantized copy if it is int8."""
    return np.asarray(lazy_view_of(trainer, name))


def lazy_view_of(trainer: Trainer, name: str) -> Array:
    """Like `view_of`, for a writer of many weights: a large int8 one is dequantized only as it is read."""
    stored, *scales = stored_parts(trainer, name)
    values = lazy.elementwise(np.multiply, stored, *scales, dtype=_FLOAT32) if scales else stored
    return in_user_layout(values, trainer.file.manifest.constants[name])


def in_user_layout(array: Array, entry: Constant) -> Array:
    """Return a view of a stored array in the layout of Keras if the model is from there, and else of PyTorch."""
    if entry.layout:
        shape, axis_order = entry.layout
        return lazy.reshape(array, tuple(shape)).transpose(axis_order)
    if not entry.filter_rank:
        return array
    # Filters are stored with their input channels last, and those of one dimension with a height of 1.
    filters = lazy.reshape(array, (len(array), *array.shape[2:])) if entry.filter_rank == 1 else array
    return np.moveaxis(filters, -1, 1)


def weight_penalty(trainer: Trainer) -> float:
    """Return what the L1 and L2 regularizers of the weights add to the loss."""
    total = 0.0
    for name, entry in trainer.file.manifest.constants.items():
        if entry.penalty and is_trainable(trainer, name):
            l1, l2 = entry.penalty
            array = trainer.session.constant(name).astype(float)
            total += l1 * np.abs(array).sum() + l2 * np.vdot(array, array)
    return float(total)


def match_stored_names(stored: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Map each name in a stored file to the one of the model's `known` names that means the same weight.

    Where a converter merged equal weights, the copies are told apart by numbers, as in "bias_12". Those may differ
    from one conversion to the next, but their order does not.
    """
    stored = list(stored)
    known_copies = _unmatched_copies(known, set(stored))
    renamed: dict[str, str] = {}
    for stem, copies in _unmatched_copies(stored, known).items():
        if stem in known and len(copies) == len(known_copies.get(stem, ())):
            renamed.update(zip(copies, known_copies[stem], strict=True))
    return {name: renamed.get(name, name) for name in stored}


def _unmatched_copies(names: Iterable[str], others: Collection[str]) -> dict[str, list[str]]:
    """Group the numbered names that are not among `others` by their stem, each group in the order of its numbers."""
    groups: dict[str, list[str]] = {}
    for name in names:
        match = _NUMBERED_NAME.fullmatch(name)
        if match and name not in others:
            groups.setdefault(match[1], []).append(name)
    return {stem: sorted(group, key=lambda name: (len(name), name)) for stem, group in groups.items()}


def shaped_like(trainer: Trainer, name: str, value: object, subject: str) -> Array:
    """Return `value` as float32, or raise unless it has the shape of that weight. `subject` names it in errors."""
    array = cast_checked(as_array(value, subject), _FLOAT32, subject)
    shape = shape_of(trainer, name)
    if array.shape != shape:
        entry = trainer.file.manifest.constants[name]
        layout = "" if entry.layout else _FILTER_LAYOUTS.get(entry.filter_rank, "")
        raise InputError(f"{subject} has the shape {shape}{layout}, got {array.shape}.")
    return array


def _check_equals_quantized(trainer: Trainer, name: str, array: Array) -> None:
    """Raise unless `array` rounds to that int8 weight, as the source's own values and the dequantized ones do."""
    quantized, scales = stored_parts(trainer, name)
    scales = in_user_layout(np.broadcast_to(scales, quantized.shape), trainer.file.manifest.constants[name])
    if not (np.abs(array - view_of(trainer, name)) <= 0.501 * scales).all():
        raise InputError(
            f"Weight {name!r} is frozen as int8, and cannot change. Make the model again from the new base."
        )


def set_weights(trainer: Trainer, weights: Mapping[str, object], *, strict: bool) -> None:
    """Check all of `weights`, and then set them. Without `strict`, unknown names are skipped unless all are unknown."""
    known = settable_names(trainer)
    others = weights.keys() - set(known)
    unknown = sorted((name for name in others if not _is_ignorable(name)), key=str)
    if unknown and (strict or weights.keys().isdisjoint(known)):
        raise InputError(f"The model has no weight {format_items(unknown)}. {suggest_names(unknown[0], known)}")
    arrays = {}
    for name in known:
        if name not in weights:
            continue
        subject = f"Weight {name!r}"
        array = shaped_like(trainer, name, weights[name], subject)
        if name in trainer.file.manifest.scales:
            _check_equals_quantized(trainer, name, array)
            continue
        # A frozen constant, such as a mask, may be infinite from the start.
        if is_trainable(trainer, name) or np.isfinite(view_of(trainer, name)).all():
            check_finite(array, subject)
        arrays[name] = array
    trainer.fill_constants(arrays, lambda name, _: np.copyto(view_of(trainer, name), arrays[name]))
    trainer.output_ranges.forget()


def _is_ignorable(name: object) -> bool:
    return is_batch_counter(name) or str(name).startswith(BASE_PREFIX)
