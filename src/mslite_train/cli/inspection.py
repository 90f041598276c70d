"""`mslite-train inspect`: collects facts about a .ms model in a dict, and prints that as JSON or as tables."""

from __future__ import annotations

import argparse
import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import common
from mslite_train.formats.msfile import load
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import TensorInfo
from mslite_train.runtime.trainer import Trainer

_WEIGHT_GROUPS = ("trainable", "frozen", "statistics")
# A loss that is not listed here is shown under its own name.
_LOSS_DESCRIPTIONS = {
    "cross_entropy": "cross-entropy, class indices",
    "binary_cross_entropy": "binary cross-entropy",
    "mse": "squared error",
    "l1": "absolute error",
}


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "inspect", _inspect)
    common.add_model_arguments(parser)
    common.add_json_flag(parser)


def _describe_tensors(infos: Iterable[TensorInfo]) -> list[dict[str, Any]]:
    return [{"name": info.name, "shape": list(info.shape), "dtype": str(info.dtype)} for info in infos]


def _describe_loss(trainer: Trainer) -> dict[str, Any]:
    """Return the kind of the loss, and the operators between the predictions and it."""
    from mslite_train.runtime.loss_function import LossFunction
    from mslite_train.training.evaluation import model_loss_of

    file = trainer.file
    # With a fallback function, which is never called, a loss that is not recognized gives None and not an error.
    loss_function = model_loss_of(trainer, lambda labels, outputs: 0)
    forward_outputs = {node.outputs for node in file.roles.forward}
    operators = [node.op for node in file.graph.ancestors([file.roles.loss]) if node.outputs not in forward_outputs]
    if file.manifest.terms:
        kind = " + ".join(_LOSS_DESCRIPTIONS.get(term.kind, term.kind) for term in file.manifest.terms)
        return {"kind": kind, "operators": list(dict.fromkeys(operators))}
    # A file from elsewhere does not state its loss, so every node is shown.
    kind = loss_function.name if isinstance(loss_function, LossFunction) else "not recognised"
    return {"kind": kind, "operators": operators}


def _group_weights(trainer: Trainer) -> dict[str, list[TensorInfo]]:
    statistics = weights.names_of(trainer, "statistic")
    groups: dict[str, list[TensorInfo]] = {group: [] for group in _WEIGHT_GROUPS}
    for name in weights.names_of(trainer):
        stored_dtype = weights.stored_parts(trainer, name)[0].dtype
        info = TensorInfo(name, weights.shape_of(trainer, name), stored_dtype)
        if weights.is_trainable(trainer, name):
            groups["trainable"].append(info)
        elif name in statistics:
            groups["statistics"].append(info)
        else:
            groups["frozen"].append(info)
    return groups


def _describe_training(model: TrainModel) -> dict[str, Any]:
    trainer = trainer_of(model)
    optimizers = sorted({node.op for node in trainer.file.roles.optimizers})
    groups = _group_weights(trainer)
    return {
        "batch_size": model.batch_size,
        "loss": _describe_loss(trainer),
        "clip_norm": trainer.file.manifest.clip_norm,
        "optimizer": ", ".join(optimizers) if optimizers else "plain operators",
        "learning_rate": model.learning_rate if optimizers else None,
        **{group: _describe_tensors(infos) for group, infos in groups.items()},
        "parameters": {group: sum(math.prod(info.shape) for info in infos) for group, infos in groups.items()},
    }


def _inspect(options: argparse.Namespace) -> None:
    """Show a model's inputs, outputs, loss, optimizer, parameters and sizes."""
    with common.open_model(options) as model:
        graph, _ = load(options.model)
        report = {
            "kind": "training" if isinstance(model, TrainModel) else "inference",
            "file_bytes": os.path.getsize(options.model),
            "constant_bytes": sum(len(tensor.data or b"") for tensor in graph.tensors),
            "operators": dict(Counter(node.op for node in graph.nodes).most_common()),
            "inputs": _describe_tensors(model.inputs),
            "outputs": _describe_tensors(model.outputs),
            "class_names": model.class_names,
            "threshold": model.threshold,
        }
        if isinstance(model, TrainModel):
            report |= _describe_training(model)
    if options.json:
        common.print_json(report)
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    summary = [
        ("model", f"{report['kind']}, {sum(report['operators'].values())} nodes"),
        ("size", f"{report['file_bytes']:,} bytes, of which {report['constant_bytes']:,} are constants"),
    ]
    if report["kind"] == "training":
        summary += [
            ("batch size", report["batch_size"]),
            ("loss", f"{report['loss']['kind']} ({', '.join(report['loss']['operators'])})"),
            ("optimizer", report["optimizer"]),
            ("learning rate", report["learning_rate"]),
            ("parameters", ", ".join(f"{count:,} {group}" for group, count in report["parameters"].items())),
        ]
    for key in ("clip_norm", "class_names", "threshold"):
        if report.get(key):
            summary.append((key.replace("_", " "), report[key]))
    common.print_table(summary)
    for section in ("inputs", "outputs", *_WEIGHT_GROUPS):
        if report.get(section):
            print(f"\n{section}")
            rows = [(tensor["name"], tensor["dtype"], tensor["shape"]) for tensor in report[section]]
            common.print_table(rows, indent="  ")
