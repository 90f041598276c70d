"""The report that `mslite-train fit` ends with: how the model and its export do on the held-out samples."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mslite_train.api.exporting import exportable_of
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import format_items
from mslite_train.cli import common, confusions
from mslite_train.cli.fit_export import FitExport
from mslite_train.errors import Error, InputError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import batch_first
from mslite_train.training.batching.data import Arrays
from mslite_train.training.batching.feeds import in_model_layout
from mslite_train.training.epoch_outputs import EpochOutputs
from mslite_train.training.metrics import (
    CONFUSION_MATRIX,
    MAX_CONFUSION_CLASSES,
    BuiltIn,
    LabelledOutput,
    labelled_outputs_of,
)

Report: TypeAlias = dict[str, Any]  # As --json prints it. With several outputs, a score's key starts with its output.
_Predict: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]  # From the model's features to its outputs.

_LEARNED_ACCURACY = 0.5


def _reported_outputs(model: TrainModel) -> Iterator[tuple[LabelledOutput, tuple[str, ...]]]:
    """Yield each output that has one class or a row of numbers for each sample, with its metrics."""
    file = trainer_of(model).file
    for pair in labelled_outputs_of(file):
        output = file.interface.outputs[pair.output]
        if len(output.shape) > 2 or output.shape[:1] != (model.batch_size,):
            continue
        if not pair.class_reader:
            if not pair.has_custom_loss:
                yield pair, ("mae", "rmse")
            continue
        is_multi_label = pair.class_reader.classifier.axis is None and math.prod(output.shape[1:]) > 1
        has_matrix = not is_multi_label and class_count(file.manifest, output) <= MAX_CONFUSION_CLASSES
        yield pair, ("accuracy", CONFUSION_MATRIX) if has_matrix else ("accuracy",)


def _as_list(outputs: Array | tuple[Array, ...]) -> list[Array]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _score(model: TrainModel, held_out: Arrays, predict: _Predict) -> Report:
    """Return the scores of those predictions. They are read as the model's own outputs are."""
    interface = trainer_of(model).file.interface
    if model.threshold is not None:
        batches = (in_model_layout(held_out.feeds, batch.arrays) for batch in held_out.batches())
        anomaly_scores = np.concatenate([predict(inputs[: len(interface.inputs)])[0] for inputs in batches])
        return {"false_alarms": float(np.mean(anomaly_scores > model.threshold))}
    metrics = {pair.prefix + kind: BuiltIn(kind, pair) for pair, kinds in _reported_outputs(model) for kind in kinds}
    if not metrics:
        return {}
    label_positions = [index for index in range(len(interface.inputs)) if index not in interface.feature_positions]
    collected = EpochOutputs(interface, metrics)
    for batch in held_out.batches():
        inputs = in_model_layout(held_out.feeds, batch.arrays)
        outputs = predict([inputs[position] for position in interface.feature_positions])
        outputs = list(map(batch_first, outputs, interface.output_batch_axes))
        collected.add_batch([batch.arrays[position] for position in label_positions], outputs)
    scores: Report = collected.measure()
    for pair, kinds in _reported_outputs(model):
        if CONFUSION_MATRIX in kinds:
            scores[f"{pair.prefix}class_accuracy"] = confusions.class_accuracies(scores[pair.prefix + CONFUSION_MATRIX])
    return scores


def _score_export(model: TrainModel, held_out: Arrays, export: FitExport, threads: int | None) -> Report:
    if export.why_not_comparable:
        raise InputError(export.why_not_comparable)
    interface = trainer_of(model).file.interface
    input_names = [interface.inputs[position].name for position in interface.feature_positions]
    with exportable_of(model) as exportable:
        exportable.release_memory()  # The export runs in its place.
    with export.open(threads) as exported:
        names = [output.name for output in exported.outputs]
        wanted = [output.name for output in model.outputs] if len(names) > 1 else names
        if len(exported.inputs) != len(input_names) or not set(names) >= set(wanted):
            raise InputError("it has other inputs or outputs than the model")

        def predict(features: Sequence[Array]) -> list[Array]:
            outputs = _as_list(exported.predict(*export.as_its_inputs(input_names, features)))
            return [outputs[names.index(name)] for name in wanted]

        return _score(model, held_out, predict)


def _describe_export(
    options: argparse.Namespace, model: TrainModel, held_out: Arrays | None, export: FitExport
) -> Report:
    """The files are written by now, so what cannot be measured is said to be so, and is no failure of the command."""
    report: Report = {"path": export.path, "format": export.format, "precision": export.precision or None}
    report["widened"] = export.widened
    if not os.path.isfile(export.path):
        return report | {"not_measured": "it is no regular file"}
    try:
        report |= export.memory(model)._asdict()
        if held_out and (model.threshold is not None or any(_reported_outputs(model))):
            report |= _score_export(model, held_out, export, options.threads)
    except (Error, MemoryError) as error:
        report["not_measured"] = str(error).rstrip(".") or "there is too little memory"
    return report


