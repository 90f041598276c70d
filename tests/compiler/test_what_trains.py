"""Which weights of an ONNX or TFLite file train by default."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_text import DENSE, DENSE_WEIGHTS, model, source, weights
from support import assert_same_weights
from tflite_parts import Net, scaled

import mslite_train as mt

RANDOM = np.random.default_rng(0)
STEPS = np.arange(64)
ANGLES = 2 * np.pi * np.outer(np.arange(33), STEPS) / 64
HANN = np.hanning(65)[:64]
JOINED = np.concatenate([np.cos(ANGLES), -np.sin(ANGLES)])
DCT = np.cos(np.pi * np.outer(np.arange(13), STEPS + 0.5) / 64) * np.where(np.arange(13), 1, 0.5**0.5)[:, None]
EDGES = np.geomspace(8, 71, 14) - 8
MEL = np.array([np.interp(STEPS, EDGES[at : at + 3], [0, 1, 0]) for at in range(12)])
BASES = {
    "cosines": np.cos(ANGLES),
    "windowed sines": np.sin(ANGLES) * np.hamming(64),
    "joined": JOINED * HANN,
    "interleaved": np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1).reshape(66, 64) * HANN,
    "short window": JOINED * np.pad(np.hanning(40), 12),
    "inverse": np.linalg.pinv(JOINED).T * HANN,
    "half precision": (JOINED * HANN).astype(np.float16),
    "dct": DCT,
    "mel": MEL,
    "normalized mel": MEL / MEL.sum(1, keepdims=True),
}
LEARNED = {
    "random": RANDOM.normal(size=(33, 64)),
    "trained from a basis": JOINED + RANDOM.normal(0, 0.05, JOINED.shape),
    "positive": RANDOM.random((12, 64)),
    "pruned": RANDOM.random((12, 64)) * (RANDOM.random((12, 64)) < 0.1),
    "zeros": np.zeros((12, 64)),
    "ones": np.ones((12, 64)),
    "identity": np.eye(64),
    "ramp": np.arange(12 * 64).reshape(12, 64) / 100,
    "one sine": np.sin(np.arange(12 * 64)).reshape(12, 64),
}


def trained(data, **options):
    return set(mt.TrainModel(mt.make_trainable(data, batch_size=2, **options)).get_weights(trainable=True))


def front_ends(rows):
    """As a matmul and as a convolution in ONNX, and as a dense layer in TFLite."""
    rows, head = rows.astype(np.float32), weights(head=(len(rows), 2))["head"]
    yield source("float[N, 64] x", "a = MatMul (x, w) y = MatMul (a, head)", {"w": rows.T, "head": head})
    body = "a = Conv (x, w) b = Flatten (a) y = MatMul (b, head)"
    yield source("float[N, 1, 64] x", body, {"w": rows[:, None], "head": head})
    yield in_tflite(rows, head)


def in_tflite(rows, head, **fields):
    net = Net().tensor("x", (1, 64)).constant("w", rows, **fields).tensor("a", (1, len(rows))).tensor("y", (1, 2))
    return (
        net.constant("head", head.T).constant("b", np.float32([1, 2])).dense("x w -", "a").dense("a head b", "y").file()
    )


@pytest.mark.parametrize("name", [*BASES, *LEARNED])
def test_a_basis_is_told_by_its_values(name):
    for data in front_ends((BASES | LEARNED)[name]):
        assert trained(data) & {"w", "head"} == ({"head"} if name in BASES else {"w", "head"})


@pytest.mark.filterwarnings("ignore:The model is quantized")
@pytest.mark.parametrize("name", ["joined", "dct", "mel"])
def test_a_quantized_basis(name):
    scale = np.abs(BASES[name]).max() / 127
    integers, head = np.rint(BASES[name] / scale).astype(np.int8), weights(head=(len(BASES[name]), 2))["head"]
    assert "w" not in trained(in_tflite(integers, head, quantization=scaled(scale)))


def test_the_bias_that_a_converter_gives_a_basis_stays_fixed():
    net = Net().tensor("x", (1, 64)).constant("w", np.float32(MEL)).constant("floor", np.full(12, 1e-6, np.float32))
    net.tensor("a", (1, 12)).constant("head", weights(head=(2, 12))["head"]).tensor("y", (1, 2))
    assert trained(net.dense("x w floor", "a").dense("a head -", "y").file()) == {"head", "head/restored_bias"}
    net = model("float[N, 64] x", "a = MatMul (x, w) y = MatMul (a, head)", {"w": MEL.T} | weights(head=(12, 2)))
    net.producer_name = "tf2onnx"
    assert trained(net.SerializeToString()) == {"head", "head/restored_bias"}


def test_a_basis_trains_if_it_is_named():
    for data in front_ends(JOINED):
        assert trained(data, trainable="w") == {"w"}


def test_windows_masks_and_position_tables_stay_fixed():
    angles = np.outer(np.arange(8), 1e-4 ** (np.arange(32) / 32))
    table = np.stack([np.sin(angles), np.cos(angles)], 2).reshape(1, 8, 64)
    constants = {"window": HANN, "table": table, "causal": np.tri(8), "gain": np.ones(64)} | weights(w=(64, 8))
    body = "a = Mul (x, window) b = Add (a, table) c = Mul (b, gain) d = MatMul (c, w) y = Mul (d, causal)"
    assert trained(source("float[N, 8, 64] x", body, constants), loss="mse") == {"gain", "w"}


def embeddings(table):
    yield source("int64[N, 5] x", "y = Gather (w, x)", {"w": table})
    net = Net().tensor("x", (1, 5), "INT32").constant("w", table).tensor("y", (1, 5, 3))
    yield net.operator("GATHER", "w x", "y", "Gather").file()


@pytest.mark.parametrize(("zeros", "fixed"), [([0], [0]), ([3], [3]), ([], []), ([1, 2], []), (range(5), [])])
def test_only_the_one_row_of_zeros_is_padding(zeros, fixed):
    table = weights(w=(5, 3))["w"]
    table[zeros] = 0
    wanted = table - 2 * (table - 1) / 15  # One step of the mean squared error, in which each row is read once.
    wanted[fixed] = 0
    for data in embeddings(table):
        net = mt.TrainModel(mt.make_trainable(data, loss="mse", optimizer=mt.SGD(1.0), batch_size=1))
        net.step([range(5)], np.ones((1, 5, 3)))
        np.testing.assert_allclose(net.get_weights()["w"], wanted, atol=1e-6)


def test_only_adapters_and_the_copies_of_saved_modules_train():
    names = "a.base_layer.weight", "a.lora_A.default.weight", "a.lora_B.default.weight", "b.weight"
    names += ("head.modules_to_save.default.weight",)
    body = 'p = MatMul (x, "{}") q = MatMul (x, "{}") r = MatMul (q, "{}") s = Add (p, r) t = MatMul (s, "{}")'
    constants = weights(**dict(zip(names, [(4, 3), (4, 1), (1, 3), (3, 3), (3, 2)], strict=True)))
    data = source("float[N, 4] x", (body + ' y = MatMul (t, "{}")').format(*names), constants)
    assert trained(data) == {names[1], names[2], names[4]}
    assert trained(data, trainable="*") == set(names)


def with_constant_nodes(net, names, producer=""):
    graph, net.producer_name = net.graph, producer
    for tensor in [tensor for tensor in graph.initializer if tensor.name in names]:
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        graph.initializer.remove(tensor)
    return net.SerializeToString()


@pytest.mark.parametrize("pattern", ["layer_{}.w_0", "Constant_{}", "t{}"])
def test_weights_in_constant_nodes_train_as_initializers_do(pattern):
    shapes = [(4, 2, 3, 3), 4, 4, 4, 4, (16, 3), 3]
    arrays = weights(**{pattern.format(at): shape for at, shape in enumerate(shapes)})
    body = """a = Conv (x, "{}") shift = Reshape ("{}", shape) b = Add (a, shift)
        c = BatchNormalization (b, "{}", "{}", "{}", variance) d = Mul (c, half) e = Flatten (d)
        f = MatMul (e, "{}") g = Add (f, "{}") y = Add (g, hidden)""".format(*arrays)
    arrays |= {"variance": np.full(4, 2.0), "shape": [1, 4, 1, 1], "half": 0.5, "hidden": [0, 0, -1e4]}
    x, results = RANDOM.normal(size=(4, 2, 4, 4)), []
    for moved in ((), arrays, [*arrays][::2]):
        data = with_constant_nodes(model("float[N, 2, 4, 4] x", body, arrays), moved)
        net = mt.TrainModel(mt.make_trainable(data, optimizer=mt.SGD(0.1), batch_size=4))
        net.step(x, [0, 1, 1, 0])
        results.append(net.get_weights())
        assert set(net.get_weights(trainable=True)) == {pattern.format(at) for at in (0, 1, 2, 3, 5, 6)}
    for result in results[1:]:
        assert_same_weights(result, results[0])


def test_the_constant_nodes_of_pytorch_are_literals():
    literals = weights(**{"/Constant_output_0": (4, 4), "/Constant_1_output_0": 4, "offsets": 4})
    body = 'p = MatMul (x, "{}") q = Add (p, "{}") r = Add (q, {})'.format(*literals) + DENSE.replace("(x,", "(r,")
    data = with_constant_nodes(model("float[N, 4] x", body, DENSE_WEIGHTS | literals), literals, "pytorch")
    assert trained(data) == DENSE_WEIGHTS.keys()


@pytest.mark.parametrize("as_node", [False, True])
def test_the_weights_of_a_branch_train(as_node):
    net, matrices = model("float[N, 4] x", "y = If (yes)", {"yes": True}), weights(then=(4, 3), other=(4, 3))
    for name, matrix in zip(("then_branch", "else_branch"), matrices.values(), strict=True):
        tensor, nodes = numpy_helper.from_array(matrix, "w"), [helper.make_node("MatMul", ["x", "w"], ["z"])]
        nodes = [helper.make_node("Constant", [], ["w"], value=tensor), *nodes] if as_node else nodes
        branch = helper.make_graph(
            nodes, name, [], [helper.make_empty_tensor_value_info("z")], [] if as_node else [tensor]
        )
        net.graph.node[0].attribute.append(helper.make_attribute(name, branch))
    (found,) = mt.TrainModel(mt.make_trainable(net.SerializeToString())).get_weights(trainable=True).values()
    np.testing.assert_array_equal(found, matrices["then"])


@pytest.mark.parametrize(
    ("name", "trains"),
    [
        ("functional_1/words_1/GatherV2", True),
        ("model/embedding/embedding_lookup", True),
        ("model/tf.compat.v1.gather/GatherV2", False),
        ("Net/torch.nn.modules.sparse.Embedding_table;", False),
    ],
)
def test_a_row_of_zeros_from_keras_trains(name, trains):
    table = weights(w=(5, 3))["w"]
    table[0] = 0
    as_onnx = model("int64[N, 5] x", "y = Gather (w, x)", {"w": table})
    as_onnx.graph.node[0].name = name
    as_tflite = Net().tensor("x", (1, 5), "INT32").constant("w", table).tensor(name, (1, 5, 3)).tensor("y", (1, 5, 3))
    as_tflite.operator("GATHER", "w x", name, "Gather").operator("NEG", name, "y")
    for data in (as_onnx.SerializeToString(), as_tflite.file()):
        net = mt.TrainModel(mt.make_trainable(data, loss="mse", optimizer=mt.SGD(1.0), batch_size=1))
        net.step([range(5)], np.ones((1, 5, 3)))
        np.testing.assert_allclose(abs(net.get_weights()["w"][0]), 2 / 15 if trains else 0, atol=1e-6)


def test_the_weights_of_a_function_train_as_initializers_do():
    arrays = weights(w=(4, 4), b=4, scale=4, shift=4, mean=4) | {"var": np.full(4, 2.0), "half": 0.5}
    block = "a{0} = Gemm ({1}, w, b) c{0} = BatchNormalization (a{0}, scale, shift, mean, var) {2} = Mul (c{0}, half) "
    again = "p = Gemm ({0}, w, b) {1} = Mul (p, half) "
    for body, calls, plain in [
        (block.format(0, "x", "y"), "y = own.Block (x)", block.format(0, "x", "y")),
        (
            again.format("x", "y"),
            "h = own.Block (x) y = own.Block (h)",
            again.format("x", "h") + again.format("h", "y").replace("p", "q"),
        ),
    ]:
        inner = model("float[N, 4] x", body, arrays)
        with_constant_nodes(inner, arrays)
        outer = model("float[N, 4] x", calls, {})
        outer.functions.append(helper.make_function("own", "Block", ["x"], ["y"], inner.graph.node, inner.opset_import))
        outer.opset_import.append(helper.make_opsetid("own", 1))
        x, results = RANDOM.normal(size=(4, 4)), []
        for data in (outer.SerializeToString(), source("float[N, 4] x", plain, arrays)):
            net = mt.TrainModel(mt.make_trainable(data, optimizer=mt.SGD(0.1), batch_size=4))
            net.step(x, [0, 1, 3, 0])
            results.append({name.removeprefix("Block."): array for name, array in net.get_weights().items()})
        assert_same_weights(*results)
