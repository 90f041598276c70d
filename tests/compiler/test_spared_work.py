"""The passes that spare matmuls work: they must spare it, and keep the outputs and gradients of onnx's reference."""

import numpy as np
import pytest
from onnx_text import evaluate, source, weights

import mslite_train as mt
from mslite_train.compiler import ops, pipeline
from mslite_train.compiler.ir.sizes import example_of

BATCH, TOKENS, FEATURES, WIDTH = 16, 12, 3, 48
INPUT = f"float[N, {TOKENS}, {FEATURES}] x"
CONSTANTS = {
    name: value / 3
    for name, value in weights(
        embed=(FEATURES, WIDTH),
        positions=(TOKENS, WIDTH),
        **dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH)),
        **dict.fromkeys(("bias", "bq", "scale"), WIDTH),
        head=(WIDTH, 2),
    ).items()
}
ATTENTION = """
    e = MatMul (x, embed) f = Add (e, bias) g = Mul (f, bq)
    h = Add (g, positions)
    p = MatMul (h, wq) q = Add (p, bq) k = MatMul (h, wk) v = MatMul (h, wv) t = Transpose <perm = [0, 2, 1]> (k)
    s = MatMul (q, t) w = Softmax (s) a = MatMul (w, v)
"""
DENSE = "o = MatMul (a, wo)"
FLAT_DENSE = f"""
    flat = Constant <value = int64[2] {{-1, {WIDTH}}}> ()
    deep = Constant <value = int64[3] {{-1, {TOKENS}, {WIDTH}}}> ()
    b = Reshape (a, flat) c = MatMul (b, wo) o = Reshape (c, deep)
"""
NORM = "r = Add (o, h) z = LayerNormalization (r, scale)"
SCALED = "r = Mul (o, scale) z = Add (r, h)"
MEAN = "axes = Constant <value = int64[1] {1}> () pooled = ReduceMean <keepdims = 0> (z, axes)"


def token(index, result="pooled"):
    return f"{result}_at = Constant <value = int64 {{{index}}}> () {result} = Gather <axis = 1> (z, {result}_at)"


# The nodes after the attention, and whether its output layer needs only one row of each sample.
CASES = {
    "class token": ((DENSE, NORM, token(0)), True),
    "last token, flattened": ((FLAT_DENSE, NORM, token(-1)), True),
    "two tokens": ((DENSE, NORM, token(0, "one"), token(5, "other"), "pooled = Add (one, other)"), False),
    "mean": ((DENSE, SCALED, MEAN), True),
    "mean of a norm": ((DENSE, NORM, MEAN), False),
    "mean of a product": ((DENSE, "r = Mul (o, h) z = Add (r, scale)", MEAN), False),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_needed_products_are_computed(case, monkeypatch):
    tail, is_pooled_early = CASES[case]
    body = " ".join([ATTENTION, *tail, "y = MatMul (pooled, head)"])
    graphs = []
    expand = pipeline.with_composites_listed
    monkeypatch.setattr(pipeline, "with_composites_listed", lambda graph: graphs.append(graph) or expand(graph))
    data = mt.make_trainable(source(INPUT, body, CONSTANTS), loss="mse", batch_size=BATCH)
    rows = {y.inputs[1].name: example_of(y.size) // WIDTH for y in graphs[-1].values() if y.op is ops.matmul}
    assert rows["wo"] == (BATCH if is_pooled_early else BATCH * TOKENS)
    assert rows["wk"] <= TOKENS  # It multiplies the first layer's weights and the positions, and no sample.

    random = np.random.default_rng(1)
    x = random.normal(size=(BATCH - 1, TOKENS, FEATURES)).astype(np.float32)
    labels = random.normal(size=(BATCH - 1, 2)).astype(np.float32)
    wanted = evaluate(INPUT, body, CONSTANTS, x)
    with mt.TrainModel(data) as model, mt.Model(source(INPUT, body, CONSTANTS)) as inference:
        np.testing.assert_allclose(model.predict(x), wanted, atol=2e-5)
        np.testing.assert_allclose(inference.predict(x), wanted, atol=2e-5)
        gradients = model.gradients(x, labels)
    assert gradients.keys() == CONSTANTS.keys()
    for name, gradient in gradients.items():
        step = 3e-4 * random.normal(size=gradient.shape)  # The reference normalizes in single precision.
        outputs = [evaluate(INPUT, body, CONSTANTS | {name: CONSTANTS[name] + sign * step}, x) for sign in (1, -1)]
        up, down = (np.mean((y - labels) ** 2) for y in outputs)
        assert abs((up - down) / 2 - (gradient * step).sum()) < 5e-3 * np.linalg.norm(gradient * step), name


@pytest.mark.parametrize("pooling", [token(0), token(-1), MEAN], ids=["first", "last", "mean"])
def test_the_length_stays_dynamic(pooling):
    inputs = f"float[N, T, {FEATURES}] x"
    body = " ".join([ATTENTION.replace("positions", "bias"), DENSE, SCALED, pooling, "y = MatMul (pooled, head)"])
    constants = {name: value for name, value in CONSTANTS.items() if name != "positions"}
    shapes = {"x": (BATCH, TOKENS, FEATURES)}
    data = mt.make_trainable(source(inputs, body, constants), loss="mse", batch_size=BATCH, input_shapes=shapes)
    with mt.TrainModel(data) as model:
        for length in (TOKENS, 5, 1):
            x = np.random.default_rng(length).normal(size=(3, length, FEATURES)).astype(np.float32)
            np.testing.assert_allclose(model.predict(x), evaluate(inputs, body, constants, x), atol=2e-5)
            assert np.isfinite(model.gradients(x, np.zeros((3, 2), np.float32))["wq"]).all()
