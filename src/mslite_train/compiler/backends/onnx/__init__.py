"""Exports an inference graph as ONNX: `emit` builds the `Program`, and `write` serializes it."""

from mslite_train.compiler.backends.onnx.composites import keeps
from mslite_train.compiler.backends.onnx.file import operator_versions, write
from mslite_train.compiler.backends.onnx.kernels import DIALECT, emit
from mslite_train.compiler.backends.onnx.ports import convert_port
from mslite_train.compiler.backends.onnx.recurrent import with_recurrent_layers

__all__ = ["DIALECT", "convert_port", "emit", "keeps", "operator_versions", "with_recurrent_layers", "write"]
