"""NumPy losses that sort, against PyTorch's values and gradients."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import mslite_train as mt


def in_place(errors):
    errors.sort(axis=0)
    return errors[-2:].mean()


def by_places(errors):
    return np.take_along_axis(errors, (-errors).argsort(1)[:, :2], 1).sum(1)


RAMP = np.arange(6, dtype=np.float32)
# Each is a function of the squared errors, in NumPy and in PyTorch.
LOSSES = {
    "largest": (lambda e: np.sort(e)[:, ::-1][:, :2].mean(1), lambda e: e.topk(2).values),
    "weighted": (lambda e: np.sort(e, axis=1) @ RAMP, lambda e: e.sort().values @ torch.tensor(RAMP)),
    "whole batch": (lambda e: np.sort(e, axis=None)[-5:].mean(), lambda e: e.flatten().topk(5).values),
    "hardest samples": (lambda e: np.sort(e.mean(1))[2:].mean(), lambda e: e.mean(1).topk(2).values),
    "in place": (in_place, lambda e: e.topk(2, 0).values),
    "argsort": (by_places, lambda e: e.topk(2).values.sum(1)),
    "ranks": (lambda e: (e * np.argsort(np.argsort(e))).sum(1), lambda e: (e * e.argsort().argsort()).sum(1)),
    "partition": (lambda e: np.partition(e, -3, axis=1)[:, -3:].mean(1), lambda e: e.topk(3).values),
    "argpartition": (
        lambda e: np.take_along_axis(e, np.argpartition(e, 2)[:, :2], 1).mean(1),
        lambda e: e.topk(2, largest=False).values,
    ),
    "median": (lambda e: np.median(e, axis=1), lambda e: e.quantile(0.5, 1)),
    "odd median": (lambda e: np.median(e[:, 1:], -1, keepdims=True), lambda e: e[:, 1:].median(1).values),
    "median of all": (np.median, lambda e: e.quantile(0.5)),
    "quantiles": (lambda e: np.quantile(e, [0.1, 0.75], axis=1)[1], lambda e: e.quantile(0.75, 1)),
    "percentile": (
        lambda e: np.percentile(e, 70, 1, method="higher"),
        lambda e: e.quantile(0.7, 1, interpolation="higher"),
    ),
    "range": (lambda e: np.ptp(e, axis=1), lambda e: e.amax(1) - e.amin(1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_its_gradient_are_pytorchs(name):
    in_numpy, in_pytorch = LOSSES[name]
    random = np.random.default_rng(0)
    w, x, y = (random.normal(size=shape).astype(np.float32) for shape in ((5, 6), (4, 5), (4, 6)))
    ends = ([helper.make_tensor_value_info(end, TensorProto.FLOAT, ["n", n])] for end, n in (("x", 5), ("y", 6)))
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "net", *ends)
    graph.initializer.append(numpy_helper.from_array(w, "w"))
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    weight = torch.tensor(w, requires_grad=True)
    wanted = in_pytorch((torch.tensor(x) @ weight - torch.tensor(y)) ** 2).mean()
    wanted.backward()

    def loss(labels, outputs):
        return in_numpy((outputs - labels) ** 2)

    with mt.TrainModel(mt.make_trainable(source, loss=loss, optimizer=mt.SGD(1.0), batch_size=4)) as model:
        assert model.evaluate(x, y)["loss"] == pytest.approx(wanted.item(), rel=1e-5)
        assert model.step(x, y) == pytest.approx(wanted.item(), rel=1e-5)
        np.testing.assert_allclose(w - model.get_weights()["w"], weight.grad, atol=1e-4)
