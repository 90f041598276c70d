"""The weights that travel, to and from Flower's ArrayRecord."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import flwr.app
import numpy as np
from flwr.app import ArrayRecord

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_flag, listing
from mslite_train.errors import InputError, InputTypeError
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import bases

_EMPTY = np.zeros(0, np.float32)


def get_arrays(model: TrainModel, *, statistics: bool = True) -> ArrayRecord:
    """The trainable parameters and, with `statistics`, batch norm's running ones, as `get_weights` gives them.

    For a model with frozen weights, an empty array follows, whose name says which those are.
    """
    check_flag("statistics", statistics)
    trainer = _trainer(model)
    marker = _base_marker(trainer)
    names = [*weights.changing_names(trainer, statistics), *([marker] if marker else [])]
    return to_record(weights_named(trainer, names))


def set_arrays(model: TrainModel, arrays: ArrayRecord) -> None:
    """Set what `get_arrays` gives, with or without statistics. If a tensor is missing or unfit, nothing changes."""
    if not isinstance(arrays, ArrayRecord):
        raise InputTypeError(f"set_arrays takes an ArrayRecord, such as result.arrays. Got {type(arrays).__name__}.")
    if not arrays:
        raise InputError("The ArrayRecord is empty, as a strategy's result is when no client trained in any round.")
    trainer = _trainer(model)
    receive(trainer, arrays, statistics=any(name in arrays for name in weights.statistic_names(trainer)))


def _base_marker(trainer: Trainer) -> str | None:
    """Strategies keep only the arrays' names and average their values, so the base has to travel as a name."""
    with trainer.locked():
        digest = bases.base_digest(trainer)
    return digest and weights.BASE_PREFIX + digest


def receive(trainer: Trainer, arrays: ArrayRecord, *, statistics: bool) -> None:
    wanted = weights.changing_names(trainer, statistics)
    markers = {name for name in arrays if name.startswith(weights.BASE_PREFIX)}
    missing, extra = set(wanted) - set(arrays), set(arrays) - set(wanted) - markers
    if missing or extra:
        faults = [f"lack {listing(sorted(missing))}"] if missing else []
        faults += [f"have {listing(sorted(extra))}, which this model does not share"] if extra else []
        setting = (
            "statistics= setting" if missing | extra <= set(weights.statistic_names(trainer)) else "training model"
        )
        raise InputError(f"The arrays {', and '.join(faults)}. The server and its clients need the same {setting}.")
    if markers and markers != {_base_marker(trainer)}:
        raise InputError(
            "The arrays were trained on another base: this model's frozen weights are not those of the server's. "
            "The server and its clients need the same training model."
        )
    values = {name: array for name, array in from_record(arrays).items() if name not in markers}
    for name in weights.statistic_names(trainer, [weights.VARIANCE]) if statistics else []:
        if values[name].dtype.kind in "fi" and (values[name] < 0).any():
            raise InputError(
                f"The variance {name!r} is negative. With noise, or a strategy that does more than average, "
                "pass statistics=False."
            )
    with trainer.locked():
        weights.set_weights(trainer, values, strict=True)


def weights_named(trainer: Trainer, names: Iterable[str]) -> dict[str, Array]:
    """Unlike `get_weights`, it does not copy a frozen backbone."""
    with trainer.locked():
        return {
            name: _EMPTY if name.startswith(weights.BASE_PREFIX) else weights.view_of(trainer, name).copy()
            for name in names
        }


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


def _trainer(model: object) -> Trainer:
    if not isinstance(model, TrainModel):
        raise InputTypeError(f"Expected a TrainModel, got {type(model).__name__}.")
    (trainer := trainer_of(model)).check_open()
    return trainer
