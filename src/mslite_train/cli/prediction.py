"""`mslite-train predict`: runs a model on data files, and writes a row for each sample or the output arrays.

The rows are built as named fields, each an array with the samples on its first axis. A classifier's output becomes the
fields `prediction` and `probability`, and any other output is a field itself.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from mslite_train.api.model import Model
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import common, data_options, splits
from mslite_train.cli.samples import SampleReader, Samples
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import batch_first
from mslite_train.runtime.open_model import manifest_and_interface_of
from mslite_train.system.files import check_writable, csv_bytes, write_atomically

_ARRAY_SUFFIXES = (".npy", ".npz")
_SUFFIXES = (".csv", ".tsv", ".json", *_ARRAY_SUFFIXES)


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "predict", _predict)
    common.add_model_arguments(parser, any_source=True, weights=True, threads=True)
    data_options.add_arguments(parser, labelled=False)
    common.add_json_flag(parser)
    add = parser.add_argument
    add(
        "-o", "--output", metavar="FILE",
        help="write the predictions to a .csv, .tsv or .json file, or the model's outputs to a .npy or .npz file",
    )  # fmt: skip
    add("--probabilities", action="store_true", help="also give the probability of every class")
    add("--raw", action="store_true", help="give a classifier's outputs as they are, in place of classes")


def _predict(options: argparse.Namespace) -> None:
    """Print a model's classes or outputs for some data, as CSV."""
    suffix = _output_suffix(options)
    common.check_distinct_paths([options.output], [options.model, options.weights, *options.data])
    if options.output:
        check_writable(options.output)
    with common.open_model(options) as model:
        reader = SampleReader(options, model, labelled=False)
        data = reader.read(options.data, splits.FOR_TESTING)
        reader.check_options_were_used()
        if options.raw or suffix in _ARRAY_SUFFIXES:
            reader.classes.check_not_reordered()
        results = model.predict(*data.arrays)
        arrays = results if isinstance(results, tuple) else (results,)
        outputs = {info.name: array for info, array in zip(model.outputs, arrays, strict=True)}
        _, interface = manifest_and_interface_of(model)
        batch_axes = interface.output_batch_axes
        classifiers = _find_classifiers(model)
    if suffix in _ARRAY_SUFFIXES:
        content = _encode_arrays(outputs, suffix)
    else:
        fields = _output_fields(options, outputs, batch_axes, classifiers, reader.classes.names)
        fields = _with_extra_columns(fields, data)
        content = _encode_json(fields) if suffix == ".json" else _encode_table(fields, suffix)
    if options.output:
        write_atomically(options.output, [content])
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)


def _output_suffix(options: argparse.Namespace) -> str:
    """Return the suffix of the format to write, also if the result goes to stdout."""
    if not options.output:
        return ".json" if options.json else ".csv"
    allowed = (".json",) if options.json else _SUFFIXES
    suffix: str = os.path.splitext(options.output)[1].lower()
    if suffix not in allowed:
        raise InputError(f"--output must end in {', '.join(allowed)}.")
    return suffix


def _find_classifiers(model: TrainModel | Model) -> list[Classifier | None]:
    """Return how to read each output as class scores, with the batch axis first. Only a cross-entropy tells that."""
    from mslite_train.training.metrics import classifier_of, labelled_outputs_of

    manifest, interface = manifest_and_interface_of(model)
    classifiers = [classifier_of(manifest, interface, position) for position in range(len(model.outputs))]
    if isinstance(model, TrainModel) and not manifest.terms:  # A file from elsewhere is judged by its loss nodes.
        for pair in labelled_outputs_of(trainer_of(model).file):
            classifiers[pair.output] = pair.class_reader.classifier if pair.class_reader else None
    return classifiers


