"""Nets that plain int8 ruins keep their answers in the target runtimes, and the report says what was done."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from export.runners import RUNNERS, Compiled, Micro
from onnx import numpy_helper, parser

import mslite_train as mt
from mslite_train.api.train_model import trainer_of
from mslite_train.compiler.ir import evaluate
from mslite_train.compiler.passes.equalization import with_channels_equalized
from mslite_train.export import Options
from mslite_train.export.calibration import CalibrationSamples
from mslite_train.export.cleaning import clean
from mslite_train.export.networks import network_of


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def model_of(input_shape, output_shape, body, loss="mse", **weights):
    """Return a model of ONNX's text `body`. Each layer is named after its result."""
    net = parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> net (float[N, {input_shape}] x) => (float[N, {output_shape}] y) '
        f"{{ {body} }}"
    )
    for node in net.graph.node:
        node.name = node.output[0]
    net.graph.initializer.extend(numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    return mt.TrainModel(mt.make_trainable(net.SerializeToString(), loss=loss, batch_size=4))


def exported(model, tmp_path, kind, x, **options):
    """Return the report, and what the export gives for `x` in its own runtime."""
    path = tmp_path / f"net.{kind.replace('micro', 'tflite')}"
    options = {"quantize": "full", "calibration": x, "batch_size": 1 if kind == "micro" else None} | options
    report = model.export(path, **options)
    if kind not in ("c", "micro"):
        return report, RUNNERS[kind](path.read_bytes(), x)[0]
    run = (Compiled if kind == "c" else Micro)(path.read_bytes())
    return report, np.concatenate([run(sample[None])[0] for sample in x])


def worst_column_error(got, expected):
    return (np.sqrt(np.mean((got - expected) ** 2, 0)) / expected.std(0)).max()


def tensor_types(path):
    return {np.dtype(tensor["dtype"]).name for tensor in Interpreter(str(path)).get_tensor_details()}


IMAGES = normal(64, 3, 6, 6)
ACTIVATIONS = {
    "relu": "{0} = Relu ({1})",
    "hard swish": "{0} = HardSwish ({1})",
    "silu": "{0}_gate = Sigmoid ({1}) {0} = Mul ({1}, {0}_gate)",
}


def mobile_block(activation, loudness=100, gate_shifts=0):
    """A convolution with a loud channel, a depthwise one, squeeze-and-excite, and a layer that scales it back."""
    gains = np.float32([loudness, 1, 1, 1, 1, 1, 1, 1])
    body = f"""
        z = Conv (x, w, b) {ACTIVATIONS[activation].format("h", "z")}
        d = Conv <group = 8, pads = [1, 1, 1, 1]> (h, depthwise, b2) {ACTIVATIONS[activation].format("e", "d")}
        mean = GlobalAveragePool (e) logits = Conv (mean, squeeze, b3)
        gate = HardSigmoid <alpha = 0.16666667> (logits) gated = Mul (e, gate)
        projected = Conv (gated, project) pooled = MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (projected)
        y = Flatten (pooled)"""
    return model_of(
        "3, 6, 6", 16, body,
        w=normal(8, 3, 1, 1) * gains[:, None, None, None], b=normal(8), depthwise=normal(8, 1, 3, 3) / 3, b2=normal(8),
        squeeze=normal(8, 8, 1, 1) / 3 / gains[:, None, None], b3=normal(8) + gate_shifts,
        project=normal(4, 8, 1, 1) / gains[:, None, None],
    )  # fmt: skip


def test_many_large_samples_calibrate_as_few_small_ones_do(tmp_path, monkeypatch):
    """They are read a batch at a time, and run in smaller batches."""
    pixels = np.random.default_rng(0).integers(256, size=IMAGES.shape, dtype=np.uint8)
    options = {
        "quantize": "full",
        "calibration": pixels,
        "io": "uint8",
        "mean": 0.5,
        "std": 0.25,
        "channels_last": True,
    }
    with mobile_block("relu") as model:
        expected = model.export(tmp_path / "net.tflite", **options)
        monkeypatch.setattr("mslite_train.export.calibration._MAX_KEPT_INPUT_SIZE", 0)
        monkeypatch.setattr("mslite_train.export.calibration._BATCH_INPUT_SIZE", 1)
        assert model.export(tmp_path / "net.tflite", **options).errors == pytest.approx(expected.errors, rel=0.1)
        images = IMAGES.copy()
        images[40] = np.nan
        with pytest.raises(mt.InputError, match="nan in sample 40"):
            model.export_bytes(quantize="full", calibration=images)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_equalizing_keeps_the_float_results(activation):
    options = Options("tflite", quantize="full", calibration=IMAGES, batch_size=4)
    with mobile_block(activation) as model:
        graph = clean(network_of(trainer_of(model), None).graph, options)
        expected = model.predict(IMAGES[:4])
        samples = CalibrationSamples(graph, IMAGES)
        first = graph
        for of_gates in (True, False):
            graph, statistics = with_channels_equalized(
                graph, samples.measure(graph), 64, of_gates=of_gates, may_add_operators=True
            )
            for y, measured in samples.measure(graph).items() if statistics else ():
                for name, numbers in vars(measured).items():
                    np.testing.assert_allclose(getattr(statistics[y], name), numbers, rtol=1e-3, atol=1e-3)
        assert graph is not first
        (got,) = evaluate([graph.outputs["y"]], {graph.inputs[0]: IMAGES[:4]}, graph.dimensions.examples)
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("activation", "kind"),
    [("relu", "ms"), ("hard swish", "tflite"), ("hard swish", "c"), ("silu", "micro"), ("silu", "onnx")],
)
def test_a_loud_channel_spares_the_others(activation, kind, tmp_path):
    with mobile_block(activation) as model:
        report, got = exported(model, tmp_path, kind, IMAGES, keep_float=[])
        error = worst_column_error(got, model.predict(IMAGES))
    assert error < 0.2  # Without equalizing it is above 1.
    assert report.errors["y"] == pytest.approx(error, rel=0.3)
    assert (report.widened, report.changed_answers) == ([], None)


