"""Losses, optimizers, freezing and the operators that only run forward, against PyTorch."""

import numpy as np
import pytest
import torch
from reference_nets import sensor
from torch import nn, optim
from torch_compare import LOSSES, assert_close, export, follow

import mslite_train as mt

OPTIMIZERS = {
    "sgd": (mt.SGD(0.1), optim.SGD, {}),
    "momentum": (mt.SGD(0.1, momentum=0.9), optim.SGD, {"momentum": 0.9}),
    "nesterov": (
        mt.SGD(0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
        optim.SGD,
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ),
    "adam": (mt.Adam(0.01), optim.Adam, {}),
    "adam_l2": (
        mt.Adam(0.01, betas=(0.8, 0.9), eps=1e-2, weight_decay=0.1),
        optim.Adam,
        {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1},
    ),
    "adamw": (mt.Adam(0.01, weight_decay=0.5, decoupled=True), optim.AdamW, {"weight_decay": 0.5}),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_weights(model, net):
    for name, value in model.get_weights().items():
        assert_close(value, net.state_dict()[name], 2e-4, name)


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_with_rate_changes_and_virtual_batches(name, parts, tmp_path):
    net = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))
    ours, kind, options = OPTIMIZERS[name]
    theirs = kind(net.parameters(), ours.learning_rate, **options)
    path = export(net, [torch.randn(1, 5)], tmp_path / "net.onnx")
    with mt.TrainModel(mt.make_trainable(path, optimizer=ours, batch_size=8 // parts)) as model:
        model.set_virtual_batch(parts)
        for _ in range(8):
            x, y = torch.randn(8, 5), torch.randint(3, (8,))
            theirs.zero_grad()
            LOSSES["cross_entropy"](net(x), y).backward()
            theirs.step()
            for part in zip(x.chunk(parts), y.chunk(parts), strict=True):
                model.step(*part)
            model.learning_rate = theirs.param_groups[0]["lr"] = model.learning_rate * 0.8
        assert_same_weights(model, net)


@pytest.mark.parametrize("images", [False, True], ids=["rows", "images"])
@pytest.mark.parametrize(
    ("loss", "ending"),
    [
        *((loss, nn.Identity()) for loss in LOSSES),
        ("cross_entropy", nn.Softmax(1)),
        ("binary_cross_entropy", nn.Sigmoid()),
    ],
)
def test_loss(loss, ending, images, tmp_path):
    net, x = (nn.Conv2d(5, 3, 2), torch.randn(6, 5, 3, 5)) if images else (nn.Linear(5, 3), torch.randn(6, 5))
    whole = nn.Sequential(net, ending)
    y = torch.rand_like(net(x))
    y = y.argmax(1) if loss == "cross_entropy" else y
    data = mt.make_trainable(export(whole, [x], tmp_path / "net.onnx"), loss=loss, optimizer=mt.SGD(0.3), batch_size=6)
    with mt.TrainModel(data) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.3), [(x, y)] * 5, loss) < 1e-5
        assert_same_weights(model, whole)
        assert_close(model.predict(x), whole(x), 1e-4)
        assert model.evaluate(x, y)["loss"] == pytest.approx(LOSSES[loss](net(x), y).item(), abs=1e-4)


@pytest.mark.parametrize("layers", [(0, 8, 9), (4, 5, 9), (1, 5), (9,)], ids=str)
def test_frozen_norms_stay_in_eval_mode(layers, tmp_path):
    net, x = sensor(), torch.randn(6, 6, 32)
    path = export(net, [x], tmp_path / "net.onnx")
    net(x + 1)
    net.eval().requires_grad_(False)
    learning = nn.ModuleList(net[number] for number in layers).train().requires_grad_()
    patterns = [f"{number}.*" for number in layers if list(net[number].parameters())]
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(0.1), batch_size=6, trainable=patterns)) as model:
        model.set_weights({name: value for name, value in net.state_dict().items() if value.ndim})
        assert follow(model, net, optim.SGD(learning.parameters(), 0.1), [(x, torch.arange(6))] * 5) < 1e-5
        assert_same_weights(model, net)


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1),
        lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
        lambda: nn.PixelShuffle(2),
        lambda: nn.Conv2d(4, 6, 3, groups=2),
    ],
    ids=["transposed", "bilinear", "shuffle", "grouped"],
)
def test_frozen_part_with_other_operators(make, dynamo, tmp_path):
    x, body = torch.randn(3, 4, 6, 6), nn.Sequential(make(), nn.Flatten())
    net = nn.Sequential(body, nn.Linear(body(x).shape[1], 3))
    path = export(net, [x[:1]], tmp_path / "net.onnx", dynamo=dynamo, keep=False)
    with mt.Model(mt.convert(path)) as converted:
        assert_close(converted.predict(x), net(x), 1e-4)
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(0.01), batch_size=3, trainable="1.*")) as model:
        assert follow(model, net, optim.SGD(net[1].parameters(), 0.01), [(x, torch.arange(3))] * 3) < 1e-4


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
def test_dropout_gradient_follows_its_mask(dynamo, tmp_path):
    net, x = nn.Sequential(nn.PReLU(2000), nn.Dropout(0.25)), -torch.rand(1, 2000) - 1
    path = export(net, [x], tmp_path / "net.onnx", dynamo=dynamo)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(100), batch_size=1)) as model:
        assert_close(model.predict(x), net.eval()(x), 1e-6)
        loss = model.step(x, torch.zeros_like(x))
        gradient = (0.25 - model.get_weights()["0.weight"]) / 100
    mask = torch.tensor(gradient != 0)
    wanted = (net[0](x) * mask / 0.75).square().mean()
    wanted.backward()
    assert np.mean(gradient != 0) == pytest.approx(0.75, abs=0.04)
    assert loss == pytest.approx(wanted.item(), rel=1e-4)
    assert_close(gradient, net[0].weight.grad, 1e-5)
