"""Exports an inference graph for LiteRT and TensorFlow Lite Micro, in built-in operators.

`emit` builds the `Program`, and `write` serializes it.
"""

from mslite_train.compiler.backends.tflite.composites import keeps
from mslite_train.compiler.backends.tflite.file import write
from mslite_train.compiler.backends.tflite.kernels import DIALECT, emit
from mslite_train.compiler.backends.tflite.ports import convert_port

__all__ = ["DIALECT", "convert_port", "emit", "keeps", "write"]
