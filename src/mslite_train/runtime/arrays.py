"""Checks the values that users pass, and converts them to the arrays that a model's inputs take.

Where a function has `sample_ids`, its errors name the array's samples by those, such as by their positions
in the whole data set.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.arguments import format_items
from mslite_train.errors import InputError, RangeError
from mslite_train.formats.msfile.manifest import InputQuantization
from mslite_train.system.mapped import mapping_of

Array: TypeAlias = NDArray[Any]
SampleIds: TypeAlias = Sequence[int] | Array | None

# For one batch of labels, a set is several times as fast as NumPy. These are the limits of that shortcut.
_MAX_LABELS_FOR_SET = 128
_MAX_CLASSES_IN_SET = 1024


@dataclass(frozen=True)
class TensorInfo:
    """The name, shape and dtype of a model's input or output. A dynamic dimension has the size -1."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class InputSpec:
    """An input of a model, and the values that it accepts."""

    info: TensorInfo
    # For labels or tokens, the number of classes or embedding rows that they index.
    index_limit: int | None = None
    # The least and the greatest value for which the model computes correctly.
    bounds: tuple[float, float] | None = None
    # The batch axis, if the input has one.
    batch_axis: int | None = 0
    # For labels, the value that marks those which do not count.
    ignored_label: int | None = None
    # For labels, the name of their output, under which a dict may hold them too.
    output_name: str | None = None
    # The quantization parameters, if the input was an integer one in the model's source.
    quantized: InputQuantization | None = None

    def __str__(self) -> str:
        return f"Input {self.info.name!r}"


def match_to_inputs(values: Sequence[Any], slots: Sequence[InputSpec], call: str) -> Sequence[Any]:
    """Return one value for each input, in order. Several may come in one dict by name, or in one tuple or list."""
    if any(isinstance(value, Mapping) for value in values):
        values = _unpack_dicts(values, slots, call)
    elif len(values) < len(slots):
        unpacked: list[Any] = []
        for value in values:
            unpacked.extend(value if is_array_list(value) else [value])
        values = unpacked
    if len(values) != len(slots):
        expected = ", ".join(f"{slot.info.name} {slot.info.shape}" for slot in slots)
        raise InputError(f"{call} takes {len(slots)} array(s): {expected}. Got {len(values)}.")
    return values


def _unpack_dicts(values: Sequence[Any], slots: Sequence[InputSpec], call: str) -> list[Any]:
    """Put named values at their inputs' positions, and the others in between. A wrong number is left to the caller."""
    names = [slot.info.name for slot in slots]
    aliases = {slot.output_name: slot.info.name for slot in slots if slot.output_name}
    named, positional = {}, []
    for value in values:
        if isinstance(value, Mapping):
            named.update({aliases.get(key, key): item for key, item in value.items()})
        else:
            positional.append(value)
    if unknown := [key for key in named if key not in names]:
        raise InputError(f"{call} has no input {format_items(unknown)}. Its inputs are {format_items(names)}.")
    if len(named) + len(positional) != len(names):
        return [*named.values(), *positional]
    remaining = iter(positional)
    return [named[name] if name in named else next(remaining) for name in names]


def is_array_list(value: object) -> bool:
    """Whether `value` is a tuple or list of several arrays, as opposed to a nested list that spells out one."""
    return isinstance(value, tuple | list) and bool(value) and all(getattr(item, "shape", ()) for item in value)


def may_be_mapped(values: Sequence[object]) -> bool:
    """Whether any of `values` may read from a memory-mapped file, which has to be watched for changes."""
    for value in values:  # noqa: SIM110 - A generator would be slower, and this is part of every step.
        if type(value) is not np.ndarray or (value.base is not None and mapping_of(value)):
            return True
    return False


def _describe_first_bad(subject: object, array: Array, is_bad: Array, sample_ids: SampleIds) -> str:
    """Return the start of an error message, such as "Input 'x' has nan in sample 3"."""
    index = np.unravel_index(int(np.argmax(is_bad)), array.shape)
    text = f"{subject} has {array[index]}"
    if not index:
        return text
    return f"{text} in sample {index[0] if sample_ids is None else sample_ids[int(index[0])]}"


