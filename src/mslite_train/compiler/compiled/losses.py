"""The losses that a Keras file may have been compiled with, as ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mslite_train.compiler import losses
from mslite_train.compiler.frontends.source import CompiledLoss
from mslite_train.compiler.ir import Value, require
from mslite_train.compiler.objective import Loss
from mslite_train.compiler.passes.meaning import Kind, meaning_of
from mslite_train.errors import InputError, ModelError

_EPSILON = 1e-7  # Keras's.
_REDUCTIONS = ("sum_over_batch_size", "mean", "auto", "sum")
_ALIASES = {
    "mse": "meansquarederror",
    "mae": "meanabsoluteerror",
    "mape": "meanabsolutepercentageerror",
    "msle": "meansquaredlogarithmicerror",
    "bce": "binarycrossentropy",
    "huberloss": "huber",
    "kld": "kldivergence",
    "kullbackleiblerdivergence": "kldivergence",
}
_CATEGORICAL = ("categoricalcrossentropy", "sparsecategoricalcrossentropy")
_BINARY = ("binarycrossentropy", "binaryfocalcrossentropy")


def _binary(
    labels: Any,
    y: Any,
    *,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    gamma: float = 0.0,
    alpha: float | None = None,
) -> Any:
    labels = labels * (1 - label_smoothing) + 0.5 * label_smoothing
    if from_logits:
        each, probabilities = np.logaddexp(0, y) - labels * y, np.exp(-np.logaddexp(0, -y))
    else:
        probabilities = np.clip(y, _EPSILON, 1 - _EPSILON)
        each = -labels * np.log(probabilities) - (1 - labels) * np.log(1 - probabilities)
    if gamma:
        each = each * np.maximum(labels + probabilities - 2 * labels * probabilities, 1e-30) ** gamma
    if alpha is not None:
        each = each * (labels * alpha + (1 - labels) * (1 - alpha))
    return each.mean(-1)


def _margins(labels: Any, y: Any) -> Any:
    """A label of 0 stands for -1."""
    return np.maximum(1 - np.where(labels == 0, -1.0, labels) * y, 0)


def _categorical_hinge(labels: Any, y: Any) -> Any:
    return np.maximum(((1 - labels) * y).max(-1) - (labels * y).sum(-1) + 1, 0)


def _percentage_error(labels: Any, y: Any) -> Any:
    return 100 * (np.abs(labels - y) / np.maximum(np.abs(labels), _EPSILON)).mean(-1)


def _logarithmic_error(labels: Any, y: Any) -> Any:
    return ((np.log(np.maximum(y, _EPSILON) + 1) - np.log(np.maximum(labels, _EPSILON) + 1)) ** 2).mean(-1)


def _divergence(labels: Any, y: Any) -> Any:
    labels = np.clip(labels, _EPSILON, 1)
    return (labels * (np.log(labels) - np.log(np.clip(y, _EPSILON, 1)))).sum(-1)


def _cosine(labels: Any, y: Any, *, axis: int = -1) -> Any:
    lengths = [np.sqrt(np.maximum((x * x).sum(axis), 1e-24)) for x in (labels, y)]
    return -(labels * y).sum(axis) / lengths[0] / lengths[1]


# The losses that have no name of their own in `losses`, as NumPy functions.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "meanabsolutepercentageerror": _percentage_error,
    "meansquaredlogarithmicerror": _logarithmic_error,
    "logcosh": lambda labels, y: (np.logaddexp(y - labels, labels - y) - np.log(2)).mean(-1),
    "poisson": lambda labels, y: (y - labels * np.log(y + _EPSILON)).mean(-1),
    "kldivergence": _divergence,
    "hinge": lambda labels, y: _margins(labels, y).mean(-1),
    "squaredhinge": lambda labels, y: (_margins(labels, y) ** 2).mean(-1),
    "categoricalhinge": _categorical_hinge,
}


def _kind(compiled: CompiledLoss) -> str:
    """The same for a loss's class and its function."""
    name = compiled.name.lower().replace("_", "")
    return _ALIASES.get(name, name)


def is_categorical(compiled: CompiledLoss) -> bool:
    return _kind(compiled) in _CATEGORICAL


