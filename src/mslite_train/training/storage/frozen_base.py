"""Describes a model's base, and checks it against a file's record. The caller holds the model's lock.

The base of a file is the weights that it needs and does not hold, such as the frozen network under an adapter.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.errors import ModelError
from mslite_train.formats.checkpoint.base_record import WeightSummary, decode_base, encode_base
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage.checksums import crc32_of, digest_of

_SAMPLED_VALUES = 8


def _summarize(trainer: Trainer, name: str) -> WeightSummary:
    constant = trainer.file.manifest.constants[name]
    stored, *int8_scales = weights.stored_parts(trainer, name)
    array = weights.in_user_layout(stored, constant)
    indices = np.linspace(0, array.size - 1, _SAMPLED_VALUES, dtype=np.int64)
    values = array.flat[indices]
    checksum = crc32_of(array)
    largest_scale = 0.0
    if int8_scales:
        (scales,) = int8_scales
        scale_of_each_value = weights.in_user_layout(np.broadcast_to(scales, stored.shape), constant)
        values = values * scale_of_each_value.flat[indices]
        checksum ^= crc32_of(scales)
        largest_scale = float(scales.max())
    # Going through text gives the shortest decimal for each float32, which keeps the JSON small.
    return WeightSummary(list(array.shape), checksum, largest_scale, [float(str(value)) for value in values])


def describe_base(trainer: Trainer, stored_names: Collection[str]) -> str:
    """Return the record of each weight and buffer that is not among `stored_names`."""
    summaries = {}
    for name in sorted(set(weights.settable_names(trainer)).difference(stored_names)):
        # If the base's file has been written over, what was trained can still be saved, with a record of what is left.
        with contextlib.suppress(ModelError):
            summaries[name] = _summarize(trainer, name)
    return encode_base(summaries)


def base_digest(trainer: Trainer, buffers: Collection[str] = ()) -> str | None:
    """Return a digest of the values of the frozen weights and of `buffers`, or None if there are none."""
    names = sorted({*weights.names_of(trainer), *buffers}.difference(weights.changing_names(trainer)))
    return digest_of({name: _summarize(trainer, name).checksum for name in names}) if names else None


def check_base(trainer: Trainer, stored_record: str | None, present_record: str | None = None) -> None:
    """Raise ValueError with a clause if a file's record is of another base than the model's.

    Files of other programs and of earlier releases have no record, and pass. A caller that has just called
    `describe_base` passes its result as `present_record`, so that a large base is not read again.
    """
    if stored_record is None:
        return
    known_summaries = decode_base(present_record) if present_record else {}
    differing = _differing_names(trainer, decode_base(stored_record), known_summaries)
    if differing:
        raise ValueError(f"it was trained on another base, with other values in {format_items(differing, 3)}")


def _differing_names(
    trainer: Trainer, stored: Mapping[str, WeightSummary], known_summaries: Mapping[str, WeightSummary]
) -> list[str]:
    # Two exports of one base may name a few weights differently, but not all of them.
    common_names = sorted(stored.keys() & set(weights.settable_names(trainer)))
    if stored and not common_names and base_digest(trainer):
        return list(stored)
    differing = []
    for name in common_names:
        summary = known_summaries[name] if name in known_summaries else _summarize(trainer, name)
        if summary.shape == stored[name].shape:
            differs = not summary.matches(stored[name])
        else:  # Two exports may also fold their constants into buffers of other shapes.
            differs = trainer.file.manifest.constants[name].role != "buffer"
        if differs:
            differing.append(name)
    return differing
