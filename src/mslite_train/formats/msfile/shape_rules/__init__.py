"""For each operator: how many inputs it takes, which shapes and attributes make sense, and what comes out."""

from mslite_train.formats.msfile.shape_rules import arithmetic, movement, training, windows
from mslite_train.formats.msfile.shape_rules.rule import Misfit, Value

RULES = arithmetic.RULES | movement.RULES | windows.RULES | training.RULES

__all__ = ["RULES", "Misfit", "Value"]
