"""The built-in losses, with PyTorch's definitions.

The classes are public as `mt.losses`, and hold a loss's options. The functions build its forward pass out of operators,
before any reduction. The compiler derives the gradient from that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mslite_train.arguments import check_integer, check_non_negative
from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Value, literal, require
from mslite_train.compiler.passes.output_kinds import OutputKind, ScoreInfo
from mslite_train.compiler.passes.stable_logs import log_probabilities, safe_log, sigmoid_logits, softmax_logits
from mslite_train.errors import InputError, InputTypeError, ModelError
from mslite_train.formats.msfile.manifest import ANOMALY_LOSS

__all__ = ["BinaryCrossEntropy", "CrossEntropy", "Focal", "Huber"]

_GAP_BELOW_ONE = 2.0**-24  # The distance from 1 to the next smaller float32.
_LOWEST_LOG = -1e30  # It replaces the logarithm of 0.


def _parse_class_weights(name: str, value: object) -> Array:
    try:
        array = np.array(value.tolist() if hasattr(value, "tolist") else value, float)
    except (TypeError, ValueError):
        raise InputTypeError(f"{name} must be a list of numbers, one for each class, got {value!r}.") from None
    for number in (array.min(initial=0), array.max(initial=0)):
        check_non_negative(f"Each number in {name}", number)
    return array.astype(FLOAT)


def _check_from_0_to_1(name: str, value: object) -> None:
    if check_non_negative(name, value) > 1:
        raise InputError(f"{name} must be from 0 to 1, got {value}.")


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """Cross-entropy for classes that exclude each other, as torch.nn.CrossEntropyLoss. Labels are class indices.

    The model's output may hold logits, or the probabilities or log-probabilities of a softmax. `axis` is its class
    axis, which is needed only if the graph does not show it. Labels equal to `ignore_index` do not count.
    `label_smoothing` spreads that fraction of each label evenly over all classes. `weight` has a factor for each class,
    and the loss is then divided by the sum of the labels' weights.
    """

    axis: int | None = None
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.axis is not None:
            check_integer("axis", self.axis, -8, 7)
        if self.ignore_index is not None:
            check_integer("ignore_index", self.ignore_index, -(2**31))
        _check_from_0_to_1("label_smoothing", self.label_smoothing)
        if self.weight is not None:
            weight = _parse_class_weights("weight", self.weight)
            if weight.ndim != 1 or not weight.any():
                raise InputError(f"weight must have a number for each class, and not all 0, got {self.weight!r}.")
            object.__setattr__(self, "weight", tuple(weight.tolist()))


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy:
    """Cross-entropy for scores that are each a yes or a no, as torch.nn.BCEWithLogitsLoss.

    The model's output may hold logits or probabilities, and the labels have its shape. `pos_weight` multiplies the loss
    of the labels that are 1, and broadcasts against the output.
    """

    pos_weight: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.pos_weight is not None:
            object.__setattr__(self, "pos_weight", _parse_class_weights("pos_weight", self.pos_weight).tolist())


@dataclass(frozen=True, kw_only=True)
class Huber:
    """A regression loss, as torch.nn.HuberLoss: half the squared error up to `delta`, and linear from there on."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if np.float32(check_non_negative("delta", self.delta)) == 0:
            raise InputError(f"delta must be above 0, got {self.delta}.")


@dataclass(frozen=True, kw_only=True)
class Focal:
    """Binary cross-entropy that gives easy examples less weight, as the mean of torchvision's sigmoid_focal_loss.

    Each loss is multiplied by the probability of the wrong answer, to the power of `gamma`. Labels that are 1 have the
    weight `alpha`, and the others 1 - `alpha`. With `alpha=None`, both have the weight 1.
    """

    gamma: float = 2.0
    alpha: float | None = 0.25

    def __post_init__(self) -> None:
        check_non_negative("gamma", self.gamma)
        if self.alpha is not None:
            _check_from_0_to_1("alpha", self.alpha)


LossOptions: TypeAlias = CrossEntropy | BinaryCrossEntropy | Huber | Focal


def barrier(x: Value) -> Value:
    """Return `x` behind an identity node that no rewrite looks through, so that `x` stays a tensor of the file.

    The model's outputs need that, because a runtime predicts whatever tensors its loss reads.
    """
    return ops.straight_through(x, x)


