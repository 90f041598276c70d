"""Train a small ONNX model on handwritten digits, export it, and predict with the export.

It needs the `examples` extra. The model is built here so that it needs no PyTorch: any ONNX file would do.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mslite_train as mt

NET = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[N, 1, 8, 8] image) => (float[N, 10] scores) {
    edges = Conv <pads = [1, 1, 1, 1]> (image, conv_weight, conv_bias)
    active = Relu (edges)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    features = Flatten (pooled)
    scores = Gemm <transB = 1> (features, fc_weight, fc_bias)
}
"""
SHAPES = {"conv_weight": (32, 1, 3, 3), "conv_bias": (32,), "fc_weight": (10, 512), "fc_bias": (10,)}


def write_untrained_model(path):
    model, random = parser.parse_model(NET), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.1, shape).astype(np.float32), name))
    onnx.save(model, path)


def main():
    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 16
    x, x_test, y, y_test = train_test_split(images, digits.target, test_size=0.2, random_state=0)

    with tempfile.TemporaryDirectory() as folder:
        source, exported = Path(folder, "digits.onnx"), Path(folder, "digits.ms")
        write_untrained_model(source)

        data = mt.make_trainable(source, loss="cross_entropy", optimizer=mt.Adam(0.005), batch_size=32)
        with mt.TrainModel(data) as model:
            model.fit(x, y, epochs=12, validation_split=0.1, seed=0)
            model.export(exported)

        with mt.Model(exported) as model:
            accuracy = np.mean(model.predict(x_test).argmax(axis=1) == y_test)
    print(f"Held-out accuracy of the exported model: {accuracy:.1%}")


if __name__ == "__main__":
    main()
