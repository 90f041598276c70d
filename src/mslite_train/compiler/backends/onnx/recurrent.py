"""Emits recurrent layers with ONNX's operators LSTM, GRU and RNN."""

from __future__ import annotations

from mslite_train.compiler.backends.builder import Emitter
from mslite_train.compiler.ir import Op

EMITTERS: dict[Op, Emitter] = {}
