"""Small ONNX models from text, and what onnx's reference evaluator makes of them."""

import numpy as np
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator


def weights(**shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def model(inputs, body, constants, outputs="float[] y", opset=20, dtype=np.float32):
    text = f'<ir_version: 9, opset_import: ["" : {opset}]> net ({inputs}) => ({outputs}) {{ {body} }}'
    result = parser.parse_model(text)
    for name, value in constants.items():
        array = np.asarray(value)
        result.graph.initializer.append(
            numpy_helper.from_array(array.astype(dtype) if array.dtype.kind == "f" else array, name)
        )
    return result


def source(*arguments, **options):
    return model(*arguments, **options).SerializeToString()


def evaluate(inputs, body, constants, x):
    """In float64, so that finite differences are exact enough."""
    net = model(inputs, body, constants, dtype=np.float64)
    return ReferenceEvaluator(net).run(None, {"x": x.astype(np.float64) if x.dtype.kind == "f" else x})[0]


DENSE = """
    a = Gemm <transB = 1> (x, body_weight, body_bias)
    b = Tanh (a)
    y = Gemm <transB = 1> (b, fc_weight, fc_bias)
"""
DENSE_WEIGHTS = weights(body_weight=(6, 4), body_bias=6, fc_weight=(3, 6), fc_bias=3)
MLP = source("float[N, 4] x", DENSE, DENSE_WEIGHTS)
