"""The .ms file in pure Python: reading, checking, understanding and writing it. Not a public interface."""

from mslite_train.graph.checks import check
from mslite_train.graph.reader import load, read
from mslite_train.graph.structure import Graph, Node, Subgraph, Tensor
from mslite_train.graph.writer import write

__all__ = ["Graph", "Node", "Subgraph", "Tensor", "check", "load", "read", "write"]
