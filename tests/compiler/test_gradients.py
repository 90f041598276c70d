"""Gradients against finite differences of onnx's reference evaluator, from files with a fixed batch of one."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import DENSE, DENSE_WEIGHTS, evaluate, source, weights

import mslite_train as mt
from mslite_train.formats import msfile

ROWS = 3
ACTIVATIONS = "Relu LeakyRelu Elu Sigmoid Tanh HardSigmoid HardSwish Softplus Gelu Erf Softmax LogSoftmax Abs Exp"
SINGLE_PRECISION = ("Gelu", "Erf", "attention", "resize")  # In the reference evaluator.
# The input, the nodes with N for the batch size, and the constants.
CASES = {
    "dense": ("float[N, 4] x", DENSE, DENSE_WEIGHTS),
    **{op: ("float[N, 7] x", f"a = Mul (x, w) y = {op} (a)", weights(w=7)) for op in ACTIVATIONS.split()},
    "broadcast": (
        "float[N, 3, 4] x",
        "a = Sub (u, x) b = Mul (a, v) c = Exp (u) d = Div (b, c) y = Add (d, v)",
        weights(u=(3, 1), v=(1, 1, 4)),
    ),
    "convolution": (
        "float[N, 2, 7, 6] x",
        """a = Conv <pads = [1, 0, 1, 2], dilations = [1, 2]> (x, w, bias)
        b = Conv <group = 4, strides = [2, 1], pads = [1, 1, 1, 1]> (a, depthwise)
        c = MaxPool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 0]> (b)
        d = AveragePool <kernel_shape = [2, 3], pads = [0, 1, 0, 1]> (c)
        e = Flatten (d)
        y = MatMul (e, dense)""",
        weights(w=(4, 2, 3, 3), bias=4, depthwise=(4, 1, 3, 3), dense=(12, 200)),
    ),
    "narrow groups": (
        "float[N, 12, 4, 5] x",
        "a = Conv <group = 6, pads = [1, 1, 1, 1]> (x, w) y = Conv <group = 8> (a, v)",
        weights(w=(24, 2, 3, 3), v=(16, 3, 1, 2)),
    ),
    "resize": (
        "float[N, 2, 3, 4] x",
        """a = Mul (x, w)
        scales = Constant <value = float[4] {1, 1, 2, 3}> ()
        b = Resize <mode = "linear"> (a, , scales)
        y = Gather <axis = 2> (b, picked)""",
        weights(w=(2, 3, 4)) | {"picked": [4, 0, 4, 5, 1]},
    ),
    "sequence": (
        "float[N, 4, 9] x",
        """a = Conv <group = 4> (x, w) b = Conv <strides = [2]> (a, v)
        c = GlobalAveragePool (b) d = Flatten (c) y = MatMul (d, u)""",
        weights(w=(8, 1, 3), v=(5, 8, 2), u=(5, 100)),
    ),
    "attention": (
        "int64[N, 5] x",
        """a = Gather (table, x)
        b = LayerNormalization <epsilon = 0.01> (a, scale, shift)
        c = Transpose <perm = [1, 0, 2]> (b)
        heads = Constant <value = int64[3] {5, TWICE, 3}> ()
        d = Reshape (c, heads)
        e = Transpose <perm = [1, 0, 2]> (d)
        f = Transpose <perm = [1, 2, 0]> (d)
        g = MatMul (e, f)
        h = Softmax (g)
        i = MatMul (h, e)
        rows = Constant <value = int64[2] {N, 30}> ()
        y = Reshape (i, rows)""",
        weights(table=(4, 6), scale=6, shift=6),
    ),
    "pieces": (
        "float[N, 6, 4] x",
        """a = Mul (x, w)
        b, c = Split <axis = 1, num_outputs = 2> (a)
        d = Slice (a, one, end, one, two)
        e = Concat <axis = 2> (c, d, b, c)
        y = ReduceMean <keepdims = 0> (e, one)""",
        weights(w=(6, 4)) | {"one": [1], "two": [2], "end": [2**62]},
    ),
}


def with_rows(text, rows):
    return text.replace("[N", f"[{rows}").replace("{N", f"{{{rows}").replace("TWICE", str(2 * rows))


@pytest.mark.parametrize("name", CASES)
def test_gradient_and_export(name):
    inputs, body, constants = CASES[name]
    data = source(with_rows(inputs, 1), with_rows(body, 1), constants)
    random = np.random.default_rng(1)
    data = mt.make_trainable(data, loss="mse", optimizer=mt.SGD(1.0), batch_size=ROWS)
    with mt.TrainModel(data) as model:
        features, labels = model.inputs
        x = random.integers(4, size=features.shape) if name == "attention" else random.normal(0, 3, features.shape)
        y = random.normal(size=labels.shape)

        def predict(values):
            return evaluate(with_rows(inputs, ROWS), with_rows(body, ROWS), constants | values, x)

        def loss(**values):
            return np.mean((predict(values) - y) ** 2)

        assert model.step(x, y) == pytest.approx(loss(), rel=1e-4)
        trained = model.get_weights()
        assert trained.keys() == {key for key, value in constants.items() if np.asarray(value).dtype.kind == "f"}
        for key, value in trained.items():
            for direction in random.normal(0, 1e-3 if name in SINGLE_PRECISION else 1e-6, (2, *value.shape)):
                slope = (loss(**{key: constants[key] + direction}) - loss(**{key: constants[key] - direction})) / 2
                terms = (constants[key] - value) * direction
                assert terms.sum() == pytest.approx(slope, abs=1e-3 * np.abs(terms).sum()), key
        model.set_weights(halved := {key: constants[key] / 2 for key in trained})
        with mt.Model(model.export_bytes()) as exported:
            for rows in (1, 4):
                exported.resize(rows)
                np.testing.assert_allclose(exported.predict(x), predict(halved), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("root", "formula", "is_gelu"),
    [
        (2**0.5, "p = Mul (a, gate) y = Mul (p, half)", True),
        (2**0.5, "p = Mul (half, a) y = Mul (gate, p)", True),
        (1.4, "p = Mul (a, gate) y = Mul (p, half)", False),
        (2**0.5, "p = Mul (x, gate) y = Mul (p, half)", False),
        (2**0.5, "y = Mul (a, gate)", False),
    ],
)
def test_only_the_formula_of_gelu_is_fused(root, formula, is_gelu):
    numbers = {"root": root, "one": 1.0, "half": 0.5}
    body = " ".join(f"{name} = Constant <value = float {{{number}}}> ()" for name, number in numbers.items())
    body += f" a = Mul (x, w) z = Div (a, root) e = Erf (z) gate = Add (e, one) {formula}"
    net = source("float[N, 7] x", body, weights(w=7))
    data = mt.make_trainable(net, loss="mse", batch_size=ROWS)
    assert is_gelu == all(node.op != "Erf" for node in msfile.read(data).nodes)
    x = np.random.default_rng(0).normal(0, 3, (ROWS, 7)).astype(np.float32)
    (wanted,) = ReferenceEvaluator(net).run(None, {"x": x})
    for model in mt.TrainModel(data), mt.Model(net):
        np.testing.assert_allclose(model.predict(x), wanted, atol=1e-5)


def test_batch_norm_uses_the_batch_and_keeps_running_statistics():
    constants = weights(scale=4, shift=4, mean=4) | {"variance": np.full(4, 2.0)}
    data = source(
        "float[N, 4] x", "y = BatchNormalization <momentum = 0.75> (x, scale, shift, mean, variance)", constants
    )
    x, y = np.random.default_rng(0).normal(size=(2, 5, 4))
    normal = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
    error = normal * constants["scale"] + constants["shift"] - y
    with mt.TrainModel(mt.make_trainable(data, loss="mse", optimizer=mt.SGD(1.0), batch_size=5)) as model:
        assert model.step(x, y) == pytest.approx(np.mean(error**2), rel=1e-5)
        got = model.get_weights()
    np.testing.assert_allclose(got["scale"], constants["scale"] - (error * normal).sum(0) / 10, atol=1e-5)
    np.testing.assert_allclose(got["mean"], 0.75 * constants["mean"] + 0.25 * x.mean(0), atol=1e-6)
    np.testing.assert_allclose(got["variance"], 1.5 + 0.25 * x.var(0, ddof=1), atol=1e-6)


@pytest.mark.parametrize("filters", ["f = Identity (w)", "f = Tanh (w)"])
@pytest.mark.parametrize(("channels", "window"), [(1, 2), (3, 4)])
def test_a_transposed_convolution_of_a_large_image_sees_its_filters_train(channels, window, filters):
    """The library has another kernel for these windows from 2000 pixels on."""
    body = f"{filters} \n y = ConvTranspose <strides = [2, 2]> (x, f)"
    net = source("float[N, 2, 48, 48] x", body, weights(w=(2, channels, window, window)))
    data = mt.make_trainable(net, loss="mse", batch_size=1, optimizer=mt.SGD(0.5))
    x = np.random.default_rng(0).normal(size=(1, 2, 48, 48)).astype(np.float32)
    model = mt.TrainModel(data)
    y = np.zeros_like(model.predict(x))
    model.gradients(x, y)
    losses = [model.step(x, y) for _ in range(2)]
    assert losses[1] < 0.95 * losses[0]
    wanted = evaluate("float[N, 2, 48, 48] x", body, {"w": model.get_weights()["w"]}, x)
    np.testing.assert_allclose(model.predict(x), wanted, atol=1e-5)
    fresh = mt.TrainModel(data)
    fresh.set_weights(model.get_weights())
    np.testing.assert_allclose(model.gradients(x, y)["w"], fresh.gradients(x, y)["w"], atol=1e-5)
