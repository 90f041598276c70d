"""Writes untrained nets as ONNX, so that the examples need no PyTorch. Any ONNX file would do."""

import numpy as np
from onnx import numpy_helper, parser

DENSE = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[N, {inputs}] features) => (float[N, {outputs}] scores) {{
    hidden = Gemm <transB = 1> (features, body_weight, body_bias)
    active = Relu (hidden)
    scores = Gemm <transB = 1> (active, head_weight, head_bias)
}}
"""
CONVOLUTIONAL = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[N, 1, {side}, {side}] image) => (float[N, {outputs}] scores) {{
    hidden = Conv <pads = [1, 1, 1, 1]> (image, body_weight, body_bias)
    active = Relu (hidden)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    flat = Flatten (pooled)
    scores = Gemm <transB = 1> (flat, head_weight, head_bias)
}}
"""


def with_weights(text, **layers):
    model, random = parser.parse_model(text), np.random.default_rng(0)
    for layer, (rows, *others) in layers.items():
        for name, shape in ((f"{layer}_weight", (rows, *others)), (f"{layer}_bias", (rows,))):
            values = random.uniform(-1, 1, shape) / np.sqrt(np.prod(others))
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model.SerializeToString()


def dense_net(inputs, width, outputs):
    return with_weights(DENSE.format(inputs=inputs, outputs=outputs), body=(width, inputs), head=(outputs, width))


def convolutional_net(side, outputs):
    text = CONVOLUTIONAL.format(side=side, outputs=outputs)
    return with_weights(text, body=(8, 1, 3, 3), head=(outputs, 8 * (side // 2) ** 2))
