"""Writes an inference graph as ONNX."""

from mslite_train.compiler.backends.onnx.file import write
from mslite_train.compiler.backends.onnx.kernels import DIALECT, emit

__all__ = ["DIALECT", "emit", "write"]