def _output_fields(
    options: argparse.Namespace,
    outputs: Mapping[str, Array],
    batch_axes: Sequence[int | None],
    classifiers: Sequence[Classifier | None],
    class_names: Mapping[str, Sequence[str]],
) -> dict[str, Array]:
    fields: dict[str, Array] = {}
    for (output, array), batch_axis, classifier in zip(outputs.items(), batch_axes, classifiers, strict=True):
        scores = np.atleast_1d(batch_first(array, batch_axis))
        names = class_names.get(output, ())
        has_score_per_name = names and scores.ndim > 1 and scores.shape[-1] == len(names)
        if options.raw or not (classifier or has_score_per_name):
            fields[output] = scores
            continue
        if not np.isfinite(scores).all():
            raise InputError(
                f"The output {output!r} has NaN or infinite scores, which name no class. See them with --raw."
            )
        class_fields = _class_fields(scores.astype(float), classifier, names, all_probabilities=options.probabilities)
        prefix = f"{output}_" if len(outputs) > 1 else ""
        fields |= {prefix + name: values for name, values in class_fields.items()}
    return {name: _shorten_floats(values) for name, values in fields.items()}


def _class_fields(
    scores: Array, classifier: Classifier | None, names: Sequence[str], *, all_probabilities: bool
) -> dict[str, Array]:
    """Return the fields for an output that has classes. Without `classifier`, its scores give no probabilities."""
    from mslite_train.training.metrics import probabilities_of

    if classifier is None:
        return {"prediction": np.array(names, object)[scores.argmax(-1)]}
    probabilities = probabilities_of(scores, classifier)
    labels = np.array(names or range(probabilities.shape[-1]), object)
    per_class = {f"probability_{label}": probabilities[..., number] for number, label in enumerate(labels)}
    is_multi_label = classifier.axis is None and scores.ndim > 1 and scores.shape[-1] != 1
    if is_multi_label:
        return per_class  # Any number of its classes may apply, so there is no one prediction.
    fields = {"prediction": labels[probabilities.argmax(-1)], "probability": probabilities.max(-1)}
    return fields | per_class if all_probabilities else fields


def _shorten_floats(array: Array) -> Array:
    """Round floats so that they print with the fewest digits that still tell one float32 from the next."""
    return array.astype(np.float32).astype(str).astype(float) if array.dtype.kind == "f" else array


def _with_extra_columns(fields: dict[str, Array], data: Samples) -> dict[str, Array]:
    """Put the file names, or the table's columns that the model does not read, before the fields."""
    lengths = {len(values) for values in fields.values()} | {len(texts) for _, texts in data.extra_columns}
    if len(lengths) > 1 or 0 in lengths:
        raise InputError("There are no samples, or the outputs have no row for each. Write them with -o FILE.npz.")
    extra_fields: dict[str, Array] = {}
    for name, texts in data.extra_columns:
        while name in fields or name in extra_fields:
            name += "_"
        extra_fields[name] = np.array(texts, object)
    return extra_fields | fields


def _encode_json(fields: dict[str, Array]) -> bytes:
    rows = zip(*(values.tolist() for values in fields.values()), strict=True)
    records = [dict(zip(fields, row, strict=True)) for row in rows]
    return (json.dumps(common.json_safe(records), indent=2) + "\n").encode()


def _encode_table(fields: dict[str, Array], suffix: str) -> bytes:
    """A field with several values for each sample gets a column for each, with its index in the name, as in box_0_3."""
    header = []
    for name, values in fields.items():
        indices = list(np.ndindex(values.shape[1:]))
        if len(indices) == 1:
            header.append(name)
        else:
            header += ["_".join(str(part) for part in (name, *index)) for index in indices]
    columns = [values.reshape(len(values), -1).astype(object) for values in fields.values()]
    return csv_bytes([header, *np.hstack(columns).tolist()], "\t" if suffix == ".tsv" else ",")


def _encode_arrays(outputs: dict[str, Array], suffix: str) -> bytes:
    if suffix == ".npy" and len(outputs) > 1:
        raise InputError(f"A .npy file holds one array, and the model has {len(outputs)} outputs. Write a .npz file.")
    with io.BytesIO() as file:
        if suffix == ".npy":
            (array,) = outputs.values()
            np.save(file, array)
        else:  # np.savez would take an output that is called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        return file.getvalue()
