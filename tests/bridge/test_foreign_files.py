"""A .ms file that names the library's faulty kernels directly gives right results, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from linear_net import Builder
from numpy.lib.stride_tricks import sliding_window_view

import mslite_train as mt
from mslite_train import capi
from mslite_train.api.train_model import trainer_of
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.formats import msfile
from mslite_train.formats.msfile import Node
from mslite_train.formats.msfile.enums import Activation, PadMode, ReduceMode
from mslite_train.formats.msfile.structure import Subgraph

both_ways = pytest.mark.parametrize("tune", ["0", "1"])
X = np.array([[-30, -4.97, -2.5, -0.5, 0.5, 1.5, 4.97, 30], [-9.4, -8, -7, -6, -5, -3.8, -2, -1]], np.float32)
RANDOM = np.random.default_rng(0)


def tanh_gelu(x):
    return x / (1 + np.exp(np.minimum(-2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3), 700)))


def activation(kind, **attrs):
    return lambda net, x: net.node("f", "Activation", x, activation_type=kind, **attrs)


def plain(op, *constants, **attrs):
    def build(net, x):
        return net.node("f", op, x, *(net.constant(f"data-{n}", c, c.dtype) for n, c in enumerate(constants)), **attrs)

    return build


def nan_through_a_fused_relu(net, x):
    root = net.node("root", "Sqrt", x)
    return net.node("f", "AddFusion", root, net.constant("data-0", -1), activation_type=Activation.RELU)


def comparison(net, x):
    less = net.node("less", "Less", net.node("root", "Sqrt", x), net.constant("data-0", 1))
    return net.node("f", "Cast", less, net.constant("data-1", [43], np.int32))


def scatter(net, x):
    places, shape = net.constant("data-0", [[1], [1]], np.int32), net.constant("data-1", [3, 8], np.int32)
    return net.node("f", "ScatterNd", places, net.node("same", "Abs", x), shape)


INFINITE = np.array([np.inf, 1, 2, 3, *[-np.inf] * 4], np.float32).reshape(2, 2, 2, 1)
WHOLE = np.array([[2**30 + 3, -(2**31), 16777217, -7]], np.int32)
POOL = {"kernel_size": (2, 2), "strides": (2, 2), "pad": (0, 0, 0, 0), "format": 1}
KERNELS = {
    "tanh": (activation(Activation.TANH), X * [[1], [1e9]], np.tanh),
    "gelu": (activation(Activation.GELU, approximate=True), X * [[1], [-1e9]], tanh_gelu),
    "softplus": (activation(Activation.SOFTPLUS), X * 10, lambda x: np.logaddexp(0, x)),
    "exp": (plain("ExpFusion"), X + 84, lambda x: np.float32(np.exp(x))),
    "exp2": (plain("ExpFusion", base=2.0, shift=1.0), X + 122, lambda x: np.float32(2 ** (x + 1))),
    "log": (plain("Log"), X + 0.5, np.log),
    "sqrt": (plain("Sqrt"), X, np.sqrt),
    "cos": (plain("Cos"), X, np.cos),
    "round": (plain("Round"), X, np.rint),
    "cube": (plain("PowFusion", np.float32([3])), X, lambda x: x**3),
    "power": (plain("PowFusion", np.float32([1.5])), X, lambda x: x**1.5),
    "maximum": (plain("ReduceFusion", np.int32([1]), mode=ReduceMode.MAX, coeff=1.0), X, lambda x: x.max(1)),
    "pool": (plain("MaxPoolFusion", **POOL), INFINITE, lambda x: x.max((1, 2), keepdims=True)),
    "division": (plain("DivFusion", np.int32([3])), WHOLE, lambda x: np.trunc(x / 3)),
    "relu": (nan_through_a_fused_relu, X, lambda x: np.maximum(np.sqrt(x) - 1, 0)),
    "less": (comparison, X, lambda x: np.sqrt(x) < 1),
    "scatter": (scatter, X, lambda x: np.abs(x).sum(0) * [[0], [1], [0]]),
}


def foreign(name, shape=None):
    build, x, right = KERNELS[name]
    x = x if x.dtype.kind == "i" else x.astype(np.float32)
    net = Builder()
    given = net.tensor("x", shape or x.shape, type=34 if x.dtype.kind == "i" else 43)
    with np.errstate(all="ignore"):
        return net.graph([given], [build(net, given)]), x, right(x.astype(float))


def assert_right(got, right):
    # The library's exponential, which several of these use, is off by up to 3e-5 of a value near float32's largest.
    np.testing.assert_allclose(got, right, rtol=4e-5 if got.dtype.kind == "f" else 0, atol=4e-6)


@both_ways
@pytest.mark.parametrize("name", KERNELS)
def test_an_inference_kernel(name, tune, monkeypatch):
    monkeypatch.setenv("MSLITE_TUNE", tune)
    graph, x, right = foreign(name)
    assert_right(mt.Model(msfile.write(graph)).predict(x), right)
    assert_right(mt.Model(mt.convert(msfile.write(graph))).predict(x), right)


@pytest.mark.parametrize("name", ["cos", "cube", "maximum"])
def test_with_a_dynamic_dimension(name):
    graph, x, right = foreign(name, (-1, 8))
    assert_right(mt.Model(msfile.write(graph)).predict(x), right)


@pytest.mark.parametrize("name", ["cos", "cube", "round", "maximum"])
def test_a_graph_that_convert_keeps_has_the_workaround_in_its_file(name):
    graph, x, right = foreign(name)
    count = len(graph.tensors)
    tensors = (*graph.tensors, msfile.Tensor("values"), msfile.Tensor("places", type=34))
    sized_by_data = Node("unique", "Unique", (0,), (count, count + 1))
    graph = replace(graph, tensors=tensors, nodes=(*graph.nodes, sized_by_data), outputs=(*graph.outputs, count + 1))
    with capi.Model(mt.convert(msfile.write(graph))) as model:
        assert_right(model.predict([capi.Tensor("", x)])[0].read(), right)


@pytest.mark.parametrize("name", ["cos", "round", "maximum"])
def test_inside_a_branch(name):
    build, x, right = KERNELS[name]
    net = Builder()
    given, choice = net.tensor("x", x.shape), net.tensor("choice", (1,), type=30)
    branches = [net.node(f"branch{n}", "PartialFusion", given, sub_graph_index=n) for n in (1, 2)]
    result = net.node("call", "Call", net.node("switch", "Switch", choice, *branches))
    subgraphs = [Subgraph("main", (given, choice), (result,), (0, 1, 2, 3), tuple(range(len(net.tensors))))]
    for number, body in enumerate([build, plain("Neg")]):
        inner = net.tensor(f"inner{number}", x.shape)
        end = body(net, inner)
        net.nodes[-1] = replace(net.nodes[-1], name=f"body{number}")
        net.tensors[end] = net.tensors[end].with_name(f"body{number}")
        subgraphs.append(Subgraph(f"branch{number}", (inner,), (end,), (4 + number,), tuple(range(inner, end + 1))))
    graph = replace(net.graph([given, choice], [result]), subgraphs=tuple(subgraphs))
    assert_right(mt.Model(msfile.write(graph)).predict(x, np.array([True])), right(x.astype(float)))


@pytest.mark.parametrize("name", KERNELS)
def test_a_file_with_workarounds_needs_nothing_more(name):
    once = with_workarounds(foreign(name)[0])
    assert with_workarounds(once) is once


def trainable(start, layer):
    """The loss is the sum of y times what `layer(net, x + weight, y)` gives, together with its gradient."""
    net = Builder()
    x, weight = net.tensor("x", start.shape), net.constant("weight", start)
    y = net.tensor("y")
    output, gradient = layer(net, net.node("sum", "AddFusion", x, weight), y)
    shape = msfile.shapes.infer_shapes(
        net.graph([x], [output]).edited(net.tensors, net.graph([], []).ancestors([output]))
    )
    net.tensors[y] = replace(net.tensors[y], shape=shape[output].shape)
    axes = net.constant("data-9", range(len(net.tensors[y].shape)), np.int32)
    product = net.node("_loss_fn/product", "MulFusion", output, y)
    loss = net.node("_loss_fn/sum", "ReduceFusion", product, axes, mode=ReduceMode.SUM, coeff=1.0)
    state = net.constant("velocity", np.zeros_like(start))
    net.node(
        "update", "ApplyMomentum", weight, state, net.constant("rate", [1]), gradient, net.constant("momentum", [0])
    )
    return msfile.write(net.graph([x, y], [loss]))


def with_gradient(kind, *, of_output, **attrs):
    def layer(net, x, dy):
        y = net.node("f", "Activation", x, activation_type=kind, **attrs)
        return y, net.node("Gradients/f", "ActivationGrad", dy, y if of_output else x, activation_type=kind)

    return layer


def several(net, name, op, inputs, shapes, **attrs):
    outputs = tuple(net.tensor(f"{name}:{n}", shape) for n, shape in enumerate(shapes))
    net.nodes.append(Node(name, op, tuple(inputs), outputs, attrs))
    return outputs


def layer_norm(net, x, dy):
    gamma, beta, axes = net.constant("gamma", np.ones(8)), net.constant("beta", np.zeros(8)), {"begin_norm_axis": 1}
    axes["begin_params_axis"] = 1
    shapes = (2, 8), (2, 1), (2, 1)
    y, mean, variance = several(
        net, "f", "LayerNormFusion", (x, gamma, beta), shapes, epsilon=0.1, elementwise_affine=True, **axes
    )
    inputs = x, dy, variance, mean, gamma
    return y, several(net, "Gradients/f", "LayerNormGrad", inputs, [(2, 8), (8,), (8,)], **axes)[0]


def average_pool(net, x, dy):
    attrs = {"kernel_size": (3, 3), "strides": (1, 1), "pad_mode": PadMode.SAME, "format": 1}
    y = net.node("f", "AvgPoolFusion", x, **attrs)
    return y, net.node("Gradients/f", "AvgPoolGrad", x, y, dy, **attrs)


def windows(x, size):
    padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)], constant_values=np.nan)
    return sliding_window_view(padded, (size, size), (1, 2))


def convolution(size, image, *, of_filters):
    """Returns the start, the layer and its definition. The gradient's list of pads is not that of its mode."""
    other = RANDOM.normal(size=image if of_filters else (3, size, size, 2)).astype(np.float32)
    start = RANDOM.normal(size=(3, size, size, 2) if of_filters else image).astype(np.float32)
    attrs = {"kernel_size": (size, size), "stride": (1, 1), "dilation": (1, 1), "group": 1, "format": 1}
    attrs |= {"pad_mode": PadMode.SAME, "pad_list": (0, 0, 0, 0), "in_channel": 2, "out_channel": 3}

    def layer(net, x, dy):
        fixed, sizes = net.constant("other", other), net.constant("data-0", start.shape, np.int32)
        y = net.node("f", "Conv2DFusion", *((fixed, x) if of_filters else (x, fixed)), **attrs)
        op = "Conv2DBackpropFilterFusion" if of_filters else "Conv2DBackpropInputFusion"
        return y, net.node("Gradients/f", op, dy, fixed, sizes, **attrs)

    def definition(x):
        images, filters = (other, x) if of_filters else (x, other)
        return np.einsum("nhwcij,oijc->nhwo", np.nan_to_num(windows(images, size)), filters)

    return start, layer, definition


