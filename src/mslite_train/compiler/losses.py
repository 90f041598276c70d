"""The losses, with PyTorch's definitions. Each is a forward function: training differentiates it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mslite_train.arguments import non_negative, whole_number
from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Value, literal, require
from mslite_train.compiler.passes.log_odds import log_odds, log_probabilities, safe_log, softmax_logits
from mslite_train.compiler.passes.meaning import Kind, Meaning
from mslite_train.errors import InputError, InputTypeError, ModelError

__all__ = ["BinaryCrossEntropy", "CrossEntropy", "Focal", "Huber"]

_EPSILON = 2.0**-24  # The least that float32 can tell from 1.


def _weights(name: str, value: object) -> Array:
    try:
        array = np.array(value.tolist() if hasattr(value, "tolist") else value, float)
    except (TypeError, ValueError):
        raise InputTypeError(f"{name} must be a list of numbers, one for each class, got {value!r}.") from None
    for number in (array.min(initial=0), array.max(initial=0)):
        non_negative(f"Each number in {name}", number)
    return array.astype(FLOAT)


def _share(name: str, value: object) -> None:
    if non_negative(name, value) > 1:
        raise InputError(f"{name} must be from 0 to 1, got {value}.")


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """Cross-entropy with class numbers as labels, as torch.nn.CrossEntropyLoss.

    `axis` is the output's class axis, if the graph does not tell. Labels equal to `ignore_index` do not count. `weight`
    has a number for each class, and the loss is then divided by the sum of the labels' weights.
    """

    axis: int | None = None
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.axis is not None:
            whole_number("axis", self.axis, -8, 7)
        if self.ignore_index is not None:
            whole_number("ignore_index", self.ignore_index, -(2**31))
        _share("label_smoothing", self.label_smoothing)
        if self.weight is not None:
            if (weight := _weights("weight", self.weight)).ndim != 1 or not weight.any():
                raise InputError(f"weight must have a number for each class, and not all 0, got {self.weight!r}.")
            object.__setattr__(self, "weight", tuple(weight.tolist()))


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy:
    """As torch.nn.BCEWithLogitsLoss. `pos_weight` weighs the labels that are 1, and broadcasts against the output."""

    pos_weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.pos_weight is not None:
            object.__setattr__(self, "pos_weight", _weights("pos_weight", self.pos_weight).tolist())


@dataclass(frozen=True, kw_only=True)
class Huber:
    """As torch.nn.HuberLoss: half the squared error up to `delta`, and linear from there on."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not np.float32(non_negative("delta", self.delta)):
            raise InputError(f"delta must be above 0, got {self.delta}.")


@dataclass(frozen=True, kw_only=True)
class Focal:
    """The mean of torchvision's sigmoid_focal_loss. Labels that are 1 weigh `alpha` and the others 1 - `alpha`.

    With `alpha=None` they weigh the same.
    """

    gamma: float = 2.0
    alpha: float | None = 0.25

    def __post_init__(self) -> None:
        non_negative("gamma", self.gamma)
        if self.alpha is not None:
            _share("alpha", self.alpha)


Named: TypeAlias = CrossEntropy | BinaryCrossEntropy | Huber | Focal


def pinned(x: Value) -> Value:
    """The same tensor, which no rewrite looks through. A runtime predicts what its loss reads."""
    return ops.straight_through(x, x)


def cross_entropy(loss: CrossEntropy, output: Value, meaning: Meaning, labels: Value, axis: int) -> tuple[Value, Value]:
    """For each label: its loss, and what it adds to the number by which their sum is divided."""
    classes, scores, takes_softmax = output.shape[axis], pinned(output), True
    if meaning.kind is Kind.PROBABILITIES:
        logits = softmax_logits(output, meaning)
        scores = ops.straight_through(safe_log(scores), logits or log_probabilities(output, meaning))
        # A softmax of the logarithms gives the probabilities back only if these add up to 1.
        takes_softmax = logits is not None
    rows = ops.view(ops.move_axis(scores, axis, -1), -1, classes)
    counted = literal(True) if loss.ignore_index is None else ops.not_equal(labels, int(loss.ignore_index))
    known = ops.view(ops.where(counted, labels, 0), -1)
    scale, weight = literal(1, FLOAT), literal(1, FLOAT)
    if loss.weight is not None:
        weight = literal(loss.weight, FLOAT)
        require(weight.size == classes, f"its output has {classes} classes, and weight has {weight.size} numbers")
        scale = ops.view(ops.take(weight, known, axes=(0,)), *labels.shape)
    each = ops.cross_entropy(rows, known) if takes_softmax else -ops.gather_elements(rows, ops.view(known, -1, 1), 1)
    losses = ops.view(each, *labels.shape) * scale
    if smoothing := float(loss.label_smoothing):
        logarithms = ops.log_softmax(rows, axes=(1,)) if takes_softmax else rows
        spread = ops.reduce_mean(logarithms * weight, axes=(1,))
        losses = losses * (1 - smoothing) - ops.view(spread, *labels.shape) * smoothing
    return ops.where(counted, losses, 0), ops.expand(ops.as_float(counted) * scale, labels.shape)


def logits_of(output: Value, meaning: Meaning) -> Value:
    """For a yes-or-no loss. Their numbers come from the output alone, which is all that `evaluate` has."""
    scores = pinned(output)
    if meaning.kind is Kind.LOGITS:
        return scores
    if meaning.kind is Kind.LOG_PROBABILITIES:
        logits = ops.maximum(scores, -1e30) - safe_log(-ops.expm1(scores))
    else:
        logits = safe_log(scores) - safe_log(1 - scores, _EPSILON)
    return ops.straight_through(logits, log_odds(output, meaning))


def _binary_cross_entropy(loss: BinaryCrossEntropy, logits: Value, labels: Value) -> Value:
    if loss.pos_weight is None:
        return ops.binary_cross_entropy(logits, labels)
    weight = literal(loss.pos_weight, FLOAT)
    sizes = zip(weight.shape[::-1], logits.shape[::-1], strict=False)
    if weight.rank > logits.rank or any(own not in (1, whole) for own, whole in sizes):
        raise ModelError(f"pos_weight has the shape {weight.shape}, which does not fit its output {logits.shape}")
    return labels * weight * ops.softplus(-logits) + (1 - labels) * ops.softplus(logits)


def _huber(loss: Huber, output: Value, labels: Value) -> Value:
    error, delta = output - labels, float(loss.delta)
    slope = ops.straight_through(ops.clip(error, -delta, delta))
    return slope * (error - slope * 0.5)


def _focal(loss: Focal, logits: Value, labels: Value) -> Value:
    losses = ops.binary_cross_entropy(logits, labels)
    if loss.gamma:  # At a miss of 0, a gamma below 1 would have an infinite slope.
        miss = labels * ops.sigmoid(-logits) + (1 - labels) * ops.sigmoid(logits)
        losses = losses * ops.constant_power(ops.clip(miss, 1e-30, 2), float(loss.gamma))
    return losses if loss.alpha is None else losses * (labels * (2 * float(loss.alpha) - 1) + (1 - float(loss.alpha)))


# By kind: the loss of each element, from the options, the output or its logits, and labels of its shape.
BY_ELEMENT: dict[str, Callable[[Any, Value, Value], Value]] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": lambda _, output, labels: ops.square(output - labels),
    "l1": lambda _, output, labels: ops.absolute(output - labels),
    "huber": _huber,
    "focal": _focal,
}
OPTIONS: dict[str, type[Named]] = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "huber": Huber,
    "focal": Focal,
}
KINDS = ("cross_entropy", *BY_ELEMENT)
