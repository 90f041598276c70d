"""The progress of a virtual batch, in which several steps accumulate gradients to equal one large batch.

It decides the two numbers that steer each step of the graph of `accumulating_graph.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime.arrays import Array


class KeptStep(NamedTuple):
    """A copy of a step of the virtual batch under way, with what each mean of its loss was divided by."""

    batch: list[Array]
    sized: SizeChoice | None
    counts: list[float]
    fullness: float  # Its number of samples, over that of a full batch.


@dataclass(slots=True)
class VirtualBatch:
    """`size` steps make one update. A step's weight in it is what its loss was divided by.

    One weight cannot suit several means whose counts vary in different ways, and their gradients cannot be told apart
    afterwards. Such a model `keeps_all_steps`, to run them again. Any other keeps only the first, because a virtual
    batch that is cut short needs a valid batch for the step that makes its update.
    """

    size: int
    keeps_all_steps: bool
    pending_steps: int = 0
    total_weight: float = 0.0
    kept_steps: list[KeptStep] = field(default_factory=list)

    def clear(self) -> None:
        """Have the next step begin a virtual batch."""
        self.pending_steps = 0
        self.total_weight = 0.0
        self.kept_steps = []


def share_of(weight: float, earlier_weight: float) -> float:
    """Return a step's share of the running mean, given the weight of all steps before it."""
    total_weight = earlier_weight + weight
    # While no label has counted, each step has the gradient of the penalties alone, and replaces the last.
    return weight / total_weight if total_weight else 1


def term_factors(steps: Sequence[KeptStep]) -> list[list[float]]:
    """Return, for each step, a factor for each mean of its loss, with which the steps may weigh by their fullness.

    The list is empty if the steps are right as they ran, weighed by the counts of their first mean.
    """
    counts = np.array([step.counts for step in steps], np.float64)
    totals = counts.sum(axis=0)
    fullness = np.array([[step.fullness] for step in steps])
    factors = fullness.sum() / fullness * counts / np.where(totals > 0, totals, 1)
    if np.allclose(factors, factors[:, :1], rtol=1e-7, atol=0):
        return []
    return [list(map(float, row)) for row in factors]
