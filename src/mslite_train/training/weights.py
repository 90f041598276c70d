"""Weights as safetensors, under the names and in the layout of `get_weights`."""

from __future__ import annotations

import json
from dataclasses import asdict

from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.files import PathLike, path_of
from mslite_train.frontends.source import RESTORED
from mslite_train.msfile.manifest import Legend, legend_from
from mslite_train.runtime import legends, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import checkpoint, tensor_files

_LEGEND, _PART = "mslite-train legend", "mslite-train part"


def save_weights(trainer: Trainer, path: PathLike, *, trainable: bool) -> None:
    with trainer.held(reads_base=False):
        names, legend = (
            weights.changing_names(trainer) if trainable else weights.names_of(trainer),
            trainer.manifest.legend,
        )
        metadata = {_PART: "trainable"} if trainable else {}
        metadata |= {} if legend == Legend() else {_LEGEND: json.dumps(asdict(legend))}
        tensor_files.write(path_of(path), {name: weights.view_of(trainer, name) for name in names}, metadata)


def _check_names(trainer: Trainer, found: set[str], *, partial: bool) -> None:
    """Files of earlier releases lack restored biases, and some parameters of one value that passed for literals."""
    wanted = weights.changing_names(trainer) if partial else weights.names_of(trainer)
    missing = sorted(name for name in set(wanted) - found if not name.endswith(RESTORED))
    if all(weights.view_of(trainer, name).size == 1 and not name.endswith(("weight", "bias")) for name in missing):
        missing = []
    extra = sorted(found - trainer.manifest.constants.keys())
    faults = [f"it lacks {listing(missing)}"] if missing else []
    faults += [f"it has {listing(extra)}, which the model has not"] if extra else []
    if faults:
        raise ValueError(f"{', and '.join(faults)}. To load a part, pass those arrays to set_weights")


def load_weights(trainer: Trainer, path: PathLike) -> None:
    name = path_of(path)
    with trainer.held(), open(name, "rb") as stream:
        try:
            file = tensor_files.TensorFile(stream)
            if file.metadata.get("format") != checkpoint.FORMAT:
                stored = (name for name in file.shapes if not weights.is_batch_counter(name))
                names = weights.present_names(stored, trainer.manifest.constants)
                _check_names(trainer, set(names.values()), partial=_PART in file.metadata)
                legend = legend_from(json.loads(file.metadata.get(_LEGEND, "{}")))
                weights.set_weights(trainer, {now: file.read(old) for old, now in names.items()}, strict=True)
                legends.adopt(trainer, legend)
                return
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} cannot be loaded as safetensors weights: {str(error).rstrip('.')}.") from None
        with checkpoint.opened(name, trainer) as saved:
            saved.restore_weights()
