"""The weights that travel, to and from Flower's ArrayRecord."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import flwr.app
from flwr.app import ArrayRecord

from mslite_train.arguments import check_flag, listing
from mslite_train.errors import InputError, InputTypeError
from mslite_train.msfile.roles import STATISTICS
from mslite_train.runtime.arrays import Array
from mslite_train.train_model import TrainModel

_MEAN, _VARIANCE = STATISTICS["FusedBatchNorm"]


def get_arrays(model: TrainModel, *, statistics: bool = True) -> ArrayRecord:
    """The trainable parameters and, with `statistics`, batch norm's running ones, as `get_weights` gives them."""
    check_flag("statistics", statistics)
    return to_record(weights_named(model, travelling_names(model, statistics)))


def set_arrays(model: TrainModel, arrays: ArrayRecord) -> None:
    """Set what `get_arrays` gives, with or without statistics. If a tensor is missing or unfit, nothing changes."""
    if not isinstance(arrays, ArrayRecord):
        raise InputTypeError(f"set_arrays takes an ArrayRecord, such as result.arrays. Got {type(arrays).__name__}.")
    if not arrays:
        raise InputError("The ArrayRecord is empty, as a strategy's result is when no client trained in any round.")
    receive(model, arrays, statistics=any(name in arrays for name in statistic_names(model)))


def receive(model: TrainModel, arrays: ArrayRecord, *, statistics: bool) -> None:
    wanted = travelling_names(model, statistics)
    missing, extra = set(wanted) - set(arrays), set(arrays) - set(wanted)
    if missing or extra:
        faults = [f"lack {listing(sorted(missing))}"] if missing else []
        faults += [f"have {listing(sorted(extra))}, which this model does not share"] if extra else []
        setting = "statistics= setting" if missing | extra <= set(statistic_names(model)) else "training model"
        raise InputError(f"The arrays {', and '.join(faults)}. The server and its clients need the same {setting}.")
    weights = from_record(arrays)
    for name in statistic_names(model, [_VARIANCE]) if statistics else []:
        if weights[name].dtype.kind in "fi" and (weights[name] < 0).any():
            raise InputError(
                f"The variance {name!r} is negative. With noise, or a strategy that does more than average, "
                "pass statistics=False."
            )
    model.set_weights(weights)


def statistic_names(model: TrainModel, positions: Iterable[int] = (_MEAN, _VARIANCE)) -> list[str]:
    """Those of a frozen batch norm never change, and count as frozen weights."""
    roles = _open(model)._trainer.roles
    norms = [node for node in roles.forward if node.op == "FusedBatchNorm" and node.attrs.get("mode")]
    found = {node.inputs[position] for node in norms for position in positions}
    return [name for name in model._weight_names() if roles.weights[name] in found]


def travelling_names(model: TrainModel, statistics: bool) -> list[str]:
    roles, running = _open(model)._trainer.roles, statistic_names(model) if statistics else []
    return [name for name in model._weight_names() if roles.weights[name] in roles.trainable or name in running]


def weights_named(model: TrainModel, names: Iterable[str]) -> dict[str, Array]:
    """Unlike `get_weights`, it does not copy a frozen backbone."""
    with model._lock:
        model._check_open()
        return {name: model._in_user_layout(name).copy() for name in names}


def to_record(values: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: flwr.app.Array(value) for name, value in values.items()})


def from_record(arrays: ArrayRecord) -> dict[str, Array]:
    values = {}
    for name, array in arrays.items():
        try:
            values[name] = array.numpy()  # Flower refuses pickles.
        except (TypeError, ValueError, EOFError, MemoryError) as error:
            raise InputError(f"The array {name!r} cannot be read: {error}") from None
    return values


def _open(model: object) -> TrainModel:
    if not isinstance(model, TrainModel):
        raise InputTypeError(f"Expected a TrainModel, got {type(model).__name__}.")
    model._check_open()
    return model
