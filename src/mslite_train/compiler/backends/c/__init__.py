"""Exports an inference graph as C99 that needs no heap and no library but libm.

`emit` builds the `Program`, whose nodes are pieces of C, and `write` makes the source file and its header.
"""

from mslite_train.compiler.backends.c.file import write
from mslite_train.compiler.backends.c.kernels import emit

__all__ = ["emit", "write"]
