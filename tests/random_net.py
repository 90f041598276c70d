import random

import numpy as np
import onnx.parser
from onnx import numpy_helper


class RandomNet:
    """Convolutions, norms, activations, pools and skip connections in ONNX's text form."""

    def __init__(self, seed):
        self.pick, self.rng = random.Random(seed).choice, np.random.default_rng(seed)
        self.lines, self.weights = [], []
        self.shape = [self.pick([2, 8, 9]), self.pick([1, 3, 16]), self.pick([8, 13]), self.pick([8, 12])]

    def weight(self, *shape, center=0.0, spread=None):
        value = self.rng.normal(center, spread or np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def block(self, x, channels):
        depthwise, size, stride = (
            channels > 1 and self.pick([False, False, True]),
            self.pick([1, 3]),
            self.pick([1, 1, 2]),
        )
        width, groups = (channels, channels) if depthwise else (self.pick([channels, 6, 32]), 1)
        inputs = [
            self.weight(width, channels // groups, size, size),
            *self.pick([[], [self.weight(width, spread=0.1)]]),
        ]
        y = self.node(
            f"Conv<group={groups}, kernel_shape={[size] * 2}, strides={[stride] * 2}, pads={[size // 2] * 4}>",
            x,
            *inputs,
        )
        if self.pick([False, True]):
            y = self.node(
                "BatchNormalization", y, *(self.weight(width, center=center, spread=0.1) for center in (1, 0, 0, 1))
            )
        if (width, stride) == (channels, 1):
            y = self.node("Add", x, y)
        activation = self.pick(["Relu", "Relu", "Clip", "Tanh", "HardSwish"])
        y = self.node(activation, y, *(["zero", "six"] if activation == "Clip" else []))
        return self.pick([y, y, None]) or self.node("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>", y), width

    def write(self, path):
        x, channels = "x", self.shape[1]
        for _ in range(3):
            x, channels = self.block(x, channels)
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        body = "\n".join(
            [*self.lines, f"y = Gemm<transB=1>({x}, {self.weight(10, channels)}, {self.weight(10, spread=0.1)})"]
        )
        header = f'<ir_version: 8, opset_import: ["" : 17]> net (float{self.shape} x) => (float[{self.shape[0]}, 10] y)'
        model = onnx.parser.parse_model(f"{header} <float zero = {{0}}, float six = {{6}}> {{{body}}}")
        model.graph.initializer.extend(self.weights)
        onnx.save(model, path)
