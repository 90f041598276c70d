"""MindSpore Lite's model file, .ms, in pure Python: its records, and code that reads, checks, edits and writes them.

Both the compiler and the runtime build on this package. It is not a public interface.
"""

from mslite_train.formats.msfile.checks import check
from mslite_train.formats.msfile.reader import load, read
from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor
from mslite_train.formats.msfile.writer import chunks_of, parts_of, write

__all__ = ["Graph", "Node", "Subgraph", "Tensor", "check", "chunks_of", "load", "parts_of", "read", "write"]
