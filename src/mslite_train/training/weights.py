"""Weights as safetensors, under the names and in the layout of `get_weights`."""

from __future__ import annotations

from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.files import PathLike, path_of
from mslite_train.runtime.stepper import Stepper
from mslite_train.training import checkpoint, tensor_files


def save_weights(model: Stepper, path: PathLike) -> None:
    tensor_files.write(path_of(path), model.get_weights())


def _check_names(found: list[str], known: list[str]) -> None:
    missing, extra = sorted(set(known) - set(found)), sorted(set(found) - set(known))
    faults = [f"it lacks {listing(missing)}"] if missing else []
    faults += [f"it has {listing(extra)}, which the model has not"] if extra else []
    if faults:
        raise ValueError(f"{', and '.join(faults)}. To load a part, pass those arrays to set_weights")


def load_weights(model: Stepper, path: PathLike) -> None:
    name = path_of(path)
    with model._lock, open(name, "rb") as file:
        known = model._weight_names()
        try:
            found, metadata = tensor_files.read_header(file)
            if metadata.get("format") != checkpoint.FORMAT:
                _check_names(found, known)
                model.set_weights(tensor_files.read_tensors(file))
                return
        except ValueError as error:
            raise InputError(f"{name} cannot be loaded as safetensors weights: {str(error).rstrip('.')}.") from None
        checkpoint.restore_weights(model._trainer, checkpoint.read(name, checkpoint.model_id(model._trainer)))
