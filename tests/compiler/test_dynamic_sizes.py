"""Training at each size from 1 to 20, against ONNX Runtime on the source."""

import json
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx_text import source, weights

import mslite_train as mt
from mslite_train.capi.runtime import runtime
from mslite_train.compiler import pipeline
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import compress_field, decompress_field, read_manifest

LARGEST = 20
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "eight": [8], "last": [-8], "end": [2**62], "back": [-1]}
CONSTANTS |= {"start": [-(2**62)], "twice": [1.0, 1.0, 2.0], "third": [1.0, 1.0, 1.5], "low": -1e9, "diagonal": 1}
CONSTANTS |= {"widths": [0, 0, 1, 0, 0, 2], "nought": 0, **weights(w=(3, 3, 1), taps=(3, 3, 3))}
FIRST = "a = Conv (x, w) \n length = Shape <start = 2> (x) \n"
NETS = {
    "stride": "y = Conv <pads = [1, 1], strides = [3]> (a, taps)",
    "same padding": 'y = Conv <auto_pad = "SAME_UPPER", strides = [2]> (a, taps)',
    "wide padding": "y = Conv <pads = [2, 2], strides = [2]> (a, taps)",
    "dilation": "y = Conv <pads = [4, 4], dilations = [4]> (a, taps)",
    "transposed": "y = ConvTranspose <strides = [2]> (a, taps)",
    "pool that rounds up": "y = MaxPool <kernel_shape = [3], pads = [1, 1], strides = [2], ceil_mode = 1> (a)",
    "padded average": "y = AveragePool <kernel_shape = [3], pads = [1, 1]> (a)",
    "last steps": "y = Slice (a, last, end, two)",
    "every other step": "y = Slice (a, zero, end, two, two)",
    "backwards": "y = Slice (a, back, start, two, back)",
    "edge pads": 'y = Pad <mode = "edge"> (a, widths)',
    "nearest": 'y = Resize <nearest_mode = "floor"> (a, , twice)',
    "linear": 'y = Resize <mode = "linear"> (a, , third)',
    "over a clamped length": "n = Max (length, eight) \n count = Cast <to = 1> (n) \n y = Div (a, count)",
    "over the batch size": "n = Shape <end = 1> (x) \n count = Cast <to = 1> (n) \n y = Div (a, count)",
    "across the batch": "mean = ReduceMean (a, zero) \n b = Mul (mean, mean) \n y = Sub (a, b)",
    "positions": """n = Squeeze (length) \n r = Range (nought, n, diagonal) \n f = Cast <to = 1> (r)
        s = Sin (f) \n y = Mul (a, s)""",
    "causal attention": """q = Transpose <perm = [0, 2, 1]> (a) \n s = MatMul (q, a)
        square = Concat <axis = 0> (length, length) \n full = Expand (low, square) \n mask = Trilu (full, diagonal)
        m = Add (s, mask) \n p = Softmax (m) \n y = MatMul (p, q)""",
}


def net_of(body, changes=None, inputs="float[N, 3, T] x"):
    used = re.findall(r"(?<=[(,]) ?(\w+)(?=[,)])", FIRST + body)
    constants = {name: value for name, value in (CONSTANTS | (changes or {})).items() if name in used}
    return source(inputs, FIRST + body, constants)


def trainable(net, **options):
    options = {"loss": "mse", "batch_size": 3, "input_shapes": {"x": (3, 3, LARGEST)}, "trainable": "w"} | options
    return mt.make_trainable(net, **options)


def run(net, x):
    return onnxruntime.InferenceSession(net).run(None, {"x": x})[0].astype(float)


def data(samples, length):
    return np.random.default_rng(length).normal(size=(samples, 3, length)).astype(np.float32)


