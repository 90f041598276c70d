"""Weights as safetensors, under the names and in the layout of `get_weights`."""

from __future__ import annotations

import numpy as np

from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.formats import tensor_files
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import class_names, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import PathLike, format_of, path_of
from mslite_train.training import bases, checkpoint, old_state, weight_metadata
from mslite_train.training.replaced_heads import forget_names_of_replaced_heads

_PART = "mslite-train part"


def save_weights(trainer: Trainer, path: PathLike, *, trainable: bool) -> None:
    format_of(path, ["safetensors"], "a file of weights")
    with trainer.locked(reads_base=False):
        weights.check_finite_weights(trainer)
        names = weights.changing_names(trainer) if trainable else weights.names_of(trainer)
        metadata = weight_metadata.metadata_for(trainer, set(names))
        if trainable:
            metadata[_PART] = "trainable"
        tensor_files.write(path_of(path), {name: weights.view_of(trainer, name) for name in names}, metadata)


def _check_names(trainer: Trainer, found: set[str], file: TensorFile) -> None:
    wanted = weights.changing_names(trainer) if _PART in file.metadata else weights.names_of(trainer)
    missing = sorted(set(wanted) - found)
    if bases.KEY not in file.metadata:
        missing = _missing_from_an_old_file(trainer, missing)
    extra = sorted(found - trainer.file.manifest.constants.keys())
    faults = [f"it lacks {listing(missing)}"] if missing else []
    faults += [f"it has {listing(extra)}, which the model has not"] if extra else []
    if faults:
        raise ValueError(f"{', and '.join(faults)}. To load a part, pass those arrays to set_weights")


def _missing_from_an_old_file(trainer: Trainer, missing: list[str]) -> list[str]:
    """The first release also took some parameters of one value for literals."""
    missing = [name for name in missing if not old_state.could_be_missing(trainer, name)]
    were_literals = (weights.view_of(trainer, n).size == 1 and not n.endswith(("weight", "bias")) for n in missing)
    return [] if all(were_literals) else missing


def _load(trainer: Trainer, file: TensorFile) -> None:
    stored = (name for name in file.shapes if not weights.is_batch_counter(name))
    names = weights.present_names(stored, trainer.file.manifest.constants)
    _check_names(trainer, set(names.values()), file)
    header = weight_metadata.checked_metadata(trainer, file.metadata)
    tensors = {now: file.read(old) for old, now in names.items()}
    changed = [name for name, array in tensors.items() if not np.array_equal(weights.view_of(trainer, name), array)]
    weights.set_weights(trainer, header.buffers | tensors, strict=True)
    if bases.KEY in file.metadata:  # Other files could not have said what their classes are called.
        forget_names_of_replaced_heads(trainer, changed)
    class_names.adopt(trainer, header.metadata)


def load_weights(trainer: Trainer, path: PathLike) -> None:
    name = path_of(path)
    with trainer.locked(reads_weights=False), open(name, "rb") as stream:
        try:
            file = TensorFile(stream)
            if file.metadata.get("format") != checkpoint.FORMAT:
                _load(trainer, file)
                return
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} cannot be loaded as safetensors weights: {str(error).rstrip('.')}.") from None
        with checkpoint.opened(name, trainer) as saved:
            saved.restore_weights()
