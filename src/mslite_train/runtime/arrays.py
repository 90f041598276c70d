"""From what users pass to the arrays that a model takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.arguments import listing
from mslite_train.errors import InputError, RangeError
from mslite_train.formats.msfile.manifest import Quantized

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model. A size of -1 is open."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Slot:
    """An input and what may go into it.

    `limit` is the number of classes or embedding rows that it indexes, and `bounds` the numbers for which the model
    computes right. `axis` holds the batch, if any does. Labels may also be `ignored`, and may be given under `alias`.
    """

    info: TensorInfo
    limit: int | None = None
    bounds: tuple[float, float] | None = None
    axis: int | None = 0
    ignored: int | None = None
    alias: str | None = None
    quantized: Quantized | None = None

    def __str__(self) -> str:
        return f"Input {self.info.name!r}"


def spread(given: Sequence[Any], slots: Sequence[Slot], call: str) -> Sequence[Any]:
    """One value for each input. Several may come together, in a dict by name or in a tuple or list of arrays."""
    names = [slot.info.name for slot in slots]
    if any(isinstance(value, Mapping) for value in given):
        aliases = {slot.alias: slot.info.name for slot in slots if slot.alias}
        dicts = (value for value in given if isinstance(value, Mapping))
        named = {aliases.get(key, key): item for value in dicts for key, item in value.items()}
        if unknown := [key for key in named if key not in names]:
            raise InputError(f"{call} has no input {listing(unknown)}. Its inputs are {listing(names)}.")
        rest = [value for value in given if not isinstance(value, Mapping)]
        if len(named) + len(rest) == len(names):
            return [named[name] if name in named else rest.pop(0) for name in names]
        given = [*named.values(), *rest]
    elif len(given) < len(names):
        given = [item for value in given for item in (value if is_group(value) else [value])]
    if len(given) != len(names):
        expected = ", ".join(f"{slot.info.name} {slot.info.shape}" for slot in slots)
        raise InputError(f"{call} takes {len(names)} array(s): {expected}. Got {len(given)}.")
    return given


def is_group(value: object) -> bool:
    """Whether it is several arrays, as opposed to a nested list that is one."""
    return isinstance(value, tuple | list) and bool(value) and all(getattr(item, "shape", ()) for item in value)


def _refuse(owner: object, array: Array, bad: Array, rows: Sequence[int] | Array | None, what: str) -> InputError:
    index = np.unravel_index(int(np.argmax(bad)), array.shape)
    place = f" in row {index[0] if rows is None else rows[int(index[0])]}" if index else ""
    return InputError(f"{owner} has {array[index]}{place}, {what}.")


def cast(array: Array, dtype: np.dtype[Any], owner: object, rows: Sequence[int] | Array | None = None) -> Array:
    """`array` as `dtype`, if only float precision is lost. `rows` gives the numbers by which messages name rows."""
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype)
    if dtype.kind == "f":
        if np.isinf(result).any() and (bad := np.isinf(result) & np.isfinite(array)).any():
            raise _refuse(owner, array, bad, rows, f"which is too large for {dtype}")
    elif (bad := result != array).any():
        raise _refuse(owner, array, bad, rows, f"but takes whole numbers that fit {dtype}")
    return result


def is_finite(array: Array) -> bool:
    # The sum of squares is the fastest test that NumPy has. It may also overflow, hence the second.
    return array.dtype.kind != "f" or math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def check_finite(array: Array, owner: object, rows: Sequence[int] | Array | None = None) -> None:
    if not is_finite(array):
        raise _refuse(owner, array, ~np.isfinite(array), rows, "which would ruin the weights")


@cache
def _low_indices(limit: int, ignored: int | None) -> frozenset[int | None]:
    return frozenset((*range(min(limit, 1024)), ignored))


def check_range(array: Array, slot: Slot, rows: Sequence[int] | Array | None = None) -> None:
    if slot.bounds and (bad := (array < slot.bounds[0]) | (array > slot.bounds[1])).any():
        low, high = map(int, slot.bounds)
        why = f"but takes numbers from {low} to {high}: others overflow its type, an index or 32-bit integers"
        raise RangeError(*_refuse(slot, array, bad, rows, why).args)
    # For one batch of labels, a set is several times as fast as NumPy.
    limit, ignored = slot.limit, slot.ignored
    if limit is None or (array.size <= 128 and _low_indices(limit, ignored).issuperset(array.ravel().tolist())):
        return
    if (array.min() < 0 or array.max() >= limit) and (
        bad := ((array < 0) | (array >= limit)) & (array != ignored)
    ).any():
        also = "" if ignored is None else f", and {ignored} for those that do not count"
        raise _refuse(slot, array, bad, rows, f"but takes labels or indices from 0 to {limit - 1}{also}")


def _layout_hint(got: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if len(got) == len(wanted) == 4 and got[1:] != wanted[1:]:
        if (*got[2:], got[1]) == wanted[1:]:
            return " The data looks NCHW, but the model is NHWC (channels last): use x.transpose(0, 2, 3, 1)."
        if (got[3], *got[1:3]) == wanted[1:]:
            return " The data looks NHWC, but the model is NCHW (channels first): use x.transpose(0, 3, 1, 2)."
    if got == wanted[1:]:
        return " For one sample, add the batch axis: x[None]."
    if len(got) == 3 and len(wanted) == 4 and 1 in wanted[1:] and got[1:] in (wanted[1:3], wanted[2:]):
        return f" Add the channel axis: {'x[..., None]' if got[1:] == wanted[1:3] else 'x[:, None]'}."
    if got[1:] == wanted[1:]:
        return f" A training graph has one batch size, so step takes exactly {wanted[0]} rows."
    return ""


def class_indices(one_hot: Array, slot: Slot, rows: Sequence[int] | Array | None = None) -> Array:
    """In a sequence, a position of zeros alone is padding, which gets the ignored label."""
    counts, indices = np.count_nonzero(one_hot, axis=-1), np.asarray(one_hot.argmax(axis=-1))
    is_valid = (counts == 1) & (one_hot.max(axis=-1) == 1)
    if slot.ignored is not None and one_hot.ndim > 2:
        indices[counts == 0] = slot.ignored
        is_valid |= counts == 0
    if not is_valid.all():
        row = int(np.argwhere(~np.atleast_1d(is_valid))[0, 0])
        raise InputError(
            f"{slot} takes one class for each sample, but row {row if rows is None else rows[row]} is not "
            "one-hot. Pass class indices, or use a model whose loss takes probabilities."
        )
    return indices


def shaped(array: Array, slot: Slot, *, any_rows: bool) -> Array:
    """`array`, if it has the input's shape. A column stands for a vector, and the reverse."""
    wanted = slot.info.shape
    if slot.alias and slot.limit and array.ndim == len(wanted) + 1 and array.shape[-1] == slot.limit > 1:
        array = class_indices(array, slot)
    if (array.shape[1:], wanted[1:]) in (((1,), ()), ((), (1,))) and array.ndim and wanted and not slot.axis:
        array = array.reshape(len(array), *wanted[1:])
    open_sizes = tuple(-1 if any_rows and axis == slot.axis else size for axis, size in enumerate(wanted))
    if array.ndim != len(wanted) or any(
        size not in (-1, got) for size, got in zip(open_sizes, array.shape, strict=True)
    ):
        expected = str(open_sizes).replace("-1", "N")
        raise InputError(f"{slot} takes the shape {expected}, got {array.shape}.{_layout_hint(array.shape, wanted)}")
    return array


def converted(array: Array, slot: Slot, rows: Sequence[int] | Array | None = None) -> Array:
    """An array of the right shape in the input's dtype, with labels in range."""
    if (stored := slot.quantized) and array.dtype.kind in "iu":
        if array.dtype.name != stored.dtype:
            raise InputError(
                f"{slot} was {stored.dtype} in its source, and {array.dtype} could mean its steps or real values. "
                f"Pass {stored.dtype} for the first, or float32."
            )
        array = (array.astype(np.float32) - stored.zero) * stored.scale
    result = cast(array, slot.info.dtype, slot, rows)
    check_range(result, slot, rows)
    return result
