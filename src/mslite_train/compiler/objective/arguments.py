"""Checks the arguments `loss`, `loss_weights` and `labels` of `make_trainable`, and makes one record of each loss."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import as_array, check_non_negative, format_items, suggest_names
from mslite_train.compiler import losses
from mslite_train.compiler.ir import FLOAT, Array
from mslite_train.errors import InputError, InputTypeError, Option
from mslite_train.formats.msfile.manifest import Manifest

Loss: TypeAlias = str | losses.LossOptions | Callable[[Any, Any], Any]


@dataclass(frozen=True)
class LossSpec:
    """One loss that the user has asked for."""

    kind: str  # One of `losses.LOSS_KINDS`, or "function".
    options: Any  # An object such as `losses.Huber`, the user's function, or None for a loss without options.
    output: str | None = None  # The output that it is for. None means all.
    factor: float = 1.0  # Its weight in the total loss.
    example_labels: tuple[Array, ...] | None = None  # They give a function's labels their shapes and types.
    sums_over_batch: bool = False  # Whether `factor` counts the samples of a full batch, and so varies.


def parse_losses(loss: object, loss_weights: object, labels: object) -> list[LossSpec]:
    """Parse a single loss, or a dict of losses by output name."""
    if not isinstance(loss, Mapping):
        if loss_weights is not None:
            raise InputError(
                f"{Option.LOSS_WEIGHTS} needs a loss for each output, "
                f"as in {Option.LOSS_PER_OUTPUT.spell('box', 'kind')}."
            )
        return [_parse_loss(loss, labels)]
    if not loss:
        raise InputError("loss is empty. It needs a loss for at least one output, by name.")
    factors = _parse_by_output(str(Option.LOSS_WEIGHTS), loss_weights, loss)
    examples = _parse_by_output("labels", labels, loss)
    specs = []
    for name, output_loss in loss.items():
        spec = _parse_loss(output_loss, examples.get(name))
        factor = check_non_negative(f"The weight of the loss of {name!r}", factors.get(name, 1))
        specs.append(replace(spec, output=name, factor=factor))
    return specs


def _parse_loss(loss: object, labels: object) -> LossSpec:
    kind_by_class: dict[type, str] = {options: kind for kind, options in losses.OPTION_CLASSES.items()}
    if isinstance(loss, type) and loss in kind_by_class:
        raise InputTypeError(f"loss got the class {loss.__name__}. Call it: mt.losses.{loss.__name__}().")
    if callable(loss):
        return LossSpec("function", loss, example_labels=None if labels is None else _parse_example_labels(labels))
    if labels is not None:
        raise InputError(f"labels= is for a loss that is a function. {loss!r} has labels of its own.")
    if type(loss) in kind_by_class:
        return LossSpec(kind_by_class[type(loss)], loss)
    if not isinstance(loss, str) or loss not in losses.LOSS_KINDS:
        raise InputError(
            f"loss must be one of {format_items(losses.LOSS_KINDS)}, one of mt.losses, "
            f"or a function of (labels, outputs). Got {loss!r}."
        )
    return LossSpec(loss, losses.OPTION_CLASSES[loss]() if loss in losses.OPTION_CLASSES else None)


def _parse_example_labels(labels: object) -> tuple[Array, ...]:
    items = labels if isinstance(labels, tuple) else (labels,)
    arrays = tuple(as_array(item, "labels=") for item in items)
    if not all(array.ndim and array.size for array in arrays):
        raise InputError("labels= takes one or more rows of the labels, such as y[:1], or a tuple of such arrays.")
    return arrays


def _parse_by_output(argument: str, value: object, loss: Mapping[str, object]) -> Mapping[str, object]:
    """Check that `value` is None, or a dict whose keys are outputs that have a loss."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputTypeError(f"With a loss for each output, {argument} must be a dict by output name.")
    for name in value:
        if name not in loss:
            raise InputError(f"{argument} names {name!r}, which has no loss. {suggest_names(name, map(str, loss))}")
    return value


def with_loss_options(manifest: Manifest, specs: Sequence[LossSpec]) -> Manifest:
    """Record each loss's options in the manifest. By those, a checkpoint tells one objective from another."""
    terms = (replace(term, options=_encode_options(spec)) for term, spec in zip(manifest.terms, specs, strict=True))
    return replace(manifest, terms=tuple(terms))


def _encode_options(spec: LossSpec) -> str | None:
    """Return the options that differ from their defaults as JSON, with a hash for each array. A function has none."""
    if spec.kind == "function":
        return None
    changed: dict[str, object] = {}
    options = fields(spec.options) if spec.options else ()
    for option in options:
        value = getattr(spec.options, option.name)
        if value == option.default:
            continue
        if option.name in ("weight", "pos_weight"):
            changed[option.name] = hashlib.sha256(np.asarray(value, FLOAT).tobytes()).hexdigest()
        else:
            changed[option.name] = None if value is None else float(value)
    return json.dumps(changed, sort_keys=True)
