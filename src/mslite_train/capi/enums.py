"""The enumerations of the C API, with the values of its headers."""

from enum import IntEnum
from typing import TypeVar

from mslite_train.errors import InputError

E = TypeVar("E", bound=IntEnum)


class Status(IntEnum):
    """What a C function returns: MSStatus."""

    SUCCESS = 0
    CORE_FAILED = 1
    ERROR = 0xFFFFFFFF
    NULLPTR = 0xFFFFFFFE
    PARAM_INVALID = 0xFFFFFFFD
    NO_CHANGE = 0xFFFFFFFC
    SUCCESS_EXIT = 0xFFFFFFFB
    MEMORY_FAILED = 0xFFFFFFFA
    NOT_SUPPORT = 0xFFFFFFF9
    THREAD_POOL_ERROR = 0xFFFFFFF8
    UNINITIALIZED_OBJ = 0xFFFFFFF7
    FILE_ERROR = 0xFFFFFFF6
    SERVICE_DENY = 0xFFFFFFF5
    MODEL_REBUILD = 0xFFFFFFF4
    OUT_OF_TENSOR_RANGE = 0xFFFFFF9C
    INPUT_TENSOR_ERROR = 0xFFFFFF9B
    REENTRANT_ERROR = 0xFFFFFF9A
    GRAPH_FILE_ERROR = 0xFFFFFF38
    NOT_FIND_OP = 0xFFFFFED4
    INVALID_OP_NAME = 0xFFFFFED3
    INVALID_OP_ATTR = 0xFFFFFED2
    OP_EXECUTE_FAILURE = 0xFFFFFED1
    FORMAT_ERROR = 0xFFFFFE70
    INFER_ERROR = 0xFFFFFE0C
    INFER_INVALID = 0xFFFFFE0B
    INPUT_PARAM_INVALID = 0xFFFFFDA8


class DataType(IntEnum):
    """The type of a tensor's elements: MSDataType. The numeric ones lie between NUMBER_BEGIN and NUMBER_END."""

    UNKNOWN = 0
    STRING = 12
    LIST = 13
    TUPLE = 14
    TENSOR = 17
    NUMBER_BEGIN = 29
    BOOL = 30
    INT8 = 32
    INT16 = 33
    INT32 = 34
    INT64 = 35
    UINT8 = 37
    UINT16 = 38
    UINT32 = 39
    UINT64 = 40
    FLOAT16 = 42
    FLOAT32 = 43
    FLOAT64 = 44
    NUMBER_END = 46
    INVALID = 0x7FFFFFFF


class Format(IntEnum):
    """The order of a tensor's axes: MSFormat."""

    NCHW = 0
    NHWC = 1
    NHWC4 = 2
    HWKC = 3
    HWCK = 4
    KCHW = 5
    CKHW = 6
    KHWC = 7
    CHWK = 8
    HW = 9
    HW4 = 10
    NC = 11
    NC4 = 12
    NC4HW4 = 13
    NCDHW = 15
    NWC = 16
    NCW = 17


class ModelType(IntEnum):
    """The format of a model's file: MSModelType. MINDIR stands for .ms files too."""

    MINDIR = 0
    INVALID = 0xFFFFFFFF


class DeviceType(IntEnum):
    """The kind of a device: MSDeviceType."""

    CPU = 0
    GPU = 1
    KIRIN_NPU = 2
    INVALID = 100


class OptimizationLevel(IntEnum):
    """How much of training runs in float16: MSOptimizationLevel. On a CPU without such kernels, none does."""

    O0 = 0
    O2 = 2
    O3 = 3
    AUTO = 4
    INVALID = 0xFFFFFFFF


class QuantizationType(IntEnum):
    """What an export quantizes: MSQuantizationType."""

    NONE = 0
    WEIGHT = 1
    FULL = 2
    UNKNOWN = 0xFFFFFFFF


def as_enum(kind: type[E], value: int) -> E:
    """Return the member of `kind` with that value, or raise an InputError that lists the choices."""
    try:
        return kind(value)
    except ValueError:
        raise InputError(f"{value!r} is not a {kind.__name__}. The choices are {list(kind.__members__)}.") from None