def cross_entropy(loss: CrossEntropy, output: Value, info: ScoreInfo, labels: Value, axis: int) -> tuple[Value, Value]:
    """Return each label's loss, and its weight in the divisor of their mean. Both are 0 for an ignored label."""
    classes = output.shape[axis]
    scores = barrier(output)
    applies_softmax = True
    if info.kind is OutputKind.PROBABILITIES:
        # The loss's numbers come from the output, and its gradient goes through the more stable logits.
        logits = softmax_logits(output, info)
        scores = ops.straight_through(safe_log(scores), logits or log_probabilities(output, info))
        # A softmax of log-probabilities gives the probabilities back only if these add up to 1.
        applies_softmax = logits is not None
    flat_scores = ops.view(ops.move_axis(scores, axis, -1), -1, classes)
    is_counted = literal(True) if loss.ignore_index is None else ops.not_equal(labels, int(loss.ignore_index))
    flat_labels = ops.view(ops.where(is_counted, labels, 0), -1)
    label_weights, class_weights = literal(1, FLOAT), literal(1, FLOAT)
    if loss.weight is not None:
        class_weights = literal(loss.weight, FLOAT)
        require(
            class_weights.size == classes,
            f"its output has {classes} classes, and weight has {class_weights.size} numbers",
        )
        label_weights = ops.view(ops.take(class_weights, flat_labels, axes=(0,)), *labels.shape)
    if applies_softmax:
        flat_losses = ops.cross_entropy(flat_scores, flat_labels)
    else:
        flat_losses = -ops.gather_elements(flat_scores, ops.view(flat_labels, -1, 1), 1)
    losses = ops.view(flat_losses, *labels.shape) * label_weights
    if smoothing := float(loss.label_smoothing):
        log_p = ops.log_softmax(flat_scores, axes=(1,)) if applies_softmax else flat_scores
        mean_log_p = ops.reduce_mean(log_p * class_weights, axes=(1,))
        losses = losses * (1 - smoothing) - ops.view(mean_log_p, *labels.shape) * smoothing
    return ops.where(is_counted, losses, 0), ops.expand(ops.as_float(is_counted) * label_weights, labels.shape)


def binary_logits(output: Value, info: ScoreInfo) -> Value:
    """Return the logits for a yes-or-no loss, whether `output` holds logits, probabilities or log-probabilities.

    Their numbers come from the output alone, which is all that `evaluate` has. Their gradient takes a stable way.
    """
    scores = barrier(output)
    if info.kind is OutputKind.LOGITS:
        return scores
    if info.kind is OutputKind.LOG_PROBABILITIES:
        logits = ops.maximum(scores, _LOWEST_LOG) - safe_log(-ops.expm1(scores))
    else:
        logits = safe_log(scores) - safe_log(1 - scores, _GAP_BELOW_ONE)
    return ops.straight_through(logits, sigmoid_logits(output, info))


def _binary_cross_entropy(loss: BinaryCrossEntropy, logits: Value, labels: Value) -> Value:
    if loss.pos_weight is None:
        return ops.binary_cross_entropy(logits, labels)
    weight = literal(loss.pos_weight, FLOAT)
    trailing_sizes = zip(weight.shape[::-1], logits.shape[::-1], strict=False)
    if weight.rank > logits.rank or any(size not in (1, output_size) for size, output_size in trailing_sizes):
        raise ModelError(f"pos_weight has the shape {weight.shape}, which does not fit its output {logits.shape}")
    return labels * weight * ops.softplus(-logits) + (1 - labels) * ops.softplus(logits)


def _huber(loss: Huber, output: Value, labels: Value) -> Value:
    error = output - labels
    delta = float(loss.delta)
    # The clipped error is the loss's slope. With no gradient through it, one formula serves both pieces.
    slope = ops.straight_through(ops.clip(error, -delta, delta))
    return slope * (error - slope * 0.5)


def _focal(loss: Focal, logits: Value, labels: Value) -> Value:
    losses = ops.binary_cross_entropy(logits, labels)
    if loss.gamma:
        p_wrong = labels * ops.sigmoid(-logits) + (1 - labels) * ops.sigmoid(logits)
        # At a probability of 0, a gamma below 1 would have an infinite slope.
        losses = losses * ops.constant_power(ops.clip(p_wrong, 1e-30, 2), float(loss.gamma))
    if loss.alpha is None:
        return losses
    alpha = float(loss.alpha)
    return losses * (labels * (2 * alpha - 1) + (1 - alpha))


# By kind, the function that gives each element's loss from the options, the output or its logits, and the labels.
ELEMENTWISE_LOSSES: dict[str, Callable[[Any, Value, Value], Value]] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": lambda _, output, labels: ops.square(output - labels),
    "l1": lambda _, output, labels: ops.absolute(output - labels),
    "huber": _huber,
    "focal": _focal,
}
# By kind, the class that holds the options. The other kinds have none.
OPTION_CLASSES: dict[str, type[LossOptions]] = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "huber": Huber,
    "focal": Focal,
}
LOSS_KINDS = ("cross_entropy", *ELEMENTWISE_LOSSES, ANOMALY_LOSS)
