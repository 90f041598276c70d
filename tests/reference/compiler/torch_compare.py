"""Trains a module in PyTorch and its export here, side by side."""

import copy
import warnings

import numpy as np
import torch
import torch.nn.functional as F

import mslite_train as mt

LOSSES = {
    "cross_entropy": F.cross_entropy,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
}


def export(net, inputs, path, *, dynamo=False, keep=True, dynamic=False, outputs=("y",), **more):
    """With `keep`, the calls that docs/from-pytorch.md gives. Without it, each exporter's defaults."""
    names = [f"x{number}" for number in range(len(inputs))]
    if dynamo:
        options = {"optimize": not keep, "verbose": False}
        if dynamic:
            options["dynamic_shapes"] = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    else:
        options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False} if keep else {}
        if dynamic:
            options["dynamic_axes"] = {name: {0: "batch"} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net = copy.deepcopy(net).train(keep)
        torch.onnx.export(
            net, tuple(inputs), path, dynamo=dynamo, input_names=names, output_names=[*outputs], **options, **more
        )
    return path


def statistics(net):
    return {name: value for name, value in net.named_buffers() if "running_" in name}


def assert_close(got, wanted, tolerance, name=""):
    """Relative to the largest value."""
    wanted = wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else np.asarray(wanted)
    assert got.shape == wanted.shape, name
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), 1e-2), err_msg=name)


def check_gradients(net, inputs, folder, *, threads=1, **how):
    """Two steps, each from PyTorch's weights, so that a kernel that keeps an old copy of one is found out."""
    path, arrays = export(net, inputs, folder / "net.onnx", **how), [x.numpy() for x in inputs]
    data = mt.make_trainable(path, loss="mse", optimizer=mt.SGD(64.0), batch_size=len(inputs[0]), batch_axis=0)
    with mt.TrainModel(data, threads=threads) as model:
        parameters = dict(net.named_parameters())
        assert model.get_weights(trainable=True).keys() == parameters.keys()
        model.set_weights(statistics(net))
        for _ in range(2):
            net.zero_grad()
            output = net.train()(*inputs)
            target = torch.randn_like(output)
            loss = F.mse_loss(output, target)
            loss.backward()
            assert_close(np.array(model.step(*arrays, target.numpy())), loss, 1e-4, "loss")
            after = model.get_weights()
            for name, parameter in parameters.items():
                assert_close((parameter.detach().numpy() - after[name]) / 64, parameter.grad, 1e-3, name)
                parameter.data += 0.05 * torch.randn_like(parameter)
            model.set_weights(parameters)
        wanted = net.eval()(*inputs)
        assert_close(model.predict(*arrays), wanted, 2e-4, "predict")
        with mt.Model(model.export_bytes()) as exported:
            assert_close(exported.predict(*arrays), wanted, 2e-4, "export")


def follow(model, net, optimizer, batches, loss="cross_entropy"):
    """The largest difference between the two losses."""
    gaps = []
    for *inputs, labels in batches:
        optimizer.zero_grad()
        wanted = LOSSES[loss](net(*inputs), labels)
        wanted.backward()
        optimizer.step()
        gaps.append(abs(model.step(*(x.numpy() for x in inputs), labels.numpy()) - wanted.item()))
    return np.max(gaps)