def cast_checked(array: Array, dtype: np.dtype[Any], subject: object, sample_ids: SampleIds = None) -> Array:
    """Return `array` as `dtype`, if no more than float precision is lost. `subject` names the array in errors."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "i" and dtype.kind == "i":  # This cannot warn, and errstate is slow beside a small step.
        result = array.astype(dtype)
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            result = array.astype(dtype)
    if dtype.kind == "f":
        is_bad = np.isinf(result)
        if is_bad.any():
            is_bad = is_bad & np.isfinite(array)
        reason = "which is too large for {}"
    else:
        is_bad = result != array
        reason = "but takes integers that fit {}"
    if np.count_nonzero(is_bad):
        raise InputError(f"{_describe_first_bad(subject, array, is_bad, sample_ids)}, {reason.format(dtype)}.")
    return result


def is_finite(array: Array) -> bool:
    # The sum of squares is the fastest test that NumPy has. It may also overflow, hence the second.
    return array.dtype.kind != "f" or math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def check_finite(array: Array, subject: object, sample_ids: SampleIds = None) -> None:
    if not is_finite(array):
        first_bad = _describe_first_bad(subject, array, ~np.isfinite(array), sample_ids)
        raise InputError(f"{first_bad}, and must have only finite numbers.")


@cache
def _common_labels(class_count: int, ignored: int | None) -> frozenset[int | None]:
    return frozenset((*range(min(class_count, _MAX_CLASSES_IN_SET)), ignored))


def check_range(array: Array, slot: InputSpec, sample_ids: SampleIds = None) -> None:
    """Raise unless the values are within the input's bounds, and valid indices if it takes labels or tokens."""
    if slot.bounds:
        low, high = slot.bounds
        is_bad = (array < low) | (array > high)
        if is_bad.any() and low == high != 0:
            raise RangeError(
                f"{_describe_first_bad(slot, array, is_bad, sample_ids)}, but takes only {int(low)}: "
                "the source's branch for other values could not be built at these input sizes."
            )
        if is_bad.any():
            raise RangeError(
                f"{_describe_first_bad(slot, array, is_bad, sample_ids)}, "
                f"but takes numbers from {int(low)} to {int(high)}: "
                "others overflow its type, an index or 32-bit integers."
            )
    limit, ignored = slot.index_limit, slot.ignored_label
    if limit is None:
        return
    if array.size <= _MAX_LABELS_FOR_SET and _common_labels(limit, ignored).issuperset(array.ravel().tolist()):
        return
    if array.min() < 0 or array.max() >= limit:
        is_bad = ((array < 0) | (array >= limit)) & (array != ignored)
        if is_bad.any():
            or_ignored = "" if ignored is None else f", and {ignored} for those that do not count"
            raise InputError(
                f"{_describe_first_bad(slot, array, is_bad, sample_ids)}, "
                f"but takes labels or indices from 0 to {limit - 1}{or_ignored}."
            )


def _shape_advice(got: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """Return a sentence on how to fix a common mistake, with a space in front, or else nothing."""
    if len(got) == len(expected) == 4 and got[1:] != expected[1:]:
        if (*got[2:], got[1]) == expected[1:]:
            return " The data looks NCHW, but the model is NHWC (channels last): use x.transpose(0, 2, 3, 1)."
        if (got[3], *got[1:3]) == expected[1:]:
            return " The data looks NHWC, but the model is NCHW (channels first): use x.transpose(0, 3, 1, 2)."
    if got == expected[1:]:
        return " For one sample, add the batch axis: x[None]."
    if len(got) == 3 and len(expected) == 4 and 1 in expected[1:] and got[1:] in (expected[1:3], expected[2:]):
        return f" Add the channel axis: {'x[..., None]' if got[1:] == expected[1:3] else 'x[:, None]'}."
    if got[1:] == expected[1:]:
        return f" This batch takes exactly {expected[0]} samples."
    return ""


def class_indices(one_hot: Array, slot: InputSpec, sample_ids: SampleIds = None) -> Array:
    """Convert one-hot labels to indices. In a sequence, a position of zeros is padding and gets the ignored label."""
    nonzero_counts = np.count_nonzero(one_hot, axis=-1)
    indices = np.asarray(one_hot.argmax(axis=-1))
    is_valid = (nonzero_counts == 1) & (one_hot.max(axis=-1) == 1)
    if slot.ignored_label is not None and one_hot.ndim > 2:
        indices[nonzero_counts == 0] = slot.ignored_label
        is_valid |= nonzero_counts == 0
    if not is_valid.all():
        index = int(np.argwhere(~np.atleast_1d(is_valid))[0, 0])
        sample_id = index if sample_ids is None else sample_ids[index]
        raise InputError(
            f"{slot} takes one class for each sample, but sample {sample_id} is not "
            "one-hot. Pass class indices, or use a model whose loss takes probabilities."
        )
    return indices


def to_input_shape(array: Array, slot: InputSpec, *, any_batch_size: bool) -> Array:
    """Return `array` in the input's shape, or raise. With `any_batch_size`, it may have any number of samples.

    One-hot labels become indices, and a column stands for a vector and the reverse.
    """
    shape = slot.info.shape
    if (
        slot.output_name
        and slot.index_limit
        and array.ndim == len(shape) + 1
        and array.shape[-1] == slot.index_limit > 1
    ):
        array = class_indices(array, slot)
    is_column_for_vector = array.shape[1:] == (1,) and len(shape) == 1
    is_vector_for_column = array.ndim == 1 and shape[1:] == (1,)
    if (is_column_for_vector or is_vector_for_column) and not slot.batch_axis:
        array = array.reshape(len(array), *shape[1:])
    if array.shape == shape:
        return array
    accepted = tuple(-1 if any_batch_size and axis == slot.batch_axis else size for axis, size in enumerate(shape))
    if array.ndim != len(shape) or any(size not in (-1, got) for size, got in zip(accepted, array.shape, strict=True)):
        expected = str(accepted).replace("-1", "N")
        raise InputError(f"{slot} takes the shape {expected}, got {array.shape}.{_shape_advice(array.shape, shape)}")
    return array


def to_input_dtype(array: Array, slot: InputSpec, sample_ids: SampleIds = None) -> Array:
    """Return `array` in the input's dtype, with its range checked. Integers for a quantized input are dequantized."""
    quantization = slot.quantized
    if quantization and array.dtype.kind in "iu":
        if array.dtype.name != quantization.dtype:
            raise InputError(
                f"{slot} was {quantization.dtype} in its source, and {array.dtype} could mean quantized or real "
                f"values. Pass {quantization.dtype} for the first, or float32."
            )
        array = (array.astype(np.float32) - quantization.zero) * quantization.scale
    result = cast_checked(array, slot.info.dtype, slot, sample_ids)
    check_range(result, slot, sample_ids)
    return result
