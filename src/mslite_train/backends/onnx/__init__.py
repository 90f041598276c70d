"""Writes an inference graph as ONNX."""

from mslite_train.backends.onnx.file import write
from mslite_train.backends.onnx.kernels import DIALECT, emit

__all__ = ["DIALECT", "emit", "write"]
