"""`rounding_1` has a quantization-aware model, whose network holds its scales. Run as a program, this writes it."""

from pathlib import Path

import numpy as np
import onnxruntime
from export.runners import in_litert
from onnx import parser

import mslite_train as mt

PATH = Path(__file__).parent / "rounding_1" / "dense.ms"
SOURCE = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    net (float[N, 3] x) => (float[N, 2] y)
    <int8[3, 2] w = {127, -40, 13, 90, -71, 5}, float fine = {0.0071}, float step = {0.03},
     int8 zero = {0}, int8 z = {9}> {
        q = QuantizeLinear (x, step, z)
        a = DequantizeLinear (q, step, z)
        v = DequantizeLinear (w, fine, zero)
        h = MatMul (a, v)
        r = QuantizeLinear (h, step, zero)
        y = DequantizeLinear (r, step, zero)
    }""").SerializeToString()


def test_it_predicts_and_exports_with_its_sources_rounding():
    x = 2 * np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
    (wanted,) = onnxruntime.InferenceSession(SOURCE).run(None, {"x": x})
    model = mt.TrainModel(PATH)
    np.testing.assert_allclose(model.predict(x), wanted, atol=1e-6)
    np.testing.assert_allclose(in_litert(model.export_bytes(format="tflite", quantize="full"), x)[0], wanted, atol=1e-6)


if __name__ == "__main__":
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_bytes(mt.make_trainable(SOURCE, loss="mse", batch_size=4, quantize_aware=True))