def _cross_entropy(compiled: CompiledLoss, options: dict[str, Any], output: Value, *, is_new: bool) -> Loss:
    axis, from_logits = options.pop("axis", -1), options.pop("from_logits", False)
    meaning = meaning_of(output)
    is_softmax = meaning.kind is Kind.PROBABILITIES and meaning.axis is not None
    way_round = "Pass loss='cross_entropy', which reads the output as what it is"
    if not (is_new or from_logits or is_softmax):
        raise ModelError(f"it was compiled with {compiled.name} for probabilities, and ends in no softmax. {way_round}")
    # On TensorFlow, Keras looks through a last softmax as we do, whatever it is told.
    if from_logits and is_softmax and not is_new and (compiled.on_torch or not meaning.moved):
        raise ModelError(f"it was compiled with {compiled.name} for logits, and ends in a softmax. {way_round}")
    ignored = options.pop("ignore_class", None)
    return losses.CrossEntropy(
        axis=None if is_new else axis,
        ignore_index=-100 if ignored is None else ignored,
        label_smoothing=options.pop("label_smoothing", 0.0),
    )


def _binary_loss(compiled: CompiledLoss, options: dict[str, Any], output: Value) -> Loss:
    """A named loss gives an accuracy too, so it is taken wherever it means the same."""
    from_logits, smoothing = options.pop("from_logits", False), options.pop("label_smoothing", 0.0)
    gamma, alpha = 0.0, None
    if _kind(compiled) == "binaryfocalcrossentropy":
        gamma, alpha = options.pop("gamma", 2.0), options.pop("alpha", 0.25)
        alpha = alpha if options.pop("apply_class_balancing", False) else None
    if options.get("axis") in (-1, output.rank - 1):
        del options["axis"]
    meaning = meaning_of(output)
    if meaning.kind is Kind.PROBABILITIES and meaning.moved and not compiled.on_torch:
        from_logits = False  # On TensorFlow, Keras looks through a last sigmoid, whatever it is told.
    if smoothing or meaning.kind is not (Kind.LOGITS if from_logits else Kind.PROBABILITIES):
        return partial(_binary, from_logits=from_logits, label_smoothing=smoothing, gamma=gamma, alpha=alpha)
    return losses.Focal(gamma=gamma, alpha=alpha) if gamma or alpha is not None else "binary_cross_entropy"


def stays(compiled: CompiledLoss, output: Value, classes: int) -> bool:
    """Whether the loss still fits a new head. Several scores that each had a yes or a no stay that way."""
    if _kind(compiled) in _BINARY:
        return classes == 1 or (output.shape[-1] > 1 and meaning_of(output).axis is None)
    return classes > 1 if is_categorical(compiled) else classes == 1


def loss_for(compiled: CompiledLoss, output: Value, classes: int | None) -> Loss:
    """For the source's own output, which may get a new head of that many classes. Raises ModelError with a clause."""
    if classes is not None and not stays(compiled, output, classes):
        return "cross_entropy" if classes > 1 else "binary_cross_entropy"
    options, kind, subject = dict(compiled.options), _kind(compiled), f"it was compiled with the loss {compiled.name}"
    if options.get("reduction") in _REDUCTIONS:
        del options["reduction"]
    try:
        if kind in _CATEGORICAL:
            loss = _cross_entropy(compiled, options, output, is_new=classes is not None)
        elif kind in _BINARY:
            loss = _binary_loss(compiled, options, output)
        elif kind == "huber":
            loss = losses.Huber(delta=options.pop("delta", 1.0))
        elif kind == "cosinesimilarity":
            loss = partial(_cosine, axis=options.pop("axis", -1))
        else:
            known: Mapping[str, Loss] = {"meansquarederror": "mse", "meanabsoluteerror": "l1", **_FUNCTIONS}
            require(kind in known, f"{subject}, which is not supported. Pass loss=, which may be a NumPy function")
            loss = known[kind]
    except (InputError, TypeError) as error:
        raise ModelError(f"{subject}, whose options do not fit ({error}). Pass loss=") from None
    if options:
        given = ", ".join(f"{key}={value!r}" for key, value in options.items())
        raise ModelError(f"{subject} and {given}, which is not supported. Pass loss=, which may be a NumPy function")
    return loss
