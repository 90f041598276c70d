"""Translates a Keras loss into one of ours: a built-in loss where one means the same, and otherwise a NumPy function.

The NumPy functions follow Keras's definitions. They take the labels and the output `y`, and are traced into operators
as a user's function would be.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mslite_train.compiler import losses
from mslite_train.compiler.frontends.source import CompiledLoss
from mslite_train.compiler.ir import Value, require
from mslite_train.compiler.objective import Loss
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output
from mslite_train.errors import InputError, ModelError, Option, python_only

_EPSILON = 1e-7  # The default of keras.backend.epsilon().
_SUPPORTED_REDUCTIONS = ("sum_over_batch_size", "mean", "auto", "sum")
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


def _binary_cross_entropy(
    labels: Any, y: Any, *, from_logits: bool, label_smoothing: float, gamma: float, alpha: float | None
) -> Any:
    """With `gamma` or `alpha`, this is the focal loss."""
    labels = labels * (1 - label_smoothing) + 0.5 * label_smoothing
    if from_logits:
        loss = np.logaddexp(0, y) - labels * y
        probabilities = np.exp(-np.logaddexp(0, -y))
    else:
        probabilities = np.clip(y, _EPSILON, 1 - _EPSILON)
        loss = -labels * np.log(probabilities) - (1 - labels) * np.log(1 - probabilities)
    if gamma:
        loss = loss * np.maximum(labels + probabilities - 2 * labels * probabilities, 1e-30) ** gamma
    if alpha is not None:
        loss = loss * (labels * alpha + (1 - labels) * (1 - alpha))
    return loss.mean(-1)


def _hinge(labels: Any, y: Any) -> Any:
    """Return the hinge loss of each element. A label of 0 stands for -1."""
    return np.maximum(1 - np.where(labels == 0, -1.0, labels) * y, 0)


def _categorical_hinge(labels: Any, y: Any) -> Any:
    return np.maximum(((1 - labels) * y).max(-1) - (labels * y).sum(-1) + 1, 0)


def _percentage_error(labels: Any, y: Any) -> Any:
    return 100 * (np.abs(labels - y) / np.maximum(np.abs(labels), _EPSILON)).mean(-1)


def _logarithmic_error(labels: Any, y: Any) -> Any:
    return ((np.log(np.maximum(y, _EPSILON) + 1) - np.log(np.maximum(labels, _EPSILON) + 1)) ** 2).mean(-1)


def _kl_divergence(labels: Any, y: Any) -> Any:
    labels = np.clip(labels, _EPSILON, 1)
    return (labels * (np.log(labels) - np.log(np.clip(y, _EPSILON, 1)))).sum(-1)


def _negative_cosine_similarity(labels: Any, y: Any, *, axis: int) -> Any:
    label_norm, output_norm = (np.sqrt(np.maximum((x * x).sum(axis), 1e-24)) for x in (labels, y))
    return -(labels * y).sum(axis) / label_norm / output_norm


_LOSSES_WITHOUT_OPTIONS: dict[str, str | Callable[..., Any]] = {
    "meansquarederror": "mse",
    "meanabsoluteerror": "l1",
    "meanabsolutepercentageerror": _percentage_error,
    "meansquaredlogarithmicerror": _logarithmic_error,
    "logcosh": lambda labels, y: (np.logaddexp(y - labels, labels - y) - np.log(2)).mean(-1),
    "poisson": lambda labels, y: (y - labels * np.log(y + _EPSILON)).mean(-1),
    "kldivergence": _kl_divergence,
    "hinge": lambda labels, y: _hinge(labels, y).mean(-1),
    "squaredhinge": lambda labels, y: (_hinge(labels, y) ** 2).mean(-1),
    "categoricalhinge": _categorical_hinge,
}


def _canonical_name(keras_loss: CompiledLoss) -> str:
    """Return one name for a loss's class, its function and its abbreviation."""
    name = keras_loss.name.lower().replace("_", "")
    return _ALIASES.get(name, name)


def is_categorical(keras_loss: CompiledLoss) -> bool:
    return _canonical_name(keras_loss) in _CATEGORICAL


def fits_new_head(keras_loss: CompiledLoss, output: Value, num_classes: int) -> bool:
    """Whether the loss still suits `output` with a new head. A multi-label classifier stays one."""
    if _canonical_name(keras_loss) in _BINARY:
        return num_classes == 1 or (output.shape[-1] > 1 and analyze_output(output).class_axis is None)
    return num_classes > 1 if is_categorical(keras_loss) else num_classes == 1


