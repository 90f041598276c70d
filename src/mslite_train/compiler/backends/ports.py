"""Gives a program's inputs and outputs the types that an app asks for, by a node that converts each.

Such a node only reinterprets or rounds. What changes the meaning of an input is done in the graph, before quantizing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from mslite_train.compiler.backends.program import Node, Program, Tensor
from mslite_train.compiler.ir import FLOAT, INT, DType, QuantParams

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
UINT8_OFFSET = 128  # A uint8 is this much larger than the int8 that stands for the same number.

# Returns the nodes that compute its first tensor from its second. A zero point is in terms of its tensor's type.
Converter: TypeAlias = Callable[[Tensor, Tensor], list[Node]]


@dataclass(frozen=True)
class PortType:
    """How an input or an output is stored. An integer without `params` takes those that the quantizer has chosen."""

    dtype: DType
    params: QuantParams | None = None  # The zero point is in terms of `dtype`.
    covers_output: bool = False  # Whether `params` are known to cover the numbers of a float output.

    @property
    def signed_params(self) -> QuantParams | None:
        """The parameters of the signed integers that the nodes compute with."""
        if self.params and self.dtype == UINT8:
            return replace(self.params, zero_point=self.params.zero_point - UINT8_OFFSET)
        return self.params


FLOATS = PortType(FLOAT)
PIXELS = PortType(UINT8, QuantParams((1.0,)))


def _retyped(x: Tensor, wanted: PortType | None, *, is_input: bool) -> Tensor | None:
    """Return the tensor that the app sees in place of `x`, or None if that is `x` itself."""
    if not wanted or x.dtype == wanted.dtype:
        return None
    if x.dtype == INT:
        return replace(x, dtype=UINT8) if wanted == PIXELS else None
    if wanted.dtype.kind == "f":
        return replace(x, dtype=wanted.dtype, quant_params=None)
    if wanted.params and (is_input or (wanted.covers_output and x.dtype == FLOAT)):
        return replace(x, dtype=wanted.dtype, quant_params=wanted.params)
    if x.dtype == INT8 and x.quant_params and wanted.dtype == UINT8:
        params = replace(x.quant_params, zero_point=x.quant_params.zero_point + UINT8_OFFSET)
        return replace(x, dtype=UINT8, quant_params=params)
    return None  # Nothing tells whether the numbers of a float output fit any integers.


def with_port_types(program: Program, types: Mapping[str, PortType], convert: Converter) -> Program:
    """Return the program with those types for the inputs and outputs of those names."""
    inputs = [_retyped(x, types.get(x.name), is_input=True) or x for x in program.inputs]
    outputs = [_retyped(y, types.get(y.name), is_input=False) or y for y in program.outputs]
    before, after = [], []
    for port, x in zip(inputs, program.inputs, strict=True):
        if port is not x:
            before += convert(x, port)
    for port, y in zip(outputs, program.outputs, strict=True):
        if port is not y:
            after += convert(port, y)
    return replace(program, inputs=inputs, outputs=outputs, nodes=[*before, *program.nodes, *after])
