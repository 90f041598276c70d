"""The node between an input or output of a C export and the tensor that its other nodes use."""

from __future__ import annotations

import math

from mslite_train.compiler.backends.c import fixed_point
from mslite_train.compiler.backends.c.text import TYPES, loop
from mslite_train.compiler.backends.ports import PIXELS, UINT8, UINT8_OFFSET
from mslite_train.compiler.backends.program import Node, Tensor

RAW_PIXELS = "raw pixels"  # The `backend_data` of such an input.


def convert_port(y: Tensor, x: Tensor) -> list[Node]:
    if x.dtype == UINT8:
        x.quant_params = None  # Both entry points take the bytes as they are.
        x.backend_data = RAW_PIXELS
    if x.quant_params:
        element = fixed_point.dequantized("a[i]", x.quant_params)
    elif not y.quant_params:
        element = f"({TYPES[y.dtype]})a[i]"
    elif x.dtype == UINT8 and y.quant_params == PIXELS.signed_params:
        element = f"(int8_t)(a[i] - {UINT8_OFFSET})"
    else:
        element = fixed_point.quantized("(float)a[i]", y.quant_params)
    return [Node(loop("i", math.prod(y.shape), f"y[i] = {element};"), [x], [y])]
