"""The tables and numbers of a .tflite file, as far as this package uses them."""

import numpy as np

from mslite_train.flatbuffer import Schema

IDENTIFIER, VERSION = b"TFL3", 3
TYPES = {np.dtype(name): code for name, code in {"float32": 0, "int32": 2, "bool": 6, "int8": 9}.items()}
SAME, VALID = 0, 1
RELU, RELU6 = 1, 3

OPERATORS = {
    "ADD": 0, "AVERAGE_POOL_2D": 1, "CONCATENATION": 2, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4, "DEQUANTIZE": 6,
    "FLOOR": 8, "FULLY_CONNECTED": 9, "LOGISTIC": 14, "MAX_POOL_2D": 17, "MUL": 18, "RELU": 19, "RELU6": 21,
    "RESHAPE": 22, "SOFTMAX": 25, "TANH": 28, "PAD": 34, "GATHER": 36, "TRANSPOSE": 39, "MEAN": 40, "SUB": 41,
    "DIV": 42, "EXP": 47, "TOPK_V2": 48, "LOG_SOFTMAX": 50, "CAST": 53, "MAXIMUM": 55, "MINIMUM": 57, "LESS": 58,
    "NEG": 59, "PADV2": 60, "LESS_EQUAL": 63, "SLICE": 65, "SIN": 66, "TRANSPOSE_CONV": 67, "TILE": 69, "EQUAL": 71,
    "NOT_EQUAL": 72, "LOG": 73, "SUM": 74, "SQRT": 75, "SHAPE": 77, "POW": 78, "REDUCE_PROD": 81, "REDUCE_MAX": 82,
    "LOGICAL_OR": 84, "LOGICAL_AND": 86, "REDUCE_MIN": 89, "SQUARE": 92, "FLOOR_MOD": 95, "LEAKY_RELU": 98,
    "ABS": 101, "COS": 108, "ELU": 111, "QUANTIZE": 114, "ROUND": 116, "HARD_SWISH": 117, "SELECT_V2": 123,
    "BATCH_MATMUL": 126, "CUMSUM": 128, "BROADCAST_TO": 130, "GELU": 150, "UNSORTED_SEGMENT_MAX": 154,
    "UNSORTED_SEGMENT_SUM": 155,
}  # fmt: skip

_STRIDES, _GAPS = "padding:i8 stride_w:i32 stride_h:i32", "gap_w:i32=1 gap_h:i32=1"
# For the operators that have options: the number of their table, and its fields.
OPTIONS = {
    "CONV_2D": (1, f"{_STRIDES} activation:i8 {_GAPS}"),
    "DEPTHWISE_CONV_2D": (2, f"{_STRIDES} multiplier:i32 activation:i8 {_GAPS}"),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), (5, f"{_STRIDES} width:i32 height:i32 activation:i8")),
    "FULLY_CONNECTED": (8, "activation:i8 weights_format:i8 keep_axes:bool"),
    "SOFTMAX": (9, "beta:f32"),
    "CONCATENATION": (10, "axis:i32"),
    "ADD": (11, "activation:i8"),
    "MUL": (21, "activation:i8"),
    "GATHER": (23, "axis:i32"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), (27, "keep_axes:bool")),
    "SUB": (28, "activation:i8"),
    "DIV": (29, "activation:i8"),
    "TRANSPOSE_CONV": (49, f"{_STRIDES} activation:i8"),
    "SHAPE": (55, "type:i8"),
    "LEAKY_RELU": (75, "alpha:f32"),
    "BATCH_MATMUL": (101, "flip_a:bool flip_b:bool"),
    "CUMSUM": (102, "exclusive:bool reverse:bool"),
    "GELU": (116, "approximate:bool"),
}

_TABLES = {
    "Model": (
        "version:u32 codes:Code[] subgraphs:Subgraph[] description:str buffers:Buffer[] unused:i32[] "
        "metadata:Metadata[] signatures:Signature[]"
    ),
    "Code": "short_number:i8 custom:str version:i32=1 number:i32",
    "Subgraph": "tensors:Tensor[] inputs:i32[] outputs:i32[] operators:Operator[] name:str",
    "Tensor": (
        "shape:i32[] type:i8 buffer:u32 name:str quantization:Quantization variable:bool sparsity:Empty "
        "signature:i32[] has_rank:bool"
    ),
    "Quantization": "min:f32[] max:f32[] scales:f32[] zeros:i64[] details_kind:u8 details:Empty axis:i32",
    "Operator": "code:u32 inputs:i32[] outputs:i32[] options_kind:u8 options:union",
    "Buffer": "data:bytes",
    "Metadata": "name:str buffer:u32",
    "Signature": "inputs:Entry[] outputs:Entry[] key:str unused:str subgraph:u32",
    "Entry": "name:str tensor:u32",
    "Empty": "",
    **{str(number): fields for number, fields in OPTIONS.values()},
}
SCHEMA = Schema(_TABLES, [str(number) if str(number) in _TABLES else "Empty" for number in range(1, 256)])
