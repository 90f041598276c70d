"""Train a small ONNX model on handwritten digits, export it, and predict with the export.

It needs the `examples` extra. Any ONNX, Keras or TFLite file would do in place of digits.onnx.
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mslite_train as mt

digits = load_digits()
images = digits.images[:, None] / 16  # The model takes (samples, 1, 8, 8), with values from 0 to 1.
x, x_test, y, y_test = train_test_split(images, digits.target, test_size=0.2, random_state=0)
source = Path(__file__).with_name("digits.onnx")
training_model = mt.make_trainable(source, loss="cross_entropy", optimizer=mt.Adam(0.005))

with tempfile.TemporaryDirectory() as folder:
    exported = Path(folder, "digits.ms")
    with mt.TrainModel(training_model) as model:
        model.fit(x, y, epochs=12, validation_split=0.1, seed=0)
        model.export(exported)

    with mt.Model(exported) as model:
        accuracy = np.mean(model.predict(x_test).argmax(axis=1) == y_test)
print(f"Held-out accuracy of the exported model: {accuracy:.1%}")
