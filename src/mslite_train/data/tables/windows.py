"""Cuts a log into windows, gives them the layout of a model's input, and splits them so that no row is on both sides.

A window is given by its start: the index of its first row among the rows of data.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array
from mslite_train.system.lazy_samples import lazy_samples


def find_starts(path: str, is_cut: Array, size: int, stride: int) -> Array:
    """Return the windows that cross no cut. `is_cut` says for each row but the last whether one follows it."""
    bounds = np.concatenate([[0], np.flatnonzero(is_cut) + 1, [len(is_cut) + 1]])
    lengths = np.diff(bounds)
    causes = "between changes of label and gaps in time"
    advice = (
        f"The rows must go forwards in time. Pass a smaller {Option.WINDOW} or, if the clock is uneven, a greater "
        f"{Option.MAX_GAP}."
    )
    if lengths.max() < size:
        if len(lengths) == 1:
            raise InputError(f"A window has {size} rows, and {path} has only {lengths[0]}.")
        raise InputError(f"A window has {size} rows, and {path} has at most {lengths.max()} {causes}. {advice}")
    short_rows = lengths[lengths < size].sum()
    if 2 * short_rows > bounds[-1]:
        warnings.warn(
            f"{short_rows} of the {bounds[-1]} rows of {path} are in no window, since they are in runs of fewer than "
            f"{size} {causes}. {advice}",
            stacklevel=1,
        )
    counts = np.maximum((lengths - size) // stride + 1, 0)
    earlier_counts = np.cumsum(counts) - counts
    return np.asarray(np.repeat(bounds[:-1] - earlier_counts * stride, counts) + np.arange(counts.sum()) * stride)


def count_columns(shape: tuple[int, ...], size: int) -> int:
    """Return how many columns an input of that shape takes in windows of `size` rows."""
    count, remainder = divmod(math.prod(shape), size)
    sides = [side for side in shape if side > 1]
    if remainder or (len(sides) > 1 and sides not in ([size, count], [count, size])):
        raise InputError(
            f"The model takes samples of the shape {shape}, which is not that of a window of {size} rows by some "
            f"columns. Check {Option.WINDOW}."
        )
    return count


def takes_columns_first(shape: tuple[int, ...], size: int) -> bool:
    """Whether an input of that shape is columns by time, for windows of `size` rows."""
    count = math.prod(shape) // size
    return count != size and [side for side in shape if side > 1] == [count, size]


def windows_of(rows: Array, starts: Array, size: int, input_shape: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Return the windows in the layout of the model's input, reshaped to `shape`. Only a batch is ever copied."""
    view = np.lib.stride_tricks.sliding_window_view(rows, size, axis=0)  # Starts by columns by time.
    if not takes_columns_first(input_shape, size):
        view = view.transpose(0, 2, 1)
    return lazy_samples(lambda positions: view[starts[positions]], (len(starts), *shape), rows.dtype, is_slow=False)


def split_windows(
    starts: Array, size: int, classes: Array, name_of: Callable[[int], str], share: float
) -> tuple[Array, Array]:
    """Return the positions of the windows to train on, and of about the last `share` of each class.

    The windows that overlap a held-out one are in neither. `name_of(position)` gives a window's label for a message.
    """
    is_training = np.ones(len(starts), bool)
    is_held_out = np.zeros(len(starts), bool)
    unsplit = []
    by_class = np.argsort(classes, kind="stable")
    for positions in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        class_starts = starts[positions]
        first_apart = int(np.searchsorted(class_starts, class_starts[0] + size))
        if first_apart == len(positions):
            unsplit.append(name_of(positions[0]))
            continue
        first_held_out = max(len(positions) - max(round(len(positions) * share), 1), first_apart)
        first_overlapping = np.searchsorted(class_starts, class_starts[first_held_out] - size, "right")
        is_training[positions[first_overlapping:]] = False
        is_held_out[positions[first_held_out:]] = True
    advice = f"That takes two windows that share no row. Record more, or pass a smaller {Option.WINDOW}."
    if not is_held_out.any():
        raise InputError(f"No window can be held out for validation. {advice}")
    if unsplit:
        warnings.warn(f"No window of {format_items(unsplit)} can be held out for validation. {advice}", stacklevel=1)
    return np.flatnonzero(is_training), np.flatnonzero(is_held_out)
