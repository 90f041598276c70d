"""The shape rules of the .ms operators, which `shapes.infer` applies node by node.

`RULES` has one for each common operator. It says how many inputs the operator takes, which shapes and attributes are
valid, and which shapes come out. `rule.py` explains how a rule is written.
"""

from mslite_train.formats.msfile.shape_rules import arithmetic, movement, training, windows
from mslite_train.formats.msfile.shape_rules.rule import InvalidNode, Value

RULES = arithmetic.RULES | movement.RULES | windows.RULES | training.RULES

__all__ = ["RULES", "InvalidNode", "Value"]
