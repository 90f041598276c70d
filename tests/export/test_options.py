"""`export` as users call it. ONNX's reference evaluator and the official library's records give the right numbers."""

import logging
import subprocess
import warnings

import numpy as np
import onnx
import pytest
from compatibility.stored_runs import HERE as STORED
from compatibility.stored_runs import data as samples
from compatibility.stored_runs import onnx_source
from export.runners import RUNNERS, STRICT, Compiled, Micro
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import mslite_train as mt
from mslite_train.formats import msfile

X = np.random.default_rng(0).normal(size=(40, 2, 5, 5)).astype(np.float32)
(Y,) = ReferenceEvaluator(onnx.load_from_string(onnx_source())).run(None, {"x": X})
MODELS = STORED.parent / "models"
FORMATS = ("ms", "onnx", "tflite", "c")


@pytest.fixture(scope="module")
def model():
    with mt.TrainModel(mt.make_trainable(onnx_source(), batch_size=4)) as model:
        yield model


def predictions(kind, data, x):
    if kind != "c":
        return RUNNERS[kind](data, x)[0]
    run = Compiled(data)
    return np.concatenate([run(row[None])[0] for row in x])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("quantize", "error"), [(False, 1e-5), (True, 0.01), ("full", 0.03)])
def test_the_suffix_chooses_the_format(model, tmp_path, kind, quantize, error):
    model.export(path := tmp_path / f"net.{kind.upper()}", quantize=quantize, calibration=X if quantize else None)
    np.testing.assert_allclose(predictions(kind, path.read_bytes(), X[:7]), Y[:7], atol=error)
    assert len(list(tmp_path.iterdir())) == 1 + (kind == "c")


def test_layers_of_a_ms_file_work_on_integers(model):
    data = model.export_bytes(quantize="full", calibration=X)
    graph = msfile.read(data)
    layers = [node for node in graph.nodes if node.op in ("Conv2DFusion", "MatMulFusion")]
    assert [[graph.tensors[at].type for at in (*node.inputs, *node.outputs)] for node in layers] == [
        [32, 32, 34, 32]
    ] * 3
    with mt.Model(data) as exported:
        np.testing.assert_allclose(exported.predict(X[:7]), Y[:7], atol=0.03)
        exported.resize(1)
        np.testing.assert_allclose(exported.predict(X[:1]), Y[:1], atol=0.03)


@pytest.mark.parametrize(("quantize", "error"), [(False, 1e-5), (True, 0.01), ("full", 0.03)])
def test_micro(model, quantize, error):
    data = model.export_bytes(format="tflite", quantize=quantize, calibration=X if quantize else None, batch_size=1)
    np.testing.assert_allclose(Micro(data)(X[:1])[0], Y[:1], atol=error)


def test_the_default_shape_of_a_ms_file(model):
    assert [mt.Model(model.export_bytes(batch_size=rows)).inputs[0].shape[0] for rows in (None, 1, 9)] == [4, 1, 9]


