"""`mslite-train predict`."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import zipfile
from collections.abc import Sequence

import numpy as np

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import common, samples, splits
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.base import facts_of
from mslite_train.runtime.interface import batch_first
from mslite_train.runtime.model import Model
from mslite_train.system.files import check_writable, csv_bytes, write_atomically

_SUFFIXES = (".csv", ".tsv", ".json", ".npy", ".npz")


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "predict", _predict)
    common.add_model(parser, weights=True, threads=True)
    samples.add_options(parser, labelled=False)
    common.add_json(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write .csv, .tsv or .json, or the outputs as .npy or .npz"
    )
    parser.add_argument("--probabilities", action="store_true", help="give that of every class too")
    parser.add_argument("--raw", action="store_true", help="give a classifier's outputs, and not its classes")


def classifiers_of(model: TrainModel | Model) -> list[Classifier | None]:
    """For each output with its rows first. Only a cross-entropy says what the scores mean."""
    from mslite_train.training.metrics import classifier_of, pairs_of

    manifest, interface = facts_of(model)
    found = [classifier_of(manifest, interface, at) for at in range(len(model.outputs))]
    if isinstance(model, TrainModel) and not manifest.terms:
        for pair in pairs_of(trainer_of(model)):
            found[pair.output] = pair.judge.classifier if pair.judge else None
    return found


def _fields(scores: Array, classifier: Classifier | None, names: Sequence[str], every: bool) -> dict[str, Array]:
    """What is said of one output that has classes."""
    from mslite_train.training.metrics import probabilities_of

    chances = probabilities_of(scores, classifier) if classifier else scores
    labels = np.array(names or range(chances.shape[-1]), object)
    each = {f"probability_{label}": chances[..., at] for at, label in enumerate(labels)} if classifier else {}
    if classifier and classifier.axis is None and scores.shape[1:][-1:] not in ((), (1,)):
        return each  # Any number of its classes may apply.
    best = {"probability": chances.max(-1)} if classifier else {}
    return {"prediction": labels[chances.argmax(-1)], **best, **(each if every else {})}


def _plain(array: Array) -> Array:
    """Numbers get the fewest digits that tell one float32 from the next."""
    return array.astype(np.float32).astype(str).astype(float) if array.dtype.kind == "f" else array


def _as_table(fields: dict[str, Array], delimiter: str) -> bytes:
    header = [
        "_".join(map(str, (name, *place))) if array[0].size > 1 else name
        for name, array in ((name, array.reshape(*array.shape, 1)) for name, array in fields.items())
        for place in np.ndindex(array.shape[1:-1])
    ]
    columns = [array.reshape(len(array), -1).astype(object) for array in fields.values()]
    return csv_bytes([header, *np.hstack(columns).tolist()], delimiter)


def _as_arrays(outputs: dict[str, Array], suffix: str) -> bytes:
    if suffix == ".npy" and len(outputs) > 1:
        raise InputError(f"A .npy file holds one array, and the model has {len(outputs)} outputs. Write a .npz file.")
    with io.BytesIO() as file:
        if suffix == ".npy":
            np.save(file, next(iter(outputs.values())))
        else:  # np.savez would take an output that is called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        return file.getvalue()


def _predict(options: argparse.Namespace) -> None:
    """Print a model's classes or outputs for some data, as CSV."""
    suffix = os.path.splitext(options.output)[1].lower() if options.output else ".json" if options.json else ".csv"
    if suffix not in _SUFFIXES or (options.json and suffix != ".json"):
        raise InputError(f"--output must end in {'.json' if options.json else ', '.join(_SUFFIXES)}.")
    common.check_distinct([options.output], [options.model, options.weights, *options.data])
    if options.output:
        check_writable(options.output)
    with common.open_either(options) as model:
        reader = samples.Reader(options, model, labelled=False)
        data = reader.read(options.data, splits.FOR_TESTING)
        reader.check_options_were_used()
        if options.raw or suffix in (".npy", ".npz"):
            reader.check_keeps_the_order()
        results, axes = model.predict(*data.arrays), facts_of(model)[1].output_axes
        arrays = results if isinstance(results, tuple) else (results,)
        outputs = {info.name: array for info, array in zip(model.outputs, arrays, strict=True)}
        classifiers = classifiers_of(model)
    if suffix in (".npy", ".npz"):
        write_atomically(options.output, [_as_arrays(outputs, suffix)])
        return
    fields: dict[str, Array] = {}
    for (name, array), axis, classifier in zip(outputs.items(), axes, classifiers, strict=True):
        scores, names = np.atleast_1d(batch_first(array, axis)), reader.metadata.class_names.get(name, ())
        if options.raw or not (classifier or (names and scores.shape[1:][-1:] == (len(names),))):
            fields[name] = scores
        elif not np.isfinite(scores).all():
            raise InputError(
                f"The output {name!r} has NaN or infinite scores, which name no class. See them with --raw."
            )
        else:
            found = _fields(scores.astype(float), classifier, names, options.probabilities)
            fields |= {f"{name}_" * (len(outputs) > 1) + key: value for key, value in found.items()}
    fields = _with_notes({name: _plain(array) for name, array in fields.items()}, data)
    if suffix == ".json":
        rows = zip(*(array.tolist() for array in fields.values()), strict=True)
        text = json.dumps([common.strict(dict(zip(fields, row, strict=True))) for row in rows], indent=2)
        content = f"{text}\n".encode()
    else:
        content = _as_table(fields, "\t" if suffix == ".tsv" else ",")
    if options.output:
        write_atomically(options.output, [content])
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)


def _with_notes(fields: dict[str, Array], data: samples.Samples) -> dict[str, Array]:
    """File names, and the columns that the model does not read, come first."""
    counts = {len(column) for column in (*fields.values(), *(column for _, column in data.notes))}
    if len(counts) > 1 or not min(counts):
        raise InputError("There are no samples, or the outputs have no row for each. Write them with -o FILE.npz.")
    notes: dict[str, Array] = {}
    for name, column in data.notes:
        while name in fields or name in notes:
            name += "_"
        notes[name] = np.array(column, object)
    return notes | fields
