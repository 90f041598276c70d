"""The numbers that a .ms file uses for data types and attribute values. The enums list only those that we need."""

from enum import IntEnum
from typing import Any

import numpy as np

DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {
        30: "bool", 32: "int8", 33: "int16", 34: "int32", 35: "int64", 37: "uint8", 38: "uint16", 39: "uint32",
        40: "uint64", 42: "float16", 43: "float32", 44: "float64",
    }.items()
}  # fmt: skip
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
INT32, FLOAT32 = 34, 43


class TensorKind(IntEnum):
    """Where a tensor's value comes from. Every tensor with data in the file is a CONSTANT, also one that trains."""

    CONSTANT = 0
    PARAMETER = 1
    COMPUTED = 2


class Format(IntEnum):
    """The order of a tensor's axes. K counts a convolution's filters."""

    NCHW = 0
    NHWC = 1
    KHWC = 7


class PadMode(IntEnum):
    PAD = 0  # The node lists its pads.
    SAME = 1
    VALID = 2


class RoundMode(IntEnum):
    """How a pooling node rounds the size of its output."""

    FLOOR = 0
    CEIL = 1


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SIGMOID = 2
    RELU6 = 3
    ELU = 4
    LEAKY_RELU = 5
    SOFTPLUS = 9
    TANH = 10
    HSWISH = 12
    HSIGMOID = 13
    HARD_TANH = 16
    SWISH = 18
    GELU = 19


class ReduceMode(IntEnum):
    MEAN = 0
    MAX = 1
    MIN = 2
    PRODUCT = 3
    SUM = 4
    SUM_OF_SQUARES = 5
    ABSOLUTE_SUM = 6
    ALL = 7
    L2 = 8


class Quantization(IntEnum):
    """What is quantized in a node."""

    NONE = 0
    WEIGHTS = 4  # The weights are stored as integers, and the node computes on floats.
    ALL = 5  # The activations are quantized too, and the node computes on integers.
