"""What a model means comes from its graph: the batch axis, the class axis and the parameters, whatever the names."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from onnx_text import DENSE, DENSE_WEIGHTS, evaluate, model, source, weights

import mslite_train as mt
from mslite_train.formats import msfile

RANDOM = np.random.default_rng(0)
MISLEADING = [
    *("Gradients/Default", "_loss_fn", "loss_fct", "SigmoidCrossEntropy", "/Detach/", "/Conv1D/", "/PaddingRow-1/"),
    *("optimizer-Adam", "labels", "learning_rate", "moment1.", "Default/data-", "running_mean", "lora_A", "größe\n"),
]
NET = """
    e = Gather (table, x) t = Transpose <perm = [0, 2, 1]> (e) c = Conv (t, line, line_bias)
    n = BatchNormalization (c, scale, shift, mean, var) r = Relu (n) d = Dropout (r, ratio, on)
    u = Unsqueeze (d, two) v = Conv (u, flat) f = Flatten (v) y = Gemm <transB = 1> (f, head, head_bias)
"""
NET_WEIGHTS = weights(table=(7, 3), line=(4, 3, 2), line_bias=4, scale=4, shift=4, mean=4, flat=(2, 4, 1, 2))
NET_WEIGHTS |= weights(head=(5, 6), head_bias=5) | {"var": np.ones(4), "ratio": 0.25, "on": True, "two": [2]}


def trained(data):
    random = np.random.default_rng(0)
    with mt.TrainModel(data, seed=1) as net:
        x, y = random.integers(7, size=(4, 5)), random.integers(5, size=4)
        losses = [net.step(x, y) for _ in range(4)]
        return [
            losses,
            net.evaluate(x, y)["loss"],
            mt.Model(net.export_bytes()).predict(x),
            *net.get_weights().values(),
        ]


@pytest.mark.parametrize("start", range(len(MISLEADING)))
def test_names_decide_nothing(start):
    net, words = model("int64[N, 5] x", NET, NET_WEIGHTS), itertools.cycle(MISLEADING[start:] + MISLEADING[:start])
    wanted, graph = trained(mt.make_trainable(net.SerializeToString(), batch_size=4)), net.graph
    tensors = dict.fromkeys(name for node in graph.node for name in (*node.input, *node.output))
    new = {name: f"{next(words)}{number}" for number, name in enumerate(tensors)}
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = new[item.name]
    for node in graph.node:
        node.name, node.input[:], node.output[:] = (
            next(words),
            [*map(new.get, node.input)],
            [*map(new.get, node.output)],
        )
    for got, expected in zip(trained(mt.make_trainable(net.SerializeToString(), batch_size=4)), wanted, strict=True):
        np.testing.assert_array_equal(got, expected)


def cross_entropy(logits, labels, axis):
    chosen = np.take_along_axis(logits, np.expand_dims(labels, axis), axis)
    return (np.logaddexp.reduce(logits, axis, keepdims=True) - chosen).mean()


@pytest.mark.parametrize(
    ("ending", "axis"),
    [
        ("y = Mul (a, half)", 2),
        ("y = Slice (a, one, end, one)", 2),
        ("b = Tanh (a) y = Transpose <perm = [0, 2, 1]> (b)", 1),
        ("b = Transpose <perm = [0, 2, 1]> (a) y = MatMul (b, w)", 2),
    ],
)
def test_the_class_axis_is_the_one_that_the_last_layer_made(ending, axis):
    body, constants = f"a = MatMul (x, w) {ending}", weights(w=(5, 5)) | {"half": 0.5, "one": [1], "end": [9]}
    x = RANDOM.normal(size=(5, 5, 5))
    logits = evaluate("float[N, 5, 5] x", body, constants, x)
    labels = RANDOM.integers(4, size=np.delete(logits.shape, axis))
    with mt.TrainModel(mt.make_trainable(source("float[N, 5, 5] x", body, constants), batch_size=5)) as net:
        assert net.step(x, labels) == pytest.approx(cross_entropy(logits, labels, axis), rel=1e-4)


def test_a_class_axis_that_the_graph_does_not_tell_is_asked_for():
    constants = weights(w=(3, 4))
    data, x, labels = source("float[N, 3, 4] x", "y = Mul (x, w)", constants), np.ones((2, 3, 4)), np.ones((2, 4), int)
    with pytest.raises(mt.ModelError, match=r"CrossEntropy\(axis="):
        mt.make_trainable(data)
    with mt.TrainModel(mt.make_trainable(data, loss=mt.losses.CrossEntropy(axis=1), batch_size=2)) as net:
        assert net.step(x, labels) == pytest.approx(cross_entropy(x * constants["w"], labels, 1), rel=1e-4)


TIME_FIRST = "s, h = RNN <hidden_size = 4> (x, w, r) a = Squeeze (h, zero) y = MatMul (a, head)"
TIME_WEIGHTS = weights(w=(1, 4, 3), r=(1, 4, 4), head=(4, 2)) | {"zero": [0]}


@pytest.mark.parametrize("rows", ["2", "N"])
def test_a_time_first_input_keeps_its_steps(rows):
    data, x, y = (
        source(f"float[6, {rows}, 3] x", TIME_FIRST, TIME_WEIGHTS),
        RANDOM.normal(size=(6, 7, 3)),
        [0, 1] * 3 + [1],
    )
    wanted = evaluate("float[6, N, 3] x", TIME_FIRST, TIME_WEIGHTS, x)
    np.testing.assert_allclose(mt.Model(mt.convert(data)).predict(x), wanted, atol=1e-4)
    with mt.TrainModel(mt.make_trainable(data, batch_size=4)) as net:
        assert net.inputs[0].shape == (6, 4, 3)
        assert net.evaluate(x, y)["loss"] == pytest.approx(cross_entropy(wanted, np.array(y), 1), rel=1e-4)


def test_a_batch_axis_that_the_graph_does_not_tell_is_asked_for():
    data = source("float[6, 2, 3] x", TIME_FIRST, TIME_WEIGHTS)
    with pytest.raises(mt.ModelError, match="batch_axis="):
        mt.make_trainable(data, batch_size=6)
    assert msfile.read(mt.make_trainable(data, batch_size=6, batch_axis=1)).tensors[0].shape == (6, 6, 3)


def test_a_mean_over_a_batch_of_one_still_mixes_rows():
    data = source(
        "float[1, 4] x", "a = MatMul (x, w) m = ReduceMean (a, zero) y = Sub (a, m)", weights(w=(4, 3)) | {"zero": [0]}
    )
    with pytest.raises(mt.ModelError, match="rows get mixed"):
        mt.make_trainable(data)


def test_mixed_samples_are_refused_beside_an_input_that_all_share():
    body = "a = Add (x, shared) m = ReduceMean (a, zero) y = Sub (a, m)"
    data = source("float[1, 4] x, float[1, 4] shared", body, {"zero": [0]})
    with pytest.raises(mt.ModelError, match="mixes the 3 samples"):
        mt.convert(data, input_shapes={"x": (3, 4)})


def test_a_layer_that_mixes_as_many_positions_as_there_are_classes():
    turn = "Transpose <perm = [0, 2, 1]>"
    body = f"a = MatMul (x, w) b = {turn} (a) c = MatMul (b, w) y = {turn} (c)"
    with pytest.raises(mt.ModelError, match="which axis holds the classes"):
        mt.make_trainable(source("float[N, 5, 5] x", body, weights(w=(5, 5))))


def test_rows_that_depend_on_each_other_are_not_run_apart():
    body, x = "m = ReduceMean (x, zero) y = Sub (x, m)", RANDOM.normal(size=(4, 1))
    with pytest.raises(mt.ModelError, match="input_shapes"):
        mt.convert(source("float[N] x", body, {"zero": [0]}))
    with mt.Model(mt.convert(source("float[4] x", body, {"zero": [0]}))) as net:
        np.testing.assert_allclose(net.predict(x[:, 0]), x[:, 0] - x.mean(), atol=1e-6)
        with pytest.raises(mt.InputError, match="exactly 4 samples"):
            net.predict(x[:3, 0])


@pytest.mark.parametrize("name", ["onnx::Add_7", "val_12", "/rope/Cos_output_0", "ortshared_1_1_4_0_token_3"])
def test_a_folded_constant_is_no_parameter(name):
    body = f'shifted = Add (x, "{name}")' + DENSE.replace("(x,", "(shifted,")
    with mt.TrainModel(mt.make_trainable(source("float[N, 4] x", body, DENSE_WEIGHTS | weights(**{name: 4})))) as net:
        assert net.get_weights().keys() == DENSE_WEIGHTS.keys()


def test_mindspores_gelu_has_a_gradient_node_with_three_inputs():
    """The third is the layer's output, which the kernel does not read."""
    body = DENSE.replace("Tanh", "Gelu")
    data = mt.make_trainable(source("float[N, 4] x", body, DENSE_WEIGHTS), optimizer=mt.SGD(0.5), batch_size=4)
    graph = msfile.read(data)
    (output,) = next(node.outputs for node in graph.nodes if node.op == "Activation")
    nodes = (replace(n, inputs=(*n.inputs, output)) if n.op == "ActivationGrad" else n for n in graph.nodes)
    two, three = mt.TrainModel(data), mt.TrainModel(msfile.write(graph.edited(graph.tensors, nodes)))
    x, y = RANDOM.normal(size=(4, 4)), [0, 1, 2, 0]
    assert [three.step(x, y) for _ in range(3)] == pytest.approx([two.step(x, y) for _ in range(3)], rel=1e-5)


@pytest.mark.parametrize(("old", "new", "message"), [('"version":1', '"version":2', "newer"), ("{", "[", "damaged")])
def test_a_manifest_that_cannot_be_read(old, new, message):
    graph = msfile.read(mt.make_trainable(source("float[N, 4] x", DENSE, DENSE_WEIGHTS)))
    with pytest.raises(mt.ModelError, match=message):
        mt.TrainModel(msfile.write(replace(graph, name=graph.name.replace(old, new))))
