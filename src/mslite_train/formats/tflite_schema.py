"""The FlatBuffers tables and enum values of a .tflite file, as far as the TFLite frontend and backend use them.

Tables are in the notation of `flatbuffer.layout`. A file identifies a field by its position alone, so the names here
are this package's own, and a field that nothing reads still has to hold its position.
"""

import numpy as np

from mslite_train.formats.flatbuffer import Schema

IDENTIFIER = b"TFL3"
VERSION = 3
# The number of each tensor type.
TYPES = {
    np.dtype(name): code
    for name, code in {
        "float32": 0, "float16": 1, "int32": 2, "uint8": 3, "int64": 4, "bool": 6, "int16": 7, "int8": 9, "float64": 10,
    }.items()
}  # fmt: skip
COMPLEX_TYPE = 8  # That of a Fourier transform, which only lies between operators.
RESOURCE_TYPE = 13  # That of a variable's handle.
# The tensor types with several values in a byte, by number: the dtype that they are unpacked to, and bits per value.
PACKED_TYPES = {17: (np.dtype(np.int8), 4), 19: (np.dtype(np.int8), 2), 20: (np.dtype(np.uint8), 4)}
BLOCKWISE = 2  # The `details_kind` of a Quantization table whose `details` are a Blocks table.
SAME, VALID = 0, 1  # The values of a `padding` option.
RELU, RELU6 = 1, 3  # Values of an `activation` option, which is the operator's fused activation.

# The built-in operators, in the order of their numbers.
_OPERATOR_NAMES = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION
    LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD
    RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N
    GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE
    HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
"""
OPERATORS = {name: number for number, name in enumerate(_OPERATOR_NAMES.split())}

_STRIDES = "padding:i8 stride_w:i32 stride_h:i32"
_DILATIONS = "gap_w:i32=1 gap_h:i32=1"
# For each operator that has options: the `options_kind` that selects its table of options, and that table's fields.
OPTIONS = {
    "CONV_2D": (1, f"{_STRIDES} activation:i8 {_DILATIONS}"),
    "DEPTHWISE_CONV_2D": (2, f"{_STRIDES} multiplier:i32 activation:i8 {_DILATIONS}"),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), (5, f"{_STRIDES} width:i32 height:i32 activation:i8")),
    "SVDF": (6, "rank:i32 activation:i8"),
    "FULLY_CONNECTED": (8, "activation:i8 weights_format:i8 keep_axes:bool asymmetric:bool bias_type:i8 spec:bytes"),
    "SOFTMAX": (9, "beta:f32"),
    "CONCATENATION": (10, "axis:i32 activation:i8"),
    "ADD": (11, "activation:i8"),
    "MUL": (21, "activation:i8"),
    "GATHER": (23, "axis:i32 batch_axes:i32"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), (27, "keep_axes:bool")),
    **dict.fromkeys(("REDUCE_ANY", "REDUCE_ALL"), (27, "keep_axes:bool")),
    "SUB": (28, "activation:i8"),
    "DIV": (29, "activation:i8"),
    "TRANSPOSE_CONV": (49, f"{_STRIDES} activation:i8"),
    "SHAPE": (55, "type:i8"),
    "LEAKY_RELU": (75, "alpha:f32"),
    "BATCH_MATMUL": (101, "flip_a:bool flip_b:bool"),
    "CUMSUM": (102, "exclusive:bool reverse:bool"),
    "GELU": (116, "approximate:bool"),
    "L2_POOL_2D": (5, f"{_STRIDES} width:i32 height:i32 activation:i8"),
    "L2_NORMALIZATION": (12, "activation:i8"),
    "LOCAL_RESPONSE_NORMALIZATION": (13, "radius:i32 bias:f32 alpha:f32 beta:f32"),
    "RESIZE_BILINEAR": (15, "unused:i32 also_unused:i32 corners:bool half_pixels:bool"),
    "RESHAPE": (17, "shape:i32[]"),
    "SPACE_TO_DEPTH": (19, "block:i32"),
    "SQUEEZE": (30, "axes:i32[]"),
    "STRIDED_SLICE": (32, "no_start:i32 no_stop:i32 ellipsis:i32 new_axis:i32 single:i32 offset:bool"),
    "PACK": (59, "count:i32 axis:i32"),
    "ONE_HOT": (61, "axis:i32"),
    "UNPACK": (64, "count:i32 axis:i32"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (71, "squash:i8 clip:f32 projection_clip:f32 time_first:bool"),
    "RESIZE_NEAREST_NEIGHBOR": (74, "corners:bool half_pixels:bool"),
    "MIRROR_PAD": (77, "symmetric:i8"),
    "REVERSE_SEQUENCE": (87, "axis:i32 batch_axis:i32"),
    "IF": (92, "yes:i32 no:i32"),
    "WHILE": (93, "condition:i32 body:i32"),
    "DEPTH_TO_SPACE": (94, "block:i32"),
    "CALL_ONCE": (103, "body:i32"),
    "CONV_3D": (106, "padding:i8 stride_d:i32 stride_w:i32 stride_h:i32 activation:i8 gap_d:i32=1 " + _DILATIONS),
    "VAR_HANDLE": (111, "container:str name:str"),
}

_TABLES = {
    "Model": (
        "version:u32 codes:Code[] subgraphs:Subgraph[] description:str buffers:Buffer[] unused:i32[] "
        "metadata:Metadata[] signatures:Signature[]"
    ),
    "Code": "short_number:i8 custom:str version:i32=1 number:i32",
    "Subgraph": "tensors:Tensor[] inputs:i32[] outputs:i32[] operators:Operator[] name:str",
    "Tensor": (
        "shape:i32[] type:i8 buffer:u32 name:str quantization:Quantization variable:bool sparsity:Sparsity "
        "signature:i32[] has_rank:bool variants:Empty[] external_buffer:u32"
    ),
    "Quantization": "min:f32[] max:f32[] scales:f32[] zeros:i64[] details_kind:u8 details:Empty|Blocks|Empty axis:i32",
    "Blocks": "scales:i32 zeros:i32 block_size:i32 block_shape:i32[]",
    "Sparsity": "order:i32[] block_axes:i32[] levels:Level[]",
    "Level": "format:i8 size:i32 segments_kind:u8 segments:I32|U16|U8 indices_kind:u8 indices:I32|U16|U8",
    "I32": "values:i32[]",
    "U16": "values:u16[]",
    "U8": "values:u8[]",
    "Operator": (
        "code:u32 inputs:i32[] outputs:i32[] options_kind:u8 options:union custom_options:bytes custom_format:i8 "
        "mutated_inputs:bool[] intermediates:i32[]"
    ),
    "Buffer": "data:bytes offset:i64 size:i64",
    "Metadata": "name:str buffer:u32",
    "Signature": "inputs:Entry[] outputs:Entry[] key:str unused:str subgraph:u32",
    "Entry": "name:str tensor:u32",
    "Empty": "",
    # The tables of options are named by their number.
    **{str(number): fields for number, fields in OPTIONS.values()},
}
# `options_kind` is one byte. Options that are not listed above are read as an empty table.
_OPTIONS_UNION = [str(number) if str(number) in _TABLES else "Empty" for number in range(1, 256)]
SCHEMA = Schema(_TABLES, _OPTIONS_UNION)
