"""Exports an inference graph as C99 that needs no heap and no library but libm.

`emit` builds the `Program`, whose nodes are pieces of C, and `write` makes the source file and its header.

This backend is our own because the ONNX-to-C generator `emx-onnx-cgen` 1.4 plans no arena: its code takes the heap, or
1.7 MB of stack for ResNet-8.
"""

from mslite_train.compiler.backends.c.file import memory_of, write
from mslite_train.compiler.backends.c.kernels import emit, keeps
from mslite_train.compiler.backends.c.ports import convert_port

__all__ = ["convert_port", "emit", "keeps", "memory_of", "write"]
