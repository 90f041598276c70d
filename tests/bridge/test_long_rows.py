"""Matmuls of one long row, which the library's own routine gets wrong, against float64 NumPy."""

import numpy as np
import pytest
from linear_net import Builder
from support import OFFICIAL

import mslite_train as mt
from mslite_train.formats.msfile import write

shapes = pytest.mark.parametrize(("depth", "columns"), [(1500, 10), (2048, 2), (3000, 37), (9216, 128)])


def operands(depth, columns):
    rng = np.random.default_rng(depth)
    x, weight = rng.normal(size=(1, depth)), rng.normal(0, 0.02, (columns, depth))
    return x.astype(np.float32), weight.astype(np.float32), rng.normal(size=columns).astype(np.float32)


@shapes
@pytest.mark.parametrize("op", ["MatMulFusion", "FullConnection"])
@pytest.mark.parametrize(("tune", "threads"), [(True, 1), (False, 1), (False, 2)])
def test_training_at_a_batch_size_of_one(depth, columns, op, tune, threads):
    x, start, bias = operands(depth, columns)
    net = Builder()
    ix, idy, weight = net.tensor("x", x.shape), net.tensor("dy", (1, columns)), net.constant("weight", start)
    attrs = {"transpose_b": True} if op == "MatMulFusion" else {"has_bias": True}
    y = net.node("dense", op, ix, weight, net.constant("bias", bias), activation_type=1, **attrs)
    product = net.node("_loss_fn/product", "MulFusion", y, idy)
    loss = net.node("_loss_fn/sum", "ReduceFusion", product, net.constant("axes", [0, 1], np.int32), mode=4, coeff=1.0)
    gradient = net.node("Gradients/dense", "MatMulFusion", idy, ix, transpose_a=True)
    settings = [net.constant(f"setting{i}", value) for i, value in enumerate((1, np.zeros(start.shape), 0, [0]))]
    net.node("optimizer/weight", "SGD", weight, gradient, *settings)
    source = write(net.graph([ix, idy], [loss]))
    if OFFICIAL:
        with pytest.raises(mt.UnsupportedError, match="one long row"):
            mt.TrainModel(source)
        return
    model, wanted = mt.TrainModel(source, tune=tune, threads=threads), np.maximum(x @ start.T.astype(float) + bias, 0)
    np.testing.assert_allclose(model.predict(x), wanted, atol=2e-5)
    assert model.step(x, np.ones((1, columns))) == pytest.approx(wanted.sum(), rel=1e-5)


@shapes
def test_inference_with_a_matrix_that_is_an_input(depth, columns):
    x, matrix, _ = operands(depth, columns)
    net = Builder()
    inputs = [net.tensor("x", (1, 1, depth)), net.tensor("matrix", (1, depth, columns))]
    source = write(net.graph(inputs, [net.node("product", "MatMulFusion", *inputs)]))
    model = mt.Model(source)
    np.testing.assert_allclose(model.predict(x[None], matrix.T[None])[0], x @ matrix.T.astype(float), atol=2e-5)
