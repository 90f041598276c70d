"""How a training file trains: the choices of `make_trainable`, which its nodes carry out but do not state.

The record is stored with the network, from version 3 on. For an older file, as much of it as is certain is inferred.
docs/reference/formats.md describes the stored form.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Role, require
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.losses import OPTION_CLASSES
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.optimizers import SGD, Adam, KerasOptimizer, Optimizer
from mslite_train.compiler.passes.parameters import in_training_mode
from mslite_train.compiler.passes.state import own_inputs
from mslite_train.errors import Option
from mslite_train.formats import msfile
from mslite_train.formats.msfile.constraints import Constraint
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import Roles

_INTEGER_OPTIONS = ("axis", "ignore_index")
_OPTIMIZER_CLASSES: dict[str, Any] = {"SGD": SGD, "Adam": Adam, "KerasOptimizer": KerasOptimizer}


def _fields_of(options: Any) -> dict[str, Any]:
    """Return the fields of a loss or an optimizer, such that a rate of 1 and one of 1.0 give the same file."""
    return {
        name: float(value) if type(value) is int and name not in _INTEGER_OPTIONS else value
        for name, value in asdict(options).items()
    }


@dataclass(frozen=True)
class StoredLoss:
    """A built-in loss."""

    kind: Literal["cross_entropy", "binary_cross_entropy", "mse", "l1", "huber", "focal", "anomaly_score"]
    options: Mapping[str, Any]
    output: str | None  # None if the loss was not given by output.
    factor: float

    def to_spec(self) -> LossSpec:
        options = OPTION_CLASSES[self.kind](**self.options) if self.kind in OPTION_CLASSES else None
        return LossSpec(self.kind, options, self.output, self.factor)


def store_losses(specs: Sequence[LossSpec]) -> tuple[StoredLoss, ...]:
    """Return the records of the losses, or none if one is a function or is summed over the batch."""
    if any(spec.kind == "function" or spec.sums_over_batch for spec in specs):
        return ()
    return tuple(
        StoredLoss(spec.kind, _fields_of(spec.options) if spec.options else {}, spec.output, spec.factor)  # type: ignore[arg-type]
        for spec in specs
    )


@dataclass(frozen=True)
class ParameterGroup:
    """An optimizer, and what it trains. Its learning rate only says how it compares with those of the other groups."""

    kind: Literal["SGD", "Adam", "KerasOptimizer"]
    settings: Mapping[str, Any]
    pattern: str  # Its key in the argument `optimizer`.
    parameters: tuple[str, ...]

    @classmethod
    def of(cls, optimizer: Optimizer, pattern: str, parameters: Sequence[str]) -> ParameterGroup:
        return cls(type(optimizer).__name__, _fields_of(optimizer), pattern, tuple(parameters))  # type: ignore[arg-type]

    def to_optimizer(self) -> Optimizer:
        optimizer: Optimizer = _OPTIMIZER_CLASSES[self.kind](**self.settings)
        return optimizer


@dataclass(frozen=True)
class TrainingSetup:
    losses: tuple[StoredLoss, ...]  # It is empty if they could not be stored.
    groups: tuple[ParameterGroup, ...]  # It is empty if an older file does not tell.
    freeze_statistics: bool
    call_count: int | None = None  # These two are those of `stateful.Calls`.
    time_axes: Mapping[str, int] = field(default_factory=dict)
    # These two are the source's. They also cover the weights that are frozen now.
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    refusals: Mapping[str, str] = field(default_factory=dict)


def infer_setup(
    file: msfile.Graph, manifest: Manifest, roles: Roles, network: Graph, keras_source: Source | None
) -> TrainingSetup:
    """Return the setup of a file that stores none. Raise a ModelError clause if its network lacks a part."""
    advice = f"Make it again from its source, and move the weights with {Option.SAVE_WEIGHTS} and {Option.LOAD_WEIGHTS}"
    shapes = {tensor.name: tensor.shape for tensor in file.tensors}
    for part, is_lost in (
        ("dropout", any(node.op == "Dropout" for node in file.nodes)),
        ("masks or activity regularizers", _loss_reads_features(file, roles)),
        ("sequence of calls", any(examples_of(x.shape) != shapes.get(x.name) for x in own_inputs(network))),
    ):
        require(not is_lost, f"an earlier release wrote it, and did not store its {part}. {advice}")

    parameters = network.constants(Role.PARAMETER)
    trainable = {x for name, x in parameters.items() if name in manifest.gradients}
    norms = [y for y in in_training_mode(network, trainable).values() if y.op is ops.batch_norm]
    has_training_norms = any(node.op == "FusedBatchNorm" and node.attrs["mode"] for node in file.nodes)
    optimizer = _infer_optimizer(manifest, keras_source)
    frozen_keras_weights = parameters.keys() - manifest.gradients.keys() if keras_source else ()
    refusal = f"an earlier release wrote it, and did not store the constraints of its frozen layers. {advice}"
    return TrainingSetup(
        losses=() if keras_source and keras_source.losses() else _infer_losses(manifest),
        groups=(ParameterGroup.of(optimizer, "*", list(manifest.gradients)),) if optimizer else (),
        freeze_statistics=not has_training_norms and any(y.attrs["training"] for y in norms),
        constraints=manifest.constraints,
        refusals=dict.fromkeys(frozen_keras_weights, refusal),
    )


def _loss_reads_features(file: msfile.Graph, roles: Roles) -> bool:
    """Whether the loss depends on the model's inputs in another way than through its outputs."""
    nodes = [node for node in file.nodes if set(node.outputs).isdisjoint(roles.predictions)]
    loss_nodes = file.edited(file.tensors, nodes).ancestors([roles.loss])
    return any(index in roles.features for node in loss_nodes for index in node.inputs)


def _infer_losses(manifest: Manifest) -> tuple[StoredLoss, ...]:
    """Return the losses, or none unless all are known. Of a loss's class weights, the manifest has only a hash."""
    losses = []
    for term in manifest.terms:
        if term.kind == "function" or (term.options is None and term.kind in OPTION_CLASSES):
            return ()
        options = json.loads(term.options or "{}")
        if options.keys() & {"weight", "pos_weight"}:
            return ()
        options |= {name: int(options[name]) for name in _INTEGER_OPTIONS if options.get(name) is not None}
        losses.append(StoredLoss(term.kind, options, term.outputs[0], term.factor))  # type: ignore[arg-type]
    return tuple(losses)


def _infer_optimizer(manifest: Manifest, keras_source: Source | None) -> Optimizer | None:
    """Return the optimizer, if the manifest has the settings of a single one."""
    stored = dict(manifest.optimizer_settings)
    if stored.pop("ratio of learning rates", None) != ():
        return None
    settings: dict[str, Any] = {name: values[0] if len(values) == 1 else values for name, values in stored.items()}
    if "clipnorm" in settings:
        compiled = keras_source.optimizer() if keras_source else None
        return replace(compiled, options=settings) if compiled else None
    settings |= {name: bool(settings[name]) for name in ("decoupled", "nesterov") if name in settings}
    return Adam(**settings) if "betas" in settings else SGD(**settings)
