"""`mslite-train predict`: runs a model on data files, and writes a row for each sample or the output arrays.

The rows are built as named fields, each an array with the samples on its first axis. A classifier's output becomes the
fields `prediction` and `probability`, and any other output is a field itself. An anomaly score gets a `verdict` too.
The rows are written as the batches run.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from mslite_train.api.model import Model
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import common, data_options
from mslite_train.cli.samples import SampleReader
from mslite_train.data import splits
from mslite_train.data.dataset import Samples
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.formats.pieces import Piece, chunks_of, piece_of, zip_archive
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import batch_restored
from mslite_train.runtime.open_model import manifest_and_interface_of, prediction_of
from mslite_train.runtime.prediction import Part
from mslite_train.system import mapped
from mslite_train.system.files import Bytes, check_writable, csv_bytes, write_atomically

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
        for array in data.arrays:
            mapped.release_as_read(array)
        names = [info.name for info in model.outputs]
        classifiers = _find_classifiers(model)

        def fields_of(part: Part) -> dict[str, Array]:
            outputs = dict(zip(names, part.outputs, strict=True))
            fields = _output_fields(options, outputs, classifiers, reader.classes.names)
            if model.threshold is not None and not options.raw:
                fields["verdict"] = _verdicts(part.outputs[0], model.threshold)
            return _with_extra_columns(fields, data, part.samples)

        with prediction_of(model, data.arrays) as prediction:
            if suffix in _ARRAY_SUFFIXES:
                arrays = map(batch_restored, prediction.joined(), prediction.batch_axes)
                chunks = _encode_arrays(dict(zip(names, arrays, strict=True)), suffix)
            elif suffix == ".json":
                chunks = _encode_json(map(fields_of, prediction.parts()))
            else:
                chunks = _encode_table(map(fields_of, prediction.parts()), suffix)
            if options.output:
                write_atomically(options.output, chunks)
            else:
                sys.stdout.flush()
                sys.stdout.buffer.writelines(chunks)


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
    classifiers: Sequence[Classifier | None],
    class_names: Mapping[str, Sequence[str]],
) -> dict[str, Array]:
    fields: dict[str, Array] = {}
    for (output, array), classifier in zip(outputs.items(), classifiers, strict=True):
        scores = np.atleast_1d(array)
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
    # Any number of a multi-label output's classes may apply, so there is no one prediction.
    is_multi_label = classifier.axis is None and scores.ndim > 1 and scores.shape[-1] != 1
    fields = {}
    if not is_multi_label:
        fields = {"prediction": labels[probabilities.argmax(-1)], "probability": probabilities.max(-1)}
    if is_multi_label or all_probabilities:
        fields |= {f"probability_{label}": probabilities[..., number] for number, label in enumerate(labels)}
    return fields


def _verdicts(scores: Array, threshold: float) -> Array:
    """Return "normal" or "anomaly" for each sample. A score that has overflowed to NaN is not normal."""
    return np.where(scores.ravel() <= threshold, "normal", "anomaly").astype(object)


def _shorten_floats(array: Array) -> Array:
    """Round floats so that they print with the fewest digits that still tell one float32 from the next."""
    return array.astype(np.float32).astype(str).astype(float) if array.dtype.kind == "f" else array


def _with_extra_columns(fields: dict[str, Array], data: Samples, samples: range) -> dict[str, Array]:
    """Put the file names, or the table's columns that the model does not read, before the fields."""
    columns = [(name, texts[samples.start : samples.stop]) for name, texts in data.extra_columns]
    lengths = {len(values) for values in fields.values()} | {len(texts) for _, texts in columns}
    if len(lengths) > 1 or 0 in lengths:
        raise InputError("There are no samples, or the outputs have no row for each. Write them with -o FILE.npz.")
    extra_fields: dict[str, Array] = {}
    for name, texts in columns:
        while name in fields or name in extra_fields:
            name += "_"
        extra_fields[name] = np.array(texts, object)
    return extra_fields | fields


def _encode_json(parts: Iterable[dict[str, Array]]) -> Iterator[Bytes]:
    for number, fields in enumerate(parts):
        rows = zip(*(values.tolist() for values in fields.values()), strict=True)
        records = [dict(zip(fields, row, strict=True)) for row in rows]
        items = json.dumps(common.json_safe(records), indent=2).removeprefix("[").removesuffix("\n]")
        yield (("," if number else "[") + items).encode()
    yield b"\n]\n"


def _encode_table(parts: Iterable[dict[str, Array]], suffix: str) -> Iterator[Bytes]:
    delimiter = "\t" if suffix == ".tsv" else ","
    for number, fields in enumerate(parts):
        if number == 0:
            yield csv_bytes([_header(fields)], delimiter)
        columns = [values.reshape(len(values), -1).astype(object) for values in fields.values()]
        yield csv_bytes(np.hstack(columns).tolist(), delimiter)


def _header(fields: dict[str, Array]) -> list[str]:
    """A field with several values for each sample gets a column for each, with its index in the name, as in box_0_3."""
    header = []
    for name, values in fields.items():
        indices = list(np.ndindex(values.shape[1:]))
        if len(indices) == 1:
            header.append(name)
        else:
            header += ["_".join(str(part) for part in (name, *index)) for index in indices]
    return header


def _encode_arrays(outputs: dict[str, Array], suffix: str) -> Iterator[Bytes]:
    if suffix == ".npz":
        return chunks_of(zip_archive({f"{name}.npy": _npy_file(array) for name, array in outputs.items()}))
    if len(outputs) > 1:
        raise InputError(f"A .npy file holds one array, and the model has {len(outputs)} outputs. Write a .npz file.")
    return chunks_of(_npy_file(*outputs.values()))


def _npy_file(array: Array) -> list[Piece]:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    )
    return [header.getvalue(), piece_of(array)]
