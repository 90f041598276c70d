"""The FlatBuffers tables of a .ms file, in the notation of `flatbuffer.layout`.

The fields have the names that the classes in `structure` give them, so the reader and the writer pass them by name.
"""

from mslite_train.formats.flatbuffer import Schema
from mslite_train.formats.msfile.operators import ATTRIBUTES, OPERATORS

IDENTIFIER = b"MSL2"

_TABLES = {
    "Graph": (
        "name:str version:str framework:i32 inputs:u32[] outputs:u32[] pool_size:u32 nodes:Node[] tensors:Tensor[] "
        "subgraphs:Subgraph[] obfuscated:bool obfuscation:bytes"
    ),
    "Subgraph": "name:str inputs:u32[] outputs:u32[] nodes:u32[] tensors:u32[]",
    "Node": "name:str unused:i32 primitive:Primitive inputs:u32[] outputs:u32[] quantization:i32 device:i32=-1",
    # A node's operator: its number, and the table of that operator's attributes.
    "Primitive": "number:u8 attrs:union",
    "Tensor": (
        "kind:i32 type:i32 shape:i32[] format:i32 ref_count:i32 offset:i32 data:bytes quantization:Quantization[] "
        "clusters:f32[] name:str huffman:bool compression:i32 external:External[]"
    ),
    "Quantization": (
        "scale:f64=1 zero_point:i32 min:f64 max:f64 narrow_range:bool=1 bits:i32=8 initialized:bool "
        "variance_correction:f32=1 mean_correction:f32 target_type:i32=32 rounding:i32=1 multiplier:i32=1"
    ),
    "External": "checksum:str location:str offset:i64 length:i64=-1",
    # These three are types of attributes: a matrix of integers, one of its rows, and an attribute of a custom operator.
    "Rows": "data:Row[]",
    "Row": "data:i64[]",
    "Attribute": "name:str data:bytes",
}
SCHEMA = Schema(_TABLES | ATTRIBUTES, OPERATORS)