def elu(x):
    return np.where(x > 0, x, 0.7 * np.expm1(x))


LAYERS = {
    "elu of the output": (X, with_gradient(Activation.ELU, of_output=True, alpha=0.7), elu),
    "elu of the input": (X, with_gradient(Activation.ELU, of_output=False, alpha=0.7), elu),
    "relu6": (X, with_gradient(Activation.RELU6, of_output=True), lambda x: np.clip(x, 0, 6)),
    "gelu": (X, with_gradient(Activation.GELU, of_output=False, approximate=True), tanh_gelu),
    "layer norm": (X / 20, layer_norm, lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.1)),
    "average pool": (X.reshape(2, 2, 4, 1), average_pool, lambda x: np.nanmean(windows(x, 3), (4, 5))),
    "images": convolution(3, (2, 4, 4, 2), of_filters=False),
    "filters": convolution(3, (2, 4, 4, 2), of_filters=True),
    "narrow images": convolution(7, (2, 2, 1, 2), of_filters=False),
    "narrow filters": convolution(7, (2, 2, 1, 2), of_filters=True),
}


@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_kernel(name, tune, tmp_path):
    start, layer, definition = LAYERS[name]
    mt.TrainModel(trainable(start, layer)).save(tmp_path / "saved.ms")
    model = mt.TrainModel(tmp_path / "saved.ms", tune=tune)
    y = np.random.default_rng(1).normal(size=model.inputs[1].shape)
    model.step(np.zeros_like(start), y)
    nudges = 1e-5 * np.eye(start.size).reshape(-1, *start.shape)
    right = [np.sum((definition(start + nudge) - definition(start - nudge)) * y) / 2e-5 for nudge in nudges]
    got = start - trainer_of(model).session.constant("weight")
    np.testing.assert_allclose(got.ravel(), right, atol=2e-5)


