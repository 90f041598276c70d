"""Edits the last layers in the template of an ONNX source, which is its graph, for `export/onnx_heads.py`."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper

from mslite_train.compiler.ir import Array, Shape, require


class HeadEditor:
    def __init__(self, template: bytes) -> None:
        self._graph = onnx.GraphProto.FromString(template)
        del self._graph.value_info[:]  # Some of these shapes have the old classes.

    def replace_weight(self, name: str, array: Array, filter_rank: int) -> None:
        """`array` has the compiler's layout, in which filters have their channels last and at least two other axes."""
        if filter_rank:
            array = np.moveaxis(array[:, 0] if filter_rank == 1 else array, -1, 1)
        arrays = {name: array, f"{name}/transposed": array.T}
        tensors = [tensor for tensor in self._graph.initializer if tensor.name in arrays]
        require(tensors, f"its source has no place for {name!r}")
        for tensor in tensors:
            tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(arrays[tensor.name]), tensor.name))
        for x in self._graph.input:  # Old files list their initializers as inputs too.
            if x.name in arrays:
                _set_static_sizes(x, arrays[x.name].shape)

    def set_output_shape(self, name: str, shape: Shape) -> None:
        _set_static_sizes(next(y for y in self._graph.output if y.name == name), shape)

    def to_bytes(self) -> bytes:
        return bytes(self._graph.SerializeToString())


def _set_static_sizes(x: onnx.ValueInfoProto, shape: Shape) -> None:
    dimensions = x.type.tensor_type.shape.dim
    require(len(dimensions) == len(shape), f"its new head gives {x.name!r} other axes")
    for dimension, size in zip(dimensions, shape, strict=True):
        if dimension.dim_value > 0:
            dimension.dim_value = size
