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


def with_random_weights(text, **weight_shapes):
    """Parse an ONNX model's text, give each named layer a random weight and bias, and return the model's bytes."""
    model = parser.parse_model(text)
    rng = np.random.default_rng(0)
    for layer, weight_shape in weight_shapes.items():
        fan_in = np.prod(weight_shape[1:])
        for name, shape in (f"{layer}_weight", weight_shape), (f"{layer}_bias", weight_shape[:1]):
            values = rng.uniform(-1, 1, shape) / np.sqrt(fan_in)
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model.SerializeToString()


def dense_net(inputs, width, outputs):
    """Return a net with one hidden layer of `width` units."""
    text = DENSE.format(inputs=inputs, outputs=outputs)
    return with_random_weights(text, body=(width, inputs), head=(outputs, width))


def convolutional_net(side, outputs):
    """Return a net with one convolution, for grey images of `side` by `side` pixels."""
    filters = 8
    pooled_features = filters * (side // 2) ** 2
    text = CONVOLUTIONAL.format(side=side, outputs=outputs)
    return with_random_weights(text, body=(filters, 1, 3, 3), head=(outputs, pooled_features))
