"""For each operator: `rule(builder, node, dy, position)` adds the gradient of that input, and returns its tensor.

A rule may repeat work for each position, because the builder emits equal nodes once.
"""

from mslite_train.authoring.gradients import elementwise, layers, movement, windows
from mslite_train.authoring.gradients.rule import NoRule, Rule

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | movement.RULES | windows.RULES

__all__ = ["RULES", "NoRule"]