def translate_loss(keras_loss: CompiledLoss, output: Value, num_classes: int | None) -> Loss:
    """Return our loss for the source's `output`, which gets a new head if there is a `num_classes`.

    Each option is removed from a copy as it is translated. One that is left over raises ModelError.
    """
    if num_classes is not None and not fits_new_head(keras_loss, output, num_classes):
        return "cross_entropy" if num_classes > 1 else "binary_cross_entropy"
    name = _canonical_name(keras_loss)
    options = dict(keras_loss.options)
    if options.get("reduction") in _SUPPORTED_REDUCTIONS:
        del options["reduction"]
    subject = f"it was compiled with the loss {keras_loss.name}"
    refusal = f"which is not supported. Pass {Option.LOSS}" + python_only(", which may be a NumPy function")
    try:
        if name in _CATEGORICAL:
            loss = _translate_categorical(keras_loss, options, output, has_new_head=num_classes is not None)
        elif name in _BINARY:
            loss = _translate_binary(keras_loss, options, output)
        elif name == "huber":
            loss = losses.Huber(delta=options.pop("delta", 1.0))
        elif name == "cosinesimilarity":
            loss = partial(_negative_cosine_similarity, axis=options.pop("axis", -1))
        else:
            require(name in _LOSSES_WITHOUT_OPTIONS, f"{subject}, {refusal}")
            loss = _LOSSES_WITHOUT_OPTIONS[name]
    except (InputError, TypeError) as error:
        raise ModelError(f"{subject}, whose options do not fit ({error}). Pass loss=") from None
    if options:
        leftovers = ", ".join(f"{key}={value!r}" for key, value in options.items())
        raise ModelError(f"{subject} and {leftovers}, {refusal}")
    return loss


def _translate_categorical(
    keras_loss: CompiledLoss, options: dict[str, Any], output: Value, *, has_new_head: bool
) -> Loss:
    """Our cross-entropy finds out by itself whether it gets logits, so `from_logits` has to agree with the model."""
    axis = options.pop("axis", -1)
    from_logits = options.pop("from_logits", False)
    if not has_new_head:
        info = analyze_output(output)
        is_softmax = info.kind is OutputKind.PROBABILITIES and info.class_axis is not None
        subject = f"it was compiled with {keras_loss.name}"
        advice = f"Pass {Option.LOSS_CALLED.spell('cross_entropy')}, which reads the output as what it is"
        if not from_logits and not is_softmax:
            raise ModelError(f"{subject} for probabilities, and ends in no softmax. {advice}")
        # On TensorFlow, Keras looks through a last softmax as we do, whatever it is told.
        if from_logits and is_softmax and (keras_loss.on_torch or not info.is_rearranged):
            raise ModelError(f"{subject} for logits, and ends in a softmax. {advice}")
    ignore_class = options.pop("ignore_class", None)
    return losses.CrossEntropy(
        axis=None if has_new_head else axis,
        ignore_index=-100 if ignore_class is None else ignore_class,
        label_smoothing=options.pop("label_smoothing", 0.0),
    )


def _translate_binary(keras_loss: CompiledLoss, options: dict[str, Any], output: Value) -> Loss:
    """A built-in loss gives an accuracy too, so it is taken wherever it means the same."""
    from_logits = options.pop("from_logits", False)
    smoothing = options.pop("label_smoothing", 0.0)
    gamma, alpha = 0.0, None
    if _canonical_name(keras_loss) == "binaryfocalcrossentropy":
        gamma = options.pop("gamma", 2.0)
        alpha = options.pop("alpha", 0.25)
        if not options.pop("apply_class_balancing", False):
            alpha = None
    if options.get("axis") in (-1, output.rank - 1):
        del options["axis"]
    info = analyze_output(output)
    if info.kind is OutputKind.PROBABILITIES and info.is_rearranged and not keras_loss.on_torch:
        from_logits = False  # On TensorFlow, Keras looks through a last sigmoid, whatever it is told.
    expected_kind = OutputKind.LOGITS if from_logits else OutputKind.PROBABILITIES
    if smoothing or info.kind is not expected_kind:
        return partial(
            _binary_cross_entropy, from_logits=from_logits, label_smoothing=smoothing, gamma=gamma, alpha=alpha
        )
    return losses.Focal(gamma=gamma, alpha=alpha) if gamma or alpha is not None else "binary_cross_entropy"
