"""`limits_1` has a model with an input that indexes a dynamic axis. Run as a program, this writes it."""

from pathlib import Path

import numpy as np
import pytest
from onnx import parser

import mslite_train as mt

PATH = Path(__file__).parent / "limits_1" / "net.ms"


def test_indices_must_lie_within_the_present_length():
    model, x = mt.TrainModel(PATH), np.float32([[1, 2, 3], [4, 5, 6]])
    np.testing.assert_array_equal(model.predict(x, [[2], [0]]), [[6], [8]])
    with pytest.raises(mt.InputError, match="from 0 to 2"):
        model.predict(x, [[3], [0]])


if __name__ == "__main__":
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, T] x, int64[N, 1] at) => (float[N, 1] y) <float[1, 1] weight = {2}> {
            chosen = GatherElements <axis = 1> (x, at)
            y = MatMul (chosen, weight)
        }""")
    PATH.write_bytes(mt.make_trainable(net.SerializeToString(), loss="mse", batch_size=2, input_shapes={"x": (2, 8)}))
