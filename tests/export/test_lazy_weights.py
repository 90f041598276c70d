"""Exports compute large weights only as they write them, and calibrate in stages. Neither changes a file."""

import io
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from export.runners import RUNNERS
from onnx import helper, numpy_helper

import mslite_train as mt
from mslite_train.export import stages
from mslite_train.formats import pieces
from mslite_train.runtime import model as runtime_model
from mslite_train.system import lazy

RANDOM = np.random.default_rng(0)


def residual_net(width, depth):
    """Return dense layers with skip connections, whose weights alternate between both layouts."""
    nodes, weights = [], {}
    for n in range(depth):
        weights[f"w{n}"] = RANDOM.standard_normal((width, width), np.float32) / width**0.5
        weights[f"b{n}"] = RANDOM.standard_normal(width, np.float32)
        nodes += [
            helper.make_node("Gemm", [f"x{n}", f"w{n}", f"b{n}"], [f"h{n}"], transB=n % 2),
            helper.make_node("Tanh" if n % 3 else "Relu", [f"h{n}"], [f"a{n}"]),
            helper.make_node("Add", [f"x{n}", f"a{n}"], [f"x{n + 1}"]),
        ]
    x, y = ([helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["n", width])] for n in (0, depth))
    graph = helper.make_graph(nodes, "net", x, y, [numpy_helper.from_array(w, name) for name, w in weights.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def tuned(width, depth):
    lora = mt.LoRA(2, targets="w*")
    data = mt.make_trainable(residual_net(width, depth), loss="mse", lora=lora, quantize_frozen=True, batch_size=4)
    model = mt.TrainModel(data, threads=1, tune=False)  # A tuned plan rounds the inputs of int8 layers.
    x = RANDOM.standard_normal((10, width), np.float32)
    model.step(x[:4], -x[:4])
    return model, x


@pytest.fixture(scope="module")
def small():
    return tuned(136, 3)


@pytest.mark.filterwarnings("ignore:Quantizing moved")
@pytest.mark.parametrize("quantize", [False, True, "full"])
@pytest.mark.parametrize("kind", ["ms", "onnx", "tflite"])
def test_a_file_is_that_of_eager_weights_and_one_stage(small, kind, quantize, monkeypatch):
    model, x = small
    options = {"format": kind, "quantize": quantize}
    if quantize == "full":
        options |= {"calibration": x, "keep_float": []}
    with monkeypatch.context() as patch:
        patch.setattr(lazy, "MIN_LAZY_SIZE", 2**40)
        expected = model.export_bytes(**options)
    monkeypatch.setattr(lazy, "_BLOCK_SIZE", 1)
    monkeypatch.setattr(stages, "_STAGE_SIZE", 1)
    data = model.export_bytes(**options)
    assert data == expected
    if not quantize:
        np.testing.assert_allclose(RUNNERS[kind](data, x[:4])[0], model.predict(x[:4]), atol=1e-4)


@pytest.mark.parametrize("kind", ["ms", "onnx", "tflite"])
def test_int8_weights_take_a_byte_each(small, kind):
    model, x = small
    floats, integers = (model.export_bytes(format=kind, quantize=quantize) for quantize in (False, True))
    assert len(integers) < 0.4 * len(floats)
    np.testing.assert_allclose(RUNNERS[kind](integers, x[:4])[0], model.predict(x[:4]), atol=0.1)  # They are rounded.


def test_borrowed_weights_calibrate_the_same(small, tmp_path, monkeypatch):
    model, x = small
    expected = model.export(tmp_path / "net.ms", quantize=True, calibration=x).errors
    monkeypatch.setattr(runtime_model, "_MIN_BORROWED_SIZE", 2**14)
    assert model.export(tmp_path / "net.ms", quantize=True, calibration=x).errors == pytest.approx(expected, 1e-3)


def test_an_export_allocates_far_less_than_the_weights(small, tmp_path):
    model, _ = tuned(512, 12)
    for name in "net.ms", "net.onnx", "net.tflite":
        small[0].export(tmp_path / name)  # This imports the backend.
        tracemalloc.start()
        model.export(tmp_path / name)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < (tmp_path / name).stat().st_size / 3


def test_lazy_arrays_are_numpys():
    a, b = RANDOM.standard_normal((40, 30, 20)), RANDOM.standard_normal((30, 1))
    expected = np.cumsum(a * b, 0).transpose(2, 0, 1).astype(np.float32) + 1
    products = lazy.elementwise(np.multiply, a, b, dtype=float)
    sums = lazy.computed(lambda x: np.cumsum(x, 0), products, shape=a.shape, dtype=float)
    got = lazy.elementwise(np.add, sums.astype(np.float32), np.ones((), np.float32), dtype=np.float32).transpose(
        2, 0, 1
    )
    assert isinstance(got, lazy.LazyArray)
    assert pieces.joined([pieces.piece_of(got)]) == expected.tobytes()
    np.testing.assert_array_equal(-got * 2, -expected * 2)
    np.testing.assert_array_equal(lazy.extremes(got, 2), [expected.min((0, 1)), expected.max((0, 1))])


def test_a_zip_archive_is_that_of_zipfile():
    array = RANDOM.standard_normal((200, 100)).T
    file = io.BytesIO()
    file.write(b"before")
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {"empty": b"", "ü": b"a" + array.tobytes()}.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    archive = pieces.zip_archive({"empty": [b""], "ü": [b"a", pieces.piece_of(array)]}, start=6)
    assert pieces.joined([b"before", *archive]) == file.getvalue()