def test_a_channel_whose_gate_stays_closed_spares_the_others(tmp_path):
    with mobile_block("hard swish", gate_shifts=np.float32([0, -50, 0, 0, 0, 0, 0, 0])) as model:
        _, got = exported(model, tmp_path, "tflite", IMAGES, keep_float=[])
        assert worst_column_error(got, model.predict(IMAGES)) < 0.2


@pytest.mark.parametrize(
    ("activation", "kind"), [("hard swish", "tflite"), ("silu", "micro"), ("silu", "c"), ("relu", "onnx")]
)
def test_int16_loses_little_more_than_its_weights_do(activation, kind, tmp_path):
    with mobile_block(activation, loudness=1) as model:
        report, got = exported(model, tmp_path, kind, IMAGES, quantize="int16")
        _, with_float_activations = exported(model, tmp_path, "ms", IMAGES, quantize=True)
        expected = model.predict(IMAGES)
    assert worst_column_error(got, expected) < 1.5 * worst_column_error(with_float_activations, expected)
    assert not report.widened
    if kind == "tflite":
        assert tensor_types(tmp_path / "net.tflite") == {"int8", "int16", "int32", "int64"}


def normalizing_classifier(mean, std):
    body = "centred = Sub (x, mean) scaled = Div (centred, std) h = MatMul (scaled, a) r = Relu (h) y = MatMul (r, b)"
    return model_of(3, 4, body, loss="cross_entropy", mean=mean, std=std, a=normal(3, 16), b=normal(16, 4))


def test_a_normalization_has_no_float_operator(tmp_path):
    x = np.random.default_rng(0).random((200, 3), np.float32)
    with normalizing_classifier([0.48, 0.45, 0.4], [0.23, 0.22, 0.25]) as model:
        report, got = exported(model, tmp_path, "tflite", x)
        changed = np.mean(got.argmax(1) != model.predict(x).argmax(1))
    assert tensor_types(tmp_path / "net.tflite") == {"int8", "int32"}
    assert changed < 0.05
    assert report.changed_answers == pytest.approx(changed, abs=0.015)


GRAVITY = normal(200, 3) * 2 + np.float32([0, 0, 1000])


@pytest.mark.parametrize("kind", ["tflite", "micro", "c", "ms"])
def test_an_input_that_int8_cannot_hold_is_normalized_before_it_is_rounded(kind, tmp_path):
    with normalizing_classifier([0, 0, 1000], [2, 2, 2]) as model:
        report, got = exported(model, tmp_path, kind, GRAVITY)
        assert worst_column_error(got, model.predict(GRAVITY)) < 0.06
    assert report.widened == ["centred", "scaled"]


