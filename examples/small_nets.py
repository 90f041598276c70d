"""Writes an untrained dense net as ONNX, so that the examples need no PyTorch. Any ONNX file would do."""

import numpy as np
from onnx import numpy_helper, parser

NET = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[N, {inputs}] features) => (float[N, {outputs}] scores) {{
    hidden = Gemm <transB = 1> (features, body_weight, body_bias)
    active = Relu (hidden)
    scores = Gemm <transB = 1> (active, head_weight, head_bias)
}}
"""


def dense_net(inputs, width, outputs):
    model, random = parser.parse_model(NET.format(inputs=inputs, outputs=outputs)), np.random.default_rng(0)
    for layer, rows, columns in (("body", width, inputs), ("head", outputs, width)):
        for name, shape in ((f"{layer}_weight", (rows, columns)), (f"{layer}_bias", (rows,))):
            values = random.uniform(-1, 1, shape) / np.sqrt(columns)
            model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model.SerializeToString()
