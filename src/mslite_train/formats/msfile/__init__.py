"""The .ms file in pure Python: reading, checking, understanding and writing it. Not a public interface."""

from mslite_train.formats.msfile.checks import check
from mslite_train.formats.msfile.reader import load, read
from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor
from mslite_train.formats.msfile.writer import chunks_of, write

__all__ = ["Graph", "Node", "Subgraph", "Tensor", "check", "chunks_of", "load", "read", "write"]
