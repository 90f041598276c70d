"""What ONNX Runtime's optimizer and quantizers write, and the details of Q and DQ nodes, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_text import model, weights
from onnxruntime import quantization

import mslite_train as mt

pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized")
RANDOM, LEVELS = np.random.default_rng(0), onnxruntime.GraphOptimizationLevel


def session(data, level=LEVELS.ORT_DISABLE_ALL, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(data, options)


def file(inputs, body, constants, opset=21):
    net = model(inputs, body, constants, opset=opset)
    net.graph.output[0].type.tensor_type.ClearField("shape")
    net.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    net.ir_version = 10
    return net.SerializeToString()


def check(data, tolerance=1e-5, **inputs):
    """Gives the model for training, which has been compared too unless a range limits its output."""
    (wanted,) = session(data).run(None, inputs)
    found = mt.Model(mt.convert(data)).predict(*inputs.values())
    np.testing.assert_allclose(found, wanted, atol=tolerance * np.ptp(wanted))
    return mt.TrainModel(mt.make_trainable(data, loss="mse", batch_size=len(wanted)))


IMAGES = RANDOM.normal(size=(4, 2, 4, 4)).astype(np.float32)
LAYERS = weights(filters=(2, 2, 3, 3), bias=2, second=(2, 2, 1, 1), matrix=(4, 4), last=(3, 32), last_bias=3)
SETTINGS = {"low": -0.3, "high": 0.5, "half": 0.5}
NET = """a = Conv <pads = [1, 1, 1, 1]> (x, filters, bias) b = {0} c = Conv (b, second) d = Add (c, b) e = Relu (d)
    f = Transpose <perm = [0, 1, 3, 2]> (e) g = MatMul (f, matrix) h = Mul (g, half) i = Flatten (h)
    j = Gemm <transB = 1> (i, last, last_bias) y = {1}"""


@pytest.mark.parametrize(
    "activation",
    [
        "Relu (@)",
        "Tanh (@)",
        "Sigmoid (@)",
        "LeakyRelu <alpha = 0.3> (@)",
        "Clip (@, low, high)",
        "HardSigmoid <alpha = 0.3, beta = 0.4> (@)",
        "Elu <alpha = 0.5> (@)",
        "Selu <alpha = 1.1, gamma = 1.3> (@)",
        "Softsign (@)",
        "Softplus (@)",
        "ThresholdedRelu <alpha = 0.2> (@)",
    ],
)
def test_an_optimized_file_trains_as_its_original(activation, tmp_path):
    body = NET.format(activation.replace("@", "a"), activation.replace("@", "j"))
    data = file("float[N, 2, 4, 4] x", body, LAYERS | SETTINGS)
    session(data, LEVELS.ORT_ENABLE_EXTENDED, path := tmp_path / "optimized.onnx")
    assert "FusedMatMul" in {node.op_type for node in onnx.load(path).graph.node}
    found, wanted = (check(net, x=IMAGES).gradients(IMAGES, np.ones((4, 3))) for net in (path.read_bytes(), data))
    assert found.keys() == LAYERS.keys()
    for name in LAYERS:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5)


def test_a_convolution_that_adds_a_skip():
    body = 'y = com.microsoft.FusedConv <pads = [1, 1, 1, 1], activation = "Relu"> (x, filters, bias, x)'
    check(file("float[N, 2, 4, 4] x", body, LAYERS), x=IMAGES)


def test_a_matmul_that_moves_the_batch():
    body = "y = com.microsoft.FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1, alpha = 0.5> (x, x)"
    data = file("float[4, 2, 4, 4] x", body, {})
    np.testing.assert_allclose(
        mt.Model(mt.convert(data)).predict(IMAGES), session(data).run(None, {"x": IMAGES})[0], atol=1e-5
    )


TEXT = weights(words=(9, 16), places=(7, 16), kinds=(2, 16), gain=16, shift=16, qkv=(16, 48), qkv_bias=48)
TEXT["words"][1] = 0
TOKENS, RIGHT = RANDOM.integers(9, size=(2, 6), dtype=np.int32), np.int32(np.arange(6) < [[6], [4]])
ENCODER = """kind = Mod (x, two) backwards = Sub (six, mask)
    a, counts, sum = com.microsoft.EmbedLayerNormalization <epsilon = 0.01> ({})
    b = com.microsoft.Attention <num_heads = 2> (a, qkv, qkv_bias, counts) y = Add (b, sum)"""


@pytest.mark.parametrize(
    "inputs", ["x, kind, words, places, kinds, gain, shift, mask, backwards", "x, , words, places, , gain, shift, mask"]
)
def test_fused_embeddings(inputs):
    constants = TEXT | {"two": np.int32(2), "six": np.int32(6)}
    data = file("int32[N, 6] x, int32[N, 6] mask", ENCODER.format(inputs), constants)
    slopes = check(data, x=TOKENS, mask=RIGHT).gradients(np.int32([range(6)] * 2), RIGHT, np.ones((2, 6, 16)))
    assert slopes["words"].any(1)[:3].tolist() == [True, False, True]


@pytest.mark.parametrize(
    "attention",
    [
        "y = com.microsoft.Attention <num_heads = 2> (x, qkv, qkv_bias, counts)",
        "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, , counts)",
        "last = Sub (counts, one) y, k, v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>"
        "(x, x, x, , , last, six)",
    ],
)
def test_padding_on_the_left_gives_what_padding_on_the_right_does(attention):
    constants = TEXT | {"axes": [1], "one": np.int32(1), "six": np.int32(6)}
    body = "counts = ReduceSum <keepdims = 0> (mask, axes) " + attention
    data, x = file("float[N, 6, 16] x, int32[N, 6] mask", body, constants), TEXT["words"][TOKENS]
    (wanted,) = session(data).run(None, {"x": x, "mask": RIGHT})
    found = mt.Model(mt.convert(data)).predict(np.roll(x, 2, 1), np.roll(RIGHT, 2, 1))
    np.testing.assert_allclose(np.roll(found, -2, 1)[1, :4], wanted[1, :4], atol=1e-4)


@pytest.mark.parametrize("mask", [np.int32([6, 5, 0, 2]), np.int32(RANDOM.random((2, 6, 6)) < 0.8)])
def test_the_other_masks_of_attention(mask):
    body = "y = com.microsoft.Attention <num_heads = 2> (x, qkv, qkv_bias, mask)"
    check(file("float[2, 6, 16] x", body, TEXT | {"mask": mask}), x=TEXT["words"][TOKENS])


X = RANDOM.normal(size=(16, 8)).astype(np.float32)
NUMBERS = weights(w=(8, 4), b=4) | {
    "codes": RANDOM.integers(-60, 60, (8, 4)).astype(np.int8),
    "sums": RANDOM.integers(-3000, 3000, (1, 4)).astype(np.int32),
    "fine": 0.002,
    "step": 0.03,
    "wide": 0.07,
    "columns": [0.001, 0.002, 0.01, 0.03],
    "rows": np.linspace(0.002, 0.03, 8),
    "blocks": RANDOM.uniform(0.001, 0.01, (3, 4)),
    "zero": np.int8(0),
    "zeros": np.zeros(4, np.int8),
    "five": np.int32(5),
    "nine": np.int8(9),
    "middle": np.uint8(128),
    "pads": [0, 1, 0, 1],
}
Q, DQ = "QuantizeLinear", "DequantizeLinear"
WEIGHT, LAST = f"v = {DQ} (codes, step, zero)", "y = MatMul (a, v)"
GRAPHS = {
    "another scale and zero point": f"q = {Q} (x, step, zero) a = {DQ} (q, wide, nine) {WEIGHT} {LAST}",
    "two readers": f"q = {Q} (x, step, zero) m = Identity (q) r = {DQ} (m, wide, nine) s = {DQ} (q, step, zero)"
    f" a = Add (r, s) {WEIGHT} {LAST}",
    "a narrow range": f"q = {Q} (x, fine, nine) a = {DQ} (q, fine, nine) {WEIGHT} {LAST}",
    "a saturated sigmoid": f"s = Sigmoid (x) q = {Q} (s, fine) a = {DQ} (q, fine) {WEIGHT} {LAST}",
    "a range for each column": f"q = {Q} (x, rows) a = {DQ} (q, rows) {WEIGHT} {LAST}",
    "clipped integers": f"q = {Q} (x, step, zero) c = Clip (q, , nine) a = {DQ} (c, step, zero) {WEIGHT} {LAST}",
    "padded integers": f"{WEIGHT} a = MatMul (x, v) q = {Q} (a, wide, nine) p = Pad (q, pads) y = {DQ} (p, wide, nine)",
    "saturated weights": f"q = {Q} (w, fine, nine) v = {DQ} (q, fine, nine) y = MatMul (x, v)",
    "cast settings": f"z = Cast <to = 3> (five) s = Identity (fine) q = {Q} (w, s, z) v = {DQ} (q, s, z)"
    " y = MatMul (x, v)",
    "by column": f"q = {Q} (w, columns, zeros) v = {DQ} (q, columns, zeros) y = MatMul (x, v)",
    "by block": f"q = {Q} <axis = 0, block_size = 3, output_dtype = 3> (w, blocks)"
    f" v = {DQ} <axis = 0, block_size = 3> (q, blocks) y = MatMul (x, v)",
    "four bits": f"q = {Q} <output_dtype = 22> (w, wide) v = {DQ} (q, wide) y = MatMul (x, v)",
    "computed weights": f"u = Tanh (w) q = {Q} (u, columns, zeros) v = {DQ} (q, columns, zeros) y = MatMul (x, v)",
    "a weight that is also read as it is": f"q = {Q} (w, fine, zero) v = {DQ} (q, fine, zero) u = Add (v, w)"
    " y = MatMul (x, u)",
    "moved weights": f"m = Identity (codes) r = {DQ} (m, step) s = {DQ} (m, wide, nine) v = Add (r, s)"
    " y = MatMul (x, v)",
    "alpha": f"q = {Q} (x, step, middle) y = com.microsoft.QGemm <alpha = 0.3> "
    "(q, step, middle, codes, columns, zeros, sums)",
    "no zero point": f"q = {Q} (x, step, zero) s = com.microsoft.QLinearAdd (q, step, zero, q, step, zero, step)"
    f" a = {DQ} (s, step) {WEIGHT} {LAST}",
    "dynamic": "y = com.microsoft.DynamicQuantizeMatMul (x, codes, columns, zeros, b)",
    "to float": "q, s, z = DynamicQuantizeLinear (x)"
    " y = com.microsoft.MatMulIntegerToFloat (q, codes, s, step, z, , b)",
}
ROUNDING = 0.015  # ONNX Runtime rounds activations to 8 bits with scales that it finds during a run, and we do not.


@pytest.mark.parametrize("name", GRAPHS)
def test_quantized_graphs(name):
    net = check(file("float[N, 8] x", GRAPHS[name], NUMBERS), ROUNDING if "Dynamic" in GRAPHS[name] else 1e-5, x=X)
    slopes = net.gradients(X, np.ones_like(net.predict(X)))
    assert any(slope.shape == (8, 4) and slope.any() for slope in slopes.values())


def test_quantized_weights_in_constant_nodes():
    net = onnx.load_from_string(file("float[N, 8] x", GRAPHS["a narrow range"], NUMBERS))
    for tensor in net.graph.initializer:
        net.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    del net.graph.initializer[:]
    assert list(check(net.SerializeToString(), ROUNDING, x=X).get_weights(trainable=True)) == ["codes"]


@pytest.mark.parametrize("integers", ["codes", "q"])
def test_a_graph_that_reads_its_integers_predicts_and_trains_only_if_asked(integers):
    body = f"q = {Q} (x, step, zero) a = {DQ} (q, step, zero) {WEIGHT} p = MatMul (a, v) r = Add (p, b)"
    body += f" c = Cast <to = 1> ({integers}) m = ReduceMax <keepdims = 0> (c, last) n = ReduceMax (m) y = Add (r, n)"
    data = file("float[16, 8] x", body, NUMBERS | {"last": [1]})
    np.testing.assert_allclose(mt.Model(mt.convert(data)).predict(X), session(data).run(None, {"x": X})[0], atol=1e-4)
    with pytest.raises(mt.ModelError, match="'codes' cannot train"):
        mt.make_trainable(data, batch_size=16)
    assert list(mt.TrainModel(mt.make_trainable(data, batch_size=16, trainable="b")).get_weights(trainable=True)) == [
        "b"
    ]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (
            't = Transpose <perm = [1, 0, 2]> (x) a, h = LSTM <hidden_size = 4, direction = "bidirectional"> (t, w, r)'
            " y = Transpose <perm = [1, 0, 2]> (h)",
            {"w": (2, 16, 16), "r": (2, 16, 4)},
        ),
        ("y = com.microsoft.Attention <num_heads = 2> (x, w, b)", {"w": (16, 48), "b": 48}),
    ],
)
def test_dynamic_quantization_of_sequence_layers(body, shapes, per_channel, tmp_path):
    net = onnx.load_from_string(file("float[N, 6, 16] x", body, {n: w / 2 for n, w in weights(**shapes).items()}, 17))
    options = {"per_channel": per_channel, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
    quantization.quantize_dynamic(net, path := tmp_path / "small.onnx", **options)
    assert {"DynamicQuantizeLSTM", "QAttention"} & {node.op_type for node in onnx.load(path).graph.node}
    assert (
        check(path.read_bytes(), ROUNDING, x=TEXT["words"][TOKENS]).get_weights(trainable=True).keys() == shapes.keys()
    )


def test_a_batch_in_input_shapes_does_not_join_the_samples_of_a_static_file():
    body = "a = MatMul (x, w) r = Reshape (a, shape) y = Softmax <axis = 1> (r)"
    data = file("float[1, 8] x", body, NUMBERS | {"shape": [1, -1, 2]})
    wanted = np.concatenate([session(data).run(None, {"x": sample[None]})[0] for sample in X])
    np.testing.assert_allclose(mt.Model(mt.convert(data, input_shapes={"x": X.shape})).predict(X), wanted, atol=1e-5)


def test_a_file_for_one_sample_that_would_mix_several_is_refused():
    body = "t = Transpose (x) y = MatMul (x, t)"
    with pytest.raises(mt.ModelError, match="mixes the 16 samples"):
        mt.convert(file("float[1, 8] x", body, {}), input_shapes={"x": X.shape})
