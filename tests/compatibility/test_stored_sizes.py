"""`sizes_N` has a model with int8 weights, whose sizes have version N. Run as a program, this writes the last."""

from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper, parser

import mslite_train as mt

PATHS = [Path(__file__).parent / f"sizes_{version}" / "open_length.ms" for version in (1, 2)]
TABLE, PLACES = np.float32(np.sin(range(1280))).reshape(160, 8), np.float32(np.cos(range(96))).reshape(12, 8)


def source():
    """Has a table that is cut to the length, and a loss that is divided by it."""
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (int64[N, T] x) => (float[N, T, 8] y) <int64[1] zero = {0}> {
            length = Shape <start = 1> (x)
            a = Gather (table, x)
            b = Slice (places, zero, length)
            y = Mul (a, b)
        }""")
    net.graph.initializer.extend(map(numpy_helper.from_array, (TABLE, PLACES), ("table", "places")))
    return net


@pytest.mark.parametrize("length", [1, 7, 12])
@pytest.mark.parametrize(("path", "samples"), [(PATHS[0], 2), (PATHS[1], 2), (PATHS[1], 1)])
def test_it_trains_at_each_length(path, samples, length):
    model, x = mt.TrainModel(path), np.arange(samples * length).reshape(samples, length) * 5
    step = np.abs(TABLE).max(1, keepdims=True) / 127
    words = (np.rint(TABLE / step) * step)[x]
    y = words * PLACES[:length]
    assert model.step(x, 0 * y) == pytest.approx(np.mean(y**2), abs=1e-6)
    moved = np.pad((2 * y * words / y.size).sum(0), ((0, 12 - length), (0, 0)))
    np.testing.assert_allclose(model.get_weights()["places"], PLACES - moved, atol=1e-6)


if __name__ == "__main__":
    options = {"loss": "mse", "optimizer": mt.SGD(1), "trainable": "places", "input_shapes": {"x": (2, 12)}}
    PATHS[-1].write_bytes(
        mt.make_trainable(source().SerializeToString(), batch_size=2, quantize_frozen=True, **options)
    )
