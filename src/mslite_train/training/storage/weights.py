"""`TrainModel.save_weights` and `load_weights`: safetensors files with the names and layouts of `get_weights`."""

from __future__ import annotations

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.errors import InputError, python_only
from mslite_train.formats import tensor_files
from mslite_train.formats.checkpoint.base_record import BASE_KEY
from mslite_train.formats.checkpoint.file import is_checkpoint
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import class_names, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import PathLike, format_of, path_of
from mslite_train.training.storage import checkpoint, migration, weight_metadata
from mslite_train.training.storage.replaced_heads import forget_names_of_replaced_heads

_PART_KEY = "mslite-train part"  # A file has this in its metadata if it holds only what training changes.


def save_weights(trainer: Trainer, path: PathLike, *, trainable: bool) -> None:
    format_of(path, ["safetensors"], "a file of weights")  # This refuses the suffix of another format.
    with trainer.locked(reads_base=False):
        weights.check_finite_weights(trainer)
        names = weights.changing_names(trainer) if trainable else weights.names_of(trainer)
        metadata = weight_metadata.encode_header(trainer, set(names))
        if trainable:
            metadata[_PART_KEY] = "trainable"
        tensor_files.write(path_of(path), {name: weights.lazy_view_of(trainer, name) for name in names}, metadata)


def load_weights(trainer: Trainer, path: PathLike) -> None:
    """Set the weights from a safetensors file of weights, or from a checkpoint."""
    filename = path_of(path)
    with trainer.locked(reads_weights=False), open(filename, "rb") as stream:
        try:
            file = TensorFile(stream)
            if not is_checkpoint(file):
                _load_weight_file(trainer, file)
                return
        except (ValueError, RecursionError) as error:
            raise InputError(f"{filename} cannot be loaded as safetensors weights: {str(error).rstrip('.')}.") from None
        with checkpoint.open_checkpoint(filename, trainer) as saved:
            saved.restore_weights()


def _load_weight_file(trainer: Trainer, file: TensorFile) -> None:
    """Set the weights, or raise ValueError with a clause and change nothing."""
    stored_names = [name for name in file.shapes if not weights.is_batch_counter(name)]
    current_names = weights.match_stored_names(stored_names, trainer.file.manifest.constants)
    _check_names(trainer, set(current_names.values()), file)
    header = weight_metadata.decode_header(trainer, file.metadata)
    tensors = {name: file.read(stored) for stored, name in current_names.items()}
    # A file from elsewhere could not have said what its classes are called, so it leaves the model's names alone.
    changed_names = []
    if BASE_KEY in file.metadata and trainer.file.manifest.metadata.class_names:
        changed_names = [name for name in tensors if not np.array_equal(weights.view_of(trainer, name), tensors[name])]
    weights.set_weights(trainer, header.buffers | tensors, strict=True)
    if changed_names:
        forget_names_of_replaced_heads(trainer, changed_names)
    class_names.adopt_metadata(trainer, header.metadata)


def _check_names(trainer: Trainer, names_in_file: set[str], file: TensorFile) -> None:
    required = weights.changing_names(trainer) if _PART_KEY in file.metadata else weights.names_of(trainer)
    missing = sorted(set(required) - names_in_file)
    if BASE_KEY not in file.metadata:  # An earlier release may have written it, which knew fewer weights.
        missing = [name for name in missing if not migration.may_be_new(trainer.file.manifest, name)]
        if all(_is_scalar_parameter(trainer, name) for name in missing):
            missing = []
    unknown = sorted(names_in_file - trainer.file.manifest.constants.keys())
    faults = []
    if missing:
        faults.append(f"it lacks {format_items(missing)}")
    if unknown:
        faults.append(f"it has {format_items(unknown)}, which the model has not")
    if faults:
        raise ValueError(", and ".join(faults) + python_only(". To load a part, pass those arrays to set_weights"))


def _is_scalar_parameter(trainer: Trainer, name: str) -> bool:
    """Whether it has one value and is no layer's weight or bias. The first release took those for literals."""
    return weights.view_of(trainer, name).size == 1 and not name.endswith(("weight", "bias"))
