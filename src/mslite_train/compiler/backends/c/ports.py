"""The types of a C export's inputs and outputs, and the nodes between those and the tensors that it computes with."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from mslite_train.compiler.backends.c import fixed_point
from mslite_train.compiler.backends.c.text import TYPES, loop
from mslite_train.compiler.backends.ports import INT8, PIXELS, UINT8, UINT8_OFFSET
from mslite_train.compiler.backends.program import Node, Program, Tensor
from mslite_train.compiler.ir import FLOAT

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


def with_int8_ports(program: Program, state_count: int) -> Program:
    """Take out the nodes that only quantize a float input or dequantize an output, as an int8 source's graph has them.

    The export then has an int8 entry point, and that for floats does the same conversions around it. The last
    `state_count` inputs and outputs are state, which stays float.
    """
    inputs, outputs = list(program.inputs), list(program.outputs)
    if any(x.quant_params for x in inputs + outputs):  # The quantizer has chosen which of them are floats.
        return program
    readers = Counter(x for node in program.nodes for x in node.inputs)
    nodes = []
    for node in program.nodes:
        if node.attrs.get("converts"):
            x, y = node.inputs[0], node.outputs[0]
            is_own_input = x in inputs[: len(inputs) - state_count] and readers[x] == 1 and y not in outputs
            is_own_output = y in outputs[: len(outputs) - state_count] and not readers[y]
            if is_own_input and (x.dtype, y.dtype) == (FLOAT, INT8):
                y.name = x.name
                inputs[inputs.index(x)] = y
                continue
            if is_own_output and (x.dtype, y.dtype) == (INT8, FLOAT) and x.data is None and x not in inputs + outputs:
                x.name = y.name
                outputs[outputs.index(y)] = x
                continue
        nodes.append(node)
    return replace(program, inputs=inputs, outputs=outputs, nodes=nodes)
