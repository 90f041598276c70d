"""Writes digits.onnx, the untrained net that the quickstart and the guides begin with."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

NET = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[N, 1, 8, 8] image) => (float[N, 10] scores) {
    edges = Conv <pads = [1, 1, 1, 1]> (image, "conv.weight", "conv.bias")
    active = Relu (edges)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    features = Flatten (pooled)
    scores = Gemm <transB = 1> (features, "fc.weight", "fc.bias")
}
"""
SHAPES = {"conv.weight": (32, 1, 3, 3), "conv.bias": (32,), "fc.weight": (10, 512), "fc.bias": (10,)}

model = parser.parse_model(NET)
rng = np.random.default_rng(0)
for name, shape in SHAPES.items():
    weight = rng.normal(0, 0.1, shape).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, name))
onnx.save(model, Path(__file__).with_name("digits.onnx"))
