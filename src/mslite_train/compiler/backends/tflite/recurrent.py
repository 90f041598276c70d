"""Emits recurrent layers with TFLite's WHILE."""

from __future__ import annotations

from mslite_train.compiler.backends.builder import Emitter
from mslite_train.compiler.ir import Op

EMITTERS: dict[Op, Emitter] = {}