def test_keep_float_decides_alone(tmp_path):
    with normalizing_classifier([0, 0, 1000], [2, 2, 2]) as model:
        with pytest.warns(UserWarning, match="changed .* of its answers.*'centred'"):
            report, _ = exported(model, tmp_path, "onnx", GRAVITY, keep_float=[])
        assert (report.widened, report.worst_layers[0]) == ([], "centred")
        report, got = exported(model, tmp_path, "onnx", GRAVITY, keep_float=["cent*", "b"])
        assert report.widened == ["centred", "y"]
        assert worst_column_error(got, model.predict(GRAVITY)) < 0.06
        with pytest.raises(mt.InputError, match="'centered', which matches no layer"):
            model.export_bytes(quantize="full", calibration=GRAVITY, keep_float="centered")
        with pytest.raises(mt.InputError, match="no int16 kernels"):
            model.export_bytes(quantize="int16", calibration=GRAVITY)


def test_scores_beside_boxes_are_judged_by_their_own_spread(tmp_path):
    body = """p = MatMul (x, a) q = Sigmoid (p) boxes = Mul (q, side) r = MatMul (x, b) scores = Sigmoid (r)
        y = Concat <axis = 1> (boxes, scores)"""
    x = normal(100, 16)
    with model_of(16, 7, body, a=normal(16, 4) / 3, b=normal(16, 3) / 2, side=640) as model:
        report, got = exported(model, tmp_path, "tflite", x)
        assert worst_column_error(got, model.predict(x)) < 0.05
    assert report.widened == ["y"]


def test_an_anomaly_score_passes_all_that_calibration_saw(tmp_path):
    body = """n = Div (x, std) h = MatMul (n, a) r = MatMul (h, b)
        e = Sub (r, n) s = Mul (e, e) y = ReduceMean <axes = [1]> (s)"""
    x = normal(100, 16)
    with model_of(16, 1, body, a=normal(16, 4) / 4, b=normal(4, 16) / 4, std=3) as model:
        report, got = exported(model, tmp_path, "tflite", 10 * x, calibration=x)
        assert got.min() > 5 * model.predict(x).max()
    assert report.widened == ["n", "e", "s", "y"]


def test_a_log_spectrum_is_rounded_after_its_logarithm(tmp_path):
    body = "f = MatMul (x, basis) a = Abs (f) p = Add (a, tiny) l = Log (p) y = MatMul (l, w)"
    x = normal(100, 16)
    with model_of(16, 2, body, basis=normal(16, 8), tiny=1e-3, w=normal(8, 2)) as model:
        report, got = exported(model, tmp_path, "onnx", x)
        assert worst_column_error(got, model.predict(x)) < 0.03
    assert report.widened == ["f", "a", "p", "l"]


def test_a_glitch_is_clipped_and_a_loud_sample_is_not(tmp_path):
    x, glitchy, loud = normal(3, 200, 32)
    glitchy[7, 3] = 400
    loud[7] *= 8
    with model_of(32, 4, "y = MatMul (x, a)", a=normal(32, 4)) as model:
        with pytest.warns(UserWarning, match="reaches 400 in calibration sample 7"):
            report, got = exported(model, tmp_path, "tflite", x, calibration=glitchy)
        assert worst_column_error(got, model.predict(x)) < 0.04
        assert not report.widened
        _, got = exported(model, tmp_path, "tflite", loud)
        np.testing.assert_allclose(got[7], model.predict(loud)[7], atol=3)


def test_a_bias_undoes_the_mean_error_of_its_weights(tmp_path):
    """One large weight makes all others round to 0, and their inputs are 1 on average."""
    weights = np.full((64, 2), 0.003)
    weights[0] = 1
    x = np.random.default_rng(0).uniform(0, 2, (200, 64)).astype(np.float32)
    with model_of(64, 2, "y = Gemm (x, w, b)", w=weights, b=[1, -1]) as model:
        _, got = exported(model, tmp_path, "tflite", x)
        assert abs(np.mean(got - model.predict(x))) < 0.01  # Those weights add 0.19.
