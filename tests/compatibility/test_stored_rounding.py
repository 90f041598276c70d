"""`rounding_1` has quantization-aware models, whose networks hold their scales. Run as a program, this writes them."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from compiler.test_state import CALLS, SEQUENCES, with_fused_lstm, with_state_passed
from export.runners import in_litert, in_onnx_runtime
from onnx import parser

import mslite_train as mt

PATH = Path(__file__).parent / "rounding_1" / "dense.ms"
LSTM_PATH = PATH.with_name("lstm.ms")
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


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_an_lstm_rounds_its_hidden_state():
    model = mt.TrainModel(LSTM_PATH)
    found = model.predict(SEQUENCES)
    np.testing.assert_allclose(128 * found, np.rint(128 * found), atol=1e-4)
    streaming = model.export_bytes(format="onnx")
    np.testing.assert_allclose(with_state_passed(in_onnx_runtime, streaming, (2, 2), (2, 2)), found, atol=1e-5)


if __name__ == "__main__":
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_bytes(mt.make_trainable(SOURCE, loss="mse", batch_size=4, quantize_aware=True))
    options = {"loss": "mse", "batch_size": 2, "calls": CALLS}
    lstm = mt.TrainModel(mt.make_trainable(with_fused_lstm(), **options))
    int8_lstm = lstm.export_bytes(format="tflite", quantize="full", calibration=SEQUENCES, io="int8")
    LSTM_PATH.write_bytes(mt.make_trainable(int8_lstm, **options))
