"""`network_N` has a model whose stored network has version N. Run as a program, this writes the last."""

from pathlib import Path

import numpy as np
import pytest
from export.runners import RUNNERS
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from support import batch

import mslite_train as mt

HERE = Path(__file__).parent
FIRST, SECOND, THIRD = (HERE / f"network_{version}" / "open_length.ms" for version in (1, 2, 3))


def source():
    """Has a window, a mean, a literal, and a size that is computed from the open length."""
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2, T] x) => (float[N, 4] y, float[N, M] z) <float half = {0.5}> {
            a = Conv <pads = [1, 1], strides = [2]> (x, weight)
            b = Mul (a, half)
            c = Softmax <axis = 2> (b)
            y = ReduceMean <axes = [2], keepdims = 0> (b)
            z = Flatten (c)
        }""")
    net.graph.initializer.append(numpy_helper.from_array(np.float32(np.sin(range(24))).reshape(4, 2, 3), "weight"))
    return net


@pytest.mark.parametrize("kind", ["ms", "onnx", "tflite"])
def test_version_1_exports_with_a_dynamic_batch_and_the_stored_length(kind):
    with pytest.warns(UserWarning, match="only the size 10 along axis 2 of 'x': an earlier release"):
        data = mt.TrainModel(FIRST).export_bytes(format=kind)
    with pytest.raises(Exception, match=r"(?i)reshape|invalid dimensions|could not (run|resize)"):
        RUNNERS[kind](data, np.zeros((3, 2, 21), np.float32), **{"strict": False} if kind == "tflite" else {})
    x = np.random.default_rng(0).normal(size=(3, 2, 10)).astype(np.float32)
    found = RUNNERS[kind](data, x)
    for got, wanted in zip(found, ReferenceEvaluator(source()).run(None, {"x": x}), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("path", [SECOND, THIRD])
@pytest.mark.parametrize("kind", ["ms", "onnx", "tflite"])
def test_later_versions_export_with_every_dynamic_dimension(kind, path):
    x = np.random.default_rng(0).normal(size=(3, 2, 21)).astype(np.float32)
    found = RUNNERS[kind](mt.TrainModel(path).export_bytes(format=kind), x)
    for got, wanted in zip(found, ReferenceEvaluator(source()).run(None, {"x": x}), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("path", [SECOND, THIRD, HERE / "source_1" / "from_tflite.ms"])
def test_as_a_source_it_trains_as_the_file_does(path):
    stored, remade = mt.TrainModel(path), mt.TrainModel(mt.make_trainable(path))
    arrays = [array % 2 for array in batch(stored.inputs, 0)]
    for _ in range(3):
        assert remade.step(*arrays) == pytest.approx(stored.step(*arrays), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "fact"),
    [("network_1/open_length", "optimizer"), ("recipe_1/net", "masks or activity"), ("state_1/variable", "sequence")],
)
def test_as_a_source_a_file_is_refused_for_what_it_does_not_store(name, fact):
    with pytest.raises(mt.ModelError, match=f"earlier release wrote it, and did not store its {fact}"):
        mt.make_trainable(HERE / f"{name}.ms")


if __name__ == "__main__":
    losses = {"y": "cross_entropy", "z": "mse"}
    options = {"optimizer": mt.SGD(0.1, momentum=0.9), "input_shapes": {"x": (4, 2, 10)}}
    THIRD.write_bytes(mt.make_trainable(source().SerializeToString(), loss=losses, **options))