@pytest.mark.parametrize("name", NETS)
def test_predictions_and_gradients_at_every_size(name):
    net, direction = net_of(NETS[name]), weights(unused=1, d=(3, 3, 1))["d"]
    sessions = [
        onnxruntime.InferenceSession(net_of(NETS[name], {"w": CONSTANTS["w"] + step * direction}))
        for step in (0, 1e-3, -1e-3)
    ]
    model = mt.TrainModel(trainable(net), threads=1)
    for length in range(1, LARGEST + 1):
        x = data(length % 3 + 1, length)
        wanted, above, below = (session.run(None, {"x": x})[0].astype(float) for session in sessions)
        np.testing.assert_allclose(model.predict(x), wanted, atol=2e-5, err_msg=str(x.shape))
        slope = (np.mean(above**2) - np.mean(below**2)) / 2e-3
        terms = model.gradients(x, np.zeros_like(wanted))["w"] * direction.astype(float)
        # The finite difference is of float32 results. Where a max pool changes its winner within the step, the slopes
        # on the two sides differ, and the true one is either.
        kink = (
            abs(np.mean(above**2) - 2 * np.mean(wanted**2) + np.mean(below**2)) / 2e-3 if "MaxPool" in NETS[name] else 0
        )
        assert terms.sum() == pytest.approx(slope, abs=2e-3 * np.abs(terms).sum() + 1e-4 + kink), x.shape


def test_a_branch_on_the_length_leaves_a_guard():
    body = """short = Less (length, eight)
        y = If <then_branch = t () => (n) { n = Neg (a) }, else_branch = e () => (r) { r = Relu (a) }> (short)"""
    net = net_of(body)
    model = mt.TrainModel(trainable(net))
    np.testing.assert_allclose(model.predict(data(2, 8)), run(net, data(2, 8)), atol=1e-6)
    with pytest.raises(mt.InputError, match="T >= 8"):
        model.predict(data(2, 7))


def test_a_fixed_batch_size_becomes_dynamic_too():
    body = "y = Reshape (a, target)"
    net = source("float[2, 3, T] x", FIRST + body, {"w": CONSTANTS["w"], "target": [2, -1]})
    model, x = mt.TrainModel(trainable(net)), data(2, 7)
    np.testing.assert_allclose(model.predict(x[:1]), run(net, x)[:1], atol=1e-6)
    assert model.step(x, np.zeros((2, 21))) == pytest.approx(np.mean(run(net, x) ** 2), rel=1e-5)


def test_question_marks_are_not_one_dimension():
    net = source('float[N, 3, "?", "?"] x', "y = Conv (x, w)", weights(w=(2, 3, 3, 3)))
    model = mt.TrainModel(trainable(net, input_shapes={"x": (3, 3, 8, 8)}))
    x = np.random.default_rng(0).random((1, 3, 4, 7), np.float32)
    np.testing.assert_allclose(model.predict(x), run(net, x), atol=1e-5)


def opened_counting_imports(monkeypatch, net, **options):
    imports, open_source = [], pipeline.open_source

    def open_counting(*arguments, **keywords):
        opened = open_source(*arguments, **keywords)
        return replace(opened, build=lambda shapes: imports.append(shapes) or opened.build(shapes))

    monkeypatch.setattr(pipeline, "open_source", open_counting)
    return mt.TrainModel(trainable(net, **options)), len(imports)


@pytest.mark.parametrize("name", ["stride", "linear", "over the batch size", "causal attention"])
def test_a_source_is_imported_once(name, monkeypatch):
    assert opened_counting_imports(monkeypatch, net_of(NETS[name]), batch_size=5)[1] == 1


def test_an_input_that_the_trained_output_does_not_read():
    body = "y = Conv (x, w) \n z = Relu (other)"
    net = source("float[N, 3, T] x, float[N, S] other", body, weights(w=(3, 3, 1)), "float[] y, float[] z")
    model = mt.TrainModel(trainable(net, output="y", input_shapes={"x": (3, 3, LARGEST), "other": (3, 4)}))
    assert model.predict(data(2, 7)).shape == (2, 3, 7)


def test_same_padding_leaves_no_guard_and_short_expressions():
    pool = 'MaxPool <auto_pad = "SAME_UPPER", kernel_shape = [3], strides = [2]>'
    pools = [f"p{i + 1} = {pool} (p{i})" for i in range(9)]
    net = net_of("\n".join(["p0 = Relu (a)", *pools, 'y = Conv <auto_pad = "SAME_UPPER", strides = [2]> (p9, taps)']))
    file = msfile.read(trainable(net, input_shapes={"x": (3, 3, 3000)}))
    record = json.loads(decompress_field(read_manifest(file).sizes).partition(b"\0")[0])
    assert not record["guards"]
    assert not record["static"]


