"""Builds small .tflite files for tests from their tensors and operators, with LiteRT's own schema."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def table(kind, **fields):
    """Return a record of the schema, such as a "Tensor", with those fields."""
    result = getattr(schema, kind + "T")()
    vars(result).update(fields)
    return result


def scaled(scales, zeros=None, axis=0):
    """Return the quantization parameters for a tensor."""
    scales = np.ravel(scales).tolist()
    return table("QuantizationParameters", scale=scales, zeroPoint=zeros or [0] * len(scales), quantizedDimension=axis)


def packed(integers, bits):
    """Return bytes that each hold several integers of that width, the first in the lowest bits."""
    parts = (integers.astype(np.uint8) & (2**bits - 1)).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(parts << np.arange(0, 8, bits, np.uint8), axis=1)


class Net:
    """A model with the input "x" and the output "y". The methods that add to it return it, so that calls chain."""

    def __init__(self):
        self.tensors, self.buffers, self.codes, self.operators = {}, [table("Buffer")], [], []

    def tensor(self, name, shape, kind="FLOAT32", **fields):
        self.tensors[name] = table(
            "Tensor", name=name, shape=list(shape), type=getattr(schema.TensorType, kind), **fields
        )
        return self

    def constant(self, name, data, shape=None, kind=None, **fields):
        self.buffers.append(table("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        kind = kind or data.dtype.name.upper()
        return self.tensor(name, shape or data.shape, kind, buffer=len(self.buffers) - 1, **fields)

    def index(self, name):
        return -1 if name == "-" else list(self.tensors).index(name)

    def operator(self, kind, inputs, output, options=None, **fields):
        """`inputs` has names with spaces between them, and "-" for an input that is left out."""
        number = getattr(schema.BuiltinOperator, kind)
        self.codes.append(table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127)))
        node = table("Operator", opcodeIndex=len(self.operators), outputs=[self.index(output)])
        node.inputs = [self.index(name) for name in inputs.split()]
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, options + "Options")
            node.builtinOptions = table(options + "Options", **fields)
        self.operators.append(node)
        return self

    def dense(self, inputs, output):
        return self.operator("FULLY_CONNECTED", inputs, output, "FullyConnected")

    def file(self):
        interface = {"inputs": [self.index("x")], "outputs": [self.index("y")]}
        graph = table("SubGraph", tensors=list(self.tensors.values()), operators=self.operators, **interface)
        model = table("Model", version=3, operatorCodes=self.codes, buffers=self.buffers, subgraphs=[graph])
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
