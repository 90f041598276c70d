"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx_text import model, weights
from support import assert_same_weights

import mslite_train as mt

ANGLES = np.arange(9)[:, None] * np.linspace(0.1, 1, 8)
CONSTANTS = weights(wq=(6, 64), wk=(6, 32), wv=(6, 32), gain=64, shift=64, bias=64, biases=192, extra=(1, 4, 7, 7)) | {
    "cosines": np.cos(ANGLES),
    "sines": np.sin(ANGLES),
    "places": np.stack([np.arange(7), np.arange(7)[::-1]]),
    "wqkv": weights(wqkv=(64, 192))["wqkv"] / 8,
    "counts": np.int32([7, 4]),
    "start": [2],
    "last": np.int32([6, 6]),
    "total": np.int32(7),
    "real": np.int32(np.arange(7) < [[7], [4]]),
}
FRONT = "q = MatMul (x, wq) \n k = MatMul (x, wk) \n v = MatMul (x, wv) \n t = Tanh (q) \n s = Sin (q) \n"
GROUPS = "y, a, b = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2"
NODES = [
    "y = SimplifiedLayerNormalization <epsilon = 0.1> (q, gain)",
    "a, , , b = com.microsoft.SkipLayerNormalization (q, t, gain, shift, bias) \n y = Mul (a, b)",
    "a, , , b = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (q, t, gain, bias) \n y = Mul (a, b)",
    "y = com.microsoft.RotaryEmbedding (q, places, cosines, sines)",
    "y = com.microsoft.RotaryEmbedding <interleaved = 1> (q, start, cosines, sines)",
    "y = com.microsoft.RotaryEmbedding <num_heads = 2, rotary_embedding_dim = 16> (q, places, cosines, sines)",
    GROUPS + ", scale = 0.1, softcap = 2.0> (q, k, v, , , last, total)",
    GROUPS + ", do_rotary = 1, local_window_size = 20> (q, k, v, , , last, total, cosines, sines)",
    GROUPS + ", do_rotary = 1, rotary_interleaved = 1> (q, k, v, , , last, total, cosines, sines, , extra)",
    f"all = Concat <axis = 2> (q, k, v) \n {GROUPS}> (all, , , , , last, total)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 4> (q, t, s, biases, real)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1, scale = 0.5> (q, t, s, , , extra)",
    "y = com.microsoft.Attention <num_heads = 4> (q, wqkv, biases, real)",
    "y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (q, wqkv, biases, counts)",
    "y = com.microsoft.Gelu (q)",
    "y = com.microsoft.BiasGelu (q, bias)",
    "y = com.microsoft.FastGelu (q, bias)",
    "y = com.microsoft.QuickGelu (q)",
]


def net(node, constants=CONSTANTS):
    result = model("float[2, 7, 6] x", FRONT + node, constants, "float[2, 7, 64] y")
    result.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return result.SerializeToString()


@pytest.mark.parametrize("node", NODES)
def test_values_and_slopes(node):
    x, options = np.random.default_rng(0).normal(size=(2, 7, 6)).astype(np.float32), onnxruntime.SessionOptions()
    options.log_severity_level = 3

    def theirs(constants):
        return onnxruntime.InferenceSession(net(node, constants), options).run(None, {"x": x})[0].astype(np.float64)

    trained = mt.TrainModel(mt.make_trainable(net(node), loss="mse", batch_size=2))
    np.testing.assert_allclose(trained.predict(x), theirs(CONSTANTS), atol=1e-4)
    slopes = trained.gradients(x, np.ones((2, 7, 64)))
    assert {"cosines", "sines"}.isdisjoint(slopes)
    norm = np.linalg.norm(slopes["wq"])
    moved = (CONSTANTS | {"wq": CONSTANTS["wq"] + by * slopes["wq"] / norm} for by in (0.01, -0.01))
    up, down = (np.mean((theirs(constants) - 1) ** 2) for constants in moved)
    assert (up - down) / 0.02 == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (", local_window_size = 3> (q, k, v, , , last, total)", "window of 3"),
        (", qk_output = 1> (q, k, v, , , last, total)", "qk_output=1"),
        ("> (q, k, v, , , last, total, , , , , gain)", "optional inputs"),
        ("> (q, k, v, extra, extra, last, total)", "cache is not empty"),
    ],
)
def test_what_it_would_ignore_is_refused(rest, cause):
    with pytest.raises(mt.ModelError, match=cause):
        mt.convert(net(GROUPS + rest))


def test_the_builders_weights_get_their_names_back_and_stay_tied():
    body = """table = Transpose <perm = [1, 0]> ("lm_head.MatMul.weight")
        a = Gather (table, x)
        b = MatMul (a, "model.layers.0.attn.o_proj.MatMul.weight")
        y = MatMul (b, "lm_head.MatMul.weight")"""
    head, inner = weights(head=(4, 9), inner=(4, 4)).values()
    stored = {"lm_head.MatMul.weight": head, "model.layers.0.attn.o_proj.MatMul.weight": inner}
    (built := model("int64[N, 3] x", body, stored)).producer_name = "onnxruntime-genai"
    trained = mt.TrainModel(mt.make_trainable(built.SerializeToString()))
    wanted = {"lm_head.weight": head.T, "model.layers.0.self_attn.o_proj.weight": inner.T}
    assert_same_weights(trained.get_weights(), wanted)
    np.testing.assert_allclose(trained.predict([[0, 8, 2]])[0], head.T[[0, 8, 2]] @ inner @ head, atol=1e-5)
