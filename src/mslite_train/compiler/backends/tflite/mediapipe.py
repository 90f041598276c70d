"""Writes MediaPipe's custom transposed convolution for a model whose source had it in place of the built-in one."""

from __future__ import annotations

import struct
from dataclasses import replace

from mslite_train.compiler.backends.program import Node, Program
from mslite_train.compiler.frontends.tflite.file import MEDIAPIPE_TRANSPOSED_CONV
from mslite_train.compiler.ir import FLOAT
from mslite_train.formats.source_interface import SourceInterface

_VALID_PADDING = 2  # In the C struct that the operator has as its options.


def with_transposed_convolutions_of(source: SourceInterface, program: Program) -> Program:
    if MEDIAPIPE_TRANSPOSED_CONV not in source.operators or "TRANSPOSE_CONV" in source.operators:
        return program
    return replace(program, nodes=[_as_custom(node) for node in program.nodes]).pruned()


def _as_custom(node: Node) -> Node:
    """The custom operator has only floats and no activation. It finds its output's shape itself."""
    if node.op != "TRANSPOSE_CONV" or node.attrs["activation"] or node.outputs[0].dtype != FLOAT:
        return node
    _, filters, x, bias = node.inputs
    options = struct.pack("<3i", _VALID_PADDING, node.attrs["stride_w"], node.attrs["stride_h"])
    return replace(node, op=MEDIAPIPE_TRANSPOSED_CONV, inputs=[x, filters, bias], attrs={"custom_options": options})
