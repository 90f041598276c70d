"""What `compile` has left in a Keras file: a loss for each output, and an optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mslite_train.arguments import listing
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.importer import flat
from mslite_train.compiler.frontends.keras.tree import is_from_keras
from mslite_train.compiler.frontends.source import CompiledLoss
from mslite_train.compiler.ir import require
from mslite_train.compiler.optimizers import KerasOptimizer

# Each optimizer's own options, and the values that they have where an old file lacks them.
_OPTIMIZERS: dict[str, dict[str, float]] = {
    "SGD": {"momentum": 0, "nesterov": False},
    "Adam": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False},
    "RMSprop": {"rho": 0.9, "momentum": 0, "epsilon": 1e-7, "centered": False},
    "Adagrad": {"initial_accumulator_value": 0, "epsilon": 1e-7},
    "Adadelta": {"rho": 0.95, "epsilon": 1e-7},
    "Adamax": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
    "Nadam": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
}
_COMMON = ("weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
_WITHOUT_EFFECT = (
    "name", "jit_compile", "is_legacy_optimizer", "loss_scale_factor", "ema_momentum", "ema_overwrite_frequency",
)  # fmt: skip
_FRACTIONS = ("momentum", "beta_1", "beta_2", "rho")


def optimizer_of(archive: Archive) -> KerasOptimizer | None:
    """Raises ModelError with a clause if it cannot be followed."""
    entry = archive.compiled.get("optimizer") or archive.compiled.get("optimizer_config")
    if not entry:
        return None
    if entry["class_name"] == "LossScaleOptimizer":  # It only keeps float16 gradients from underflowing.
        entry = entry["config"].get("inner_optimizer") or entry["config"]["optimizer"]
    name = entry["class_name"].removeprefix("Custom>")  # Keras 2.11 and 2.12 list their own under that package.
    kind, config = "Adam" if name == "AdamW" else name, dict(entry["config"])
    subject = f"it was compiled with the optimizer {name}"
    require(is_from_keras(entry), f"{subject}, which is Python code. Pass optimizer=")
    require(kind in _OPTIMIZERS, f"{subject}, and only AdamW, {listing(_OPTIMIZERS)} are supported. Pass optimizer=")
    rate = config.pop("learning_rate" if "learning_rate" in config else "lr")
    if isinstance(rate, Mapping):
        schedule = f"{subject} and the schedule {rate['class_name']}, which is not supported"
        require(False, f"{schedule}. Pass optimizer=, and give fit a schedule")
    has_plain_epsilon = "decay" in config and not config.get("momentum")  # As in Keras 2's first optimizers.
    options = {key: float(config.pop(key, None) or 0) for key in _COMMON}
    for key, default in _OPTIMIZERS[kind].items():
        value = config.pop(key, None)
        options[key] = float(default if value is None else value)
    for key, value in config.items():
        require(
            not value or key in _WITHOUT_EFFECT,
            f"{subject} and {key}={value!r}, which is not supported. Pass optimizer=",
        )
    for key, value in (options | {"learning_rate": float(rate)}).items():
        is_sound = (1e-30 if key == "epsilon" else 0) <= value < (1 if key in _FRACTIONS else 1e30)
        require(is_sound, f"{subject} and {key}={value}, which is out of range. Pass optimizer=")
    if archive.is_standalone:  # It clips all gradients together.
        options["global_clipnorm"], options["clipnorm"] = options["clipnorm"], 0
    return KerasOptimizer(kind, float(rate), options, has_plain_epsilon)


def _is_object(item: Any) -> bool:
    return isinstance(item, Mapping) and item.keys() >= {"class_name", "config"}


def _plain(item: Any) -> Any:
    """Keras wraps a tuple."""
    if isinstance(item, Mapping) and item.get("class_name") == "__tuple__":
        return item["config"]["value"] if "config" in item else item["items"]
    return item


def _by_output(given: Any, outputs: Sequence[str], what: str) -> dict[str, Any]:
    """One item is for every output. A list is in their order, and a dict by their names."""
    given = _plain(given)
    if isinstance(given, list) and len(given) > 1:
        fits = len(given) == len(outputs) == len(flat([None if _is_object(item) else item for item in given]))
        require(fits, f"its compiled {what} do not match its outputs {listing(outputs)}. Pass loss=")
        return dict(zip(outputs, given, strict=True))
    if isinstance(given, Mapping) and not _is_object(given):
        if len(given) == len(outputs) == 1:
            return dict(zip(outputs, given.values(), strict=True))
        require(given.keys() <= set(outputs), f"its compiled {what} are for {listing(given)}, no outputs. Pass loss=")
        return dict(given)
    return dict.fromkeys(outputs, given[0] if isinstance(given, list) else given)


def _loss(entry: Any, weight: Any, is_from_torch: bool) -> CompiledLoss:
    """A loss is a name, a function or an object."""
    name, options = entry, {}
    if not isinstance(entry, str):
        name, options = (
            (entry["config"], {}) if entry["class_name"] == "function" else (entry["class_name"], entry["config"])
        )
        name = name if is_from_keras(entry) else f"custom {name}"
    options = {key: _plain(value) for key, value in options.items() if key not in ("name", "dtype", "fn")}
    return CompiledLoss(str(name), options, 1.0 if weight is None else float(weight), is_from_torch)


def losses_of(archive: Archive, outputs: Sequence[str]) -> dict[str, CompiledLoss]:
    """By output. Raises ModelError with a clause."""
    compiled = archive.compiled
    if not compiled.get("loss"):
        return {}
    losses = _by_output(compiled["loss"], outputs, "losses")
    weights = _by_output(compiled.get("loss_weights") or None, outputs, "loss_weights")
    module = compiled["optimizer"].get("module") if compiled.get("optimizer") else archive.groups[""].get("backend")
    return {name: _loss(loss, weights.get(name), "torch" in str(module)) for name, loss in losses.items() if loss}
