"""The node that makes floats of a .ms export's raw pixels."""

from __future__ import annotations

from mslite_train.compiler.backends.program import Node, Tensor, constant_tensor
from mslite_train.compiler.ir import INT
from mslite_train.formats.msfile.enums import TYPE_CODES


def convert_port(y: Tensor, x: Tensor) -> list[Node]:
    x.quant_params = x.backend_data = None  # The port is a new tensor of plain bytes.
    return [Node("Cast", [x, constant_tensor([TYPE_CODES[y.dtype]], INT)], [y])]
