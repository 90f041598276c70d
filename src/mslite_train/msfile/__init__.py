"""The .ms file in pure Python: reading, checking, understanding and writing it. Not a public interface."""

from mslite_train.msfile.checks import check
from mslite_train.msfile.reader import load, read
from mslite_train.msfile.structure import Graph, Node, Subgraph, Tensor
from mslite_train.msfile.writer import write

__all__ = ["Graph", "Node", "Subgraph", "Tensor", "check", "load", "read", "write"]
