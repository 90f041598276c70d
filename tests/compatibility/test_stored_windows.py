"""`windows_1` has a model that was trained on windows over a log. Run as a program, this writes it."""

from pathlib import Path

import numpy as np
from compiler.onnx_text import source, weights

import mslite_train as mt

FOLDER = Path(__file__).parent / "windows_1"
TICKS = [0, 1, 2, 4, 5, 6, 20, 21, 22, 23, 24, 25, 26, 27]
X = np.sin(np.arange(14)).round(2)


def test_it_cuts_the_windows_that_it_was_trained_on():
    model = mt.TrainModel(FOLDER / "net.ms")
    windows = np.stack([X[start : start + 4, None] for start in (0, 2, 6, 10)])
    np.testing.assert_array_equal(model.predict(mt.data.table(FOLDER / "log.csv")), model.predict(windows))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    rows = [f"{tick},{x},{int(tick > 23)}\n" for tick, x in zip(TICKS, X, strict=True)]
    (FOLDER / "log.csv").write_text("n,a,state\n" + "".join(rows))
    net = source("float[N, 4, 1] x", "f = Flatten (x) y = MatMul (f, w)", weights(w=(4, 2)))
    model = mt.TrainModel(mt.make_trainable(net, batch_size=2))
    model.fit(mt.data.table(FOLDER / "log.csv", label="state", window=4, stride=2, time="n", max_gap=2), seed=0)
    model.save(FOLDER / "net.ms")
