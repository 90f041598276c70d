"""`mslite-train inspect`."""

from __future__ import annotations

import argparse
import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli.common import Commands, add_command, add_json, add_model, open_either, print_json, print_table
from mslite_train.formats.msfile import load
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import TensorInfo
from mslite_train.runtime.trainer import Trainer

_GROUPS = ("trainable", "frozen", "statistics")
_KINDS = {
    "cross_entropy": "cross-entropy, class indices",
    "binary_cross_entropy": "binary cross-entropy",
    "mse": "squared error",
    "l1": "absolute error",
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "inspect", _inspect)
    add_model(parser)
    add_json(parser)


def _tensors(infos: Iterable[TensorInfo]) -> list[dict[str, Any]]:
    return [{"name": info.name, "shape": list(info.shape), "dtype": str(info.dtype)} for info in infos]


def _loss(trainer: Trainer) -> dict[str, Any]:
    from mslite_train.runtime.loss_function import LossFunction
    from mslite_train.training.evaluation import own_loss

    function = own_loss(trainer, lambda labels, outputs: 0)
    forward = {node.outputs for node in trainer.file.roles.forward}
    nodes = [node for node in trainer.file.graph.ancestors([trainer.file.roles.loss]) if node.outputs not in forward]
    kinds = " + ".join(_KINDS.get(term.kind, term.kind) for term in trainer.file.manifest.terms)
    kind = kinds or (function.name if isinstance(function, LossFunction) else "not recognised")
    return {
        "kind": kind,
        "operators": list(dict.fromkeys(node.op for node in nodes)) if kinds else [n.op for n in nodes],
    }


def _training(model: TrainModel) -> dict[str, Any]:
    trainer = trainer_of(model)
    roles, statistics = trainer.file.roles, weights.names_of(trainer, "statistic")
    groups: dict[str, list[TensorInfo]] = {group: [] for group in _GROUPS}
    for name in weights.names_of(trainer):
        group = "trainable" if weights.is_trainable(trainer, name) else "statistics" if name in statistics else "frozen"
        groups[group].append(
            TensorInfo(name, weights.shape_of(trainer, name), weights.stored_parts(trainer, name)[0].dtype)
        )
    return {
        "batch_size": model.batch_size,
        "loss": _loss(trainer),
        "clip_norm": trainer.file.manifest.clip_norm,
        "optimizer": ", ".join(sorted({node.op for node in roles.optimizers})) or "plain operators",
        "learning_rate": model.learning_rate if roles.optimizers else None,
        **{group: _tensors(infos) for group, infos in groups.items()},
        "parameters": {group: sum(math.prod(info.shape) for info in infos) for group, infos in groups.items()},
    }


def _inspect(options: argparse.Namespace) -> None:
    """Show a model's inputs, outputs, loss, optimizer, parameters and sizes."""
    with open_either(options) as model:
        graph = load(options.model)[0]
        report = {
            "kind": "training" if isinstance(model, TrainModel) else "inference",
            "file_bytes": os.path.getsize(options.model),
            "constant_bytes": sum(len(tensor.data or b"") for tensor in graph.tensors),
            "operators": dict(Counter(node.op for node in graph.nodes).most_common()),
            "inputs": _tensors(model.inputs),
            "outputs": _tensors(model.outputs),
            "class_names": model.class_names,
            **(_training(model) if isinstance(model, TrainModel) else {}),
        }
    if options.json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    facts = [
        ("model", f"{report['kind']}, {sum(report['operators'].values())} nodes"),
        ("size", f"{report['file_bytes']:,} bytes, of which {report['constant_bytes']:,} are constants"),
    ]
    if "loss" in report:
        facts += [
            ("batch size", report["batch_size"]),
            ("loss", f"{report['loss']['kind']} ({', '.join(report['loss']['operators'])})"),
            ("optimizer", report["optimizer"]),
            ("learning rate", report["learning_rate"]),
            ("parameters", ", ".join(f"{count:,} {group}" for group, count in report["parameters"].items())),
        ]
    print_table(
        facts + [(key.replace("_", " "), report[key]) for key in ("clip_norm", "class_names") if report.get(key)]
    )
    for section in ("inputs", "outputs", *_GROUPS):
        if report.get(section):
            print(f"\n{section}")
            print_table([(item["name"], item["dtype"], item["shape"]) for item in report[section]], "  ")
