"""What is known about a tensor that is computed from a softmax or a sigmoid, and which kind of values that makes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from mslite_train.compiler.ir import Array, Value
from mslite_train.compiler.passes.patterns import EPSILON

SUM_TOLERANCE = 0.02  # The weights of a quantized mean do not quite add up to 1.


class OutputKind(Enum):
    LOGITS = "logits"  # Also features, and any other numbers.
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    UNCLEAR = "unclear"  # Made of probabilities, but may exceed 1: their sum, say, or some joined with logits.


@dataclass(frozen=True)
class ScoreInfo:
    """How a tensor relates to the probabilities that it is computed from. `ScoreInfo()` describes logits."""

    # The softmaxes, sigmoids and the like at which the probabilities arise.
    activations: frozenset[Value] = frozenset()
    # The axis along which the classes exclude each other. Without one, each probability is a yes or a no.
    class_axis: int | None = None
    # Bounds on the elements. They broadcast against the tensor.
    low: Array | float = 0.0
    high: Array | float = 1.0
    is_log: bool = False
    # Whether the tensor only rearranges the elements of its `activations`.
    is_rearranged: bool = True
    # Whether it is a weighted sum, a maximum or a minimum of them. The same steps on `1 - p` then give its complement.
    is_pooled: bool = True
    # The parameters that weigh the probabilities, as in an ensemble. The bounds hold only for their present numbers.
    mixing_weights: frozenset[Value] = frozenset()

    @property
    def kind(self) -> OutputKind:
        low, high = np.min(self.low), np.max(self.high)
        if self.is_log:
            return OutputKind.LOG_PROBABILITIES if high <= EPSILON else OutputKind.LOGITS
        # Parameters that do not take a mean of the probabilities are an ordinary layer.
        ends_in_layer = bool(self.mixing_weights) and not 0.9 <= high <= 1 + SUM_TOLERANCE
        if not self.activations or low < -EPSILON or ends_in_layer:
            return OutputKind.LOGITS
        return OutputKind.PROBABILITIES if high <= 1 + SUM_TOLERANCE else OutputKind.UNCLEAR

    def with_scalar_bounds(self) -> ScoreInfo:
        """Return the info with one pair of bounds for all elements, which stays valid when the shape changes."""
        is_pooled = self.is_pooled
        if is_pooled and np.ndim(self.high):
            is_pooled = bool(np.ptp(self.high) <= EPSILON)
        return replace(self, low=np.min(self.low), high=np.max(self.high), is_pooled=is_pooled)

    def transformed(self, low: Array | float, high: Array | float) -> ScoreInfo:
        """Return the info after a step that neither rearranges nor pools, and that leads to the given bounds."""
        return replace(self, low=low, high=high, is_rearranged=False, is_pooled=False)


def combine(parts: Sequence[ScoreInfo], low: Array | float, high: Array | float) -> ScoreInfo | None:
    """Return the info of a tensor that is made of several, or None if only some of them are logarithms."""
    if len({part.is_log for part in parts}) > 1:
        return None
    agree_on_axis = len({part.class_axis for part in parts}) == 1
    return ScoreInfo(
        activations=frozenset().union(*(part.activations for part in parts)),
        class_axis=parts[0].class_axis if agree_on_axis else None,
        low=low,
        high=high,
        is_log=parts[0].is_log,
        is_rearranged=False,
        is_pooled=all(part.is_pooled for part in parts),
        mixing_weights=frozenset().union(*(part.mixing_weights for part in parts)),
    )
