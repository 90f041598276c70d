"""`state_1` has a training file whose stored network has state. Run as a program, this writes it."""

from pathlib import Path

import numpy as np
from compiler.test_state import CALLS, SEQUENCES, in_litert, with_state_passed, with_variable
from export.runners import RUNNERS

import mslite_train as mt

PATH = Path(__file__).parent / "state_1" / "variable.ms"


def test_it_predicts_over_calls_and_exports_with_its_state():
    expected = in_litert(with_variable())
    with mt.TrainModel(PATH, threads=1) as model:
        np.testing.assert_allclose(model.predict(SEQUENCES), expected, atol=1e-5)
        np.testing.assert_allclose(in_litert(model.export_bytes(format="tflite")), expected, atol=1e-5)
        streamed = with_state_passed(RUNNERS["ms"], model.export_bytes(), (2, 2, 3))
    np.testing.assert_allclose(streamed, expected, atol=1e-5)


if __name__ == "__main__":
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_bytes(mt.make_trainable(with_variable(), loss="mse", batch_size=2, calls=CALLS))
