"""Converts the weights that a server and its clients exchange to and from Flower's ArrayRecord.

Frozen weights do not travel. Strategies keep only the arrays' names and average their values, so a digest of those
weights travels as the name of an empty array, the base marker.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import flwr.app
import numpy as np
from flwr.app import ArrayRecord

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_flag, format_items
from mslite_train.errors import InputError, InputTypeError
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.normalizations import is_adapted, normalizations_of
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import frozen_base

_MARKER_VALUE = np.zeros(0, np.float32)


def get_arrays(model: TrainModel, *, statistics: bool = True) -> ArrayRecord:
    """The trainable parameters and, with `statistics`, batch norm's running ones, as `get_weights` gives them.

    For a model with frozen weights, an empty array follows, whose name says which those are.
    """
    check_flag("statistics", statistics)
    trainer = _checked_trainer(model)
    base_digest = base_digest_of(trainer)
    names = weights.changing_names(trainer, statistics)
    if base_digest:
        names = [*names, weights.BASE_PREFIX + base_digest]
    return pack_weights(trainer, names)


def set_arrays(model: TrainModel, arrays: ArrayRecord) -> None:
    """Set what `get_arrays` gives, with or without statistics. If a tensor is missing or unfit, nothing changes."""
    if not isinstance(arrays, ArrayRecord):
        raise InputTypeError(f"set_arrays takes an ArrayRecord, such as result.arrays. Got {type(arrays).__name__}.")
    if not arrays:
        raise InputError("The ArrayRecord is empty, as a strategy's result is when no client trained in any round.")
    trainer = _checked_trainer(model)
    has_statistics = any(name in arrays for name in weights.statistic_names(trainer))
    has_marker = any(name.startswith(weights.BASE_PREFIX) for name in arrays)
    apply_arrays(trainer, arrays, base_digest_of(trainer) if has_marker else None, statistics=has_statistics)


def base_digest_of(trainer: Trainer) -> str | None:
    """Return the digest of the model's frozen weights and adapted statistics, which takes reading them all."""
    with trainer.locked():
        adapted = [layer for layer in normalizations_of(trainer) if is_adapted(trainer, layer)]
        return frozen_base.base_digest(trainer, [name for layer in adapted for name in layer.statistics])


def apply_arrays(trainer: Trainer, arrays: ArrayRecord, base_digest: str | None, *, statistics: bool) -> None:
    """Check the arrays that have come, and give them to the model, whose frozen weights have `base_digest`."""
    markers = {name for name in arrays if name.startswith(weights.BASE_PREFIX)}
    _check_names(trainer, set(arrays) - markers, statistics=statistics)
    if markers and (base_digest is None or markers != {weights.BASE_PREFIX + base_digest}):
        raise InputError(
            "The arrays were trained on another base: this model's frozen weights are not those of the server's. "
            "The server and its clients need the same training model."
        )
    values = {name: array for name, array in from_record(arrays).items() if name not in markers}
    if statistics:
        _check_variances(trainer, values)
    with trainer.locked():
        weights.set_weights(trainer, values, strict=True)


def _check_names(trainer: Trainer, names: set[str], *, statistics: bool) -> None:
    expected = set(weights.changing_names(trainer, statistics))
    missing, unexpected = expected - names, names - expected
    faults = []
    if missing:
        faults.append(f"lack {format_items(sorted(missing))}")
    if unexpected:
        faults.append(f"have {format_items(sorted(unexpected))}, which this model does not share")
    if faults:
        only_statistics_differ = missing | unexpected <= set(weights.statistic_names(trainer))
        setting = "statistics= setting" if only_statistics_differ else "training model"
        raise InputError(f"The arrays {', and '.join(faults)}. The server and its clients need the same {setting}.")


def _check_variances(trainer: Trainer, values: Mapping[str, Array]) -> None:
    for name in weights.statistic_names(trainer, [weights.VARIANCE]):
        if values[name].dtype.kind in "fi" and (values[name] < 0).any():
            raise InputError(
                f"The variance {name!r} is negative. With noise, or a strategy that does more than average, "
                "pass statistics=False."
            )


def pack_weights(trainer: Trainer, names: Iterable[str]) -> ArrayRecord:
    """Return a record of those weights and markers, in that order. Unlike `get_weights`, this reads no other."""
    with trainer.locked():
        values = {
            name: _MARKER_VALUE if name.startswith(weights.BASE_PREFIX) else weights.view_of(trainer, name).copy()
            for name in names
        }
    return to_record(values)


def to_record(values: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: flwr.app.Array(np.asarray(value, order="C")) for name, value in values.items()})


def from_record(arrays: ArrayRecord) -> dict[str, Array]:
    values = {}
    for name, array in arrays.items():
        try:
            values[name] = array.numpy()  # Flower refuses pickles.
        except (TypeError, ValueError, EOFError, MemoryError) as error:
            raise InputError(f"The array {name!r} cannot be read: {error}") from None
    return values


def _checked_trainer(model: object) -> Trainer:
    if not isinstance(model, TrainModel):
        raise InputTypeError(f"Expected a TrainModel, got {type(model).__name__}.")
    trainer = trainer_of(model)
    trainer.check_open()
    return trainer
