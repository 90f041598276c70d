"""Exports an inference graph for LiteRT and TensorFlow Lite Micro, in built-in operators.

`emit` builds the `Program`, and `write` serializes it.
"""

from mslite_train.compiler.backends.tflite.composites import keeps
from mslite_train.compiler.backends.tflite.file import write
from mslite_train.compiler.backends.tflite.kernels import DIALECT, emit

__all__ = ["DIALECT", "emit", "keeps", "write"]