def _origin_of_held_out(options: argparse.Namespace) -> str:
    if options.validation_split:
        return f"held out of {' and '.join(options.data)}"
    return f"of {' and '.join(options.validation)}" if options.validation else f"set aside in {options.data[0]}"


def score_model(model: TrainModel, samples: Arrays) -> Report:
    """Return the model's scores on those samples, with the names of its classes."""
    scores = _score(model, samples, lambda features: _as_list(model.predict(*features)))
    class_names = trainer_of(model).file.manifest.metadata.class_names
    for pair, kinds in _reported_outputs(model):
        if CONFUSION_MATRIX in kinds:
            names = class_names.get(model.outputs[pair.output].name, ())
            scores[f"{pair.prefix}class_names"] = confusions.names_for(scores[pair.prefix + CONFUSION_MATRIX], names)
    return scores


def measure(
    options: argparse.Namespace, model: TrainModel, held_out: Arrays | None, export: FitExport | None
) -> Report:
    """Return the report, which is empty without held-out samples and without an export."""
    report: Report = {}
    if held_out:
        report["held_out"] = {"samples": len(held_out.indices), "origin": _origin_of_held_out(options)}
        if model.threshold is not None:
            report["threshold"] = model.threshold
        report |= score_model(model, held_out)
    if export:
        report["export"] = _describe_export(options, model, held_out, export)
    return report


def _format_bytes(count: int) -> str:
    if count < 2**10:
        return f"{count} bytes"
    return f"{count / 2**20:.2f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _format_scores(scores: Report) -> str:
    texts = []
    for name, value in scores.items():
        if isinstance(value, float):
            texts.append(
                f"{name} {value:.1%}" if name.endswith(("accuracy", "false_alarms")) else f"{name} {value:.4g}"
            )
    return ", ".join(texts)


def _print_held_out(report: Report, *, chose_epoch: bool) -> None:
    held_out, exported = report["held_out"], report.get("export", {})
    role = "did not train in this run, but chose its best epoch" if chose_epoch else "did not train in this run"
    if "threshold" in report:
        role = "did not train in this run, but set the threshold above which a score is an anomaly"
    print(f"\nOn {held_out['samples']} samples {held_out['origin']}, which {role}: {_format_scores(report)}")
    for key, matrix in report.items():
        if isinstance(matrix, np.ndarray):
            prefix = key.removesuffix(CONFUSION_MATRIX)
            if prefix:
                print(f"\nThe output {prefix[:-1]!r}:")
            confusions.print_classes(report[f"{prefix}class_names"], matrix, exported.get(key))


def _print_trained(scores: Report) -> None:
    """One epoch on a day's few samples may be too short to teach a class, and without validation nothing shows that."""
    print(f"\nOn the samples that trained, those of the memory too, which is no test: {_format_scores(scores)}")
    accuracies = zip(scores.get("class_names", ()), scores.get("class_accuracy", ()), strict=True)
    if unlearned := [name for name, accuracy in accuracies if accuracy < _LEARNED_ACCURACY]:
        print(f"Most samples of {format_items(unlearned)} are still taken for another class. Train with more --epochs.")


def _print_export(exported: Report) -> None:
    print(f"\nThe export {exported['path']}:")
    rows = []
    if "size_bytes" in exported:
        size, ram = _format_bytes(exported["size_bytes"]), _format_bytes(exported["ram_bytes"])
        if exported["format"] == "c":
            rows += [("size", f"{size} of constants in flash, besides the code"), ("RAM", f"{ram}, besides the stack")]
        else:
            tensors = "its tensors" if exported["format"] == "tflite" else "a sample's tensors as float32"
            rows += [("size", size), ("RAM", f"about {ram} for {tensors}, besides the runtime")]
    if scores := _format_scores(exported):
        rows.append(("held out", f"{exported['precision'] or ''} {scores}, on the same samples".lstrip()))
    if exported["widened"]:
        rows.append(("layers", f"{len(exported['widened'])} have more bits than {exported['precision']}"))
    if "not_measured" in exported:
        rows.append(("not measured", exported["not_measured"]))
    common.print_table(rows, indent="  ")


def print_report(report: Report, *, chose_epoch: bool) -> None:
    if _format_scores(report):
        _print_held_out(report, chose_epoch=chose_epoch)
    if _format_scores(report.get("trained", {})):
        _print_trained(report["trained"])
    if "export" in report:
        _print_export(report["export"])
        if "held_out" not in report:
            print("No samples were held out, so its accuracy was not measured.")
