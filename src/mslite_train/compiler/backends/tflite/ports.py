"""The node between an input or output of a .tflite export and the tensor that its other nodes use."""

from __future__ import annotations

from mslite_train.compiler.backends.program import Node, Tensor


def convert_port(y: Tensor, x: Tensor) -> list[Node]:
    if x.dtype.kind == y.dtype.kind == "f":
        return [Node("CAST", [x], [y])]
    return [Node("QUANTIZE" if y.quant_params else "DEQUANTIZE", [x], [y])]
