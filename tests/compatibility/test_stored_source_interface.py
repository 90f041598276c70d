"""`source_1` has models whose record of their source has version 1. Run as a program, this writes them."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from export.runners import in_litert, in_onnx_runtime
from export.test_in_place import (
    FILES,
    PROPERTIES,
    X,
    app_model,
    appended_files,
    in_real_values,
    interface_of,
    keyword_net,
    normal,
    onnx_app_model,
    tuned,
)

import mslite_train as mt

FOLDER = Path(__file__).parent / "source_1"


def test_a_tflite_source_goes_back_in_place():
    data, x = mt.TrainModel(FOLDER / "from_tflite.ms").export_bytes(format="tflite"), normal(1, 4)
    assert interface_of(data) == interface_of(app_model())
    assert appended_files(data) == FILES
    for found, expected in zip(in_litert(data, x), in_litert(app_model(), x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_onnx_source_goes_back_in_place():
    data, x = mt.TrainModel(FOLDER / "from_onnx.ms").export_bytes(format="onnx"), normal(1, 4, 7)
    source, exported = onnx_app_model(), onnx.load_from_string(data)
    assert exported.opset_import == source.opset_import
    assert {entry.key: entry.value for entry in exported.metadata_props} == PROPERTIES
    for found, expected in zip(in_onnx_runtime(data, x), in_onnx_runtime(source.SerializeToString(), x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_output_that_outgrew_its_range_in_training_is_widened():
    model = mt.TrainModel(FOLDER / "outgrown.ms")
    with pytest.warns(UserWarning, match="'y' has outgrown its range"):
        data = model.export_bytes(format="tflite")
    found, expected = in_real_values(data, X)[0], model.predict(X)
    assert found.max() > 20  # The source's range ends below 8.
    np.testing.assert_allclose(found, expected, atol=expected.max() / 100)


if __name__ == "__main__":
    regression = keyword_net("INT8", softmax=False)
    tuned(regression, y=30 + 5 * normal(32, 3), loss="l1", optimizer=mt.Adam(0.2)).save(FOLDER / "outgrown.ms")
    options = {"output": "y", "optimizer": mt.SGD(0.01), "batch_size": 2}
    (FOLDER / "from_tflite.ms").write_bytes(mt.make_trainable(app_model(), **options))
    source = onnx_app_model().SerializeToString()
    (FOLDER / "from_onnx.ms").write_bytes(mt.make_trainable(source, input_shapes={"x": (2, 4, 4)}, **options))