def test_a_pool_whose_gradient_lacks_its_pads_is_refused():
    def layer(net, x, dy):
        attrs = {"kernel_size": (3, 3), "strides": (3, 3), "format": 1}
        y = net.node("f", "MaxPoolFusion", x, pad=(1, 0, 1, 0), **attrs)
        return y, net.node("Gradients/f", "MaxPoolGrad", x, y, dy, pad_mode=PadMode.VALID, **attrs)

    with pytest.raises(mt.UnsupportedError, match=r"Gradients/f.* pads"):
        mt.TrainModel(trainable(np.ones((1, 6, 6, 1), np.float32), layer))


@pytest.mark.parametrize("tune", [False, True])
def test_a_batch_norm_of_a_matrix_keeps_the_unbiased_variance(tune):
    def layer(net, x, dy):
        names = "gamma", "beta", "mean", "variance"
        inputs = [x, *(net.constant(name, np.ones(8)) for name in names)]
        return several(net, "f", "FusedBatchNorm", inputs, [(2, 8), *[(8,)] * 4], mode=1, momentum=0.5)[0], dy

    model = mt.TrainModel(trainable(X, layer), tune=tune)
    model.step(np.zeros_like(X), np.zeros_like(X))
    np.testing.assert_allclose(model.get_weights()["variance"], (1 + X.var(0, ddof=1)) / 2, rtol=1e-5)
