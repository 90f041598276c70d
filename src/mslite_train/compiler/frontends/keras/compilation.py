"""Reads the arguments of `model.compile` from a Keras file: an optimizer, and a loss for each output.

They become the defaults of `make_trainable`. What cannot be reproduced raises ModelError, whose message is a clause.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.layer_tree import is_builtin
from mslite_train.compiler.frontends.keras.references import flatten
from mslite_train.compiler.frontends.source import CompiledLoss
from mslite_train.compiler.ir import require
from mslite_train.compiler.optimizers import KerasOptimizer
from mslite_train.errors import Option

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
_COMMON_OPTIONS = ("weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
_WITHOUT_EFFECT = (
    "name", "jit_compile", "is_legacy_optimizer", "loss_scale_factor", "ema_momentum", "ema_overwrite_frequency",
)  # fmt: skip
_BELOW_ONE = ("momentum", "beta_1", "beta_2", "rho")


def optimizer_of(archive: Archive) -> KerasOptimizer | None:
    """Return the compiled optimizer, or None if the file has none."""
    entry = archive.compiled.get("optimizer") or archive.compiled.get("optimizer_config")
    if not entry:
        return None
    if entry["class_name"] == "LossScaleOptimizer":  # It only keeps float16 gradients from underflowing.
        entry = entry["config"].get("inner_optimizer") or entry["config"]["optimizer"]
    name = entry["class_name"].removeprefix("Custom>")  # Keras 2.11 and 2.12 list their own under that package.
    kind = "Adam" if name == "AdamW" else name
    config = dict(entry["config"])
    subject = f"it was compiled with the optimizer {name}"
    require(is_builtin(entry), f"{subject}, which is Python code. Pass optimizer=")
    require(
        kind in _OPTIMIZERS, f"{subject}, and only AdamW, {format_items(_OPTIMIZERS)} are supported. Pass optimizer="
    )
    learning_rate = config.pop("learning_rate" if "learning_rate" in config else "lr")
    if isinstance(learning_rate, Mapping):
        schedule = f"{subject} and the schedule {learning_rate['class_name']}, which is not supported"
        require(False, f"{schedule}. Pass {Option.OPTIMIZER}, and give fit a schedule")
    has_plain_epsilon = "decay" in config and not config.get("momentum")  # As in Keras 2's first optimizers.
    options = _optimizer_options(kind, config, subject)
    for key, value in (options | {"learning_rate": float(learning_rate)}).items():
        low = 1e-30 if key == "epsilon" else 0
        high = 1 if key in _BELOW_ONE else 1e30
        is_in_range = low <= value < high
        require(is_in_range, f"{subject} and {key}={value}, which is out of range. Pass optimizer=")
    if archive.is_standalone:  # There, clipnorm clips all gradients together.
        options["global_clipnorm"] = options["clipnorm"]
        options["clipnorm"] = 0
    return KerasOptimizer(kind, float(learning_rate), options, has_plain_epsilon)


def _optimizer_options(kind: str, config: dict[str, Any], subject: str) -> dict[str, float]:
    """Take the known options out of `config`, and refuse any other that has an effect."""
    options = {key: float(config.pop(key, None) or 0) for key in _COMMON_OPTIONS}
    for key, default in _OPTIMIZERS[kind].items():
        value = config.pop(key, None)
        options[key] = float(default if value is None else value)
    for key, value in config.items():
        is_harmless = not value or key in _WITHOUT_EFFECT
        require(is_harmless, f"{subject} and {key}={value!r}, which is not supported. Pass optimizer=")
    return options


def _is_serialized_object(item: Any) -> bool:
    return isinstance(item, Mapping) and item.keys() >= {"class_name", "config"}


def _unwrap_tuple(item: Any) -> Any:
    """Return the items of a tuple, which Keras serializes as an object. Anything else is returned as it is."""
    if isinstance(item, Mapping) and item.get("class_name") == "__tuple__":
        return item["config"]["value"] if "config" in item else item["items"]
    return item


def _by_output(setting: Any, outputs: Sequence[str], what: str) -> dict[str, Any]:
    """Return `setting` for each output. It is one item for all, a list in their order, or a dict by their names."""
    setting = _unwrap_tuple(setting)
    if isinstance(setting, list) and len(setting) > 1:
        fits = (
            len(setting)
            == len(outputs)
            == len(flatten([None if _is_serialized_object(item) else item for item in setting]))
        )
        require(fits, f"its compiled {what} do not match its outputs {format_items(outputs)}. Pass loss=")
        return dict(zip(outputs, setting, strict=True))
    if isinstance(setting, Mapping) and not _is_serialized_object(setting):
        if len(setting) == len(outputs) == 1:
            return dict(zip(outputs, setting.values(), strict=True))
        require(
            setting.keys() <= set(outputs),
            f"its compiled {what} are for {format_items(setting)}, no outputs. Pass loss=",
        )
        return dict(setting)
    return dict.fromkeys(outputs, setting[0] if isinstance(setting, list) else setting)


def _loss(entry: Any, weight: Any, is_from_torch: bool) -> CompiledLoss:
    """Parse a loss, which is serialized as a name, a function or an object."""
    options = {}
    if isinstance(entry, str):
        name = entry
    else:
        if entry["class_name"] == "function":
            name = entry["config"]
        else:
            name = entry["class_name"]
            options = entry["config"]
        if not is_builtin(entry):
            name = f"custom {name}"
    options = {key: _unwrap_tuple(value) for key, value in options.items() if key not in ("name", "dtype", "fn")}
    return CompiledLoss(str(name), options, 1.0 if weight is None else float(weight), is_from_torch)


def losses_of(archive: Archive, outputs: Sequence[str]) -> dict[str, CompiledLoss]:
    """Return the compiled loss of each output that has one."""
    compiled = archive.compiled
    if not compiled.get("loss"):
        return {}
    losses = _by_output(compiled["loss"], outputs, "losses")
    weights = _by_output(compiled.get("loss_weights") or None, outputs, "loss_weights")
    # Keras's backends compute some losses differently. The optimizer's module, or an .h5 attribute, tells which it was.
    module = compiled["optimizer"].get("module") if compiled.get("optimizer") else archive.groups[""].get("backend")
    return {name: _loss(loss, weights.get(name), "torch" in str(module)) for name, loss in losses.items() if loss}
