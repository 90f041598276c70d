"""Graphs that MindSpore can write and the test models do not have, against float64 NumPy."""

import numpy as np
import pytest
from linear_net import RATE, START, Builder, Reference, add_update, data
from support import OFFICIAL

import mslite_train as mt
from mslite_train.formats.msfile import write

bundled_only = pytest.mark.skipif(OFFICIAL, reason="The official library plans its memory before shapes are known.")
both_ways = pytest.mark.parametrize("tune", [True, False])


def regression(forward, extra_inputs=lambda net: []):
    """`forward(net, x, weight, *extra)` gives the output. The gradient is that of a plain product."""
    net = Builder()
    x, y, weight = net.tensor("x", (8, 5)), net.tensor("y", (8, 3)), net.constant("weight", START)
    extra = extra_inputs(net)
    error = net.node("_loss_fn/error", "SubFusion", forward(net, x, weight, *extra), y)
    loss = net.node(
        "_loss_fn/mean",
        "ReduceFusion",
        net.node("_loss_fn/square", "Square", error),
        net.constant("axes", [0, 1], np.int32),
    )
    dy = net.node("Gradients/dy", "MulFusion", error, net.constant("data-0", [2 / 24]))
    add_update(net, weight, net.node("Gradients/dense", "MatMulFusion", dy, x, transpose_a=True), op="SGD")
    return net, dy, [x, y, *extra], [loss]


def check(net, inputs, outputs, tune, *extra):
    model, reference = mt.TrainModel(write(net.graph(inputs, outputs)), tune=tune), Reference("SGD")
    for seed in range(3):
        model.step(*data(seed, 8), *extra)
        reference.step(*data(seed, 8))
        np.testing.assert_allclose(model.predict(data(9, 8)[0], *extra), data(9, 8)[0] @ reference.weight.T, atol=1e-5)


@both_ways
@bundled_only
def test_shapes_that_the_graph_computes(tune):
    def forward(net, x, weight):
        same = net.node("reshape", "Reshape", x, net.node("shape", "Shape", x))
        return net.node("dense", "MatMulFusion", same, weight, transpose_b=True)

    net, _, inputs, outputs = regression(forward)
    check(net, inputs, outputs, tune)


@both_ways
@bundled_only
def test_shapes_that_depend_on_data(tune):
    def forward(net, x, weight, shape):
        return net.node("dense", "MatMulFusion", net.node("reshape", "Reshape", x, shape), weight, transpose_b=True)

    net, _, inputs, outputs = regression(forward, lambda net: [net.tensor("shape", (2,), type=34)])
    check(net, inputs, outputs, tune, [8, 5])


@both_ways
@pytest.mark.parametrize("fused", [True, False])
def test_a_trained_bias_that_a_kernel_would_copy(tune, fused):
    def forward(net, x, weight):
        bias.append(net.constant("bias", np.zeros(3 if fused else (8, 1))))
        product = net.node("dense", "MatMulFusion", x, weight, *bias * fused, transpose_b=True)
        return product if fused else net.node("add", "AddFusion", product, *bias)

    bias, axis = [], 0 if fused else 1
    net, dy, inputs, outputs = regression(forward)
    gradient = net.node("Gradients/bias", "ReduceFusion", dy, net.constant("axis", [axis], np.int32), mode=4)
    shape = net.tensors[bias[0]].shape
    settings = [net.constant(f"setting{i}", value) for i, value in enumerate((RATE, np.zeros(shape), 0, [0]))]
    net.node("optimizer/bias", "SGD", bias[0], gradient, *settings)
    model, weight, offset = mt.TrainModel(write(net.graph(inputs, outputs)), tune=tune), START.astype(float), 0
    for seed in range(3):
        x, y = data(seed, 8)
        error = x @ weight.T + offset - y
        assert model.step(x, y) == pytest.approx(np.mean(error**2), rel=1e-5)
        weight, offset = weight - RATE * error.T @ x / 12, offset - RATE * error.sum(axis, keepdims=True) / 12