def test_drift_is_logged_and_much_of_it_warned_of(model, caplog):
    with caplog.at_level(logging.INFO, "mslite_train.export"), warnings.catch_warnings():
        warnings.simplefilter("error")
        got = RUNNERS["tflite"](model.export_bytes(format="tflite", quantize="full", calibration=X), X)[0]
    logged = float(caplog.text.split(" by ")[1].split("%")[0]) / 100
    assert logged == pytest.approx(np.sqrt(np.mean((got - Y) ** 2 / Y.var(0))), rel=0.2)

    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {0, 0, 1, -1}> { y = MatMul (x, w) }""")
    with pytest.warns(UserWarning, match="Quantizing moved the output 'y'"):
        mt.TrainModel(mt.make_trainable(net.SerializeToString())).export_bytes(
            quantize="full", calibration=X[:, 0, 0, :2] * [1000, 1], keep_float=[]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "pt"}, "format must be one of"),
        ({"quantize": "int8"}, "quantize must be True"),
        ({"quantize": X}, "quantize must be True"),
        ({"quantize": "full"}, "needs calibration"),
        ({"calibration": X}, "calibration is for quantizing"),
        ({"quantize": "full", "calibration": X[:0]}, "calibration needs samples"),
        ({"quantize": "full", "calibration": X[:, :1]}, "calibration takes an array"),
        ({"quantize": "full", "calibration": X * np.nan}, "has nan in sample 0"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2}, "one sample at a time"),
        ({"outputs": ["nothing"]}, "no tensor 'nothing'"),
        ({"optimize": False}, "runtime's own"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_old_file(model, tmp_path, options, message):
    (path := tmp_path / "net.c").write_text("old")
    with pytest.raises(mt.InputError, match=message):
        model.export(path, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_another_header_is_not_replaced(model, tmp_path):
    (tmp_path / "main.h").write_text("int mine;")
    with pytest.raises(mt.InputError, match="would replace"):
        model.export(tmp_path / "main.c")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["int mine;"]


def test_micro_weights_are_the_constants_of_the_runtimes_export(tmp_path):
    with mt.TrainModel(MODELS / "mobile_bn_momentum.ms") as model:
        model.export(tmp_path / "net.ms", optimize=False)
        model.export_micro_weights(tmp_path / "net.bin")
    constants = (bytes(x.data) for x in msfile.load(tmp_path / "net.ms")[0].tensors if x.is_constant)
    assert (tmp_path / "net.bin").read_bytes() == b"".join(constants)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_inner_tensor_as_the_output(model, kind):
    (wanted,) = ReferenceEvaluator(onnx.load_from_string(onnx_source())).run(["c"], {"x": X[:3]})
    np.testing.assert_allclose(
        predictions(kind, model.export_bytes(format=kind, outputs="c"), X[:3]), wanted, atol=1e-5
    )


FILES = [*sorted(MODELS.glob("*.ms")), *sorted(STORED.glob("*/*_adam.ms")), *sorted(STORED.glob("*/*_sgd.ms"))]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_models_that_mindspore_or_an_earlier_version_wrote(path, kind):
    with mt.TrainModel(path) as model:
        x = samples(model)[0][:3]
        np.testing.assert_allclose(predictions(kind, model.export_bytes(format=kind), x), model.predict(x), atol=1e-4)


NAMES = ["*/ int broken; /*", 'a"b\\', "??/\nb", "int", "9 é\u202e", "net_predict", "%s\\u0041"]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_c(tmp_path, name):
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2] x) => (float[N, 2] y) { y = MatMul (x, w) }""")
    (node,), weight = net.graph.node, np.float32([[1, 2], [3, 4]])
    net.graph.initializer.append(numpy_helper.from_array(weight, f"{name}{name}"))
    node.name, node.input[0], node.input[1], node.output[0] = name, name, f"{name}{name}", f"{name}_"
    net.graph.input[0].name, net.graph.output[0].name = name, f"{name}_"
    with mt.TrainModel(mt.make_trainable(net.SerializeToString())) as model:
        model.set_class_names([name, "other"])
        model.export(tmp_path / "net.c")
        model.export(odd := tmp_path / f"{name.replace('/', '')}.c")
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "net.h"
        int main(void) {
            const char *names[] = NET_OUTPUT_CLASS_NAMES;
            float x[] = {1, 10}, y[2];
            net_predict(x, y);
            return printf("%g %g %s", y[0], y[1], names[0]) < 0;
        }""")
    subprocess.run(["cc", *STRICT, "main.c", "net.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out").decode() == f"31 42 {name}"
    subprocess.run(["cc", *STRICT, "-fsyntax-only", odd, odd.with_suffix(".h")], check=True)


@pytest.mark.parametrize("quantize", [False, True, "full"])
@pytest.mark.parametrize("name", ["lenet_adam", "mobile_bn_momentum"])
def test_c_passes_the_sanitizers(tmp_path, name, quantize):
    with mt.TrainModel(MODELS / f"{name}.ms") as model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Quantizing moved")
        model.export(tmp_path / "net.c", quantize=quantize, calibration=samples(model)[0] if quantize else None)
    (tmp_path / "main.c").write_text("""#include <math.h>
        #include "net.h"
        int main(void) {
            static float x[NET_INPUT_SIZE], y[NET_OUTPUT_SIZE];
            const float values[] = {0.5f, -1e30f, 1e30f, INFINITY, NAN};
            for (int run = 0; run < 5; run++) {
                for (int i = 0; i < NET_INPUT_SIZE; i++) x[i] = values[i % (run + 1)];
                net_predict(x, y);
            }
            return 0;
        }""")
    checks = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    subprocess.run(["cc", *STRICT, *checks, "main.c", "net.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out", capture_output=True, text=True).stderr == ""