@pytest.mark.parametrize("plain", [False, True])
def test_a_wide_dense_layer_trains_on_one_sample(plain, monkeypatch):
    """The plain version gives the row twice, as the official library needs it."""
    if plain:
        monkeypatch.setattr(runtime().extensions, "has_official_faults", True)
        monkeypatch.setattr(runtime().extensions, "can_resize_training", False)
    start = weights(w=(1600, 5), b=5)
    net = source("float[N, 1600] x", "a = Gemm (x, w, b) \n y = Mul (a, a)", start)
    model, x = mt.TrainModel(mt.make_trainable(net, loss=lambda y, p: (p * y).sum(), batch_size=4)), data(1, 1600)[:, 0]
    wanted = 2 * x.T @ (x @ start["w"] + start["b"])
    np.testing.assert_allclose(model.gradients(x, np.ones((1, 5)))["w"], wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("tokens", "is_same"),
    [
        ("t = Expand (one, rows)", True),
        ("t = Tile (one, repeats)", True),
        ("s = Tanh (one) \n t = Concat <axis = 0> (s, s)", True),
        ("e = Expand (one, rows) \n s = Tanh (e) \n r = Reshape (s, flat) \n t = Reshape (r, rows)", True),
        ("e = Expand (one, rows) \n c = Concat <axis = 0> (e, e) \n t = Slice (c, first, third)", True),
        ("t = Gather (two, zeros)", True),
        ("t = Identity (two)", False),
        ("n = Neg (one) \n t = Concat <axis = 0> (one, n)", False),
        ("t = Mul (one, steps)", False),
    ],
)
def test_a_fixed_batch_size_changes_only_if_each_sample_gets_the_same_constants(tokens, is_same):
    constants = {"one": np.ones((1, 3), np.float32), "two": np.ones((2, 3), np.float32), "steps": [[1.0], [2.0]]}
    constants |= {"rows": [2, 3], "repeats": [2, 1], "flat": [6], "first": [1], "third": [3], "zeros": [0, 0]}
    constants = {name: array for name, array in constants.items() if re.search(rf"\b{name}\b", tokens)}
    constants |= {f"layer.{name}": constants.pop(name) for name in ("one", "two") if name in constants}
    body = re.sub(r"\b(one|two)\b", r'"layer.\1"', tokens)
    net = source("float[2, 3] x", f"{body} \n y = Add (x, t)", constants)
    if is_same:
        assert mt.TrainModel(mt.make_trainable(net, loss="mse", batch_size=5)).predict(np.ones((5, 3))).shape == (5, 3)
    else:
        with pytest.raises(mt.ModelError, match="not all treated alike"):
            mt.make_trainable(net, loss="mse", batch_size=5)


def test_an_export_refuses_a_length_at_which_its_integers_would_overflow():
    body = """n = Squeeze (length) \n r = Range (nought, n, diagonal) \n large = Mul (r, factor)
        hashed = Mod (large, seven) \n f = Cast <to = 1> (hashed) \n y = Mul (a, f)"""
    net = net_of(body, {"factor": 1000003, "seven": 7})
    export = mt.TrainModel(trainable(net)).export_bytes(format="onnx", in_place=False)
    np.testing.assert_allclose(run(export, data(1, 1200)), run(net, data(1, 1200)), atol=1e-5)
    with pytest.raises(Exception, match="T <= 1280"):
        run(export, data(1, 2200))


def leaves_of(item):
    """Yield the container and the key of each entry of nested JSON."""
    for key, entry in item.items() if isinstance(item, dict) else enumerate(item):
        yield item, key
        if isinstance(entry, dict | list):
            yield from leaves_of(entry)


@pytest.mark.parametrize("field", ["sizes", "network"])
def test_damaged_expressions_give_a_result_or_an_error(field):
    graph = msfile.read(trainable(net_of(NETS["causal attention"])))
    manifest, random = read_manifest(graph), np.random.default_rng(0)
    text, _, blobs = decompress_field(getattr(manifest, field)).partition(b"\0")
    refused = 0
    for _ in range(80):
        record = json.loads(text)
        leaves = list(leaves_of(record))
        container, key = leaves[random.integers(len(leaves))]
        container[key] = [0, -1, 7, 10**9, "T", "%", None, [], 0.5][random.integers(9)]
        damaged = replace(manifest, **{field: compress_field(json.dumps(record).encode() + b"\0" + blobs)})
        try:
            model = mt.TrainModel(msfile.write(damaged.attached_to(graph)), threads=1)
            model.predict(data(2, 5)) if field == "sizes" else model.export_bytes(format="onnx", in_place=False)
        except mt.Error:
            refused += 1
    assert refused > 20
