"""Writes an inference graph as C99 that needs no heap and no library but libm."""

from mslite_train.compiler.backends.c.file import write
from mslite_train.compiler.backends.c.kernels import emit

__all__ = ["emit", "write"]
