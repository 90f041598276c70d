"""Digests by which a checkpoint or a federated client recognises its model and its objective again.

None depends on the graph's nodes or on the file's layouts, so a run can be resumed after a release has changed those.
Each digest in a dict is under the words with which a message says that it differs, and those keys are stored too.
The caller holds the model's lock.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import astuple

from mslite_train.formats.checkpoint.records import LossTerm, Objective
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime import weights
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import probes, state
from mslite_train.training.storage.checksums import crc32_of, digest_of


def optimizer_kinds(file: ModelFile) -> dict[str, list[tuple[str, int]]]:
    """Return for each weight the operators that update it, each with its number of state tensors."""
    roles = file.roles
    state_tensors = set(roles.optimizer_state.values())
    kinds: dict[str, list[tuple[str, int]]] = {}
    for node in roles.optimizers:
        weight = file.graph.tensors[node.inputs[0]].name
        kinds.setdefault(weight, []).append((node.op, len(state_tensors.intersection(node.inputs))))
    return kinds


def network_digests(trainer: Trainer) -> dict[str, str]:
    """Return digests of what gives the weights their meaning."""
    adapters = trainer.file.manifest.adapters
    return {
        "other weights": digest_of({name: weights.shape_of(trainer, name) for name in weights.names_of(trainer)}),
        "another rank or alpha": digest_of([adapters.rank, float(adapters.alpha)] if adapters else None),
    }


def training_digests(trainer: Trainer) -> dict[str, str]:
    """Return digests of what gives the optimizer's state its meaning."""
    optimizers = {name: sorted(kinds) for name, kinds in optimizer_kinds(trainer.file).items()}
    return {
        "other frozen weights": digest_of(sorted(weights.changing_names(trainer))),
        "other int8 weights": digest_of(sorted(trainer.file.manifest.scales)),
        "another kind of optimizer": digest_of(optimizers),
    }


def settings_digests(manifest: Manifest) -> dict[str, str]:
    """Return digests of the hyperparameters. A model file of an earlier release does not list its optimizer's."""
    digests = {
        f"another {name}": digest_of([f"{value:.6g}" for value in values])
        for name, values in manifest.optimizer_settings.items()
    }
    return digests | {
        "another clip_norm": digest_of(manifest.clip_norm),
        "another dropout of its adapters": digest_of(float(manifest.adapters.dropout) if manifest.adapters else None),
    }


def first_difference(stored: Mapping[str, str], present: Mapping[str, str]) -> str | None:
    """Return the key of the first digest that differs. One that was not stored counts as equal."""
    return next((words for words, digest in present.items() if stored.get(words, digest) != digest), None)


def weights_digest(trainer: Trainer) -> str:
    """Return a digest of the values of the weights and buffers that a checkpoint stores."""
    names = [name for name in state.state_names(trainer) if name in trainer.file.manifest.constants]
    return digest_of({name: crc32_of(weights.view_of(trainer, name)) for name in names})


def objective_of(trainer: Trainer, class_weight: object) -> Objective:
    manifest = trainer.file.manifest
    penalties = {
        name: [float(factor) for factor in constant.penalty]
        for name, constant in manifest.constants.items()
        if constant.penalty
    }
    return Objective(
        terms=[LossTerm(term.kind, term.factor, term.options) for term in manifest.terms],
        probe=probes.probe_loss(trainer),
        regularizers_digest=digest_of(penalties),
        class_weight_digest=digest_of(_normalize(class_weight)),
    )


def objective_difference(stored: Objective, present: Objective) -> str | None:
    """Return the words for what differs, if anything does."""
    if _terms_differ(stored.terms, present.terms) or probes.differ(stored.probe, present.probe, probes.LOSS_TOLERANCE):
        return "another loss"
    if stored.regularizers_digest != present.regularizers_digest:
        return "other regularizers"
    if stored.class_weight_digest != present.class_weight_digest:
        return "another class_weight"
    return None


def _terms_differ(stored: list[LossTerm], present: list[LossTerm]) -> bool:
    """Whether two losses differ in anything that both describe."""
    if not (stored and present):
        return False
    if len(stored) != len(present):
        return True
    for stored_term, present_term in zip(stored, present, strict=True):
        for old, new in zip(astuple(stored_term), astuple(present_term), strict=True):
            if old is not None and new is not None and old != new:
                return True
    return False


def _normalize(class_weight: object) -> object:
    """Return it in a form whose JSON is the same for 2 and 2.0, and for NumPy's numbers and Python's."""
    if isinstance(class_weight, Mapping):
        return {str(key): _normalize(value) for key, value in class_weight.items()}
    try:
        return float(class_weight)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return str(class_weight)
