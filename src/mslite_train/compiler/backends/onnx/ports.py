"""The node between an input or output of an ONNX export and the float32 tensor that its other nodes use."""

from __future__ import annotations

from mslite_train.compiler.backends.onnx.records import data_type
from mslite_train.compiler.backends.ports import PIXELS
from mslite_train.compiler.backends.program import Node, Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT


def convert_port(y: Tensor, x: Tensor) -> list[Node]:
    params = x.quant_params
    if not params or params == PIXELS.params:
        return [Node("Cast", [x], [y], {"to": data_type(y.dtype)})]
    scale, zero_point = constant_tensor(params.scale, FLOAT), constant_tensor(params.zero_point, x.dtype)
    return [Node("DequantizeLinear", [x, scale, zero_point], [y])]
